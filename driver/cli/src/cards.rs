//! The `--device`, `--intx` and `--pcap` flags, and opening and closing the cards that they name.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use mthca::host::PciAddress;
use mthca::sim::{self, Fabric};
use mthca::{Device, Error, OpenOptions};

use crate::{Result, signal};

const SOCKET_PREFIXES: [&str; 2] = ["switch:", "unix:"];

#[derive(clap::Args)]
pub struct DeviceArgs {
    /// A PCI address such as 03:00.0, sim[:MODEL] for two simulated cards on a cable,
    /// switch:SOCKET for a new card on the switch of `mthca sim`, or unix:SOCKET for a card that it
    /// serves. Give it twice for two cards. Opening a card resets it
    #[arg(long = "device", value_name = "DEV", default_value = "sim")]
    specs: Vec<DeviceSpec>,
    /// Use the INTx interrupt line even if MSI-X would work
    #[arg(long)]
    intx: bool,
    /// Record packets for Wireshark: all of those between sim[:MODEL] cards, or else the card's
    /// management packets and ARP. A second card's file has -2 before its extension
    #[arg(long, value_name = "FILE")]
    pcap: Option<PathBuf>,
}

/// A value of `--device`.
#[derive(Clone)]
pub enum DeviceSpec {
    Pci(PciAddress),
    /// A card that `mthca sim` serves, or a new card on its switch. The text includes the prefix,
    /// `unix:` or `switch:`.
    Served(String),
    Simulated(sim::Model),
}

/// One or two open cards. Ctrl-C is caught from just before they are opened, so that they get
/// closed.
pub struct OpenCards {
    pub devices: Vec<Device>,
    /// The `--device` value of each card.
    pub names: Vec<String>,
    /// The simulator, if the cards are simulated in this process.
    fabric: Option<Fabric>,
}

impl FromStr for DeviceSpec {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        match text.strip_prefix("sim:") {
            Some(model) => model.parse().map(Self::Simulated).map_err(|error| format!("{error}")),
            None if text == "sim" => Ok(Self::Simulated(sim::Model::Sinai)),
            None if SOCKET_PREFIXES.contains(&text) => {
                Err(format!("the socket's path must follow {text}"))
            }
            None if SOCKET_PREFIXES.iter().any(|prefix| text.starts_with(prefix)) => {
                Ok(Self::Served(text.to_owned()))
            }
            None => text.parse().map(Self::Pci).map_err(|error| {
                format!("{error}; a simulated card is sim[:MODEL], switch:SOCKET or unix:SOCKET")
            }),
        }
    }
}

impl fmt::Display for DeviceSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pci(address) => address.fmt(f),
            Self::Served(socket) => socket.fmt(f),
            Self::Simulated(model) => write!(f, "sim:{model}"),
        }
    }
}

impl DeviceSpec {
    /// Opens only this card. If it is simulated in this process, it has no cable.
    pub fn open_alone(&self, options: &OpenOptions) -> Result<OpenCards> {
        match self {
            Self::Pci(_) | Self::Served(_) => OpenCards::open_external(&[self], options, None),
            Self::Simulated(model) => OpenCards::simulate(&[*model], options, None),
        }
    }

    fn open(&self, options: &OpenOptions) -> Result<Device> {
        options.clone().status_socket(true).open(&self.to_string()).map_err(|error| {
            let hint = match error {
                Error::Busy { .. } => {
                    format!("\n`mthca status --device {self}` shows what it is doing")
                }
                _ => String::new(),
            };
            format!("cannot open {self}: {error}{hint}").into()
        })
    }
}

impl DeviceArgs {
    /// Whether the flags name a single card that is real or served, so its peer is in another
    /// process.
    pub fn is_one_external_card(&self) -> bool {
        matches!(self.specs[..], [DeviceSpec::Pci(_) | DeviceSpec::Served(_)])
    }

    pub fn open(&self, options: OpenOptions) -> Result<OpenCards> {
        let (options, pcap) = (&options.intx(self.intx), self.pcap.as_deref());
        match &self.specs[..] {
            &[DeviceSpec::Simulated(model)] => OpenCards::simulate(&[model; 2], options, pcap),
            &[DeviceSpec::Simulated(a), DeviceSpec::Simulated(b)] => {
                OpenCards::simulate(&[a, b], options, pcap)
            }
            [_, _, _, ..] => Err("--device can be given at most twice".into()),
            [a @ (DeviceSpec::Pci(_) | DeviceSpec::Served(_))] => {
                OpenCards::open_external(&[a], options, pcap)
            }
            [a @ DeviceSpec::Pci(_), b @ DeviceSpec::Pci(_)]
            | [a @ DeviceSpec::Served(_), b @ DeviceSpec::Served(_)] => {
                OpenCards::open_external(&[a, b], options, pcap)
            }
            [DeviceSpec::Served(_), DeviceSpec::Simulated(_)]
            | [DeviceSpec::Simulated(_), DeviceSpec::Served(_)] => {
                Err("a card of `mthca sim` cannot be cabled to sim[:MODEL]".into())
            }
            _ => Err("a real card cannot be cabled to a simulated one".into()),
        }
    }
}

impl OpenCards {
    fn open_external(
        specs: &[&DeviceSpec],
        options: &OpenOptions,
        pcap: Option<&Path>,
    ) -> Result<Self> {
        signal::catch()?;
        let names: Vec<String> = specs.iter().map(ToString::to_string).collect();
        let open = |(index, spec): (usize, &&DeviceSpec)| match pcap {
            None => spec.open(options),
            Some(path) if index == 0 => spec.open(&options.clone().pcap(path)),
            Some(path) => spec.open(&options.clone().pcap(second_capture(path))),
        };
        let devices = specs.iter().enumerate().map(open).collect::<Result<_>>()?;
        Ok(Self { devices, names, fabric: None })
    }

    fn simulate(models: &[sim::Model], options: &OpenOptions, pcap: Option<&Path>) -> Result<Self> {
        let builder = models.iter().fold(Fabric::builder().both_ports(), |all, &it| all.card(it));
        let fabric = pcap.into_iter().fold(builder, |builder, path| builder.pcap(path)).build()?;
        signal::catch()?;
        let options = options.clone().status_socket(true);
        let cards = (0..).map_while(|index| fabric.card(index));
        let devices =
            cards.map(|card| options.open_simulated(&card)).collect::<mthca::Result<_>>()?;
        let names = models.iter().map(|&model| DeviceSpec::Simulated(model).to_string()).collect();
        Ok(Self { devices, names, fabric: Some(fabric) })
    }

    pub fn are_simulated(&self) -> bool {
        self.devices.iter().any(|device| device.info().simulated)
    }

    /// The first line of a report.
    pub fn heading(&self) -> String {
        let names = self.names.join(" and ");
        match self.are_simulated() {
            true => format!("Simulated cards, not hardware: {names}"),
            false => format!("Through vfio-pci: {names}"),
        }
    }

    /// Closes the cards. If they are simulated in this process, this fails if the driver broke one
    /// of the simulator's rules.
    pub fn close(self) -> Result<()> {
        drop(self.devices);
        let Some(fabric) = self.fabric else { return Ok(()) };
        fabric.flush_capture().map_err(|error| format!("cannot write the capture: {error}"))?;
        match fabric.violations().first() {
            Some(violation) => Err(format!("the simulator saw a violation: {violation}").into()),
            None => Ok(()),
        }
    }
}

/// The second card's capture, such as `run-2.pcap` beside the first card's `run.pcap`.
fn second_capture(first: &Path) -> PathBuf {
    let mut name = first.file_stem().unwrap_or_default().to_owned();
    name.push("-2");
    first.with_file_name(name).with_added_extension(first.extension().unwrap_or_default())
}

//! The `--device` and `--intx` flags, and opening the cards.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use mthca::host::PciAddress;
use mthca::sim::{self, Fabric};
use mthca::{Device, OpenOptions};

use crate::{Result, interrupt};

#[derive(clap::Args)]
pub struct Selection {
    /// A PCI address such as 03:00.0, sim[:MODEL] for two cabled, simulated cards, or unix:SOCKET
    /// for one that `mthca sim` serves. Give it twice for two cards. Opening a card resets it
    #[arg(long = "device", value_name = "DEV", default_value = "sim")]
    targets: Vec<Target>,
    /// Use the interrupt line even if MSI-X would work
    #[arg(long)]
    intx: bool,
}

#[derive(Clone)]
pub enum Target {
    Pci(PciAddress),
    Served(String),
    Simulated(sim::Model),
}

/// One open card or two. Until they are opened there is nothing to close, and Ctrl-C is not caught.
pub struct Cards {
    pub devices: Vec<Device>,
    /// What each was opened as.
    pub names: Vec<String>,
    fabric: Option<Fabric>,
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        match text.strip_prefix("sim:") {
            Some(model) => model.parse().map(Self::Simulated).map_err(|error| format!("{error}")),
            None if text == "sim" => Ok(Self::Simulated(sim::Model::Sinai)),
            None if text == "unix:" => Err("the socket's path must follow unix:".into()),
            None if text.starts_with("unix:") => Ok(Self::Served(text.to_owned())),
            None => text.parse().map(Self::Pci).map_err(|error| {
                format!("{error}; a simulated card is sim[:MODEL] or unix:SOCKET")
            }),
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pci(address) => address.fmt(f),
            Self::Served(socket) => socket.fmt(f),
            Self::Simulated(model) => write!(f, "sim:{model}"),
        }
    }
}

impl Target {
    /// Opens this card and no other. A simulated one then has no cable.
    pub fn open_alone(&self, options: &OpenOptions) -> Result<Cards> {
        match self {
            Self::Pci(_) | Self::Served(_) => Cards::real(&[self], options),
            Self::Simulated(model) => Cards::simulate(&[*model], options, None),
        }
    }

    fn open(&self, options: &OpenOptions) -> Result<Device> {
        Ok(options
            .open(&self.to_string())
            .map_err(|error| format!("cannot open {self}: {error}"))?)
    }
}

impl Selection {
    pub fn is_one_real_card(&self) -> bool {
        matches!(self.targets[..], [Target::Pci(_) | Target::Served(_)])
    }

    pub fn open(&self, options: OpenOptions, pcap: Option<&Path>) -> Result<Cards> {
        let options = &options.intx(self.intx);
        match (&self.targets[..], pcap) {
            (&[Target::Simulated(model)], _) => Cards::simulate(&[model; 2], options, pcap),
            (&[Target::Simulated(a), Target::Simulated(b)], _) => {
                Cards::simulate(&[a, b], options, pcap)
            }
            ([_, _, _, ..], _) => Err("--device can be given at most twice".into()),
            ([Target::Served(_), ..], Some(_)) => {
                Err("give --pcap to `mthca sim`, which has the cables".into())
            }
            (_, Some(_)) => {
                Err("--pcap needs simulated cards: a real card shows no packets".into())
            }
            ([a @ (Target::Pci(_) | Target::Served(_))], None) => Cards::real(&[a], options),
            (
                [a @ Target::Pci(_), b @ Target::Pci(_)]
                | [a @ Target::Served(_), b @ Target::Served(_)],
                None,
            ) => Cards::real(&[a, b], options),
            (
                [Target::Served(_), Target::Simulated(_)]
                | [Target::Simulated(_), Target::Served(_)],
                None,
            ) => Err("a served card cannot be cabled to one in this process".into()),
            _ => Err("a real card cannot be cabled to a simulated one".into()),
        }
    }
}

impl Cards {
    fn real(targets: &[&Target], options: &OpenOptions) -> Result<Self> {
        interrupt::catch()?;
        let names: Vec<String> = targets.iter().map(ToString::to_string).collect();
        let devices = targets.iter().map(|target| target.open(options)).collect::<Result<_>>()?;
        Ok(Self { devices, names, fabric: None })
    }

    fn simulate(models: &[sim::Model], options: &OpenOptions, pcap: Option<&Path>) -> Result<Self> {
        let builder = models.iter().fold(Fabric::builder().both_ports(), |all, &it| all.card(it));
        let fabric = pcap.into_iter().fold(builder, |builder, path| builder.pcap(path)).build()?;
        interrupt::catch()?;
        let cards = (0..).map_while(|index| fabric.card(index));
        let devices =
            cards.map(|card| options.open_simulated(&card)).collect::<mthca::Result<_>>()?;
        let names = models.iter().map(|&model| Target::Simulated(model).to_string()).collect();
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

    /// Closes the cards. For simulated ones, it is an error if the driver broke a rule.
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

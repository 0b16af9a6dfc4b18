//! The machine that a card is in: finding cards, handing them to vfio-pci, and saying what keeps
//! one from being opened. Nothing here resets a card, except by applying a [`Step`].
//!
//! ```
//! # fn main() -> mthca::Result<()> {
//! for card in mthca::host::Host::new().cards()? {
//!     card.check().iter().for_each(|finding| println!("{}: {finding}", card.address()));
//! }
//! # Ok(()) }
//! ```

mod address;
mod binding;
mod checks;
mod finding;
mod group;
#[cfg(test)]
mod tests;

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

pub use self::address::PciAddress;
pub use self::binding::Step;
pub use self::finding::{Finding, Subject, Verdict};
use crate::error::{Error, Result};
use crate::hca::Model;
use crate::platform::vfio::read_id;

const PCI_DEVICES: &str = "sys/bus/pci/devices";
const VFIO_PCI: &str = "vfio-pci";
const CONTAINER: &str = "/dev/vfio/vfio";

/// A machine, as its `/sys`, `/dev`, `/proc` and `/etc` show it.
#[derive(Clone, Debug)]
pub struct Host {
    root: PathBuf,
}

/// An InfiniHost card in a slot, which need not be open. Each call but [`model`](Self::model) looks
/// at it anew.
#[derive(Clone, Debug)]
pub struct Card {
    host: Host,
    address: PciAddress,
    /// Or the device ID of one in flash-recovery mode.
    model: Result<Model, u16>,
}

impl Default for Host {
    fn default() -> Self {
        Self::rooted_at("/")
    }
}

impl Host {
    /// This machine.
    pub fn new() -> Self {
        Self::default()
    }

    /// A tree that stands in for a machine's, for tests.
    pub fn rooted_at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// Its InfiniHost cards, in order of address.
    ///
    /// # Errors
    /// [`Error::System`] if there is a PCI bus, but sysfs does not let it be read.
    pub fn cards(&self) -> Result<Vec<Card>> {
        let devices = self.path(PCI_DEVICES);
        match fs::read_dir(&devices) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => {
                Err(Error::System { action: "list the PCI devices in sysfs", cause })
            }
            _ => Ok(addresses_in(&devices).filter_map(|address| self.card(address).ok()).collect()),
        }
    }

    /// The card at an address.
    ///
    /// # Errors
    /// [`Error::NoSuchDevice`] or [`Error::NotInfiniHost`].
    pub fn card(&self, address: PciAddress) -> Result<Card> {
        let path = self.device(address);
        if !path.is_dir() {
            return Err(Error::NoSuchDevice { address });
        }
        let id = |name| read_id(&path, name).map_err(Error::system("read a device's IDs in sysfs"));
        let model = match Model::from_pci_ids(id("vendor")?, id("device")?) {
            Err(Error::RecoveryMode { device }) => Err(device),
            other => Ok(other?),
        };
        Ok(Card { host: self.clone(), address, model })
    }

    fn path(&self, path: &str) -> PathBuf {
        self.root.join(path.trim_start_matches('/'))
    }

    fn read(&self, path: &str) -> Option<String> {
        read_trimmed(&self.path(path))
    }

    fn device(&self, address: PciAddress) -> PathBuf {
        self.path(PCI_DEVICES).join(address.to_string())
    }

    fn driver_of(&self, address: PciAddress) -> Option<String> {
        link_name(&self.device(address).join("driver"))
    }

    fn has_driver(&self, name: &str) -> bool {
        self.path("sys/bus/pci/drivers").join(name).exists()
    }

    /// Those of VFIO's modules that are neither loaded nor built in.
    fn missing_modules(&self) -> Vec<&'static str> {
        let has_type1 = self.path("sys/module/vfio_iommu_type1").exists();
        let modules = [(VFIO_PCI, self.has_driver(VFIO_PCI)), ("vfio_iommu_type1", has_type1)];
        modules.into_iter().filter(|(_, is_there)| !is_there).map(|(name, _)| name).collect()
    }
}

impl Card {
    /// Where it is.
    pub fn address(&self) -> PciAddress {
        self.address
    }

    /// Its chip.
    ///
    /// # Errors
    /// [`Error::RecoveryMode`] if it has no working firmware.
    pub fn model(&self) -> Result<Model> {
        self.model.map_err(|device| Error::RecoveryMode { device })
    }

    /// The kernel driver that holds it, such as `ib_mthca` or `vfio-pci`.
    pub fn driver(&self) -> Option<String> {
        self.host.driver_of(self.address)
    }

    /// Its IOMMU group, or `None` if the IOMMU is off.
    pub fn iommu_group(&self) -> Option<u32> {
        self.group_number().filter(|&group| !self.is_unconfined(group))
    }

    /// The RDMA devices and network interfaces that its kernel driver has made, such as `mthca0`
    /// and `ib0`.
    pub fn interfaces(&self) -> Vec<String> {
        ["infiniband", "net"].map(|class| names_in(&self.path().join(class))).concat()
    }

    /// The NUMA node that it is nearest to, if the machine says.
    pub fn numa_node(&self) -> Option<u32> {
        self.attribute("numa_node")?.parse().ok()
    }

    /// Its folder in sysfs.
    pub(crate) fn path(&self) -> PathBuf {
        self.host.device(self.address)
    }

    fn attribute(&self, name: &str) -> Option<String> {
        read_trimmed(&self.path().join(name))
    }

    fn is_bound(&self) -> bool {
        self.driver().as_deref() == Some(VFIO_PCI)
    }

    fn group_number(&self) -> Option<u32> {
        link_name(&self.path().join("iommu_group"))?.parse().ok()
    }

    /// In no-IOMMU mode VFIO makes up a group, which protects nothing.
    fn is_unconfined(&self, group: u32) -> bool {
        self.attribute("iommu_group/name").as_deref() == Some("vfio-noiommu")
            || self.host.path(&format!("dev/vfio/noiommu-{group}")).exists()
    }

    /// The file by which VFIO gives its group out, even a made-up one.
    fn group_node(&self) -> Option<String> {
        let group = self.group_number()?;
        let prefix = if self.is_unconfined(group) { "noiommu-" } else { "" };
        Some(format!("/dev/vfio/{prefix}{group}"))
    }
}

fn read_trimmed(path: &Path) -> Option<String> {
    fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}

fn link_name(link: &Path) -> Option<String> {
    Some(fs::read_link(link).ok()?.file_name()?.to_string_lossy().into_owned())
}

/// Sorted, and none if the folder cannot be read.
fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> =
        entries.filter_map(|file| file.file_name().into_string().ok()).collect();
    names.sort();
    names
}

fn addresses_in(folder: &Path) -> impl Iterator<Item = PciAddress> + use<> {
    names_in(folder).into_iter().filter_map(|name| name.parse().ok())
}

//! The machine that a card is in: finding cards, handing them to vfio-pci, and saying what keeps
//! one from being opened. Of the calls here, only applying a [`Step`] can reset a card.
//!
//! ```
//! # fn main() -> mthca::Result<()> {
//! for card in mthca::host::Host::new().cards()? {
//!     card.check().iter().for_each(|finding| println!("{}: {finding}", card.address()));
//! }
//! # Ok(()) }
//! ```

mod binding;
mod checks;
mod group;
mod persistence;
mod rewrite;
#[cfg(test)]
mod tests;

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

pub use self::binding::Step;
use crate::error::{Error, Result};
pub use crate::error::{Finding, PciAddress, Subject, Verdict};
use crate::hca::Model;
use crate::platform::vfio::{container_has_type1, read_id};

const PCI_DEVICES: &str = "sys/bus/pci/devices";
const KERNEL_DRIVER: &str = "ib_mthca";
const VFIO_PCI: &str = "vfio-pci";
const TYPE1: &str = "vfio_iommu_type1";
const IOMMUFD: &str = "iommufd";
const CONTAINER: &str = "/dev/vfio/vfio";

/// A machine, as its `/sys`, `/dev`, `/proc` and `/etc` show it.
#[derive(Clone, Debug)]
pub struct Host {
    root: PathBuf,
}

/// An InfiniHost card in a slot, which need not be open. Every method except [`model`](Self::model)
/// reads sysfs anew.
#[derive(Clone, Debug)]
pub struct Card {
    host: Host,
    address: PciAddress,
    /// The card's model, or its PCI device ID if it is in flash-recovery mode.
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

    /// A host whose `/sys`, `/dev`, `/proc` and `/etc` lie under `root`, for tests.
    pub fn rooted_at(root: impl Into<PathBuf>) -> Self {
        Self { root: root.into() }
    }

    /// The host's InfiniHost cards, in order of PCI address.
    ///
    /// # Errors
    /// [`Error::System`] if there is a PCI bus, but sysfs does not let it be read.
    #[doc(alias = "ibv_get_device_list")]
    pub fn cards(&self) -> Result<Vec<Card>> {
        let devices = self.path(PCI_DEVICES);
        match fs::read_dir(&devices) {
            Err(cause) if cause.kind() != ErrorKind::NotFound => {
                Err(Error::System { action: "list the PCI devices in sysfs", cause })
            }
            _ => Ok(addresses_in(&devices).filter_map(|address| self.card(address).ok()).collect()),
        }
    }

    /// The card at a PCI address.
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

    fn has_module(&self, name: &str) -> bool {
        self.path("sys/module").join(name).exists()
    }

    /// The first two numbers of the kernel's release.
    fn kernel_release(&self) -> Option<[u32; 2]> {
        let release = self.read("proc/sys/kernel/osrelease")?;
        let mut numbers = release.split(['.', '-']).map(|number| number.parse().ok());
        Some([numbers.next()??, numbers.next()??])
    }

    /// The module that serves VFIO's container, if one is loaded or built in.
    ///
    /// A kernel that is built with `IOMMUFD_VFIO_CONTAINER` has no type-1 module, and iommufd
    /// offers the same interface (`iommufd_init` in Linux). Other kernels load iommufd for other
    /// uses, so if the container can be opened, it is asked whether it has that interface.
    fn container_module(&self) -> Option<&'static str> {
        if self.has_module(TYPE1) {
            return Some(TYPE1);
        }
        let serves = || container_has_type1(&self.path(CONTAINER)).unwrap_or(true);
        (self.has_module(IOMMUFD) && serves()).then_some(IOMMUFD)
    }

    /// The VFIO modules that we need and that are neither loaded nor built in.
    fn missing_modules(&self) -> Vec<&'static str> {
        let has_container = self.container_module().is_some();
        let modules = [(VFIO_PCI, self.has_driver(VFIO_PCI)), (TYPE1, has_container)];
        modules.into_iter().filter(|(_, is_there)| !is_there).map(|(name, _)| name).collect()
    }
}

impl Card {
    /// The card's PCI address.
    pub fn address(&self) -> PciAddress {
        self.address
    }

    /// The card's chip.
    ///
    /// # Errors
    /// [`Error::RecoveryMode`] if the card has no working firmware.
    pub fn model(&self) -> Result<Model> {
        self.model.map_err(|device| Error::RecoveryMode { device })
    }

    /// The kernel driver that holds the card, such as `ib_mthca` or `vfio-pci`.
    pub fn driver(&self) -> Option<String> {
        self.host.driver_of(self.address)
    }

    /// The card's IOMMU group, or `None` if the IOMMU is off.
    pub fn iommu_group(&self) -> Option<u32> {
        self.group_number().filter(|&group| !self.is_unconfined(group))
    }

    /// The RDMA devices and network interfaces that the card's kernel driver has made, such as
    /// `mthca0` and `ib0`.
    pub fn interfaces(&self) -> Vec<String> {
        ["infiniband", "net"].map(|class| names_in(&self.path().join(class))).concat()
    }

    /// The NUMA node nearest to the card, if sysfs names one.
    pub fn numa_node(&self) -> Option<u32> {
        self.attribute("numa_node")?.parse().ok()
    }

    /// The card's directory in sysfs.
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

    /// Whether the group is one that VFIO has made up in its no-IOMMU mode. Such a group does not
    /// keep the card out of any memory.
    fn is_unconfined(&self, group: u32) -> bool {
        self.attribute("iommu_group/name").as_deref() == Some("vfio-noiommu")
            || self.host.path(&format!("dev/vfio/noiommu-{group}")).exists()
    }

    /// The device file of the card's group under `/dev/vfio`, also for a no-IOMMU group.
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

/// The sorted names in a directory, or none if it cannot be read.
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

//! The files that make a binding outlast a reboot: a udev rule, and a limit for pam_limits.
//!
//! Each card has its own two files, so cards and users come and go one by one. The files hold no
//! text of the caller's: only a parsed PCI address and a numeric user ID.

use std::io::ErrorKind;

use mthca_abi::card::pci;

use super::rewrite::{FileChange, Rewrite};
use super::{Card, Host, KERNEL_DRIVER, PciAddress, Subject, VFIO_PCI, names_in};
use crate::error::Result;

const RULES: Place = Place { folder: "/etc/udev/rules.d", suffix: ".rules", reader: "udev" };
const LIMITS: Place = Place { folder: "/etc/security/limits.d", suffix: ".conf", reader: "PAM" };
/// The number puts the rule before udev's `80-drivers.rules`, which loads ib_mthca.
const PREFIX: &str = "70-mthca-";
/// Only a file that starts with this line is ever changed or removed.
const HEADER: &str = "# Written by `mthca bind --persistent`, and removed by `mthca unbind`.\n";
const CHOWN: &str = "RUN+=\"/bin/chown ";

/// A directory of configuration files, and the software that reads it.
struct Place {
    folder: &'static str,
    suffix: &'static str,
    reader: &'static str,
}

enum Content {
    Absent,
    Ours(String),
    Foreign,
}

impl Place {
    fn file(&self, address: PciAddress) -> String {
        format!("{}/{PREFIX}{address}{}", self.folder, self.suffix)
    }
}

impl Host {
    /// The addresses that have a [persistent binding](Card::steps_to_bind_persistently), in order.
    /// The card at such an address may have been taken out since.
    pub fn persistent_bindings(&self) -> Vec<PciAddress> {
        let names = names_in(&self.path(RULES.folder));
        let addresses = names
            .iter()
            .filter_map(|name| name.strip_prefix(PREFIX)?.strip_suffix(RULES.suffix)?.parse().ok());
        addresses.filter(|&address| self.persistent_rules(address).is_some()).collect()
    }

    pub(super) fn persistent_rules(&self, address: PciAddress) -> Option<String> {
        match self.content(&RULES.file(address)) {
            Ok(Content::Ours(text)) => Some(text),
            _ => None,
        }
    }

    /// The user who gets the card at each boot.
    pub(super) fn persistent_owner(&self, address: PciAddress) -> Option<u32> {
        self.persistent_rules(address)?.split_once(CHOWN)?.1.split_once(' ')?.0.parse().ok()
    }

    /// The removal of the address's files, if it has any.
    pub(super) fn removal_of_files(&self, address: PciAddress) -> Result<Option<Rewrite>> {
        self.rewrite(address, [None, None])
    }

    /// What must change for the address's rules and limits to be `wanted`, if anything must.
    fn rewrite(&self, address: PciAddress, wanted: [Option<String>; 2]) -> Result<Option<Rewrite>> {
        let mut changes = Vec::new();
        for (place, new) in [RULES, LIMITS].into_iter().zip(wanted) {
            let (Place { folder, reader, .. }, file) = (&place, place.file(address));
            if new.is_some() && !self.path(folder).is_dir() {
                let detail =
                    format!("a persistent binding needs {reader}, but there is no {folder}");
                let remedy = format!("install {reader}, or make that directory");
                Subject::Driver.failed(detail, remedy).into_result()?;
            }
            let old = match self.content(&file)? {
                Content::Ours(text) => Some(text),
                Content::Absent => None,
                Content::Foreign if new.is_none() => continue,
                Content::Foreign => {
                    let detail = format!("{file} is in the way, and mthca did not write it");
                    return Err(Subject::Driver.failed(detail, "rename or remove it").into_error());
                }
            };
            if old != new {
                changes.push(FileChange { file, old, new });
            }
        }
        Ok((!changes.is_empty()).then(|| Rewrite { host: self.clone(), changes }))
    }

    fn content(&self, file: &str) -> Result<Content> {
        let path = self.path(file);
        let bytes = path.symlink_metadata().and_then(|found| match found.is_file() {
            true => std::fs::read(&path),
            false => Ok(Vec::new()),
        });
        match bytes.map(String::from_utf8) {
            Ok(Ok(text)) if text.starts_with(HEADER) => Ok(Content::Ours(text)),
            Ok(_) => Ok(Content::Foreign),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Content::Absent),
            Err(cause) => {
                let detail = format!("cannot read {file}: {cause}");
                Err(Subject::Driver.failed(detail, "run it with sudo").into_error())
            }
        }
    }
}

impl Card {
    /// The writing of the card's files, unless they are right already. Without a new `owner`, the
    /// card keeps the one that it has.
    pub(super) fn writing_of_files(&self, owner: Option<u32>) -> Result<Option<Rewrite>> {
        let owner = owner.or_else(|| self.host.persistent_owner(self.address));
        for Card { address, .. } in self.other_cards() {
            if let Some((ours, theirs)) = owner.zip(self.host.persistent_owner(address))
                && ours != theirs
            {
                let detail = format!(
                    "an IOMMU group has one owner, and this card shares its group with {address}, \
                     which user {theirs} gets at each boot"
                );
                let remedy = format!("name that user, or first run sudo mthca unbind {address}");
                return Err(Subject::Group.failed(detail, remedy).into_error());
            }
        }
        self.host.rewrite(self.address, [Some(rules(self.address, owner)), owner.map(limits)])
    }
}

fn rules(address: PciAddress, owner: Option<u32>) -> String {
    let any_of = |ids: &[u16]| Vec::from_iter(ids.iter().map(|id| format!("{id:#06x}"))).join("|");
    let vendors = any_of(&[pci::VENDOR_MELLANOX, pci::VENDOR_TOPSPIN]);
    let devices = any_of(&[
        pci::DEVICE_TAVOR,
        pci::DEVICE_ARBEL_COMPAT,
        pci::DEVICE_ARBEL,
        pci::DEVICE_SINAI,
        pci::DEVICE_SINAI_EARLY,
    ]);
    // The rule runs chown because udev's own OWNER is meant for system accounts alone.
    let ownership = owner.map(|owner| {
        format!(
            r#"
# The number of the card's IOMMU group can change from one boot to the next.
SUBSYSTEM=="vfio", TEST=="/sys/kernel/iommu_groups/%k/devices/{address}", \
  ATTR{{[pci/{address}]vendor}}=="{vendors}", \
  ATTR{{[pci/{address}]device}}=="{devices}", \
  {CHOWN}{owner} $devnode"
"#
        )
    });
    format!(
        r#"{HEADER}ACTION!="add", GOTO="mthca_end"
{ownership}
# Any other device at this address is left alone, and so is a card without an IOMMU.
SUBSYSTEM!="pci", GOTO="mthca_end"
KERNEL!="{address}", GOTO="mthca_end"
ATTR{{vendor}}!="{vendors}", GOTO="mthca_end"
ATTR{{device}}!="{devices}", GOTO="mthca_end"
TEST!="iommu_group", GOTO="mthca_end"

ATTR{{driver_override}}="{VFIO_PCI}"
# {KERNEL_DRIVER} has the card already if it is built in, or was loaded before this rule ran.
TEST=="/sys/bus/pci/drivers/{KERNEL_DRIVER}/{address}", ATTR{{driver/unbind}}="{address}"
# The probe attaches the card if {VFIO_PCI} is loaded, and otherwise loading it does.
ATTR{{subsystem/drivers_probe}}="{address}", RUN{{builtin}}+="kmod load {VFIO_PCI}"

LABEL="mthca_end"
"#,
        ownership = ownership.unwrap_or_default()
    )
}

/// pam_limits takes a user ID only as a range.
fn limits(owner: u32) -> String {
    format!("{HEADER}{owner}:{owner} - memlock unlimited\n")
}

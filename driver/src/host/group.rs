//! The checks of a card's IOMMU group, which VFIO gives out whole and to one owner at a time.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{
    CONTAINER, Card, Finding, Host, PciAddress, Subject, addresses_in, names_in, read_trimmed,
};
use crate::platform::vfio::{OpenInProcess, open_in_process};

const BRIDGE_CLASS: &str = "0x0604";
/// From this kernel release on, a driver on a bridge keeps the group from VFIO, as a driver on any
/// other member does.
const BRIDGES_COUNT_FROM: [u32; 2] = [5, 19];
const SEPARATE: &str = "to use them from different processes, move one to another slot";

impl Card {
    pub(super) fn check_group(&self) -> Finding {
        let (mut holders, mut commands) = (Vec::new(), Vec::new());
        for member in self.other_members() {
            let Some(driver) = self.host.driver_in_the_way(member) else { continue };
            holders.push(format!("{member} ({driver})"));
            commands.push(match self.host.card(member) {
                Ok(card) => card.bind_command(),
                Err(_) => format!("echo {member} | sudo tee /sys/bus/pci/drivers/{driver}/unbind"),
            });
        }
        if !holders.is_empty() {
            let (holders, commands) = (holders.join(" and "), commands.join("; "));
            return Subject::Group.failed(
                format!("a kernel driver holds {holders} in the card's IOMMU group"),
                format!("move the card to another slot, or take each from its driver: {commands}"),
            );
        }
        match self.sharing() {
            Some(sharing) => Subject::Group.warning(sharing).with_remedy(SEPARATE),
            None => Subject::Group.passed("no other member has a kernel driver that is in the way"),
        }
    }

    pub(super) fn check_permissions(&self, group_node: &str) -> Finding {
        for node in [CONTAINER, group_node] {
            let cause = match self.host.try_node(node) {
                Err(cause) if cause.kind() != ErrorKind::ResourceBusy => cause,
                _ => continue,
            };
            let Ok(file) = fs::metadata(self.host.path(node)) else {
                let remedy = "mount devtmpfs on /dev, or give the container that device";
                return Subject::Permissions.failed(format!("cannot open {node}: {cause}"), remedy);
            };
            let (owner, mode) = (file.uid(), file.mode() & 0o777);
            let user = rustix::process::geteuid().as_raw();
            let detail = format!(
                "user {user} cannot open {node}, which has owner {owner} and mode {mode:o}: {cause}"
            );
            return Subject::Permissions.failed(detail, self.bind_command());
        }
        Subject::Permissions.passed(format!("this user can open {group_node}"))
    }

    /// Checks whether a process has the card open. Returns `None` if this user cannot find out.
    pub(super) fn check_use(&self) -> Option<Finding> {
        let node = self.group_node()?;
        if self.open_here() == OpenInProcess::GroupOnly {
            return Some(
                Subject::InUse.passed("this process has its IOMMU group, but not the card"),
            );
        }
        let (owner, remedy) = match self.host.process_holding(Path::new(&node)) {
            Some(process) => {
                let name = self.host.read(&format!("proc/{process}/comm")).unwrap_or_default();
                // A process chooses its own name, which must not steer the user's terminal.
                let name = name.escape_debug();
                (format!("process {process} ({name})"), format!("let it end, or kill {process}"))
            }
            None => match self.host.try_node(&node) {
                Ok(()) => return Some(Subject::InUse.passed("no process has the card open")),
                Err(cause) if cause.kind() == ErrorKind::ResourceBusy => (
                    "a process that this one cannot see".into(),
                    format!("end the process that sudo fuser -v {node} names"),
                ),
                Err(_) => return None,
            },
        };
        Some(match self.sharing().filter(|_| self.open_here() == OpenInProcess::Nothing) {
            Some(sharing) => Subject::InUse
                .failed(format!("{sharing}; {owner} has one"), format!("close it, or {SEPARATE}")),
            None => Subject::InUse.failed(format!("{owner} has the card open"), remedy),
        })
    }

    /// How much of the card this process itself has open.
    pub(super) fn open_here(&self) -> OpenInProcess {
        open_in_process(&self.path())
    }

    /// A sentence that names the other cards in this card's IOMMU group, if there are any.
    pub(super) fn sharing(&self) -> Option<String> {
        let cards = self.other_cards().map(|card| card.address.to_string());
        let others = cards.reduce(|a, b| format!("{a} and {b}"))?;
        Some(format!(
            "it shares its IOMMU group with {others}, so only one process at a time can use them"
        ))
    }

    /// The sysfs directory of each card in the IOMMU group, including this card's.
    pub(crate) fn paths_of_group(&self) -> Vec<PathBuf> {
        self.other_cards().map(|card| card.path()).chain([self.path()]).collect()
    }

    pub(super) fn other_cards(&self) -> impl Iterator<Item = Self> {
        self.other_members().filter_map(|member| self.host.card(member).ok())
    }

    fn other_members(&self) -> impl Iterator<Item = PciAddress> {
        let members = addresses_in(&self.path().join("iommu_group/devices"));
        members.filter(|&member| member != self.address)
    }
}

impl Host {
    fn driver_in_the_way(&self, member: PciAddress) -> Option<String> {
        let driver = self.driver_of(member)?;
        let class = read_trimmed(&self.device(member).join("class")).unwrap_or_default();
        let is_harmless = matches!(&*driver, "pcieport" | "pci-stub")
            || driver.contains("vfio")
            || class.starts_with(BRIDGE_CLASS)
                && self.kernel_release().is_some_and(|release| release < BRIDGES_COUNT_FROM);
        (!is_harmless).then_some(driver)
    }

    /// Opens and closes a file under `/dev/vfio`. Opening a group touches none of its devices, and
    /// fails with `EBUSY` while the group is open elsewhere.
    fn try_node(&self, node: &str) -> io::Result<()> {
        File::options().read(true).write(true).open(self.path(node)).map(drop)
    }

    fn process_holding(&self, node: &Path) -> Option<u32> {
        let processes = names_in(&self.path("proc")).into_iter();
        processes.filter_map(|name| name.parse().ok()).find(|process| {
            let descriptors = fs::read_dir(self.path(&format!("proc/{process}/fd")));
            let mut descriptors = descriptors.into_iter().flatten().flatten();
            descriptors.any(|link| fs::read_link(link.path()).is_ok_and(|file| file == node))
        })
    }
}

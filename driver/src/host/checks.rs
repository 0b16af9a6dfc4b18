//! The checks of the host behind `mthca doctor`, which also explain why a card could not be opened.

use std::env;
use std::io::ErrorKind;

use super::{Card, Finding, Host, Subject, TYPE1, VFIO_PCI, Verdict};
use crate::error::{Error, Result};
use crate::platform::vfio::OpenInProcess;

/// The most that opening a card pins with the default options, in KiB.
const PINNED_BY_OPEN: u64 = 32 << 10;
const CAP_IPC_LOCK: u64 = 1 << 14;
/// From this kernel release on, the IOMMU core keeps a device with a direct region from VFIO,
/// whichever IOMMU the machine has.
const DIRECT_REGIONS_COUNT_FROM: [u32; 2] = [6, 6];
const ENABLE_IOMMU: &str = "enable VT-d or AMD-Vi in the BIOS, add intel_iommu=on to the kernel \
                            command line on an Intel machine, and reboot";

impl Card {
    /// Checks everything that opening the card needs of the host and of this process. The findings
    /// are in the order in which to mend them. The checks do not touch the card, so a card that is
    /// in use is not disturbed.
    pub fn check(&self) -> Vec<Finding> {
        let host = &self.host;
        let mut findings = vec![self.check_mode(), self.check_iommu()];
        let node = self.iommu_group().and(self.group_node());
        findings.extend(node.is_some().then(|| host.check_interrupt_remapping()));
        findings.extend([host.check_modules(), self.check_driver()]);
        if let Some(node) = node {
            findings.push(self.check_group());
            if self.is_bound() {
                findings.push(self.check_permissions(&node));
                findings.extend(self.check_use());
            }
        }
        findings.extend([self.check_locked_memory(), host.check_huge_pages()]);
        findings
    }

    /// Checks what must be true before VFIO is asked for the card.
    pub(crate) fn require_bound(&self) -> Result<()> {
        self.model()?;
        self.check_iommu().into_result()?;
        self.check_driver().into_result()
    }

    /// Replaces an error from opening the card with the failed check that explains it, if there is
    /// one.
    pub(crate) fn explain(&self, error: Error) -> Error {
        let suspects = match &error {
            Error::Pin { cause, .. } if cause.kind() == ErrorKind::OutOfMemory => {
                vec![self.check_locked_memory()]
            }
            // Another process has the group, perhaps only for the sake of another card.
            Error::Busy { .. }
                if self.sharing().is_some() && self.open_here() == OpenInProcess::Nothing =>
            {
                Vec::from_iter(self.check_use())
            }
            Error::Busy { .. } => {
                let owner = self.check_use().filter(|found| found.verdict == Verdict::Failed);
                return Error::Busy { owner: owner.map(Box::new) };
            }
            Error::System { .. } => {
                let is_suspect = |finding: &Finding| {
                    !matches!(finding.subject, Subject::LockedMemory | Subject::InUse)
                };
                self.check().into_iter().filter(is_suspect).collect()
            }
            _ => return error,
        };
        suspects.into_iter().find_map(|finding| finding.into_result().err()).unwrap_or(error)
    }

    /// The command that binds the card for this user, and keeps a persistent binding persistent.
    pub(super) fn bind_command(&self) -> String {
        let flag = if self.is_persistent() { " --persistent" } else { "" };
        format!("sudo mthca bind {} --user {}{flag}", self.address, this_user())
    }

    fn is_persistent(&self) -> bool {
        self.host.persistent_rules(self.address).is_some()
    }

    fn check_locked_memory(&self) -> Finding {
        let (address, user) = (self.address, this_user());
        self.host.check_locked_memory(&if self.host.persistent_owner(address) == Some(user) {
            "log in again".into()
        } else {
            format!("run sudo mthca bind {address} --user {user} --persistent and log in again")
        })
    }

    fn check_mode(&self) -> Finding {
        match self.model() {
            Ok(model) => Subject::Card.passed(format!("{} ({model})", model.part_number())),
            Err(error) => Subject::Card.failed(
                error.to_string(),
                format!(
                    "sudo mstflint -d {} -i IMAGE burn, and reboot; a blank flash also needs -nofs \
                     and -guid GUID",
                    self.address
                ),
            ),
        }
    }

    pub(super) fn check_iommu(&self) -> Finding {
        if let Some(group) = self.iommu_group() {
            let Some(region) = self.direct_region() else {
                return Subject::Iommu.passed(format!("the card is in group {group}"));
            };
            return Subject::Iommu.failed(
                format!(
                    "the BIOS reserves {region} as a direct mapping (an RMRR or a unity map) in the \
                     card's IOMMU group {group}, so the kernel keeps the group from VFIO"
                ),
                "move the card to another slot, update the BIOS, or switch off its option that \
                 shares memory with that slot",
            );
        }
        let address = self.address;
        let detail = match self.group_node() {
            None => format!("{address} is in no IOMMU group, so the IOMMU is off or absent"),
            Some(node) => format!(
                "{address} is in VFIO's no-IOMMU mode ({node}), which cannot map memory for the \
                 card or keep it out of the rest"
            ),
        };
        Subject::Iommu.failed(detail, ENABLE_IOMMU)
    }

    /// An address range that the BIOS wants mapped one to one for the card's group. The kernel
    /// keeps such a group from VFIO (`__iommu_device_set_domain` in Linux's `iommu.c`). A
    /// `direct-relaxable` region is harmless.
    fn direct_region(&self) -> Option<String> {
        // Older kernels left the refusal to the IOMMU's driver, and AMD's made none.
        let is_old = self.host.kernel_release().is_some_and(|it| it < DIRECT_REGIONS_COUNT_FROM);
        if is_old && self.path().join("iommu/amd-iommu").exists() {
            return None;
        }
        let regions = self.attribute("iommu_group/reserved_regions")?;
        let region = regions.lines().find_map(|line| line.strip_suffix(" direct"))?;
        Some(region.replace(' ', " to "))
    }

    fn check_driver(&self) -> Finding {
        if self.is_bound() {
            let lasting = if self.is_persistent() { ", with a persistent binding" } else { "" };
            return Subject::Driver.passed(format!("{VFIO_PCI}{lasting}"));
        }
        let driver = self.driver().unwrap_or_else(|| "no driver".into());
        let detail = format!("{} must be bound to vfio-pci, but has {driver}", self.address);
        Subject::Driver.failed(detail, self.bind_command())
    }
}

impl Host {
    /// The first word after `label` in a table of /proc.
    fn field(&self, file: &str, label: &str) -> Option<String> {
        let table = self.read(file)?;
        let rest = table.lines().find_map(|line| line.strip_prefix(label))?;
        rest.split_whitespace().next().map(str::to_owned)
    }

    fn check_interrupt_remapping(&self) -> Finding {
        let module = self.container_module().unwrap_or(TYPE1);
        let waiver = format!("/sys/module/{module}/parameters/allow_unsafe_interrupts");
        let subject = Subject::InterruptRemapping;
        let interrupts = self.read("proc/interrupts").unwrap_or_default();
        // The kernel puts `IR-` before the name of each controller whose interrupts it remaps.
        if interrupts.split_whitespace().any(|word| word.starts_with("IR-")) {
            subject.passed("on")
        } else if interrupts.is_empty() {
            subject.warning("unknown, as /proc/interrupts cannot be read")
        } else if self.read(&waiver).as_deref() == Some("Y") {
            subject.warning("off, which allow_unsafe_interrupts lets pass")
        } else {
            subject.failed(
                "interrupt remapping is off, and VFIO refuses to work without it",
                format!(
                    "enable it in the BIOS and take intremap=off off the kernel command line, or \
                     trust the card with every interrupt: echo 1 | sudo tee {waiver}"
                ),
            )
        }
    }

    fn check_modules(&self) -> Finding {
        // Only the first missing module is named. Loading vfio-pci brings in whichever module
        // serves this kernel's container, and the type-1 module may not exist.
        match self.missing_modules().first() {
            None => {
                let container = self.container_module().unwrap_or(TYPE1);
                Subject::Modules.passed(format!("{VFIO_PCI} and {container} are loaded"))
            }
            Some(missing) => Subject::Modules.failed(
                format!("the kernel has not loaded {missing}"),
                format!("sudo modprobe -a {missing}"),
            ),
        }
    }

    /// Whether this process is in a user namespace other than the initial one, which maps every
    /// user ID to itself. A kernel without user namespaces has no `uid_map`.
    fn is_in_user_namespace(&self) -> bool {
        let map = self.read("proc/self/uid_map");
        map.is_some_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"]))
    }

    fn check_locked_memory(&self, lasting_remedy: &str) -> Finding {
        let subject = Subject::LockedMemory;
        let capabilities = self.field("proc/self/status", "CapEff:").unwrap_or_default();
        let may_lock =
            u64::from_str_radix(&capabilities, 16).is_ok_and(|set| set & CAP_IPC_LOCK != 0);
        // VFIO counts only the capabilities of the initial user namespace (`capable` in Linux's
        // `vfio_dma_do_map`), so root in a rootless container has the limit like anybody else.
        let is_contained = self.is_in_user_namespace();
        if may_lock && !is_contained {
            return subject.passed("unlimited, by CAP_IPC_LOCK");
        }
        let remedy = if is_contained {
            "raise it outside this user namespace, with prlimit --memlock=unlimited or the \
             container's --ulimit memlock=-1"
                .into()
        } else {
            format!(
                "{lasting_remedy}, or for this shell: sudo prlimit --pid $$ --memlock=unlimited"
            )
        };
        let Some(limit) = self.field("proc/self/limits", "Max locked memory") else {
            return subject.warning("unknown, as /proc/self/limits cannot be read");
        };
        match limit.parse().map(|bytes: u64| bytes >> 10) {
            Ok(kib @ ..PINNED_BY_OPEN) => subject.failed(
                format!(
                    "the locked-memory limit (ulimit -l) is {kib} KiB, and opening a card takes up \
                     to {PINNED_BY_OPEN} KiB"
                ),
                remedy,
            ),
            Ok(kib) => subject.passed(format!("{kib} KiB, for the card and all registered memory")),
            Err(_) => subject.passed(limit),
        }
    }

    fn check_huge_pages(&self) -> Finding {
        let free = self.read("sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages");
        match free.and_then(|count| count.parse().ok()) {
            Some(count @ 1u64..) => Subject::HugePages.passed(format!("{count} of 2 MiB are free")),
            _ => Subject::HugePages
                .warning("none is free, so ordinary pages are used, which cost the IOMMU more")
                .with_remedy("sudo sysctl vm.nr_hugepages=64"),
        }
    }
}

/// The user that a remedy names. It is a number, as an account may have no name, and as somebody
/// else may run the command.
fn this_user() -> u32 {
    let user = rustix::process::geteuid();
    let behind_sudo = env::var("SUDO_UID").ok().filter(|_| user.is_root());
    behind_sudo.and_then(|id| id.parse().ok()).unwrap_or(user.as_raw())
}

//! What keeps a card from being opened.

use std::io::ErrorKind;

use super::{Card, Finding, Host, Subject, VFIO_PCI, Verdict};
use crate::error::{Error, Result};

/// The most that opening a card pins with the default options, in KiB.
const PINNED_BY_OPEN: u64 = 32 << 10;
const CAP_IPC_LOCK: u64 = 1 << 14;
const ENABLE_IOMMU: &str = "enable VT-d or AMD-Vi in the BIOS, add intel_iommu=on to the kernel \
                            command line on an Intel machine, and reboot";

impl Card {
    /// Checks all that opening the card needs of the host and of this process, in the order in
    /// which to mend it. It does not touch the card, so one that is in use is not disturbed.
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
        findings.extend([host.check_locked_memory(), host.check_huge_pages()]);
        findings
    }

    /// What must hold before VFIO is asked for the card.
    pub(crate) fn require_bound(&self) -> Result<()> {
        self.model()?;
        self.check_iommu().into_result()?;
        self.check_driver().into_result()
    }

    /// The cause behind an error in opening the card, or else that error.
    pub(crate) fn explain(&self, error: Error) -> Error {
        let suspects = match &error {
            Error::Pin { cause, .. } if cause.kind() == ErrorKind::OutOfMemory => {
                vec![self.host.check_locked_memory()]
            }
            Error::Busy { .. } if self.sharing().is_some() => Vec::from_iter(self.check_use()),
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

    pub(super) fn bind_command(&self) -> String {
        format!("sudo mthca bind {} --user $USER", self.address)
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
            return Subject::Iommu.passed(format!("the card is in group {group}"));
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

    fn check_driver(&self) -> Finding {
        if self.is_bound() {
            return Subject::Driver.passed(VFIO_PCI);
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
        const WAIVER: &str = "/sys/module/vfio_iommu_type1/parameters/allow_unsafe_interrupts";
        let subject = Subject::InterruptRemapping;
        let interrupts = self.read("proc/interrupts").unwrap_or_default();
        // The kernel puts this before the name of each controller whose interrupts it remaps.
        if interrupts.split_whitespace().any(|word| word.starts_with("IR-")) {
            subject.passed("on")
        } else if interrupts.is_empty() {
            subject.warning("unknown, as /proc/interrupts cannot be read")
        } else if self.read(WAIVER).as_deref() == Some("Y") {
            subject.warning("off, which allow_unsafe_interrupts lets pass")
        } else {
            subject.failed(
                "interrupt remapping is off, and VFIO refuses to work without it",
                format!(
                    "enable it in the BIOS and take intremap=off off the kernel command line, or \
                     trust the card with every interrupt: echo 1 | sudo tee {WAIVER}"
                ),
            )
        }
    }

    fn check_modules(&self) -> Finding {
        match &self.missing_modules()[..] {
            [] => Subject::Modules.passed("vfio-pci and vfio_iommu_type1 are loaded"),
            missing => Subject::Modules.failed(
                format!("the kernel has not loaded {}", missing.join(" or ")),
                format!("sudo modprobe -a {}", missing.join(" ")),
            ),
        }
    }

    fn check_locked_memory(&self) -> Finding {
        let subject = Subject::LockedMemory;
        let capabilities = self.field("proc/self/status", "CapEff:").unwrap_or_default();
        if u64::from_str_radix(&capabilities, 16).is_ok_and(|set| set & CAP_IPC_LOCK != 0) {
            return subject.passed("unlimited, by CAP_IPC_LOCK");
        }
        let Some(limit) = self.field("proc/self/limits", "Max locked memory") else {
            return subject.warning("unknown, as /proc/self/limits cannot be read");
        };
        match limit.parse().map(|bytes: u64| bytes >> 10) {
            Ok(kib @ ..PINNED_BY_OPEN) => subject.failed(
                format!(
                    "the locked-memory limit (ulimit -l) is {kib} KiB, and opening a card takes up \
                     to {PINNED_BY_OPEN} KiB"
                ),
                "sudo prlimit --pid $$ --memlock=unlimited",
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

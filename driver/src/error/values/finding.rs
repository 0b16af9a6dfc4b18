//! The outcome of one check of the host.

use std::fmt;

use crate::error::{Error, Result};

/// What a check of the host found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Finding {
    /// What was checked.
    pub subject: Subject,
    /// Whether the check passed.
    pub verdict: Verdict,
    /// What was seen, with its names and figures.
    pub detail: String,
    /// The command or setting that mends the fault.
    pub remedy: Option<String>,
}

/// What a check looks at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Subject {
    /// Whether the card runs its firmware, or is in flash-recovery mode.
    Card,
    /// Whether an IOMMU confines the card.
    Iommu,
    /// Whether the IOMMU remaps interrupts, as VFIO demands.
    InterruptRemapping,
    /// VFIO's kernel modules.
    Modules,
    /// Whether vfio-pci holds the card.
    Driver,
    /// The other members of the card's IOMMU group.
    Group,
    /// This process's access to `/dev/vfio`.
    Permissions,
    /// Whether a process has the card open.
    InUse,
    /// This process's limit on locked memory.
    LockedMemory,
    /// Whether huge pages are free.
    HugePages,
}

/// How a check came out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Verdict {
    /// All is well.
    Passed,
    /// The card can be opened, but something could be better.
    Warning,
    /// The fault keeps the card from being opened.
    Failed,
}

impl Subject {
    pub(crate) fn passed(self, detail: impl Into<String>) -> Finding {
        Finding { subject: self, verdict: Verdict::Passed, detail: detail.into(), remedy: None }
    }

    pub(crate) fn warning(self, detail: impl Into<String>) -> Finding {
        Finding { verdict: Verdict::Warning, ..self.passed(detail) }
    }

    pub(crate) fn failed(self, detail: impl Into<String>, remedy: impl Into<String>) -> Finding {
        Finding { verdict: Verdict::Failed, ..self.passed(detail).with_remedy(remedy) }
    }
}

impl Finding {
    pub(crate) fn with_remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }

    pub(crate) fn into_result(self) -> Result<()> {
        if self.verdict == Verdict::Failed { Err(self.into_error()) } else { Ok(()) }
    }

    pub(crate) fn into_error(self) -> Error {
        Error::Setup(Box::new(self))
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.detail)?;
        self.remedy.iter().try_for_each(|remedy| write!(f, "; to mend it: {remedy}"))
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Card => "card",
            Self::Iommu => "IOMMU",
            Self::InterruptRemapping => "interrupt remapping",
            Self::Modules => "modules",
            Self::Driver => "driver",
            Self::Group => "IOMMU group",
            Self::Permissions => "permissions",
            Self::InUse => "in use",
            Self::LockedMemory => "locked memory",
            Self::HugePages => "huge pages",
        })
    }
}

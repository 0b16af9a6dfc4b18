//! The cards that can be simulated, and the figures in which they differ.
//!
//! The default firmware versions are those of `mthca_hca_table` in Linux's `mthca_main.c`.
//! `mthca_abi::card::pci` gives the sources of the device IDs.

use std::fmt;
use std::str::FromStr;

use mthca_abi::card::pci;

use crate::reading::{Reading, Readings};

/// A kind of card.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Model {
    /// The MT25204 (InfiniHost III Lx): one port, no memory of its own.
    Sinai,
    /// The MT25208 (InfiniHost III Ex) in native mode: two ports, no memory of its own.
    Arbel,
    /// The MT23108 (InfiniHost): PCI-X, two ports, context tables in its own memory.
    Tavor,
    /// The MT25208 in the mode in which it behaves as an MT23108 on PCI Express.
    ArbelCompat,
}

/// A card's model, and the options that the card was built with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CardSpec {
    pub model: Model,
    /// The firmware's major, minor and subminor version.
    pub firmware: [u16; 3],
    /// The card's DDR is hidden from the host, so the card has no BAR 4.
    pub hidden_memory: bool,
    pub recovery_mode: bool,
    pub readings: Readings,
}

impl CardSpec {
    /// A card with the latest firmware, and no options.
    pub fn of(model: Model) -> Self {
        Self {
            model,
            firmware: model.info().firmware,
            hidden_memory: false,
            recovery_mode: false,
            readings: Readings::default(),
        }
    }

    /// Whether the card is of the Tavor generation, which keeps its contexts in its own DDR. The
    /// others are mem-free.
    pub fn is_tavor(&self) -> bool {
        matches!(self.model, Model::Tavor | Model::ArbelCompat)
    }

    /// Whether the card behaves as `reading` says, in place of the default.
    pub fn takes(&self, reading: Reading) -> bool {
        self.readings.contains(reading)
    }

    pub fn model_info(&self) -> &'static ModelInfo {
        self.model.info()
    }

    pub fn has_srqs(&self) -> bool {
        self.model != Model::Tavor || self.firmware >= [3, 1, 0]
    }

    /// Whether QUERY_DEV_LIM says which static rates work. Linux's `mthca_dev_lim` shows that old
    /// firmware does not, but not in which version that changed. The simulator assumes the model's
    /// default version.
    pub fn reports_static_rates(&self) -> bool {
        self.firmware >= self.model_info().firmware
    }

    /// The static rates that work, with bit `n` for code `n`. For old firmware they are the rates
    /// that Linux's `mthca_dev_lim` assumes.
    pub fn static_rates(&self) -> u16 {
        if self.reports_static_rates() || self.model == Model::Sinai { 0xf } else { 0b11 }
    }

    /// Whether the card is mem-free and yet has locally attached memory (LAM).
    pub fn has_lam(&self) -> bool {
        self.model == Model::Arbel && self.takes(Reading::FittedMemory)
    }

    /// Whether the error CQE of a receive in a ring's last slot gives the ring's base address minus
    /// 1. Linux's `mthca_poll_one` works around this firmware bug.
    pub fn misreports_last_receive(&self) -> bool {
        matches!(
            (self.model, self.firmware),
            (Model::Sinai, [1, 0, 800]) | (Model::Arbel, [5, 1, 400])
        )
    }
}

/// What is fixed for all cards of one model.
pub(crate) struct ModelInfo {
    pub name: &'static str,
    pub device_id: u16,
    /// The PCI device ID in flash recovery mode.
    pub recovery_device_id: u16,
    pub revision: u8,
    pub ports: u8,
    /// The number of virtual lanes for data, which leaves out VL15.
    pub data_vls: u8,
    /// Whether the PCI Express capability offers extended tags.
    pub extended_tags: bool,
    /// The firmware's major, minor and subminor version.
    pub firmware: [u16; 3],
    pub board_id: &'static str,
    /// The NodeDescription attribute.
    pub description: &'static str,
}

impl Model {
    /// Every model.
    pub const ALL: &[Model] = &[Model::Sinai, Model::Arbel, Model::Tavor, Model::ArbelCompat];

    pub(crate) const fn info(self) -> &'static ModelInfo {
        match self {
            Self::Sinai => &ModelInfo {
                name: "sinai",
                device_id: pci::DEVICE_SINAI,
                recovery_device_id: 0x6275,
                revision: 0xa0,
                ports: 1,
                data_vls: 4,
                extended_tags: true,
                firmware: [1, 2, 0],
                board_id: "MT_03F0110001",
                description: "MT25204 InfiniHost III Lx (simulated)",
            },
            Self::Arbel => &ModelInfo {
                name: "arbel",
                device_id: pci::DEVICE_ARBEL,
                recovery_device_id: 0x6279,
                revision: 0x20,
                ports: 2,
                data_vls: 8,
                extended_tags: false,
                firmware: [5, 3, 0],
                board_id: "MT_0370130002",
                description: "MT25218 InfiniHost III Ex (simulated)",
            },
            Self::Tavor => &ModelInfo {
                name: "tavor",
                device_id: pci::DEVICE_TAVOR,
                recovery_device_id: 0x5a45,
                revision: 0xa1,
                ports: 2,
                data_vls: 8,
                extended_tags: false,
                firmware: [3, 5, 0],
                board_id: "MT_0030000001",
                description: "MT23108 InfiniHost (simulated)",
            },
            Self::ArbelCompat => &ModelInfo {
                name: "arbel-compat",
                device_id: pci::DEVICE_ARBEL_COMPAT,
                recovery_device_id: 0x6279,
                revision: 0xa0,
                ports: 2,
                data_vls: 8,
                extended_tags: false,
                firmware: [4, 8, 200],
                board_id: "MT_00B0010001",
                description: "MT25208 InfiniHost III Ex, Tavor mode (simulated)",
            },
        }
    }
}

impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.info().name)
    }
}

/// A name that is not a [`Model`]'s.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("unknown card model `{0}`; the models are {names}", names = names())]
pub struct UnknownModel(String);

fn names() -> String {
    Model::ALL.iter().map(Model::to_string).collect::<Vec<_>>().join(", ")
}

impl FromStr for Model {
    type Err = UnknownModel;

    fn from_str(name: &str) -> Result<Self, UnknownModel> {
        let model = Self::ALL.iter().find(|model| model.info().name == name);
        model.copied().ok_or_else(|| UnknownModel(name.to_owned()))
    }
}

//! The cards that can be simulated, and the figures in which they differ.

use std::fmt;
use std::str::FromStr;

use mthca_abi::card::pci;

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

/// A model, and how this card of it was set up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Spec {
    pub model: Model,
    /// Major, minor and subminor.
    pub firmware: [u16; 3],
    pub hidden_memory: bool,
    pub recovery_mode: bool,
}

impl Spec {
    /// Whether it is of the generation that keeps its contexts in its own memory.
    pub fn is_tavor(&self) -> bool {
        matches!(self.model, Model::Tavor | Model::ArbelCompat)
    }

    pub fn figures(&self) -> &'static Figures {
        self.model.figures()
    }

    pub fn has_srqs(&self) -> bool {
        self.model != Model::Tavor || self.firmware >= [3, 1, 0]
    }

    /// Whether a failed receive in a ring's last slot is reported one below the ring's base.
    pub fn misreports_last_receive(&self) -> bool {
        matches!(
            (self.model, self.firmware),
            (Model::Sinai, [1, 0, 800]) | (Model::Arbel, [5, 1, 400])
        )
    }
}

pub(crate) struct Figures {
    pub name: &'static str,
    pub device_id: u16,
    pub recovery_device_id: u16,
    pub revision: u8,
    pub ports: u8,
    pub data_lanes: u8,
    pub extended_tags: bool,
    /// Major, minor and subminor.
    pub firmware: [u16; 3],
    pub board_id: &'static str,
    pub description: &'static str,
}

impl Model {
    /// Every model.
    pub const ALL: &[Model] = &[Model::Sinai, Model::Arbel, Model::Tavor, Model::ArbelCompat];

    pub(crate) const fn figures(self) -> &'static Figures {
        match self {
            Self::Sinai => &Figures {
                name: "sinai",
                device_id: pci::DEVICE_SINAI,
                recovery_device_id: 0x6275,
                revision: 0xa0,
                ports: 1,
                data_lanes: 4,
                extended_tags: true,
                firmware: [1, 2, 0],
                board_id: "MT_03F0110001",
                description: "MT25204 InfiniHost III Lx (simulated)",
            },
            Self::Arbel => &Figures {
                name: "arbel",
                device_id: pci::DEVICE_ARBEL,
                recovery_device_id: 0x6279,
                revision: 0x20,
                ports: 2,
                data_lanes: 8,
                extended_tags: false,
                firmware: [5, 3, 0],
                board_id: "MT_0370130002",
                description: "MT25218 InfiniHost III Ex (simulated)",
            },
            Self::Tavor => &Figures {
                name: "tavor",
                device_id: pci::DEVICE_TAVOR,
                recovery_device_id: 0x5a45,
                revision: 0xa1,
                ports: 2,
                data_lanes: 8,
                extended_tags: false,
                firmware: [3, 5, 0],
                board_id: "MT_0030000001",
                description: "MT23108 InfiniHost (simulated)",
            },
            Self::ArbelCompat => &Figures {
                name: "arbel-compat",
                device_id: pci::DEVICE_ARBEL_COMPAT,
                recovery_device_id: 0x6279,
                revision: 0xa0,
                ports: 2,
                data_lanes: 8,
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
        f.pad(self.figures().name)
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
        let model = Self::ALL.iter().find(|model| model.figures().name == name);
        model.copied().ok_or_else(|| UnknownModel(name.to_owned()))
    }
}

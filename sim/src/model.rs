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
}

pub(crate) struct Figures {
    pub name: &'static str,
    pub device_id: u16,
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
    pub const ALL: &[Model] = &[Model::Sinai, Model::Arbel];

    pub(crate) const fn figures(self) -> &'static Figures {
        match self {
            Self::Sinai => &Figures {
                name: "sinai",
                device_id: pci::DEVICE_SINAI,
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
                revision: 0x20,
                ports: 2,
                data_lanes: 8,
                extended_tags: false,
                firmware: [5, 3, 0],
                board_id: "MT_0370130002",
                description: "MT25218 InfiniHost III Ex (simulated)",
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

//! Simulated Mellanox InfiniHost InfiniBand cards.
//!
//! A card is modelled at its PCI boundary: configuration space, BARs, DMA through an IOMMU and
//! interrupts on one side, real InfiniBand packets on the other. The simulator has two jobs: to
//! accept whatever the drivers of Linux, iPXE and illumos do, and to report as a [`Violation`]
//! whatever a real card would reject or mishandle.
//!
//! ```
//! use mthca_sim::{Fabric, Model, Usage};
//!
//! let fabric = Fabric::builder().card(Model::Sinai).card(Model::Tavor).stepped().build()?;
//! let card = fabric.card(0).unwrap();
//! // Give `card` to `mthca::OpenOptions::open_simulated`, run a test, and drop the device. Then:
//! assert_eq!(card.usage(), Usage::default());
//! assert!(fabric.violations().is_empty());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Tests can make things go wrong with [`Fabric::disturb_packets`], [`Fabric::set_cable`] and
//! [`Card::plan_fault`]. In a [stepped](FabricBuilder::stepped) fabric, the seed replays them.
//!
//! Where no source says what a card does, the simulator has a default, and a [`Reading`] selects
//! another plausible behaviour.
//!
//! All four cards are modelled, with everything that Linux's driver uses and with memory windows.
//! Asking for anything else, such as a raw queue pair, is reported as [`Rule::NotModelled`].
//!
//! Items that this documentation hides serve the driver and its tests. Any release may change them.

#![warn(clippy::missing_errors_doc)]

#[macro_use]
mod log;
#[macro_use]
mod violation;

mod background;
mod chip;
mod dma;
mod fabric;
mod guarded;
mod management;
mod model;
mod packet;
mod reading;
#[cfg(feature = "vfio-user")]
mod server;
mod socket;
mod switch;

pub use chip::faults::CardFault;
#[doc(hidden)]
pub use fabric::{
    Busy, Function, PlugError, ProcessViolation, RegionError, SwitchOptions, SwitchServer,
};
pub use fabric::{
    CableError, Card, Fabric, FabricBuilder, Fate, PacketFaults, Transactions, Usage,
};
pub use model::{Model, UnknownModel};
pub use mthca_abi::card::command::{Opcode, Status};
pub use reading::{Reading, UnknownReading};
#[cfg(feature = "vfio-user")]
pub use server::Server;
pub use violation::{Rule, Violation};

//! Simulated Mellanox InfiniHost InfiniBand cards.
//!
//! A card is modelled at its PCI boundary: configuration space, BARs, DMA through an IOMMU and
//! interrupts on one side, real InfiniBand packets on the other. It has two jobs: to accept
//! whatever Linux's driver does, and to report as a [`Violation`] whatever silicon would punish.
//!
//! ```
//! use mthca_sim::{Fabric, Model, Rule};
//!
//! let fabric = Fabric::builder().card(Model::Sinai).stepped().build()?;
//! let function = fabric.card(0).unwrap().attach()?;
//!
//! let mut device_id = [0; 2];
//! function.config_read(2, &mut device_id);
//! assert_eq!(u16::from_le_bytes(device_id), 0x6274);
//!
//! // The command register takes whole dwords only.
//! function.bar_write(0, 0x80680, &[0]);
//! assert_eq!(fabric.violations()[0].rule(), Rule::AccessWidth);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! Tests can make things go wrong with [`Fabric::disturb_packets`], [`Fabric::set_cable`] and
//! [`Card::plan_fault`]. In a [stepped](FabricBuilder::stepped) fabric, the seed replays them.
//!
//! All four cards are modelled, with everything that Linux's driver uses and with memory windows.
//! Asking for anything else, such as a raw queue pair, is reported as [`Rule::NotModelled`].

#[macro_use]
mod violation;

mod chip;
mod dma;
mod fabric;
mod management;
mod model;
mod packet;
#[cfg(feature = "vfio-user")]
mod server;
mod switch;

pub use chip::faults::CardFault;
pub use fabric::{
    Busy, CableError, Card, Fabric, FabricBuilder, Fate, Function, PacketFaults, RegionError,
    Transactions, Usage,
};
pub use model::{Model, UnknownModel};
pub use mthca_abi::card::command::{Opcode, Status};
#[cfg(feature = "vfio-user")]
pub use server::Server;
pub use violation::{Rule, Violation};

//! The simulator at register level, driven by a small host that can be made to misbehave.

mod cables;
mod events;
mod host;
mod noise;
mod platform;
mod queues;
mod ram;
#[cfg(feature = "vfio-user")]
mod server;
mod tavor;
mod transport;
mod verbs;
mod violations;

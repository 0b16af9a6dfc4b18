//! The general services interface (GSI): QP1, and the management protocols that run on it.
//!
//! [`gsi`] owns a port's QP1 and hands each MAD that arrives to its protocol. The protocols are the
//! connection manager ([`cm`]), path queries to the subnet administrator ([`sa`]) and [`multicast`]
//! joins. [`arp`] has a UD queue pair of its own, but is driven with them.
//!
//! Each protocol is a state machine that never blocks. Its functions take whichever of these three
//! parameters they need:
//!
//! | Parameter | Type | For |
//! |---|---|---|
//! | `port` | [`PortCache`](port_cache::PortCache) | Reading the port's LID, GID and P_Keys, and reaching the card |
//! | `timers` | [`Timers`](timers::Timers) | Reading the time, and asking to be run again |
//! | `mads` | [`MadAgent`](mad_agent::MadAgent) | Sending MADs, receiving responses, and counting both |

pub mod arp;
mod arp_capture;
pub mod cm;
pub mod gsi;
pub mod gsi_handle;
pub mod mad_agent;
pub mod management_info;
pub mod multicast;
pub mod oneshot;
pub mod port_cache;
pub mod query;
pub mod sa;
pub mod status;
pub mod timers;
mod two_way_map;

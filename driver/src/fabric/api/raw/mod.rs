//! The connection manager for queue pairs that the caller moves itself, as Linux's is for librdmacm.
//! This is for mthca-compat alone, and any release may change it.

#![allow(clippy::missing_errors_doc, reason = "the one caller turns each error into an event")]

mod connection;
mod datagram;

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use mthca_abi::wire::sa::PathRec;

pub use self::connection::{CmId, Offer, Progress, Terms};
pub use self::datagram::{Lookup, LookupListener, Membership, look_up};
use crate::error::{Address, Result};
use crate::fabric::qp1::gsi_handle::GsiHandle;
use crate::hca::AhAttrs;
pub use crate::platform::background::spawn;
use crate::verbs::{Path, Port};

/// Finds the port that has an IP address, and the path to it.
pub fn resolve(port: &Port, address: Ipv4Addr, timeout: Duration) -> Result<PathRec> {
    let mut resolver = port.resolver(Address::Ip(SocketAddrV4::new(address, 0)), 0);
    Ok(port.resolve_route(&mut resolver, timeout)?.record)
}

/// The fields of a path from `port`.
pub fn path_attrs(port: &Port, path: &Path) -> Result<AhAttrs> {
    path.ah_attrs(port, &port.info()?)
}

/// The index of the port's partition in its P_Key table.
pub fn pkey_index(port: &Port) -> Result<u16> {
    port.partitions()?.port_pkey_index()
}

/// Whether a peer has yet to confirm that its connection has ended.
pub fn has_unanswered_dreqs(port: &Port) -> bool {
    GsiHandle::of(port).with(|gsi| gsi.cm.unanswered_dreqs() > 0)
        && port.context.hca.check_health().is_ok()
}

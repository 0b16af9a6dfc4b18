//! Ports.

use std::fmt;
use std::net::Ipv6Addr;
use std::sync::Arc;
use std::time::Duration;

use mthca_abi::wire::mad;

use super::Context;
use crate::error::{Error, Result};
use crate::platform::Deadline;

const STATE_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// One of a card's InfiniBand ports.
#[derive(Clone)]
pub struct Port {
    number: u8,
    pub(super) context: Arc<Context>,
}

/// A port's state and addresses at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortInfo {
    /// How far the link has come.
    pub state: PortState,
    /// Its local identifier, or 0 until a subnet manager gives it one.
    pub lid: u16,
    /// It answers to 2^`lmc` LIDs from that one on.
    pub lmc: u8,
    /// The LID of its subnet manager.
    pub sm_lid: u16,
    /// Its globally unique identifier.
    pub guid: u64,
    /// Its first GID: the subnet's prefix and the GUID.
    pub gid: Ipv6Addr,
    /// The largest packet payload on the link.
    pub mtu: Mtu,
    /// The largest that the port could do.
    pub max_mtu: Mtu,
    /// The link's lanes: 1, 4, 8 or 12.
    pub lanes: u8,
    /// The signalling rate of all lanes together, in Mb/s.
    pub rate_mbps: u32,
}

/// How far a port's link has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PortState {
    /// There is no link.
    Down,
    /// There is a link, and it waits for a subnet manager.
    Init,
    /// A subnet manager is about to activate it.
    Armed,
    /// It carries data.
    Active,
}

/// The largest payload of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Mtu {
    Bytes256 = 1,
    Bytes512 = 2,
    Bytes1024 = 3,
    Bytes2048 = 4,
}

impl Port {
    pub(crate) fn new(context: &Arc<Context>, number: u8) -> Result<Self> {
        let ports = context.hca.limits.ports;
        if !(1..=ports).contains(&number) {
            return Err(Error::NoSuchPort { port: number, ports });
        }
        Ok(Self { number, context: Arc::clone(context) })
    }

    /// Counted from 1.
    pub fn number(&self) -> u8 {
        self.number
    }

    /// Asks the card for the port's state.
    ///
    /// # Errors
    /// If firmware fails to answer.
    pub fn info(&self) -> Result<PortInfo> {
        let info = self.context.hca.port_info(self.number)?;
        let guid = self.context.hca.node_info(self.number)?.port_guid.get();
        let lanes = match info.width_active {
            2 => 4,
            4 => 8,
            8 => 12,
            _ => 1,
        };
        Ok(PortInfo {
            state: match info.link.state() {
                mad::PortState::Init => PortState::Init,
                mad::PortState::Armed => PortState::Armed,
                mad::PortState::Active => PortState::Active,
                _ => PortState::Down,
            },
            lid: info.lid.get(),
            lmc: info.link.lmc(),
            sm_lid: info.sm_lid.get(),
            guid,
            gid: (u128::from(info.gid_prefix.get()) << 64 | u128::from(guid)).into(),
            mtu: Mtu::from_code(info.lanes.neighbor_mtu()),
            max_mtu: Mtu::from_code(info.operation.mtu_cap()),
            lanes,
            rate_mbps: 2500 * u32::from(lanes) * u32::from(info.link.speed_active()),
        })
    }

    /// Waits until a subnet manager has made the port active.
    ///
    /// # Errors
    /// [`Error::LinkDown`] or [`Error::NoSubnetManager`] after `timeout`.
    pub fn wait_active(&self, timeout: Duration) -> Result<PortInfo> {
        let platform = self.context.hca.platform();
        let deadline = Deadline::after(platform, timeout);
        let (port, waited) = (self.number, timeout);
        loop {
            let info = self.info()?;
            match (info.state, deadline.remaining()) {
                (PortState::Active, _) => return Ok(info),
                (_, Some(left)) => platform.wait(&[], left.min(STATE_POLL_INTERVAL)),
                (PortState::Down, None) => return Err(Error::LinkDown { port, waited }),
                (_, None) => return Err(Error::NoSubnetManager { port, waited }),
            }
        }
    }
}

impl Mtu {
    /// Its size in bytes.
    pub fn bytes(self) -> u32 {
        128 << self as u32
    }

    /// The one of exactly this size.
    pub fn from_bytes(bytes: u32) -> Option<Self> {
        (1..=4).map(Self::from_code).find(|mtu| mtu.bytes() == bytes)
    }

    fn from_code(code: u8) -> Self {
        match code {
            ..=1 => Self::Bytes256,
            2 => Self::Bytes512,
            3 => Self::Bytes1024,
            4.. => Self::Bytes2048,
        }
    }
}

/// In capitals, as other InfiniBand tools print it.
impl fmt::Display for PortState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Down => "DOWN",
            Self::Init => "INIT",
            Self::Armed => "ARMED",
            Self::Active => "ACTIVE",
        })
    }
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Port").field(&self.number).finish()
    }
}

//! Ports.

use std::fmt;
use std::net::Ipv6Addr;
use std::sync::Arc;

use mthca_abi::wire::mad;

use super::Context;
use crate::error::{Error, Result};

/// One of a card's InfiniBand ports.
#[derive(Clone)]
pub struct Port {
    number: u8,
    pub(crate) context: Arc<Context>,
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

/// What a port has counted. The card's counters have 4 to 32 bits, and each stops at its maximum
/// until a performance manager clears it. They are given here with `perfquery`'s names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortCounters {
    /// `PortXmitData`, in bytes.
    pub sent_bytes: u64,
    /// `PortRcvData`, in bytes.
    pub received_bytes: u64,
    /// `PortXmitPkts`.
    pub sent_packets: u64,
    /// `PortRcvPkts`.
    pub received_packets: u64,
    /// `SymbolErrorCounter`.
    pub symbol_errors: u64,
    /// `LinkErrorRecoveryCounter`.
    pub link_recoveries: u64,
    /// `LinkDownedCounter`.
    pub link_downs: u64,
    /// `PortRcvErrors`.
    pub receive_errors: u64,
    /// `PortRcvRemotePhysicalErrors`.
    pub remote_physical_errors: u64,
    /// `PortXmitDiscards`.
    pub send_discards: u64,
    /// `PortXmitConstraintErrors`.
    pub send_constraint_errors: u64,
    /// `PortRcvConstraintErrors`.
    pub receive_constraint_errors: u64,
    /// `LocalLinkIntegrityErrors`.
    pub link_integrity_errors: u64,
    /// `ExcessiveBufferOverrunErrors`.
    pub buffer_overruns: u64,
    /// `VL15Dropped`.
    pub management_drops: u64,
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

/// The largest payload of a packet. A cast gives InfiniBand's code, as `ibv_mtu` has it, and
/// [`bytes`](Self::bytes) the size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Mtu {
    /// 256 bytes.
    Bytes256 = 1,
    /// 512 bytes.
    Bytes512 = 2,
    /// 1024 bytes.
    Bytes1024 = 3,
    /// 2048 bytes.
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
    /// Only the [common ones](crate::Error#common-errors).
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
            gid: gid(info.gid_prefix.get(), guid),
            mtu: Mtu::from_code(info.lanes.neighbor_mtu()),
            max_mtu: Mtu::from_code(info.operation.mtu_cap()),
            lanes,
            rate_mbps: 2500 * u32::from(lanes) * u32::from(info.link.speed_active()),
        })
    }

    /// Its GID table, with `None` for the entries that no subnet manager has set.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(_pd, port, _cq);
    /// assert_eq!(port.gids()?[0], Some(port.info()?.gid));
    /// assert_eq!(port.pkeys()?[0], 0xffff);
    /// assert_eq!(port.counters()?.symbol_errors, 0);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// Only the [common ones](crate::Error#common-errors).
    pub fn gids(&self) -> Result<Vec<Option<Ipv6Addr>>> {
        let prefix = self.context.hca.port_info(self.number)?.gid_prefix.get();
        let guids = self.table(mad::Attribute::GuidInfo, self.context.hca.limits.gids)?;
        let gid = |guid: [u8; 8]| (guid != [0; 8]).then(|| gid(prefix, u64::from_be_bytes(guid)));
        Ok(guids.into_iter().map(gid).collect())
    }

    /// Its P_Key table. An entry whose low 15 bits are 0 is unused.
    ///
    /// # Errors
    /// Only the [common ones](crate::Error#common-errors).
    pub fn pkeys(&self) -> Result<Vec<u16>> {
        let pkeys = self.table(mad::Attribute::PkeyTable, self.context.hca.limits.pkeys)?;
        Ok(pkeys.into_iter().map(u16::from_be_bytes).collect())
    }

    /// Its traffic and errors so far.
    ///
    /// # Errors
    /// Only the [common ones](crate::Error#common-errors).
    pub fn counters(&self) -> Result<PortCounters> {
        let card = self.context.hca.port_counters(self.number)?;
        Ok(PortCounters {
            sent_bytes: 4 * u64::from(card.sent_dwords.get()),
            received_bytes: 4 * u64::from(card.received_dwords.get()),
            sent_packets: card.sent_packets.get().into(),
            received_packets: card.received_packets.get().into(),
            symbol_errors: card.symbol_errors.get().into(),
            link_recoveries: card.link_recoveries.into(),
            link_downs: card.link_downs.into(),
            receive_errors: card.receive_errors.get().into(),
            remote_physical_errors: card.remote_physical_errors.get().into(),
            send_discards: card.send_discards.get().into(),
            send_constraint_errors: card.send_constraint_errors.into(),
            receive_constraint_errors: card.receive_constraint_errors.into(),
            link_integrity_errors: (card.integrity_and_overruns >> 4).into(),
            buffer_overruns: (card.integrity_and_overruns & 0xf).into(),
            management_drops: card.management_drops.get().into(),
        })
    }

    fn table<const N: usize>(&self, attribute: mad::Attribute, len: u16) -> Result<Vec<[u8; N]>> {
        let (mut entries, len) = (Vec::new(), usize::from(len));
        for block in 0..(len * N).div_ceil(64) {
            let bytes = self.context.hca.attribute(self.number, attribute, block as u32)?;
            entries.extend(bytes.as_chunks().0);
        }
        entries.truncate(len);
        Ok(entries)
    }
}

fn gid(prefix: u64, guid: u64) -> Ipv6Addr {
    (u128::from(prefix) << 64 | u128::from(guid)).into()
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

    pub(crate) fn from_code(code: u8) -> Self {
        match code {
            ..=1 => Self::Bytes256,
            2 => Self::Bytes512,
            3 => Self::Bytes1024,
            4.. => Self::Bytes2048,
        }
    }
}

impl fmt::Display for Mtu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bytes().fmt(f)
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

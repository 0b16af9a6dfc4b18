//! A card's ports: their state, addresses, tables and counters.
//!
//! Each query asks the card's firmware for a management attribute, as Linux's `mthca_query_port`,
//! `mthca_query_gid` and `mthca_query_pkey` do (`mthca_provider.c`).

use std::fmt;
use std::net::Ipv6Addr;
use std::sync::Arc;

use mthca_abi::wire::mad;

use super::Context;
use crate::error::{Error, Result};

/// The state of an active port whose link is recovering from an error (`IB_PORT_ACTIVE_DEFER` in
/// Linux's `ib_verbs.h`). No event reports the return to Active, so this state must not count as
/// down.
const ACTIVE_DEFER: mad::PortState = mad::PortState(5);

/// One of a card's InfiniBand ports.
#[derive(Clone)]
pub struct Port {
    number: u8,
    pub(crate) context: Arc<Context>,
}

/// A port's state and addresses at one moment.
#[doc(alias = "ibv_port_attr")]
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortInfo {
    /// The port's logical state.
    pub state: PortState,
    /// The port's base local identifier (LID), or 0 until a subnet manager assigns one.
    pub lid: u16,
    /// The LID mask control (LMC): the port answers to 2^`lmc` LIDs, starting at `lid`.
    pub lmc: u8,
    /// The LID of the port's subnet manager.
    pub sm_lid: u16,
    /// The port's globally unique identifier (GUID).
    pub guid: u64,
    /// The port's first global identifier (GID): the subnet prefix followed by the GUID.
    pub gid: Ipv6Addr,
    /// The active MTU: the largest packet payload on the link.
    #[doc(alias = "active_mtu")]
    pub mtu: Mtu,
    /// The largest MTU that the port supports.
    pub max_mtu: Mtu,
    /// The link's width in lanes: 1, 4, 8 or 12.
    #[doc(alias = "active_width")]
    pub lanes: u8,
    /// The signalling rate of all lanes together, in Mb/s.
    #[doc(alias = "active_speed")]
    pub rate_mbps: u32,
}

/// A port's traffic and error counts since its card was opened. See [`Port::counters`]. Each field
/// is documented with the name that `perfquery` prints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "status-socket", derive(serde::Serialize, serde::Deserialize))]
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

/// A port's logical state, which says how far its link has come towards carrying data.
#[doc(alias = "ibv_port_state")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "status-socket", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "status-socket", serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum PortState {
    /// There is no link.
    #[doc(alias = "IBV_PORT_DOWN")]
    Down,
    /// The link is up, and the port waits for a subnet manager to configure it.
    #[doc(alias = "IBV_PORT_INIT")]
    Init,
    /// A subnet manager has configured the port, and is about to activate it.
    #[doc(alias = "IBV_PORT_ARMED")]
    Armed,
    /// The port carries data.
    #[doc(alias = "IBV_PORT_ACTIVE")]
    Active,
}

/// A maximum transfer unit (MTU): the largest payload of a packet. A cast to an integer gives
/// InfiniBand's code, as in `ibv_mtu`, and [`bytes`](Self::bytes) gives the size.
#[doc(alias = "ibv_mtu")]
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

    /// The port's number on its card, counted from 1.
    #[doc(alias = "port_num")]
    pub fn number(&self) -> u8 {
        self.number
    }

    /// Asks the card for the port's state.
    ///
    /// # Errors
    /// Only the [common errors](crate::Error#common-errors).
    #[doc(alias = "ibv_query_port")]
    pub fn info(&self) -> Result<PortInfo> {
        let info = self.context.hca.port_info(self.number)?;
        let guid = self.context.hca.node_info(self.number)?.port_guid.get();
        // LinkWidthActive has one bit for each width (`ib_port_width` in Linux's `ib_verbs.h`).
        let lanes = match info.link_width_active {
            2 => 4,
            4 => 8,
            8 => 12,
            _ => 1,
        };
        Ok(PortInfo {
            state: match info.link.state() {
                mad::PortState::Init => PortState::Init,
                mad::PortState::Armed => PortState::Armed,
                mad::PortState::Active | ACTIVE_DEFER => PortState::Active,
                _ => PortState::Down,
            },
            lid: info.lid.get(),
            lmc: info.link.lmc(),
            sm_lid: info.sm_lid.get(),
            guid,
            gid: gid(info.gid_prefix.get(), guid),
            mtu: Mtu::from_code(info.vls.neighbor_mtu()),
            max_mtu: Mtu::from_code(info.operation.mtu_cap()),
            lanes,
            rate_mbps: 2500 * u32::from(lanes) * u32::from(info.link.link_speed_active()),
        })
    }

    /// The port's GID table, with `None` for the entries that no subnet manager has set.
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
    /// Only the [common errors](crate::Error#common-errors).
    #[doc(alias = "ibv_query_gid")]
    pub fn gids(&self) -> Result<Vec<Option<Ipv6Addr>>> {
        let prefix = self.context.hca.port_info(self.number)?.gid_prefix.get();
        let guids = self.read_table(mad::SmpAttr::GuidInfo, self.context.hca.limits.gids)?;
        let gid = |guid: [u8; 8]| (guid != [0; 8]).then(|| gid(prefix, u64::from_be_bytes(guid)));
        Ok(guids.into_iter().map(gid).collect())
    }

    /// The port's partition key (P_Key) table. An entry whose low 15 bits are 0 is unused.
    ///
    /// # Errors
    /// Only the [common errors](crate::Error#common-errors).
    #[doc(alias = "ibv_query_pkey")]
    pub fn pkeys(&self) -> Result<Vec<u16>> {
        let pkeys = self.read_table(mad::SmpAttr::PkeyTable, self.context.hca.limits.pkeys)?;
        Ok(pkeys.into_iter().map(u16::from_be_bytes).collect())
    }

    /// The port's traffic and error counts since the card was opened.
    ///
    /// The card's own counters have 4 to 32 bits and stop at their maximum. The driver adds them to
    /// these totals about once a second, whether or not anybody asks, and clears them before they
    /// fill. Other nodes do not see those clears, and their own clears do not change the totals.
    ///
    /// The totals can fall short in three ways:
    /// - The card cannot read and clear in one step, so what a counter gains during that one
    ///   firmware command is lost. A byte counter is cleared once in 8 GiB or more, and an error
    ///   counter after each second in which it has moved.
    /// - A counter stops if it fills between two reads. The narrowest error counters hold 15. A
    ///   byte counter fills only if the process is stopped for 3 s or more at full speed.
    /// - If firmware refuses to clear a counter, the counter stops when it is full, and the driver
    ///   logs one warning.
    ///
    /// # Errors
    /// Only the [common errors](crate::Error#common-errors).
    pub fn counters(&self) -> Result<PortCounters> {
        let [
            symbol_errors,
            link_recoveries,
            link_downs,
            receive_errors,
            remote_physical_errors,
            _switch_relay_errors,
            send_discards,
            send_constraint_errors,
            receive_constraint_errors,
            link_integrity_errors,
            buffer_overruns,
            management_drops,
            sent_dwords,
            received_dwords,
            sent_packets,
            received_packets,
        ] = self.context.hca.counter_totals(self.number)?;
        Ok(PortCounters {
            sent_bytes: sent_dwords.saturating_mul(4),
            received_bytes: received_dwords.saturating_mul(4),
            sent_packets,
            received_packets,
            symbol_errors,
            link_recoveries,
            link_downs,
            receive_errors,
            remote_physical_errors,
            send_discards,
            send_constraint_errors,
            receive_constraint_errors,
            link_integrity_errors,
            buffer_overruns,
            management_drops,
        })
    }

    /// Reads `len` entries of `N` bytes each from an attribute that comes in blocks of 64 bytes.
    fn read_table<const N: usize>(
        &self,
        attribute: mad::SmpAttr,
        len: u16,
    ) -> Result<Vec<[u8; N]>> {
        let (mut entries, len) = (Vec::new(), usize::from(len));
        for block in 0..(len * N).div_ceil(64) {
            let bytes = self.context.hca.get_smp_attribute(self.number, attribute, block as u32)?;
            entries.extend(bytes.as_chunks().0);
        }
        entries.truncate(len);
        Ok(entries)
    }
}

impl PortInfo {
    /// The link's MTU, once a subnet manager has set it.
    pub(crate) fn configured_mtu(&self) -> Option<Mtu> {
        matches!(self.state, PortState::Armed | PortState::Active).then_some(self.mtu)
    }
}

fn gid(prefix: u64, guid: u64) -> Ipv6Addr {
    (u128::from(prefix) << 64 | u128::from(guid)).into()
}

impl Mtu {
    /// The MTU in bytes.
    pub fn bytes(self) -> u32 {
        128 << self as u32
    }

    /// The MTU of exactly `bytes` bytes, if there is one.
    pub fn from_bytes(bytes: u32) -> Option<Self> {
        (1..=4).map(Self::from_code).find(|mtu| mtu.bytes() == bytes)
    }

    /// Decodes InfiniBand's code for an MTU. A code out of range gives the nearest MTU that these
    /// cards support.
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

/// Prints the state in capitals, as other InfiniBand tools do.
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

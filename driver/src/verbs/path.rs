//! Paths: the addresses and the rate with which packets get from one port to another.

use std::net::Ipv6Addr;

use mthca_abi::wire::sa;

use super::{Port, PortInfo};
use crate::error::{Error, Result, within};
use crate::hca::AhAttrs;

/// The way to a port or a multicast group, which InfiniBand calls an address vector. It is used for
/// an [`AddressHandle`](crate::AddressHandle), or as a connection's [alternate
/// path](crate::SendQueue::set_alternate_path).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
#[doc(alias = "ibv_ah_attr")]
pub struct Path {
    pub(super) lid: u16,
    service_level: u8,
    static_rate: StaticRate,
    source_path_bits: u8,
    /// The destination GID and the other fields of the GRH, if packets are to have one.
    pub(super) global: Option<(Ipv6Addr, GlobalRoute)>,
    pub(super) is_loopback: bool,
}

/// The highest rate at which a queue pair sends, so that it does not swamp a slower link on the
/// way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "ibv_rate")]
pub enum StaticRate {
    /// The port's own rate.
    #[default]
    #[doc(alias = "IBV_RATE_MAX")]
    Full,
    /// 2.5 Gb/s.
    #[doc(alias = "IBV_RATE_2_5_GBPS")]
    Gbps2_5,
    /// 5 Gb/s.
    #[doc(alias = "IBV_RATE_5_GBPS")]
    Gbps5,
    /// 10 Gb/s.
    #[doc(alias = "IBV_RATE_10_GBPS")]
    Gbps10,
}

/// The fields of a global route header (GRH), apart from the peer's GID. Each is 0 by default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
#[doc(alias = "ibv_global_route")]
pub struct GlobalRoute {
    pub(crate) gid_index: u8,
    pub(crate) traffic_class: u8,
    pub(crate) flow_label: u32,
    pub(crate) hop_limit: u8,
}

impl GlobalRoute {
    /// A route in which every field is 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the entry of the port's GID table that is the source GID.
    #[doc(alias = "sgid_index")]
    pub fn gid_index(self, gid_index: u8) -> Self {
        Self { gid_index, ..self }
    }

    /// Sets the traffic class, which means what it does in IPv6.
    pub fn traffic_class(self, traffic_class: u8) -> Self {
        Self { traffic_class, ..self }
    }

    /// Sets the 20-bit flow label, which means what it does in IPv6.
    pub fn flow_label(self, flow_label: u32) -> Self {
        Self { flow_label, ..self }
    }

    /// Sets the hop limit, which bounds the routers that a packet may pass. 0 and 1 keep packets
    /// inside the subnet.
    pub fn hop_limit(self, hop_limit: u8) -> Self {
        Self { hop_limit, ..self }
    }
}

impl Path {
    /// A path to the port or group with this local identifier (LID), at full rate on service level
    /// 0.
    #[doc(alias = "dlid")]
    pub fn to(lid: u16) -> Self {
        let (static_rate, is_loopback) = (StaticRate::Full, false);
        Self { lid, service_level: 0, static_rate, source_path_bits: 0, global: None, is_loopback }
    }

    /// A path back to the sending port, by the LID that the port has when the path is used. That
    /// LID may be 0, which other paths refuse, so the port needs no link and no subnet manager.
    pub fn loopback() -> Self {
        Self { is_loopback: true, ..Self::to(0) }
    }

    /// Sets the service level (SL), from 0 to 15. The default is 0.
    #[doc(alias = "sl")]
    pub fn service_level(self, service_level: u8) -> Self {
        Self { service_level, ..self }
    }

    /// Limits the rate of sending. The card uses its fastest rate that is within the limit, or else
    /// its slowest rate.
    pub fn static_rate(self, static_rate: StaticRate) -> Self {
        Self { static_rate, ..self }
    }

    /// Chooses which of the port's LIDs to send from, if its LID mask control (LMC) gives it
    /// several. The default is 0.
    #[doc(alias = "src_path_bits")]
    pub fn source_path_bits(self, source_path_bits: u8) -> Self {
        Self { source_path_bits, ..self }
    }

    /// Sends with a global route header (GRH) to `gid`. A path to a multicast group must have one.
    #[doc(alias("grh", "is_global", "dgid"))]
    pub fn global_route(self, gid: Ipv6Addr, route: GlobalRoute) -> Self {
        Self { global: Some((gid, route)), ..self }
    }

    /// The LID that the path leads to, or 0 for [`loopback`](Self::loopback).
    pub fn lid(&self) -> u16 {
        self.lid
    }

    pub(super) fn with_destination(
        self,
        lid: u16,
        global: Option<(Ipv6Addr, GlobalRoute)>,
    ) -> Self {
        Self { lid, global, ..self }
    }

    /// Checks the path against the limits of `port`, whose current state is `info`.
    pub(crate) fn ah_attrs(&self, port: &Port, info: &PortInfo) -> Result<AhAttrs> {
        if self.lid == 0 && !self.is_loopback {
            return Err(Error::Invalid("a destination LID of 0"));
        }
        let src_path_bits = within("source path bits", self.source_path_bits, (1 << info.lmc) - 1)?;
        let (dgid, route) = self.global.unwrap_or((Ipv6Addr::UNSPECIFIED, GlobalRoute::default()));
        within("a GID index", route.gid_index.into(), port.context.hca.limits.gids - 1)?;
        Ok(AhAttrs {
            dlid: if self.is_loopback { info.lid } else { self.lid },
            sl: within("a service level", self.service_level, 15)?,
            src_path_bits,
            static_rate_mbps: self.static_rate.mbps(),
            port_rate_mbps: info.rate_mbps,
            is_global: self.global.is_some(),
            dgid,
            sgid_index: route.gid_index,
            hop_limit: route.hop_limit,
            traffic_class: route.traffic_class,
            flow_label: within("a flow label", route.flow_label, (1 << 20) - 1)?,
        })
    }
}

impl StaticRate {
    /// Decodes the rate in a PathRecord or an MCMemberRecord. A rate above 10 Gb/s, or an unknown
    /// one, sets no limit.
    pub(crate) fn from_sa_rate(code: u8) -> Self {
        match sa::rate_mbps(code) {
            Some(2500) => Self::Gbps2_5,
            Some(5000) => Self::Gbps5,
            Some(10_000) => Self::Gbps10,
            _ => Self::Full,
        }
    }

    /// The rate in Mb/s, or `None` for the port's full rate.
    fn mbps(self) -> Option<u32> {
        match self {
            Self::Full => None,
            Self::Gbps2_5 => Some(2500),
            Self::Gbps5 => Some(5000),
            Self::Gbps10 => Some(10_000),
        }
    }
}

//! The way from a port to another.

use std::net::Ipv6Addr;

use mthca_abi::card::qp::{self, PathDestination, PathTiming, TrafficClass};
use mthca_abi::wire::sa;

use super::{Port, PortInfo};
use crate::error::{Error, Result, within};

/// The way to a port or a multicast group, for an [`AddressHandle`](crate::AddressHandle) or as a
/// connection's [alternate path](crate::SendQueue::set_alternate_path).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Path {
    pub(super) lid: u16,
    service_level: u8,
    static_rate: StaticRate,
    source_path_bits: u8,
    pub(super) global: Option<(Ipv6Addr, GlobalRoute)>,
    pub(super) is_loopback: bool,
}

/// The most that a queue pair sends, so as not to swamp a slower link on the way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum StaticRate {
    /// The port's own rate.
    #[default]
    Full,
    /// 2.5 Gb/s.
    Gbps2_5,
    /// 5 Gb/s.
    Gbps5,
    /// 10 Gb/s.
    Gbps10,
}

/// The fields of a global route header, apart from the peer's GID. Each is 0 by default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct GlobalRoute {
    pub(crate) gid_index: u8,
    pub(crate) traffic_class: u8,
    pub(crate) flow_label: u32,
    pub(crate) hop_limit: u8,
}

impl GlobalRoute {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The entry of the port's GID table to send from.
    pub fn gid_index(self, gid_index: u8) -> Self {
        Self { gid_index, ..self }
    }

    /// As in IPv6.
    pub fn traffic_class(self, traffic_class: u8) -> Self {
        Self { traffic_class, ..self }
    }

    /// As in IPv6, with 20 bits.
    pub fn flow_label(self, flow_label: u32) -> Self {
        Self { flow_label, ..self }
    }

    /// 0 and 1 keep packets inside the subnet.
    pub fn hop_limit(self, hop_limit: u8) -> Self {
        Self { hop_limit, ..self }
    }
}

impl Path {
    /// To this LID, at full rate on service level 0.
    pub fn to(lid: u16) -> Self {
        let (static_rate, is_loopback) = (StaticRate::Full, false);
        Self { lid, service_level: 0, static_rate, source_path_bits: 0, global: None, is_loopback }
    }

    /// Back to the port that it starts from, by the LID that the port has when the path is used.
    /// That may be 0, which is otherwise refused, so the port needs no link and no subnet manager.
    pub fn loopback() -> Self {
        Self { is_loopback: true, ..Self::to(0) }
    }

    /// From 0, the default, to 15.
    pub fn service_level(self, service_level: u8) -> Self {
        Self { service_level, ..self }
    }

    /// The card picks its nearest rate that is no faster, or else its slowest.
    pub fn static_rate(self, static_rate: StaticRate) -> Self {
        Self { static_rate, ..self }
    }

    /// Which of the port's LIDs to send from, if it has several. The default is 0.
    pub fn source_path_bits(self, source_path_bits: u8) -> Self {
        Self { source_path_bits, ..self }
    }

    /// Sends with a global route header to `gid`, as multicast must.
    pub fn global_route(self, gid: Ipv6Addr, route: GlobalRoute) -> Self {
        Self { global: Some((gid, route)), ..self }
    }

    /// The LID that it leads to, or 0 for [`loopback`](Self::loopback).
    pub fn lid(&self) -> u16 {
        self.lid
    }

    pub(super) fn redirected(self, lid: u16, global: Option<(Ipv6Addr, GlobalRoute)>) -> Self {
        Self { lid, global, ..self }
    }

    /// As a queue pair's context has it, without the port, the P_Key and the timeouts.
    pub(super) fn encode(&self, port: &Port, info: &PortInfo) -> Result<qp::Path> {
        if self.lid == 0 && !self.is_loopback {
            return Err(Error::Invalid("a destination LID of 0"));
        }
        let hca = &port.context.hca;
        let path_bits = within("source path bits", self.source_path_bits, (1 << info.lmc) - 1)?;
        let (gid, route) = self.global.unwrap_or((Ipv6Addr::UNSPECIFIED, GlobalRoute::default()));
        within("a GID index", route.gid_index.into(), hca.limits.gids - 1)?;
        let (is_tavor, supported) = (hca.model.is_tavor(), hca.limits.static_rates);
        Ok(qp::Path {
            destination: PathDestination::new()
                .with_lid(if self.is_loopback { info.lid } else { self.lid })
                .with_source_path_bits(path_bits)
                .with_has_grh(self.global.is_some()),
            timing: PathTiming::new()
                .with_static_rate(self.static_rate.code(is_tavor, info.rate_mbps, supported))
                .with_gid_index(route.gid_index)
                .with_hop_limit(route.hop_limit),
            class: TrafficClass::new()
                .with_service_level(within("a service level", self.service_level, 15)?)
                .with_traffic_class(route.traffic_class)
                .with_flow_label(within("a flow label", route.flow_label, (1 << 20) - 1)?),
            remote_gid: gid.octets(),
            ..qp::Path::default()
        })
    }
}

impl StaticRate {
    /// From the code in a record of the subnet administrator's.
    pub(crate) fn from_record(code: u8) -> Self {
        match sa::rate_mbps(code) {
            Some(2500) => Self::Gbps2_5,
            Some(5000) => Self::Gbps5,
            Some(10_000) => Self::Gbps10,
            _ => Self::Full,
        }
    }

    /// Tavor's codes are rates, and a mem-free card's are fractions of its port's.
    fn code(self, is_tavor: bool, port_mbps: u32, supported: u16) -> u8 {
        let limit_mbps = match self {
            Self::Full => return 0,
            Self::Gbps2_5 => 2500,
            Self::Gbps5 => 5000,
            Self::Gbps10 => 10_000,
        };
        let fastest_first = match is_tavor {
            true => [(0, port_mbps), (2, 10_000), (3, 5000), (1, 2500)],
            false => [(0, port_mbps), (3, port_mbps / 2), (1, port_mbps / 4), (2, port_mbps / 8)],
        };
        let mut usable = fastest_first.into_iter().filter(|(code, _)| supported >> code & 1 == 1);
        let slowest = usable.clone().next_back();
        usable.find(|&(_, mbps)| mbps <= limit_mbps).or(slowest).map_or(0, |(code, _)| code)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RATES: [StaticRate; 4] =
        [StaticRate::Full, StaticRate::Gbps10, StaticRate::Gbps5, StaticRate::Gbps2_5];

    #[test]
    fn mem_free_rates_are_fractions_of_the_ports() {
        assert_eq!(RATES.map(|rate| rate.code(false, 10_000, 0xf)), [0, 0, 3, 1]);
        assert_eq!(RATES.map(|rate| rate.code(false, 20_000, 0xf)), [0, 3, 1, 2]);
        assert_eq!(RATES.map(|rate| rate.code(false, 20_000, 0b11)), [0, 1, 1, 1]);
    }

    #[test]
    fn tavors_rates_are_absolute() {
        assert_eq!(RATES.map(|rate| rate.code(true, 20_000, 0xf)), [0, 2, 3, 1]);
        assert_eq!(RATES.map(|rate| rate.code(true, 10_000, 0b11)), [0, 0, 1, 1]);
    }
}

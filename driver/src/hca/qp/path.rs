//! The address path of a QP context and the address vector of a datagram (`address_path` and
//! `ud_address_vector` in the PRMs), as Linux's `mthca_path_set` and `mthca_create_ah` fill them.

use std::net::Ipv6Addr;

use mthca_abi::card::qp::{AddressPath, PathDestination, PathTiming, SlTclassFlow};
use mthca_abi::card::wqe::{AddressVector, AvDestination, AvPortPd, AvRoute};

use crate::hca::{Hca, Model};

/// The value of `ud_address_vector.msg` that allows messages of up to 2048 bytes (256 × 2³).
const MAX_MESSAGE_2048: u8 = 3;
/// The card requires this value as the remote GID when there is no GRH
/// (`ud_address_vector.rgid_31_0`).
const RGID_WITHOUT_GRH: Ipv6Addr = Ipv6Addr::from_bits(2);

/// The way to another port, like `struct ibv_ah_attr`. The caller has checked each value's range.
#[allow(missing_docs, reason = "the fields have the names of `ibv_ah_attr`")]
pub struct AhAttrs {
    pub dlid: u16,
    pub sl: u8,
    pub src_path_bits: u8,
    /// The static rate in Mb/s, or `None` for the port's full rate.
    pub static_rate_mbps: Option<u32>,
    /// The rate of the sending port's link in Mb/s.
    pub port_rate_mbps: u32,
    /// Whether packets have a GRH. If not, the fields below are zero.
    pub is_global: bool,
    pub dgid: Ipv6Addr,
    pub sgid_index: u8,
    pub hop_limit: u8,
    pub traffic_class: u8,
    pub flow_label: u32,
}

impl AhAttrs {
    /// Leaves the port, the P_Key index, the ACK timeout and the RNR retry count at zero.
    pub(super) fn encode(&self, hca: &Hca) -> AddressPath {
        let supported = hca.limits.static_rates;
        let static_rate =
            static_rate_code(hca.model, self.static_rate_mbps, self.port_rate_mbps, supported);
        AddressPath {
            destination: PathDestination::new()
                .with_rlid(self.dlid)
                .with_src_path_bits(self.src_path_bits)
                .with_has_grh(self.is_global),
            timing: PathTiming::new()
                .with_static_rate(static_rate)
                .with_mgid_index(self.sgid_index)
                .with_hop_limit(self.hop_limit),
            sl_tclass_flow: SlTclassFlow::new()
                .with_sl(self.sl)
                .with_tclass(self.traffic_class)
                .with_flow_label(self.flow_label),
            rgid: self.dgid.octets(),
            ..AddressPath::default()
        }
    }

    /// The address vector with which the QPs of domain `pd` send datagrams from `port`.
    pub(crate) fn address_vector(&self, hca: &Hca, pd: u32, port: u8) -> AddressVector {
        let path = self.encode(hca);
        // The card's GID index counts through port 1's table and then port 2's
        // (`ud_address_vector.mgid_index`).
        let gid_index = (port - 1) * hca.limits.gids as u8 + self.sgid_index;
        AddressVector {
            port_pd: AvPortPd::new().with_pd(pd).with_port_number(port),
            destination: AvDestination::new()
                .with_rlid(self.dlid)
                .with_src_path_bits(self.src_path_bits)
                .with_has_grh(self.is_global),
            route: AvRoute::new()
                .with_message_size(MAX_MESSAGE_2048)
                .with_static_rate(path.timing.static_rate())
                .with_hop_limit(self.hop_limit)
                .with_mgid_index(if self.is_global { gid_index } else { 0 }),
            sl_tclass_flow: path.sl_tclass_flow,
            rgid: if self.is_global { self.dgid } else { RGID_WITHOUT_GRH }.octets(),
        }
    }

    /// The reverse of [`encode`](Self::encode), for a port whose link has `port_rate_mbps`.
    #[cfg(feature = "raw")]
    pub(super) fn decode(path: &AddressPath, model: Model, port_rate_mbps: u32) -> Self {
        let mut limited = static_rates(model, port_rate_mbps).into_iter().skip(1);
        let rate = limited.find(|&(code, _)| code == path.timing.static_rate());
        Self {
            dlid: path.destination.rlid(),
            sl: path.sl_tclass_flow.sl(),
            src_path_bits: path.destination.src_path_bits(),
            static_rate_mbps: rate.map(|(_, mbps)| mbps),
            port_rate_mbps,
            is_global: path.destination.has_grh(),
            dgid: path.rgid.into(),
            sgid_index: path.timing.mgid_index(),
            hop_limit: path.timing.hop_limit(),
            traffic_class: path.sl_tclass_flow.tclass(),
            flow_label: path.sl_tclass_flow.flow_label(),
        }
    }
}

/// The card's static rate codes with their rates in Mb/s, fastest first.
///
/// These are not InfiniBand's rate codes. Code 0 is the port's full rate. Tavor's other codes are
/// absolute rates (illumos's `tavor_set_addr_path`), and a mem-free card's are fractions of the
/// port's rate (`address_path.max_stat_rate`).
fn static_rates(model: Model, port_mbps: u32) -> [(u8, u32); 4] {
    match model.is_tavor() {
        true => [(0, port_mbps), (2, 10_000), (3, 5000), (1, 2500)],
        false => [(0, port_mbps), (3, port_mbps / 2), (1, port_mbps / 4), (2, port_mbps / 8)],
    }
}

/// The card's code for its fastest rate that is within `limit_mbps`, or else for its slowest rate.
/// Bit `n` of `supported` is set if code `n` works.
fn static_rate_code(model: Model, limit_mbps: Option<u32>, port_mbps: u32, supported: u16) -> u8 {
    let Some(limit_mbps) = limit_mbps else { return 0 };
    let fastest_first = static_rates(model, port_mbps);
    let mut usable = fastest_first.into_iter().filter(|(code, _)| supported >> code & 1 == 1);
    let slowest = usable.clone().next_back();
    usable.find(|&(_, mbps)| mbps <= limit_mbps).or(slowest).map_or(0, |(code, _)| code)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The codes for the full rate, and for 10, 5 and 2.5 Gb/s.
    fn codes(model: Model, port_mbps: u32, supported: u16) -> [u8; 4] {
        [None, Some(10_000), Some(5000), Some(2500)]
            .map(|limit| static_rate_code(model, limit, port_mbps, supported))
    }

    #[test]
    fn mem_free_rates_are_fractions_of_the_ports() {
        assert_eq!(codes(Model::Arbel, 10_000, 0xf), [0, 0, 3, 1]);
        assert_eq!(codes(Model::Arbel, 20_000, 0xf), [0, 3, 1, 2]);
        assert_eq!(codes(Model::Arbel, 20_000, 0b11), [0, 1, 1, 1]);
    }

    #[test]
    fn tavors_rates_are_absolute() {
        assert_eq!(codes(Model::Tavor, 20_000, 0xf), [0, 2, 3, 1]);
        assert_eq!(codes(Model::Tavor, 10_000, 0b11), [0, 0, 1, 1]);
    }
}

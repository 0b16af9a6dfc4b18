//! Records ARP frames in the card's capture. The card builds and strips their headers, so these are
//! rebuilt from the broadcast group's record and from each frame's completion.

use std::net::Ipv6Addr;

use mthca_abi::card::Number;
use mthca_abi::wire::header::{GRH_NEXT_IS_BTH, GRH_VERSION, Grh, GrhClass};
use mthca_abi::wire::sa::McMemberRec;

use super::port_cache::PortCache;
use crate::verbs::{GlobalHeader, Sender, Tap, UdHeaders};

/// The QPN that addresses every queue pair of a multicast group.
const MULTICAST_QPN: u32 = Number::MASK;

/// The way from ARP's queue pair into the capture.
pub struct ArpTap<'a> {
    pub tap: Tap<'a>,
    pub port: &'a PortCache,
    pub group: McMemberRec,
    pub qpn: u32,
    pub pkey_index: u16,
}

impl ArpTap<'_> {
    pub fn broadcast(&self, frame: &[u8]) {
        let (group, route) = (&self.group, self.group.sl_flow_hop);
        let global = GlobalHeader {
            source: self.port.info().gid,
            destination: Ipv6Addr::from(group.mgid),
            traffic_class: group.tclass,
            flow_label: route.flow_label(),
            hop_limit: route.hop_limit(),
        };
        let headers = self.headers(route.sl(), Some(global));
        self.tap
            .sent(UdHeaders { dlid: group.mlid.get(), dest_qpn: MULTICAST_QPN, ..headers }, frame);
    }

    /// Records a frame that goes back along the path of `ProtectionDomain::reply_handle`.
    pub fn reply(&self, to: &Sender, dest_qpn: u32, frame: &[u8]) {
        let global = to.global.map(|theirs| GlobalHeader {
            source: Some(theirs.destination)
                .filter(|gid| !gid.is_multicast())
                .unwrap_or(self.port.info().gid),
            destination: theirs.source,
            hop_limit: u8::MAX,
            ..theirs
        });
        let headers = self.headers(to.service_level, global);
        self.tap.sent(
            UdHeaders { slid: to.path_bits.into(), dlid: to.lid, dest_qpn, ..headers },
            frame,
        );
    }

    pub fn received(&self, from: &Sender, frame: &[u8]) {
        let (dlid, dest_qpn) = match from.global {
            Some(global) if global.destination.is_multicast() => {
                (self.group.mlid.get(), MULTICAST_QPN)
            }
            _ => (from.path_bits.into(), self.qpn),
        };
        let headers = self.headers(from.service_level, from.global);
        let (slid, src_qpn) = (from.lid, from.queue_pair);
        self.tap.received(UdHeaders { slid, dlid, dest_qpn, src_qpn, ..headers }, frame);
    }

    fn headers(&self, sl: u8, global: Option<GlobalHeader>) -> UdHeaders {
        let grh = global.map(|global| Grh {
            class: GrhClass::new()
                .with_ip_version(GRH_VERSION)
                .with_tclass(global.traffic_class)
                .with_flow_label(global.flow_label),
            next_header: GRH_NEXT_IS_BTH,
            hop_limit: global.hop_limit,
            sgid: global.source.octets(),
            dgid: global.destination.octets(),
            ..Grh::default()
        });
        let (pkey, qkey) = (self.tap.pkey(self.pkey_index), self.group.qkey.get());
        UdHeaders { sl, grh, pkey, qkey, src_qpn: self.qpn, ..UdHeaders::default() }
    }
}

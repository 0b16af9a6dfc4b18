//! The headers of an unreliable datagram, for the packets that software builds or rebuilds.

use mthca_abi::card::Number;
use mthca_abi::wire::header::{
    Bth, BthOpcode, BthOperation, BthSequence, Deth, Grh, ICRC_SIZE, Lnh, Lrh, LrhRoute, LrhSource,
};
use zerocopy::IntoBytes;

/// The fields of a UD packet's headers that do not follow from its length.
#[derive(Clone, Copy, Default)]
pub struct UdHeaders {
    pub vl: u8,
    pub sl: u8,
    pub slid: u16,
    pub dlid: u16,
    pub grh: Option<Grh>,
    pub pkey: u16,
    pub dest_qpn: u32,
    pub psn: u32,
    pub qkey: u32,
    pub src_qpn: u32,
}

impl UdHeaders {
    /// The LRH, the GRH if there is one, the BTH and the DETH of a packet with `payload_len` bytes.
    pub(super) fn encode(&self, payload_len: usize) -> Vec<u8> {
        let padded_len = payload_len.next_multiple_of(4);
        let transport_len = size_of::<Bth>() + size_of::<Deth>() + padded_len + ICRC_SIZE;
        let grh = self.grh.map(|grh| Grh { payload_length: (transport_len as u16).into(), ..grh });
        let grh = grh.as_slice().as_bytes();
        let lrh = Lrh {
            route: LrhRoute::new()
                .with_vl(self.vl)
                .with_sl(self.sl)
                .with_lnh(if grh.is_empty() { Lnh::IbaLocal } else { Lnh::IbaGlobal })
                .with_dlid(self.dlid),
            source: LrhSource::new()
                .with_packet_length(((size_of::<Lrh>() + grh.len() + transport_len) / 4) as u16)
                .with_slid(self.slid),
        };
        let bth = Bth {
            operation: BthOperation::new()
                .with_opcode(BthOpcode::UdSendOnly)
                .with_pad_count((padded_len - payload_len) as u8)
                .with_pkey(self.pkey),
            dest_qpn: Number::of(self.dest_qpn),
            sequence: BthSequence::new().with_psn(self.psn),
        };
        let deth = Deth { qkey: self.qkey.into(), src_qpn: Number::of(self.src_qpn) };
        [lrh.as_bytes(), grh, bth.as_bytes(), deth.as_bytes()].concat()
    }
}

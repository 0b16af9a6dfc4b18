//! The switch's port 0: how MADs reach its SMA and PMA, and how their responses leave.
//!
//! Directed-route SMPs are handled as Linux's `smi.c` handles them on a switch.

use std::time::Duration;

use mthca_abi::card::Number;
use mthca_abi::wire::header::{BthOpcode, Deth, Grh, PERMISSIVE_LID, VL15};
use mthca_abi::wire::mad::{Mad, Method, MgmtClass, QP1_QKEY, Smp, status};
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::directed::{self, NextHop};
use super::{PORT0_PKEYS, SimSwitch};
use crate::management::{self, MKeyCheck, pma, smp_headers};
use crate::packet::{Headers, Outbox, Packet};

impl SimSwitch {
    /// Handles a packet that is addressed to the switch, or to the permissive LID. A directed-route
    /// SMP that is only passing through goes to `out`.
    pub(super) fn receive_at_agent(&mut self, in_port: u8, packet: &Packet, out: &mut Outbox) {
        let headers = &packet.headers;
        let is_send = headers.bth.operation.opcode() == BthOpcode::UdSendOnly;
        let Some(mad) = Mad::read_from_bytes(packet.payload).ok().filter(|_| is_send) else {
            return log!(DEBUG, entry = in_port, "the switch discarded a packet that is no MAD");
        };
        let on_vl15 = headers.lrh.route.vl() == VL15;
        let by_lid = headers.lrh.route.dlid() != PERMISSIVE_LID;
        match (headers.bth.dest_qpn.value(), on_vl15, mad.header.mgmt_class) {
            (0, true, MgmtClass::SubnDirectedRoute) => {
                self.receive_directed(in_port, headers, transmute!(mad), out)
            }
            (0, true, MgmtClass::SubnLidRouted) if by_lid => {
                if let Some(response) = self.answer_smp(in_port, headers, &transmute!(mad)) {
                    let hop = NextHop::Lid(headers.lrh.source.slid());
                    self.send_smp(hop, &response, headers.lrh.route.sl());
                }
            }
            (1, false, class) if by_lid && !class.is_subnet_management() => {
                self.answer_gmp(headers, mad);
            }
            _ => log!(DEBUG, entry = in_port, "the switch discarded a misaddressed MAD"),
        }
    }

    fn receive_directed(&mut self, in_port: u8, headers: &Headers, mut smp: Smp, out: &mut Outbox) {
        let sl = headers.lrh.route.sl();
        match directed::advance(&mut smp, in_port, self.lid()) {
            Some(NextHop::Here) => {
                let Some(mut response) = self.answer_smp(in_port, headers, &smp) else { return };
                response.header.status |= status::DIRECTION;
                if let Some(hop) = directed::advance(&mut response, 0, self.lid()) {
                    self.send_smp(hop, &response, sl);
                }
            }
            Some(hop) => self.route_smp(hop, &smp, sl, out),
            None => log!(
                DEBUG,
                entry = in_port,
                "the switch discarded an SMP whose route leads nowhere"
            ),
        }
    }

    /// Runs an SMP through the SMA, and returns the response if one is due.
    fn answer_smp(&mut self, in_port: u8, headers: &Headers, smp: &Smp) -> Option<Smp> {
        let method = smp.header.method;
        if !matches!(method, Method::Get | Method::Set | Method::TrapRepress) {
            return None;
        }
        let m_key = self.ports[0].enforce_m_key(smp, headers.lrh.source.slid());
        if m_key == MKeyCheck::Violation {
            return None;
        }
        if method == Method::TrapRepress {
            self.ports[0].repress(smp);
            return None;
        }
        Some(management::smp_response(smp, || self.attribute(in_port, smp, m_key)))
    }

    /// Answers a MAD on QP1, where the PMA is the only agent.
    fn answer_gmp(&mut self, request: &Headers, mut mad: Mad) {
        let own = &mut self.ports[0];
        let Some(pkey) = own.enforce_pkey(request, 0..PORT0_PKEYS).map(|index| own.pkey(index))
        else {
            return;
        };
        if !own.enforce_qkey(request, QP1_QKEY)
            || !matches!(mad.header.method, Method::Get | Method::Set)
        {
            return;
        }
        if mad.header.mgmt_class == MgmtClass::PerfMgmt {
            let ports = (0..).zip(&mut self.ports);
            mad = transmute!(pma::respond(transmute!(mad), pma::Behaviour::default(), ports));
        } else {
            mad.header.method = Method::GetResp;
            mad.header.status = status::UNSUPPORTED_ATTRIBUTE.into();
        }

        let mut headers = *request;
        headers.lrh.route.set_dlid(request.lrh.source.slid());
        headers.lrh.source.set_slid(self.lid());
        headers.grh = request.grh.map(|grh| Grh { sgid: grh.dgid, dgid: grh.sgid, ..grh });
        headers.bth.operation.set_pkey(pkey);
        headers.bth.dest_qpn = request.deth.unwrap_or_default().src_qpn;
        headers.deth = Some(Deth { qkey: QP1_QKEY.into(), src_qpn: Number::of(1) });
        let response = Packet { headers, payload: mad.as_bytes() };
        self.originate(|switch, out| switch.forward(0, &response, None, out));
    }

    pub(super) fn send_due_trap(&mut self, now: Duration) {
        if let Some(trap) = self.ports[0].take_due_trap(now) {
            let info = self.ports[0].info;
            self.send_smp(NextHop::Lid(info.sm_lid.get()), &trap, info.vls.master_sm_sl());
        }
    }

    fn send_smp(&mut self, hop: NextHop, smp: &Smp, sl: u8) {
        self.originate(|switch, out| switch.route_smp(hop, smp, sl, out));
    }

    /// Holds the packets that `make` sends until the switch's next turn.
    fn originate(&mut self, make: impl FnOnce(&mut Self, &mut Outbox)) {
        let mut outbox = std::mem::take(&mut self.outbox);
        make(self, &mut outbox);
        self.outbox = outbox;
    }

    fn route_smp(&mut self, hop: NextHop, smp: &Smp, sl: u8, out: &mut Outbox) {
        let packet =
            |from, to| Packet { headers: smp_headers(from, to, sl), payload: smp.as_bytes() };
        match hop {
            NextHop::Port(out_port) => {
                self.transmit(0, out_port, packet(PERMISSIVE_LID, PERMISSIVE_LID), None, out)
            }
            NextHop::Lid(lid) => self.forward(0, &packet(self.lid(), lid), None, out),
            NextHop::Here => {}
        }
    }
}

//! Port 0: how management packets reach the switch's agents, and how their answers leave.

use std::time::Duration;

use mthca_abi::card::Number;
use mthca_abi::wire::header::{BthOpcode, Deth, Grh, MANAGEMENT_LANE, PERMISSIVE_LID};
use mthca_abi::wire::mad::{Class, Mad, Method, QP1_QKEY, Smp, status};
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::directed::{self, Hop};
use super::{OWN_PKEYS, Switch};
use crate::management::{self, performance, smp_headers};
use crate::packet::{Headers, Outbox, Packet};

impl Switch {
    /// A directed SMP that is only passing through goes to `out`.
    pub(super) fn receive_at_agent(&mut self, entry: u8, packet: &Packet, out: &mut Outbox) {
        let headers = &packet.headers;
        let is_send = headers.bth.operation.opcode() == BthOpcode::UdSendOnly;
        let Some(mad) = Mad::read_from_bytes(packet.payload).ok().filter(|_| is_send) else {
            return tracing::debug!(entry, "the switch discarded a packet that is no MAD");
        };
        let on_management_lane = headers.lrh.route.lane() == MANAGEMENT_LANE;
        let by_lid = headers.lrh.route.destination_lid() != PERMISSIVE_LID;
        match (headers.bth.destination_qp.value(), on_management_lane, mad.header.class) {
            (0, true, Class::DirectedRoute) => self.direct(entry, headers, transmute!(mad), out),
            (0, true, Class::LidRouted) if by_lid => {
                if let Some(response) = self.answer(entry, headers, &transmute!(mad)) {
                    let hop = Hop::Lid(headers.lrh.source.lid());
                    self.send(hop, &response, headers.lrh.route.service_level());
                }
            }
            (1, false, class) if by_lid && !class.is_subnet_management() => {
                self.answer_general(headers, mad);
            }
            _ => tracing::debug!(entry, "the switch discarded a misaddressed MAD"),
        }
    }

    fn direct(&mut self, entry: u8, headers: &Headers, mut smp: Smp, out: &mut Outbox) {
        let service_level = headers.lrh.route.service_level();
        match directed::advance(&mut smp, entry, self.lid()) {
            Some(Hop::Here) => {
                let Some(mut response) = self.answer(entry, headers, &smp) else { return };
                response.header.status |= status::RETURNING;
                if let Some(hop) = directed::advance(&mut response, 0, self.lid()) {
                    self.send(hop, &response, service_level);
                }
            }
            Some(hop) => self.pass_on(hop, &smp, service_level, out),
            None => tracing::debug!(entry, "the switch discarded an SMP whose route leads nowhere"),
        }
    }

    fn answer(&mut self, entry: u8, headers: &Headers, smp: &Smp) -> Option<Smp> {
        let method = smp.header.method;
        if !matches!(method, Method::Get | Method::Set | Method::TrapRepress) {
            return None;
        }
        let trusted = self.ports[0].check_m_key(smp, headers.lrh.source.lid())?;
        if method == Method::TrapRepress {
            self.ports[0].repress(smp);
            return None;
        }
        Some(management::respond(smp, || self.attribute(entry, smp, trusted)))
    }

    /// QP1, which has only the performance agent.
    fn answer_general(&mut self, request: &Headers, mut mad: Mad) {
        let own = &mut self.ports[0];
        let Some(pkey) = own.admit(request, 0..OWN_PKEYS).map(|index| own.pkey(index)) else {
            return;
        };
        if !own.admit_qkey(request, QP1_QKEY)
            || !matches!(mad.header.method, Method::Get | Method::Set)
        {
            return;
        }
        if mad.header.class == Class::Performance {
            mad = transmute!(performance::respond(transmute!(mad), (0..).zip(&mut self.ports)));
        } else {
            mad.header.method = Method::GetResponse;
            mad.header.status = status::UNSUPPORTED_ATTRIBUTE.into();
        }

        let mut headers = *request;
        headers.lrh.route.set_destination_lid(request.lrh.source.lid());
        headers.lrh.source.set_lid(self.lid());
        headers.grh = request.grh.map(|grh| Grh {
            source_gid: grh.destination_gid,
            destination_gid: grh.source_gid,
            ..grh
        });
        headers.bth.operation.set_pkey(pkey);
        headers.bth.destination_qp = request.deth.unwrap_or_default().source_qp;
        headers.deth = Some(Deth { qkey: QP1_QKEY.into(), source_qp: Number::of(1) });
        let response = Packet { headers, payload: mad.as_bytes() };
        self.originate(|switch, out| switch.forward(0, &response, out));
    }

    pub(super) fn send_due_trap(&mut self, now: Duration) {
        if let Some(trap) = self.ports[0].take_due_trap(now) {
            let info = self.ports[0].info;
            self.send(Hop::Lid(info.sm_lid.get()), &trap, info.lanes.sm_service_level());
        }
    }

    fn send(&mut self, hop: Hop, smp: &Smp, service_level: u8) {
        self.originate(|switch, out| switch.pass_on(hop, smp, service_level, out));
    }

    /// Keeps what `make` sends for the agent's next turn.
    fn originate(&mut self, make: impl FnOnce(&mut Self, &mut Outbox)) {
        let mut outbox = std::mem::take(&mut self.outbox);
        make(self, &mut outbox);
        self.outbox = outbox;
    }

    fn pass_on(&mut self, hop: Hop, smp: &Smp, service_level: u8, out: &mut Outbox) {
        let packet = |from, to| Packet {
            headers: smp_headers(from, to, service_level),
            payload: smp.as_bytes(),
        };
        match hop {
            Hop::Port(exit) => self.transmit(0, exit, packet(PERMISSIVE_LID, PERMISSIVE_LID), out),
            Hop::Lid(lid) => self.forward(0, &packet(self.lid(), lid), out),
            Hop::Here => {}
        }
    }
}

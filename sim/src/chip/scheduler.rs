//! Hands doorbells, timers and arriving packets to their QPs, and gives each QP its turn to send.
//!
//! Arriving packets are dispatched much as by `rxe_rcv` and `rxe_rcv_mcast_pkt` in Linux's
//! `rxe_recv.c`.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use mthca_abi::card::Number;
use mthca_abi::card::doorbell::SendDoorbell;
use mthca_abi::card::tavor::{MAX_WQES_PER_RECV_DB, ReceiveDoorbell};
use mthca_abi::wire::header::VL15;

use zerocopy::transmute;

use super::port::is_multicast;
use super::qp::{HwQp, SqpKind};
use super::{Chip, ChipCore, ChipHealth};
use crate::Reading;
use crate::packet::{Outbox, Packet, PortRoute, Vcrc};
use crate::violation::Checked;

/// The QPs that wait for a turn or a timer, by their index in the QP table. An entry may be stale,
/// so each QP also keeps track of its own entries.
#[derive(Default)]
pub(super) struct QpSchedule {
    /// The QPs that may have a packet to send, in the order of their turns.
    pub ready: VecDeque<u32>,
    /// The network time and the QP of each timer, earliest first.
    pub timers: BinaryHeap<Reverse<(Duration, u32)>>,
}

impl Chip {
    /// Runs a doorbell's `action` on the QP that it names, if `uar` may ring that QP.
    fn qp_doorbell(
        &mut self,
        uar: u32,
        qpn: u32,
        action: impl FnOnce(&mut HwQp, &mut ChipCore) -> Checked,
    ) -> Checked {
        let qp = self.qps.get_mut(self.core.memory.tables.qps.index(qpn));
        let qp = qp.filter(|qp| qp.qpn() == qpn);
        let Some(qp) = qp.filter(|qp| self.core.memory.admit_doorbell(uar, qp.uar())) else {
            return Err(breach!(DoorbellTarget, "UAR {uar} has no QP {qpn:#x}"));
        };
        let result = action(qp, &mut self.core);
        qp.reschedule(&mut self.core);
        result.map_err(|breach| breach.during(format_args!("QP {qpn:#x}")))
    }

    pub(super) fn send_doorbell(&mut self, uar: u32, bytes: [u8; 8]) -> Checked {
        // The doorbell's second dword, which has the QPN, is the same on both generations.
        let SendDoorbell { qpn_nds: queue, .. } = transmute!(bytes);
        self.qp_doorbell(uar, queue.qpn(), |qp, core| qp.send_doorbell(core, bytes))
    }

    /// Handles Tavor's receive doorbell. A WQE size of 0 means that the doorbell is for an SRQ.
    pub(super) fn receive_doorbell(&mut self, uar: u32, doorbell: ReceiveDoorbell) -> Checked {
        let ReceiveDoorbell { first, qpn_credits: queue } = doorbell;
        let count =
            if queue.credits() == 0 { MAX_WQES_PER_RECV_DB } else { queue.credits().into() };
        if first.nds() == 0 {
            return self.core.srq_doorbell(uar, queue.qpn(), first.address(), count);
        }
        self.qp_doorbell(uar, queue.qpn(), |qp, core| qp.receive_doorbell(core, first, count))
    }

    /// Whether some queue pair is waiting for a turn.
    pub fn is_busy(&self) -> bool {
        self.health == ChipHealth::Working && !self.core.schedule.ready.is_empty()
    }

    /// The network time at which the next QP timer, trap or delayed event is due.
    pub fn next_timer(&self) -> Option<Duration> {
        let traps = self.core.ports.iter().filter_map(|port| port.next_trap_due());
        let others = traps.chain(self.core.late_events.next_due());
        let earlier = |next: Option<Duration>, due| Some(next.map_or(due, |next| next.min(due)));
        others.fold(self.next_qp_timer(), earlier).filter(|_| self.health == ChipHealth::Working)
    }

    fn next_qp_timer(&self) -> Option<Duration> {
        self.core.schedule.timers.peek().map(|Reverse((due, _))| *due)
    }

    /// Fires the timers that are due, then lets one QP send a few packets.
    pub fn take_turn(&mut self, out: &mut Outbox) {
        if self.health != ChipHealth::Working {
            return;
        }
        out.vcrc = self.vcrc();
        self.core.write_late_events(self.core.now);
        self.hand_over_traps(out);
        while self.next_qp_timer().is_some_and(|due| due <= self.core.now)
            && let Some(Reverse((due, index))) = self.core.schedule.timers.pop()
        {
            if let Some(qp) = self.qps.get_mut(index) {
                qp.fire_timer(&mut self.core, due);
            }
        }
        if self.is_busy()
            && let Some(index) = self.core.schedule.ready.pop_front()
            && let Some(qp) = self.qps.get_mut(index)
        {
            // No ACK may leave before its data is in memory, and nothing that was read ahead may
            // outlast the turn.
            self.core.finish_dma();
            qp.take_turn(&mut self.core, out);
            self.core.finish_dma();
        }
    }

    fn vcrc(&self) -> Vcrc {
        if self.core.has_distant_peers { Vcrc::Blank } else { Vcrc::Computed }
    }

    pub fn count_sent(&mut self, port: u8, packet: &[u8]) {
        self.core.ports[usize::from(port) - 1].count_sent(packet);
    }

    pub fn receive(&mut self, route: PortRoute, bytes: &[u8]) {
        if self.health != ChipHealth::Working {
            return;
        }
        if !route.loopback {
            self.core.ports[usize::from(route.port) - 1].count_received(bytes);
        }
        match Packet::parse_with(bytes, self.vcrc()).map(|packet| self.deliver(route, &packet)) {
            Ok(Ok(())) => {}
            Ok(Err(reason)) => log!(DEBUG, reason, "a card discarded a packet"),
            Err(reason) => {
                let errors =
                    &mut self.core.ports[usize::from(route.port) - 1].counters.port_rcv_errors;
                errors.set(errors.get().saturating_add(1));
                log!(DEBUG, ?reason, "a card discarded a malformed packet");
            }
        }
    }

    /// Finds the QPs that a packet is for. The error says why the packet is discarded.
    fn deliver(&mut self, route: PortRoute, packet: &Packet) -> Result<(), &'static str> {
        let port = usize::from(route.port) - 1;
        if !route.loopback {
            self.core.ports[port].check_arrival(packet)?;
        } else if self.core.takes(Reading::ActiveLoopbackOnly)
            && !self.spec().is_tavor()
            && !self.core.ports[port].can_send_on(packet.headers.lrh.route.vl())
        {
            return Err("the port loops nothing back in this state");
        }
        let destination = packet.headers.bth.dest_qpn.value();
        if (destination == 0) != (packet.headers.lrh.route.vl() == VL15) {
            return Err("lane 15 is QP0's, and its only one");
        }
        if is_multicast(packet.headers.lrh.route.dlid()) {
            let grh = packet.headers.grh.filter(|_| destination == Number::MASK);
            let gid = grh.ok_or("multicast needs a GRH and QP 0xffffff")?.dgid;
            let members = self.core.memory.group_members(gid).unwrap_or_else(|breach| {
                self.core.breaches.push(breach);
                Vec::new()
            });
            let outcomes = members.into_iter().map(|qp| self.deliver_to(qp, None, port, packet));
            return outcomes.fold(Err("the group has no member here"), Result::or);
        }
        match SqpKind::from_wire_qpn(destination) {
            Some(special) => {
                let first = self.special_qpns[special as usize];
                let qpn = first.ok_or("software has not claimed that QP")? + port as u32;
                self.deliver_to(qpn, Some(special), port, packet)
            }
            None => self.deliver_to(destination, None, port, packet),
        }
    }

    fn deliver_to(
        &mut self,
        qpn: u32,
        special: Option<SqpKind>,
        port: usize,
        packet: &Packet,
    ) -> Result<(), &'static str> {
        let qp = self.qps.get_mut(self.core.memory.tables.qps.index(qpn));
        let qp = qp.filter(|qp| qp.qpn() == qpn && qp.special == special);
        let qp = qp.ok_or("there is no such QP")?;
        let result = qp.receive(&mut self.core, port, packet);
        qp.reschedule(&mut self.core);
        result
    }
}

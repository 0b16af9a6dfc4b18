//! Gives each queue pair its turn: for doorbells, timers, arriving packets and sending.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use mthca_abi::card::Number;
use mthca_abi::card::doorbell::SendDoorbell;
use mthca_abi::card::tavor::{MAX_RECEIVES, ReceiveDoorbell};
use mthca_abi::wire::header::MANAGEMENT_LANE;

use zerocopy::transmute;

use super::port::is_multicast;
use super::qp::QueuePair;
use super::{Chip, Core, Health};
use crate::packet::{Outbox, Packet, Route};
use crate::violation::Checked;

/// Queue pairs by table index. An entry may be stale, so each queue pair knows its own.
#[derive(Default)]
pub(super) struct Schedule {
    pub ready: VecDeque<u32>,
    pub timers: BinaryHeap<Reverse<(Duration, u32)>>,
}

impl Chip {
    fn ring_qp(
        &mut self,
        uar: u32,
        number: u32,
        action: impl FnOnce(&mut QueuePair, &mut Core) -> Checked,
    ) -> Checked {
        let qp = self.qps.get_mut(self.core.memory.tables.qps.index(number));
        let Some(qp) = qp.filter(|qp| qp.uar() == uar && qp.number() == number) else {
            return Err(breach!(DoorbellTarget, "UAR {uar} has no QP {number:#x}"));
        };
        let result = action(qp, &mut self.core);
        qp.reschedule(&mut self.core);
        result.map_err(|breach| breach.during(format_args!("QP {number:#x}")))
    }

    pub(super) fn ring_send(&mut self, uar: u32, bytes: [u8; 8]) -> Checked {
        // The second dword is the same on both generations.
        let SendDoorbell { queue, .. } = transmute!(bytes);
        self.ring_qp(uar, queue.qp(), |qp, core| qp.ring_send(core, bytes))
    }

    pub(super) fn ring_receive(&mut self, uar: u32, doorbell: ReceiveDoorbell) -> Checked {
        let ReceiveDoorbell { first, queue } = doorbell;
        let count = if queue.count() == 0 { MAX_RECEIVES } else { queue.count().into() };
        if first.units() == 0 {
            return self.core.ring_srq(uar, queue.number(), first.address(), count);
        }
        self.ring_qp(uar, queue.number(), |qp, core| qp.ring_receive(core, first, count))
    }

    /// Whether some queue pair is waiting for a turn.
    pub fn is_busy(&self) -> bool {
        self.health == Health::Working && !self.core.schedule.ready.is_empty()
    }

    /// In the network's time.
    pub fn next_timer(&self) -> Option<Duration> {
        let traps = self.core.ports.iter().filter_map(|port| port.next_trap());
        let earlier = |next: Option<Duration>, due| Some(next.map_or(due, |next| next.min(due)));
        traps.fold(self.next_qp_timer(), earlier).filter(|_| self.health == Health::Working)
    }

    fn next_qp_timer(&self) -> Option<Duration> {
        self.core.schedule.timers.peek().map(|Reverse((due, _))| *due)
    }

    /// Fires due timers, then lets one queue pair send a few packets.
    pub fn take_turn(&mut self, out: &mut Outbox) {
        if self.health != Health::Working {
            return;
        }
        self.hand_over_traps(out);
        while self.next_qp_timer().is_some_and(|due| due <= self.core.now)
            && let Some(Reverse((due, index))) = self.core.schedule.timers.pop()
        {
            if let Some(qp) = self.qps.get_mut(index) {
                qp.wake(&mut self.core, due);
            }
        }
        if self.is_busy()
            && let Some(index) = self.core.schedule.ready.pop_front()
            && let Some(qp) = self.qps.get_mut(index)
        {
            qp.take_turn(&mut self.core, out);
        }
    }

    pub fn count_sent(&mut self, port: u8, packet: &[u8]) {
        self.core.ports[usize::from(port) - 1].count_sent(packet);
    }

    pub fn receive(&mut self, route: Route, bytes: &[u8]) {
        if self.health != Health::Working {
            return;
        }
        if !route.loopback {
            self.core.ports[usize::from(route.port) - 1].count_received(bytes);
        }
        match Packet::parse(bytes).map(|packet| self.deliver(route, &packet)) {
            Ok(Ok(())) => {}
            Ok(Err(reason)) => tracing::debug!(reason, "a card discarded a packet"),
            Err(reason) => {
                let errors =
                    &mut self.core.ports[usize::from(route.port) - 1].counters.receive_errors;
                errors.set(errors.get().saturating_add(1));
                tracing::debug!(?reason, "a card discarded a malformed packet");
            }
        }
    }

    fn deliver(&mut self, route: Route, packet: &Packet) -> Result<(), &'static str> {
        let port = usize::from(route.port) - 1;
        if !route.loopback {
            self.core.ports[port].accept(packet)?;
        }
        let destination = packet.headers.bth.destination_qp.value();
        if (destination == 0) != (packet.headers.lrh.route.lane() == MANAGEMENT_LANE) {
            return Err("lane 15 is QP0's, and its only one");
        }
        if is_multicast(packet.headers.lrh.route.destination_lid()) {
            let grh = packet.headers.grh.filter(|_| destination == Number::MASK);
            let gid = grh.ok_or("multicast needs a GRH and QP 0xffffff")?.destination_gid;
            let members = self.core.memory.group_members(gid).unwrap_or_else(|breach| {
                self.core.breaches.push(breach);
                Vec::new()
            });
            let outcomes = members.into_iter().map(|qp| self.deliver_to(qp, false, port, packet));
            return outcomes.fold(Err("the group has no member here"), Result::or);
        }
        match self.special_qps.get(destination as usize) {
            Some(first) => {
                let number = first.ok_or("software has not claimed that QP")? + port as u32;
                self.deliver_to(number, true, port, packet)
            }
            None => self.deliver_to(destination, false, port, packet),
        }
    }

    fn deliver_to(
        &mut self,
        number: u32,
        special: bool,
        port: usize,
        packet: &Packet,
    ) -> Result<(), &'static str> {
        let qp = self.qps.get_mut(self.core.memory.tables.qps.index(number));
        let qp = qp.filter(|qp| qp.number() == number && qp.is_special() == special);
        let qp = qp.ok_or("there is no such QP")?;
        let result = qp.receive(&mut self.core, port, packet);
        qp.reschedule(&mut self.core);
        result
    }
}

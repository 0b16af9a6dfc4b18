//! Gives each queue pair its turn: for doorbells, timers, arriving packets and sending.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use mthca_abi::card::doorbell::SendDoorbell;
use mthca_abi::wire::header::MANAGEMENT_LANE;

use super::{Chip, Health};
use crate::packet::{Outbox, Packet, Route};
use crate::violation::Checked;

/// Queue pairs by table index. An entry may be stale, so each queue pair knows its own.
#[derive(Default)]
pub(super) struct Schedule {
    pub ready: VecDeque<u32>,
    pub timers: BinaryHeap<Reverse<(Duration, u32)>>,
}

impl Chip {
    pub(super) fn ring_send(&mut self, uar: u32, doorbell: SendDoorbell) -> Checked {
        let number = doorbell.queue.qp();
        let qp = self.qps.get_mut(self.core.memory.tables.qps.index(number));
        let Some(qp) = qp.filter(|qp| qp.uar() == uar && qp.number() == number) else {
            return Err(breach!(DoorbellTarget, "UAR {uar} has no QP {number:#x}"));
        };
        let result = qp.ring(&mut self.core, doorbell);
        qp.reschedule(&mut self.core);
        result.map_err(|breach| breach.during(format_args!("QP {number:#x}")))
    }

    /// Whether some queue pair is waiting for a turn.
    pub fn is_busy(&self) -> bool {
        self.health == Health::Working && !self.core.schedule.ready.is_empty()
    }

    /// In the network's time.
    pub fn next_timer(&self) -> Option<Duration> {
        let Reverse((due, _)) = self.core.schedule.timers.peek()?;
        (self.health == Health::Working).then_some(*due)
    }

    /// Fires due timers, then lets one queue pair send a few packets.
    pub fn take_turn(&mut self, out: &mut Outbox) {
        while self.next_timer().is_some_and(|due| due <= self.core.now)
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

    pub fn receive(&mut self, route: Route, bytes: &[u8]) {
        if self.health != Health::Working {
            return;
        }
        match Packet::parse(bytes).map(|packet| self.deliver(route, &packet)) {
            Ok(Ok(())) => {}
            Ok(Err(reason)) => tracing::debug!(reason, "a card discarded a packet"),
            Err(reason) => tracing::debug!(?reason, "a card discarded a malformed packet"),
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
        let special = self.special_qps.get(destination as usize);
        let number = match special {
            Some(first) => first.ok_or("software has not claimed that QP")? + port as u32,
            None => destination,
        };
        let qp = self.qps.get_mut(self.core.memory.tables.qps.index(number));
        let qp = qp.filter(|qp| qp.number() == number && qp.is_special() == special.is_some());
        let qp = qp.filter(|qp| qp.port() == port).ok_or("the port has no such QP")?;
        let result = qp.receive(&mut self.core, packet);
        qp.reschedule(&mut self.core);
        result
    }
}

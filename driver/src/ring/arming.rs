//! Going to sleep on a completion queue without missing a completion.

use std::sync::atomic::Ordering::{Acquire, Release};

use mthca_abi::card::doorbell::{
    self, ArmCommand, ArmDoorbell, ArmRequest, Record, RecordKind, RecordOwner,
};
use mthca_abi::card::tavor::{ARM_WITHOUT_INDEX, CqCommand, CqDoorbell, CqRequest};

use super::Bell;
use super::completion::{CompletionRing, Held, Polled};
use crate::error::PollError;
use crate::platform::sync::AtomicU32;

/// Counts a queue's completion events. A mem-free card ignores a request that has missed one.
#[derive(Default)]
pub struct Sequence(AtomicU32);

impl Sequence {
    /// Counts an event, and only then has `wake` tell the sleeper, who will arm again.
    pub fn advance(&self, wake: impl FnOnce()) {
        self.0.fetch_add(1, Release);
        wake();
    }

    fn next(&self) -> u8 {
        (self.0.load(Acquire).wrapping_add(1) % 4) as u8
    }
}

/// Asks for one event at the next completion. `bell` has the arm record.
///
/// A request made while the last one's event is on its way is lost, so arm again after every
/// wake-up.
pub fn arm(
    bell: &Bell,
    sequence: &Sequence,
    consumer_index: u32,
    command: ArmCommand,
    read_register: impl FnOnce(),
) {
    let Some(record) = &bell.record else {
        let command =
            if command == ArmCommand::Any { CqCommand::ArmAny } else { CqCommand::ArmSolicited };
        bell.doorbells.ring::<{ doorbell::CQ }>(CqDoorbell {
            request: CqRequest::pack(bell.number, command),
            parameter: ARM_WITHOUT_INDEX.into(),
        });
        // Tavor is given no index. A read makes sure that it has seen the request, and that we see
        // what it completed before.
        return read_register();
    };
    let (cq, sequence) = (bell.number, sequence.next());
    let owner = RecordOwner::new().with_kind(RecordKind::CqArm).with_number(cq);
    let owner = owner.with_sequence(sequence).with_command(command);
    record.replace(Record { counter: consumer_index.into(), owner });
    bell.doorbells.ring::<{ doorbell::CQ }>(ArmDoorbell {
        request: ArmRequest::new().with_cq(cq).with_sequence(sequence).with_command(command),
        consumer_index: consumer_index.into(),
    });
}

impl<T: Held> CompletionRing<T> {
    /// Polls, and if there is nothing, prepares a sleep. `listen` must make sure that the caller
    /// hears of every later wake-up, and `arm` is given the consumer index.
    #[inline]
    pub fn poll_or_arm<R, E: From<PollError>>(
        &mut self,
        finish: impl Fn(Polled<T>) -> R + Copy,
        listen: impl FnOnce() -> Result<(), E>,
        arm: impl FnOnce(u32),
    ) -> Result<Option<R>, E> {
        if let Some(found) = self.poll(finish)? {
            return Ok(Some(found));
        }
        // Whatever comes from here on is either found by the second poll or wakes the listener.
        listen()?;
        arm(self.synchronize());
        Ok(self.poll(finish)?)
    }
}

//! Connecting a queue pair to its peer.

use std::net::Ipv6Addr;
use std::time::Duration;

use mthca_abi::card::Number;
use mthca_abi::card::qp::{Optional, QpContext, Service};
use mthca_abi::wire::header::FIRST_MULTICAST_LID;
use mthca_firmware_cmds::commands::Transition;

use super::{ConnectOptions, QueuePair, ReceiveQueue, SendQueue};
use crate::error::{Error, Result, within};
use crate::hca::Limits;
use crate::verbs::{Connected, Path, Port};

pub(super) const REMOTE_ACCESS: Optional =
    Optional::REMOTE_READS.union(Optional::REMOTE_WRITES).union(Optional::REMOTE_ATOMICS);
/// What only the reliable transport sets, as is the next.
const WHEN_RECEIVING: Optional =
    Optional::RESPONDER_READ_DEPTH.union(Optional::RNR_TIMER).union(Optional::SCHEDULE_QUEUE);
const WHEN_SENDING: Optional = Optional::ACK_TIMEOUT
    .union(Optional::RETRIES)
    .union(Optional::RNR_RETRIES)
    .union(Optional::ALTERNATE_RNR_RETRIES)
    .union(Optional::REQUESTER_READ_DEPTH);

/// The one that Linux gives applications' RC queue pairs, apart from management traffic.
const SCHEDULE_QUEUE: u8 = 2;
const RNR_RETRY_FOR_EVER: u8 = 7;

/// What a peer needs to know to connect to a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    /// Its port's LID.
    pub lid: u16,
    /// Its port's GID, which only a [global route](ConnectOptions::global_route) needs.
    pub gid: Ipv6Addr,
    /// Its number.
    pub queue_pair: u32,
    /// The sequence number of the first packet that it will send.
    pub psn: u32,
}

impl<T: Connected> QueuePair<T> {
    /// Connects with the default [`ConnectOptions`].
    ///
    /// # Errors
    /// As for [`connect_with`](Self::connect_with).
    pub fn connect(self, peer: Endpoint) -> Result<(SendQueue<T>, ReceiveQueue<T>)> {
        self.connect_with(peer, &ConnectOptions::default())
    }

    /// Points the queue pair at `peer`, and splits it into halves that can go to different threads.
    ///
    /// Nothing is sent: the peer connects by itself, and should have before the first request's
    /// retries run out. The queue pair lives until both halves are dropped.
    ///
    /// # Errors
    /// [`Error::OverLimit`] or [`Error::Invalid`] for an attribute out of range. The queue pair is
    /// then dropped, and its receives complete as cancelled.
    pub fn connect_with(
        mut self,
        peer: Endpoint,
        options: &ConnectOptions,
    ) -> Result<(SendQueue<T>, ReceiveQueue<T>)> {
        let shared = &self.send.shared;
        let hca = shared.domain.hca();
        // Each transition carries only its own fields, as with Linux.
        let (mut receiving, mut sending) = (shared.context, shared.context);
        let (mut when_receiving, mut when_sending) =
            (Optional::PATH | REMOTE_ACCESS, Optional::empty());
        set_peer(&mut receiving, peer, options, &shared.port)?;
        sending.send_psn = Number::of(self.psn);
        if T::SERVICE == Service::Rc {
            set_responder(&mut receiving, options, &hca.limits)?;
            set_requester(&mut sending, options, &hca.limits)?;
            match hca.model.is_tavor() {
                true => receiving.tavor_schedule_queue = u32::from(SCHEDULE_QUEUE).into(),
                false => receiving.sizes.set_schedule_queue(SCHEDULE_QUEUE),
            }
            (when_receiving, when_sending) = (when_receiving | WHEN_RECEIVING, WHEN_SENDING);
        }

        shared.hardware.modify(Transition::StartReceiving, &receiving, when_receiving)?;
        shared.hardware.modify(Transition::StartSending, &sending, when_sending)?;
        self.send.bounds.reads = sending.requester.reads();
        Ok((self.send, self.receive))
    }
}

pub(super) fn check_unicast(path: &Path) -> Result<&Path> {
    if !(1..FIRST_MULTICAST_LID).contains(&path.lid) {
        return Err(Error::Invalid("a peer LID of 0 or in the multicast range"));
    }
    Ok(path)
}

fn set_peer(
    context: &mut QpContext,
    peer: Endpoint,
    options: &ConnectOptions,
    port: &Port,
) -> Result<()> {
    let (info, mut path) = (port.info()?, options.path);
    (path.lid, path.global) = (peer.lid, options.global_route.map(|route| (peer.gid, route)));
    context.path = check_unicast(&path)?.encode(port, &info)?;
    context.remote_qp = Number::of(within("a queue pair number", peer.queue_pair, Number::MASK)?);
    context.receive.set_psn(within("a starting PSN", peer.psn, Number::MASK)?);
    let mtu = options.mtu.unwrap_or(info.mtu);
    within("an MTU", mtu.bytes(), info.max_mtu.bytes())?;
    context.sizes.set_mtu(mtu as u8);
    context.sizes.set_log_max_message(Limits::MESSAGE_LEN.ilog2() as u8);
    context.responder.set_writes(options.remote_writes);
    Ok(())
}

fn set_responder(context: &mut QpContext, options: &ConnectOptions, limits: &Limits) -> Result<()> {
    let depth = options.responder_depth.unwrap_or(limits.responder_depth);
    within("a responder depth", depth, limits.responder_depth)?;
    context.responder = context
        .responder
        .with_log_read_depth(depth.next_power_of_two().ilog2() as u8)
        // The depth's field cannot say 0.
        .with_reads(options.remote_reads && depth > 0)
        .with_atomics(options.remote_atomics && depth > 0);
    context.receive.set_rnr_timer(rnr_code(options.rnr_delay)?);
    Ok(())
}

fn set_requester(context: &mut QpContext, options: &ConnectOptions, limits: &Limits) -> Result<()> {
    let depth = options.read_depth.unwrap_or(limits.responder_depth.min(limits.read_depth));
    within("a read depth", depth, limits.read_depth)?;
    context.requester = context
        .requester
        .with_retries(within("a retry count", options.retries, 7)?)
        .with_log_read_depth(depth.max(1).ilog2() as u8)
        .with_reads(depth > 0)
        .with_atomics(depth > 0);
    let rnr_retries = match options.rnr_retries {
        Some(count) => within("an RNR retry count", count, RNR_RETRY_FOR_EVER - 1)?,
        None => RNR_RETRY_FOR_EVER,
    };
    context.path.destination.set_rnr_retries(rnr_retries);
    context.alternate_path.destination.set_rnr_retries(rnr_retries);
    context.path.timing.set_ack_timeout(options.ack_timeout.map_or(Ok(0), timeout_code)?);
    Ok(())
}

fn timeout_code(timeout: Duration) -> Result<u8> {
    let nanos = within("an ACK timeout, in nanoseconds,", timeout.as_nanos(), 4096 << 31)?;
    // 0 would mean no timeout.
    Ok(nanos.div_ceil(4096).next_power_of_two().ilog2().max(1) as u8)
}

fn rnr_code(delay: Duration) -> Result<u8> {
    // 10, 20, 30, 40, 60, 80, 120 µs and so on. The longest has code 0.
    let micros = |step: u32| match step {
        1 => 10,
        _ if step.is_multiple_of(2) => 10 << (step / 2),
        _ => 15 << (step / 2),
    };
    let wanted =
        within("an RNR delay, in microseconds,", delay.as_nanos().div_ceil(1000), micros(32))?;
    Ok((1..32).find(|&step| micros(step) >= wanted).unwrap_or(0) as u8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_round_up_to_the_specifications_steps() {
        let code = |micros| rnr_code(Duration::from_micros(micros)).unwrap();
        let steps = [0, 10, 11, 30, 60, 640, 641, 1280, 491_520, 491_521, 655_360].map(code);
        assert_eq!(steps, [1, 1, 2, 3, 5, 12, 13, 14, 31, 0, 0]);
        assert!(rnr_code(Duration::MAX).is_err());

        let code = |nanos| timeout_code(Duration::from_nanos(nanos)).unwrap();
        assert_eq!([0, 8192, 8193, 67_000_000, 4096 << 31].map(code), [1, 1, 2, 14, 31]);
        assert!(timeout_code(Duration::MAX).is_err());
    }
}

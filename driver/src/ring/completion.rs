//! Polls a completion queue: matches each CQE to the request that it completes.
//!
//! A CQE names its request by QPN and WQE address. The poller finds the work queue, checks that the
//! address is that of a posted request, releases the CQE to the card, and then frees the slot. Four
//! kinds of request complete without a CQE of their own:
//!
//! - An unsignalled send, when the CQE of a later send arrives.
//! - On Tavor, the requests behind a failed one, for which the card writes a single error CQE.
//! - A receive that the card did not flush after its QP failed, which software flushes.
//! - The requests of a destroyed QP or a failed card, which are cancelled.
//!
//! A *silent* send that succeeds is not passed to the caller at all. Its slot is only freed.
//!
//! Sources: `mthca_poll_one` and `handle_error_cqe` in Linux's `mthca_cq.c`.

use std::collections::VecDeque;
use std::ops::ControlFlow;

use mthca_abi::card::cq::{Cqe, Syndrome};
use mthca_abi::wire::header::Grh;
use zerocopy::transmute;

use super::alerts::{Alert, Alerts};
use super::cqes::{CompletedWqe, CqBuffer, OldestCqe, ReceiveCqe};
use super::ownership::{OwnershipRing, OwnershipView};
use super::slots::Consumer;
use super::wq_table::{PeerQp, PolledWq, WqId, WqKind, WqRequests, WqTable};
use super::wq_updates::{QpnGuard, WqUpdate, WqUpdates};
use super::wqe::UdSideTable;
use crate::error::PollError;
use crate::platform::sync::Arc;

/// The poller's end of a CQ. `T` is what a request keeps in its slot.
pub struct CompletionRing<T> {
    pub(super) cqes: CqBuffer,
    pub(super) alerts: Arc<Alerts>,
    pub(super) wqs: WqTable<T>,
    wq_updates: Arc<WqUpdates<T>>,
    /// The destroyed or failed work queues that still have requests to hand back, oldest first.
    cleanups: VecDeque<Cleanup>,
    error_chain: Option<ErrorChain>,
    /// The slow path's result. If the slow path returned it, the compiler would pass the fast
    /// path's result through memory too.
    found: Option<PolledRequest<T>>,
}

/// What the poller needs from the value that a slot keeps for a posted request.
pub trait InFlight {
    /// Whether the card writes a CQE for the request even if it succeeds.
    fn is_signaled(&self) -> bool;
    /// Whether the request is to be reported only if it fails.
    fn is_silent(&self) -> bool;
    /// Whether the request is silent and unsignalled, and keeps nothing that must be dropped.
    fn is_forgettable(&self) -> bool;
    /// Whether the link to the request's WQE has the DBD bit, so that Tavor used up one doorbell
    /// count to reach it. That is so for the first send of a batch, and for every receive.
    fn starts_batch(&self) -> bool;
    /// Stores the GRH that a received datagram came with.
    fn keep_grh(&mut self, grh: Grh);
}

/// A request that has completed, and has been taken out of its slot.
pub struct PolledRequest<T> {
    pub request: T,
    pub qpn: u32,
    pub outcome: RequestOutcome,
}

/// How a request has completed.
pub enum RequestOutcome {
    /// A request on the send queue has succeeded.
    Sent,
    /// A receive has succeeded.
    Received(ReceiveCqe),
    /// The request has failed or was flushed. A connected send queue also names its remote QP.
    Failed(Syndrome, Option<PeerQp>),
    /// The QP was destroyed, or the card failed, before the request completed.
    Cancelled,
}

/// A work queue that holds requests for which the card will write no CQE.
struct Cleanup {
    id: WqId,
    /// The consumer index that the poller must reach first, so that the queue's waiting CQEs are
    /// delivered before its other requests.
    until: u32,
    cause: CleanupCause,
}

enum CleanupCause {
    /// The QP was destroyed. The queue's requests are cancelled, and then the queue is removed.
    Destroyed { _guard: QpnGuard },
    /// The QP is in the error state. The queue's requests before this position are flushed.
    Failed { position: u32 },
}

/// The result of matching a CQE against the posted requests.
enum CqeMatch<T> {
    Completes(PolledRequest<T>),
    /// The CQE flushes a receive that software has flushed or is about to, so it is discarded.
    Surplus,
    /// The CQE names no posted request.
    Unknown,
}

/// The flushed requests behind a failed one. Tavor writes one error CQE for them all.
struct ErrorChain {
    id: WqId,
    /// What is left of the error CQE's doorbell count: how many more links with the DBD bit the
    /// chain crosses.
    doorbells_left: u16,
}

/// The slot that a CQE names in a QP's own SQ or RQ.
struct NamedSlot<'a, T> {
    slots: &'a mut Consumer<T>,
    /// The index that the CQE gives. Nothing has yet checked that a request is posted there.
    index: u32,
    qpn: u32,
}

impl<T: InFlight> CompletionRing<T> {
    pub fn new(cqes: CqBuffer, wq_updates: Arc<WqUpdates<T>>) -> Self {
        let (alerts, wqs) = (Arc::clone(&wq_updates.alerts), WqTable::new());
        Self {
            cqes,
            alerts,
            wqs,
            wq_updates,
            cleanups: VecDeque::new(),
            error_chain: None,
            found: None,
        }
    }

    /// Brings the card's copy of the consumer index up to date, and returns the index.
    pub fn sync_consumer_index(&mut self) -> u32 {
        self.cqes.report_consumer_index();
        self.cqes.ring().consumer_index()
    }

    /// A copy of the oldest CQE, which is not consumed.
    pub fn peek(&self) -> Option<Cqe> {
        self.cqes.ring().peek().map(|entry| transmute!(entry.dwords()))
    }

    /// Whether there is neither a CQE nor an alert.
    #[inline(always)]
    pub fn is_surely_empty(&self) -> bool {
        !self.alerts.any() && self.cqes.ring().peek().is_none()
    }

    /// Whether a poll has more to do than read CQEs, such as the cleanup after a destroyed queue.
    #[cfg(feature = "raw")]
    pub fn has_alerts(&self) -> bool {
        self.alerts.any()
    }

    /// How many CQEs the card has written that have not been polled.
    pub fn unread_cqes(&self) -> u32 {
        self.cqes.ring().pending()
    }

    pub fn view(&self) -> OwnershipView {
        self.cqes.ring().view()
    }

    /// Switches to the `ring` that RESIZE_CQ has given the card. Call `sync_consumer_index` before
    /// that command.
    pub fn move_to(&mut self, ring: OwnershipRing, lag: u32) {
        let moved = self.cqes.move_to(ring, lag);
        self.cleanups
            .iter_mut()
            .for_each(|cleanup| cleanup.until = cleanup.until.wrapping_add(moved));
    }

    /// Completes at most one request, and returns what `finish` makes of it.
    #[inline(always)]
    pub fn poll<R>(
        &mut self,
        mut finish: impl FnMut(PolledRequest<T>) -> R,
    ) -> Result<Option<R>, PollError> {
        if !self.alerts.any() {
            let Some(mut cqe) = self.cqes.oldest() else { return Ok(None) };
            // The fast path: a successful send that is not silent, or a successful receive without
            // a GRH on a QP's own RQ. Each has its own copy of `finish`, in which the outcome is a
            // constant.
            match cqe.entry().succeeded_on() {
                Some(WqKind::Send) => {
                    if let Some(NamedSlot { slots, index, qpn }) =
                        named_slot(&mut self.wqs, &cqe, WqKind::Send)
                        && let Some(request) = complete_send(slots, index, &mut cqe)
                    {
                        return Ok(Some(finish(PolledRequest {
                            request,
                            qpn,
                            outcome: RequestOutcome::Sent,
                        })));
                    }
                }
                Some(WqKind::Receive) => {
                    if let Some(NamedSlot { slots, index, qpn }) =
                        named_slot(&mut self.wqs, &cqe, WqKind::Receive)
                        && let received = cqe.entry().receive_fields()
                        && !received.has_grh()
                        && let Some(request) = complete_named(slots, index, None, &mut cqe)
                    {
                        let outcome = RequestOutcome::Received(received);
                        return Ok(Some(finish(PolledRequest { request, qpn, outcome })));
                    }
                }
                None => {}
            }
        }
        std::hint::cold_path();
        self.poll_slow()?;
        let Some(polled) = self.found.take() else { return Ok(None) };
        Ok(Some(finish(polled)))
    }

    /// Handles all that the fast path does not, and leaves the completed request, if any, in
    /// `self.found`.
    #[inline(never)]
    fn poll_slow(&mut self) -> Result<(), PollError> {
        loop {
            let step = match self.step_without_lock() {
                Some(step) => step,
                None => self.slow_step()?,
            };
            let is_unreported = |polled: &mut PolledRequest<T>| {
                matches!(polled.outcome, RequestOutcome::Sent) && polled.request.is_silent()
            };
            if self.found.take_if(is_unreported).is_none() && step.is_break() {
                return Ok(());
            }
        }
    }

    /// Handles an empty CQ, and the successes that the fast path leaves: a silent send, and a
    /// receive on an SRQ or with a GRH. Returns `None` for what needs [`slow_step`](Self::slow_step).
    #[inline(always)]
    fn step_without_lock(&mut self) -> Option<ControlFlow<()>> {
        (!self.alerts.any()).then_some(())?;
        if let Some(entry) = self.cqes.ring().peek() {
            let kind = entry.succeeded_on()?;
            let outcome = match kind {
                WqKind::Send => RequestOutcome::Sent,
                WqKind::Receive => RequestOutcome::Received(entry.receive_fields()),
            };
            self.found = Some(self.complete(entry.successful_wqe(kind), outcome)?);
        }
        Some(ControlFlow::Break(()))
    }

    /// Completes the request that the oldest CQE names, or else an unsignalled send before that
    /// request. Returns `None`, and leaves the CQE, if it matches no posted request.
    #[inline(always)]
    fn complete(
        &mut self,
        wqe: CompletedWqe,
        mut outcome: RequestOutcome,
    ) -> Option<PolledRequest<T>> {
        let (wq, qpn) = (self.wqs.get(wqe.wq)?, wqe.wq.qpn());
        let named = wq.index_of(wqe.address);
        let grh_in = match outcome {
            RequestOutcome::Received(received) if received.has_grh() => {
                wq.side_table.as_ref().map(|side_table| (side_table, named))
            }
            _ => None,
        };
        let cqe = &mut self.cqes.oldest()?;
        let slots = match &mut wq.requests {
            WqRequests::Own(slots) => slots,
            WqRequests::Srq(slots) => {
                let request = slots.take(
                    named,
                    #[inline(always)]
                    |request| before_freeing(request, grh_in, cqe),
                )?;
                return Some(PolledRequest { request, qpn, outcome });
            }
        };
        // For a failed receive in the ring's last WQE, MT25204 firmware 1.0.800 and MT25208
        // firmware 5.1.400 can report an address just below the ring. Like Linux's
        // `mthca_poll_one`, treat any receive address below the ring as that of the last WQE.
        let is_send = wqe.wq.is_send();
        let index = if !is_send && named.cast_signed() < 0 { slots.last_index() } else { named };
        if matches!(outcome, RequestOutcome::Sent) {
            slots.forget_before(index, T::is_forgettable);
        }
        let request = if is_send && !slots.is_oldest(index) {
            outcome = RequestOutcome::Sent;
            complete_unsignaled(slots, index)
        } else {
            complete_named(slots, index, grh_in, cqe)
        }?;
        Some(PolledRequest { request, qpn, outcome })
    }

    /// One step of the slow path, which handles alerts and error CQEs. Returns `Continue` if it has
    /// completed no request but another step may.
    #[cold]
    #[inline(never)]
    fn slow_step(&mut self) -> Result<ControlFlow<()>, PollError> {
        // The alerts are read before the CQ, so that the CQEs which the card wrote before it
        // stopped are delivered before the error.
        let stopped = [Alert::DmaRevoked, Alert::DeviceFailed, Alert::Overrun];
        let [dma_revoked, failed, overrun] = stopped.map(|alert| self.alerts.is_raised(alert));
        // The CQE is read before the work queue updates, so that the update which attaches the
        // CQE's queue is not missed.
        let entry = self
            .cqes
            .ring()
            .peek()
            .map(|entry| (entry.completed_wqe(), entry.receive_fields(), entry.dwords()));
        self.apply_wq_updates();
        self.found = self.flush_error_chain().or_else(|| self.clean_up_one());
        if self.found.is_some() {
            return Ok(ControlFlow::Break(()));
        }
        if let Some((wqe, received, dwords)) = entry {
            let (queue_pair, address) = (wqe.wq.qpn(), wqe.address);
            let result = match self.match_cqe(wqe, received, transmute!(dwords)) {
                CqeMatch::Completes(polled) => {
                    self.found = Some(polled);
                    return Ok(ControlFlow::Break(()));
                }
                CqeMatch::Surplus => Ok(ControlFlow::Continue(())),
                CqeMatch::Unknown => Err(PollError::UnknownRequest { queue_pair, address }),
            };
            self.cqes.oldest().iter_mut().for_each(OldestCqe::release);
            return result;
        } else if !self.cleanups.is_empty() && self.cqes.ring().peek().is_some() {
            // A CQE has arrived since the CQ was read above, and a cleanup waits behind it. Look
            // again now: if that CQE is unsolicited, no event may wake the caller to do so.
            return Ok(ControlFlow::Continue(()));
        } else if dma_revoked || failed {
            let left = dma_revoked.then(|| self.wqs.find_map(cancel_oldest)).flatten();
            self.found = Some(left.ok_or(PollError::DeviceFailed)?);
        } else if overrun {
            return Err(PollError::Overrun);
        }
        Ok(ControlFlow::Break(()))
    }

    /// Matches the oldest CQE, of any kind, to a request. All 24 bits of the QPN must match, as in
    /// Linux's `mthca_cq_clean`.
    fn match_cqe(&mut self, wqe: CompletedWqe, received: ReceiveCqe, cqe: Cqe) -> CqeMatch<T> {
        let Some(wq) = self.wqs.get(wqe.wq) else { return CqeMatch::Unknown };
        if wqe.is_error {
            wq.on_failure.iter().for_each(|report| report());
        }
        let is_flush = wqe.is_error && cqe.error().syndrome == Syndrome::WrFlush;
        if is_flush && wq.has_stale_flushes {
            return CqeMatch::Surplus;
        }
        let may_be_flushed = is_flush && wq.is_software_flushed();
        match self.complete_any(wqe, received, cqe) {
            Some(polled) => CqeMatch::Completes(polled),
            None if may_be_flushed => CqeMatch::Surplus,
            None => CqeMatch::Unknown,
        }
    }

    /// Completes a request with the outcome that its CQE gives. After one of Tavor's error CQEs,
    /// starts an error chain if more requests are posted behind the failed one.
    fn complete_any(
        &mut self,
        wqe: CompletedWqe,
        received: ReceiveCqe,
        cqe: Cqe,
    ) -> Option<PolledRequest<T>> {
        let wq = self.wqs.get(wqe.wq)?;
        let outcome = match (wqe.is_error, wqe.wq.is_send()) {
            (true, _) => RequestOutcome::Failed(cqe.error().syndrome, wq.peer.get()),
            (false, true) => RequestOutcome::Sent,
            (false, false) => RequestOutcome::Received(received),
        };
        let has_successor = wq.holds_several();
        let polled = self.complete(wqe, outcome)?;
        let RequestOutcome::Failed(syndrome, peer) = polled.outcome else { return Some(polled) };
        self.wq_updates.on_error.iter().for_each(|report| report(wqe.wq, syndrome, peer));
        if self.cqes.is_tavor() && has_successor {
            self.error_chain =
                Some(ErrorChain { id: wqe.wq, doorbells_left: cqe.error().db_cnt.get() });
            self.alerts.raise(Alert::ErrorChain);
        }
        Some(polled)
    }

    /// Completes the next request of Tavor's error chain as flushed.
    ///
    /// The slots record which links have the DBD bit, so the poller never reads the poster's WQEs;
    /// nor does illumos's `tavor_cq_errcqe_consume`. An SRQ has no chains, as each of its receives
    /// gets a CQE.
    ///
    /// A chain ends at the last posted request, whatever doorbell count the card gave. Otherwise it
    /// would take in requests that are posted after the queue has been resumed.
    fn flush_error_chain(&mut self) -> Option<PolledRequest<T>> {
        let ErrorChain { id, doorbells_left } = self.error_chain.as_mut()?;
        let (qpn, mut wq) = (id.qpn(), self.wqs.get(*id));
        let has_successor = wq.as_deref_mut().is_some_and(PolledWq::holds_several);
        let peer = wq.as_ref().and_then(|wq| wq.peer.get());
        let reached = |request: &mut T| {
            let left = doorbells_left.checked_sub(request.starts_batch().into());
            left.inspect(|&left| *doorbells_left = left).is_some()
        };
        let request = match wq {
            Some(PolledWq { requests: WqRequests::Own(slots), .. }) => slots.pop_if(reached),
            _ => None,
        };
        if request.is_none() || !has_successor {
            self.end_error_chain();
        }
        Some(PolledRequest {
            request: request?,
            qpn,
            outcome: RequestOutcome::Failed(Syndrome::WrFlush, peer),
        })
    }

    fn end_error_chain(&mut self) {
        self.error_chain = None;
        self.alerts.lower(Alert::ErrorChain);
    }

    /// Applies the work queue updates that other threads have queued.
    fn apply_wq_updates(&mut self) {
        // Counting the waiting CQEs takes a walk over them, so it is left until a cleanup needs it.
        let mut end = None;
        let mut until = |ring: &OwnershipRing| {
            *end.get_or_insert_with(|| ring.consumer_index().wrapping_add(ring.pending()))
        };
        for update in self.wq_updates.take() {
            match update {
                WqUpdate::Attach(wq) => self.wqs.insert(wq),
                WqUpdate::Detach(id, None) => {
                    // An unfinished software flush would go on to flush the receives of a new queue
                    // with the same ID.
                    if self.wqs.get(id).is_some_and(|wq| wq.is_software_flushed()) {
                        self.cleanups.retain(|cleanup| cleanup.id != id);
                    }
                    self.wqs.remove(id);
                    // An unfinished error chain would run on into a new queue with the same ID.
                    if self.error_chain.as_ref().is_some_and(|error_chain| error_chain.id == id) {
                        self.end_error_chain();
                    }
                }
                WqUpdate::Detach(id, Some(_guard)) => {
                    self.start_cleanup(Cleanup {
                        id,
                        until: until(self.cqes.ring()),
                        cause: CleanupCause::Destroyed { _guard },
                    });
                }
                WqUpdate::Flush(id, position) => {
                    self.start_cleanup(Cleanup {
                        id,
                        until: until(self.cqes.ring()),
                        cause: CleanupCause::Failed { position },
                    });
                }
            }
        }
    }

    fn start_cleanup(&mut self, cleanup: Cleanup) {
        self.cleanups.push_back(cleanup);
        self.alerts.raise(Alert::Cleanup);
    }

    /// Hands back one request of a destroyed or failed work queue, once all that queue's CQEs have
    /// been delivered.
    fn clean_up_one(&mut self) -> Option<PolledRequest<T>> {
        while let Some(&Cleanup { id, until, ref cause }) = self.cleanups.front() {
            if self.cqes.ring().consumer_index().wrapping_sub(until).cast_signed() < 0 {
                return None;
            }
            let polled = self.wqs.get(id).and_then(|wq| match *cause {
                CleanupCause::Destroyed { .. } => cancel_oldest(wq),
                CleanupCause::Failed { position } => flush_oldest(wq, position),
            });
            if polled.is_some() {
                return polled;
            }
            if let CleanupCause::Destroyed { .. } = cause {
                self.wqs.remove(id);
            }
            self.cleanups.pop_front();
        }
        self.alerts.lower(Alert::Cleanup);
        None
    }
}

/// The CQ's queue pairs keep its `WqUpdates` alive, so they must be closed here. Otherwise updates
/// that nobody will read would keep their buffers and QPNs.
impl<T> Drop for CompletionRing<T> {
    fn drop(&mut self) {
        self.wq_updates.close();
    }
}

/// Finds the slot that a successful CQE names. Returns `None` if the work queue is unknown or takes
/// its receives from an SRQ.
#[inline(always)]
fn named_slot<'a, T>(
    wqs: &'a mut WqTable<T>,
    cqe: &OldestCqe<'_>,
    kind: WqKind,
) -> Option<NamedSlot<'a, T>> {
    let CompletedWqe { wq: id, address, .. } = cqe.entry().successful_wqe(kind);
    let wq = wqs.get(id)?;
    match (wq.index_of(address), &mut wq.requests) {
        (index, WqRequests::Own(slots)) => Some(NamedSlot { slots, index, qpn: id.qpn() }),
        _ => None,
    }
}

/// Completes the oldest send that is to be reported, given a successful CQE for the WQE at `index`.
/// Returns `None` at a silent send that cannot just be forgotten.
#[inline(always)]
fn complete_send<T: InFlight>(
    slots: &mut Consumer<T>,
    index: u32,
    cqe: &mut OldestCqe<'_>,
) -> Option<T> {
    if !slots.is_oldest(index) {
        slots.holds(index).then_some(())?;
        if slots.is_oldest_such(|earlier| !earlier.is_signaled() && !earlier.is_silent()) {
            return slots.pop();
        }
        slots.forget_before(index, T::is_forgettable);
        slots.is_oldest(index).then_some(())?;
    }
    slots.pop_if(
        #[inline(always)]
        |request| (!request.is_silent()).then(|| cqe.release()).is_some(),
    )
}

/// If the oldest request is the one at `index`, releases `cqe` and then takes the request out of
/// its slot. `grh_in` is the side table and the index at which the request's GRH lies, if it has
/// one.
#[inline(always)]
fn complete_named<T: InFlight>(
    slots: &mut Consumer<T>,
    index: u32,
    grh_in: Option<(&UdSideTable, u32)>,
    cqe: &mut OldestCqe<'_>,
) -> Option<T> {
    slots.is_oldest(index).then_some(())?;
    slots.pop_if(
        #[inline(always)]
        |request| {
            before_freeing(request, grh_in, cqe);
            true
        },
    )
}

/// Completes the oldest send, if it is unsignalled and the send at `index` is posted. The CQE for
/// `index` implies that the earlier sends succeeded, and stays in the CQ until its own request is
/// the oldest.
///
/// A signalled send is never completed this way, as it always gets its own CQE (the `c` bit of
/// `wqe_segment_ctrl_send` in both PRMs).
#[inline(always)]
fn complete_unsignaled<T: InFlight>(slots: &mut Consumer<T>, index: u32) -> Option<T> {
    slots.holds(index).then_some(())?;
    slots.pop_if(
        #[inline(always)]
        |request| !request.is_signaled(),
    )
}

/// The two steps that must come before a request's slot is freed. The GRH is copied, or the next
/// receive in that slot could overwrite it. The CQE is released, or the next request in that slot
/// could overrun the CQ.
#[inline(always)]
fn before_freeing<T: InFlight>(
    request: &mut T,
    grh_in: Option<(&UdSideTable, u32)>,
    cqe: &mut OldestCqe<'_>,
) {
    if let Some((side_table, position)) = grh_in {
        keep_grh(request, side_table, position);
    }
    cqe.release();
}

#[inline(never)]
fn keep_grh<T: InFlight>(request: &mut T, side_table: &UdSideTable, position: u32) {
    request.keep_grh(side_table.grh(position));
}

/// Cancels the oldest request of `wq`. An SRQ's requests are left alone, because another CQ may
/// still have CQEs for them.
fn cancel_oldest<T>(wq: &mut PolledWq<T>) -> Option<PolledRequest<T>> {
    let WqRequests::Own(slots) = &mut wq.requests else { return None };
    Some(PolledRequest {
        request: slots.pop()?,
        qpn: wq.id.qpn(),
        outcome: RequestOutcome::Cancelled,
    })
}

/// Completes the oldest request of `wq` as flushed, if it was posted before `position`.
fn flush_oldest<T>(wq: &mut PolledWq<T>, position: u32) -> Option<PolledRequest<T>> {
    let WqRequests::Own(slots) = &mut wq.requests else { return None };
    let outcome = RequestOutcome::Failed(Syndrome::WrFlush, None);
    Some(PolledRequest { request: slots.pop_before(position)?, qpn: wq.id.qpn(), outcome })
}

//! Posting lists of work requests. A failure stops at the request that `bad` then points to, and
//! the requests before that one stay posted.
//!
//! A program need not initialise the fields that a request does not use, so they are read one by
//! one, and never as a whole structure.
//!
//! The commonest requests are recognised first. They go through the same code of the driver as all
//! others, but each kind has its own inlined copy, which is spared the tests for the other kinds.

use std::ffi::c_int;
use std::hint::cold_path;
use std::slice;

use mthca::raw::{
    LoneSegment, Operation, ReceiveBatch, ReceiveQueue, Segment, SendBatch, SendQueue, SendRequest,
};
use mthca::{PostError, RemoteAddress};
use mthca_abi::card::Number;

use crate::abi::*;
use crate::address::Ah;
use crate::errors::ErrnoResult;
use crate::export::{Errno, OrErrno, callback};
use crate::objects::Object;
use crate::qp::Qp;
use crate::srq::Srq;

const _: () = {
    use std::mem::offset_of;
    assert!(size_of::<Segment>() == size_of::<ibv_sge>());
    assert!(offset_of!(Segment, len) == offset_of!(ibv_sge, length));
    assert!(offset_of!(Segment, lkey) == offset_of!(ibv_sge, lkey));
};

callback! {
    in data_path_guard;

    /// The header's `ibv_post_send`.
    pub(crate) unsafe fn post_send(qp: *mut ibv_qp, wr: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) -> OrErrno {
        // SAFETY: the header has followed `qp` to get here. The caller gives a list of requests and
        // a place for the bad one, and means the card to use the memory that the requests name.
        unsafe {
            let qp = Object::<Qp>::trusted(qp);
            let mut queue = qp.send.lock();
            let posted = match &mut *queue {
                _ if wr.is_null() => return Ok(()),
                None => Err(Errno::INVAL),
                Some(queue) if (*wr).next.is_null() => {
                    match decode_common(added_flags(qp), wr, #[inline(always)] |request| queue.post(request)) {
                        Some(Ok(())) => return Ok(()),
                        Some(failed) => failed,
                        None => post_any_send(qp, queue, wr),
                    }
                }
                Some(queue) => return post_send_list(qp, queue, wr, bad),
            };
            posted.inspect_err(|_| report(bad, wr))
        }
    }

    /// The header's `ibv_post_recv`.
    pub(crate) unsafe fn post_recv(qp: *mut ibv_qp, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> OrErrno {
        // SAFETY: as in `post_send`.
        unsafe {
            let qp = Object::<Qp>::trusted(qp);
            match &mut *qp.receive.lock() {
                _ if wr.is_null() => Ok(()),
                Some(queue) if qp.srq.is_none() => match lone_segment((*wr).sg_list, (*wr).num_sge) {
                    Some(segment) if (*wr).next.is_null() => {
                        queue.post((*wr).wr_id, segment).errno().inspect_err(|_| report(bad, wr))
                    }
                    _ => post_own_receive_list(queue, wr, bad),
                },
                _ => {
                    report(bad, wr);
                    Err(Errno::INVAL)
                }
            }
        }
    }

    /// The header's `ibv_post_srq_recv`.
    pub(crate) unsafe fn post_srq_recv(srq: *mut ibv_srq, wr: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> OrErrno {
        // SAFETY: as in `post_send`.
        unsafe { post_receive_list(Object::<Srq>::trusted(srq).queue.lock().batch(), wr, bad) }
    }
}

/// # Safety
/// `bad` must be null or valid for writing.
#[cold]
unsafe fn report<T>(bad: *mut *mut T, wr: *mut T) {
    if !bad.is_null() {
        // SAFETY: the caller's promise.
        unsafe { bad.write(wr) };
    }
}

/// Posts one request of any kind. It is not inlined, so that the common kinds keep the registers.
///
/// # Safety
/// As for `ibv_post_send`.
#[inline(never)]
unsafe fn post_any_send(qp: &Qp, queue: &mut SendQueue, wr: *const ibv_send_wr) -> OrErrno {
    // SAFETY: the caller's promise.
    unsafe { queue.post(decode(qp, wr)?) }.errno()
}

/// Posts the list that starts at `wr`, with one doorbell.
///
/// # Safety
/// As for `ibv_post_send`, and `wr` must not be null.
#[inline(never)]
unsafe fn post_send_list(
    qp: &Qp,
    queue: &mut SendQueue,
    mut wr: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> OrErrno {
    let added_flags = added_flags(qp);
    let posted = queue.batch(
        #[inline(always)]
        |batch| loop {
            // SAFETY: the caller's promise.
            unsafe {
                batch.post(decode(qp, wr)?).errno()?;
                // A list mostly repeats one kind of request, so the loop for that kind goes on.
                let post_alike = match ((*wr).opcode, (*wr).send_flags & IBV_SEND_INLINE != 0) {
                    (IBV_WR_RDMA_WRITE, false) => post_common_sends::<IBV_WR_RDMA_WRITE, false>,
                    (IBV_WR_RDMA_WRITE, true) => post_common_sends::<IBV_WR_RDMA_WRITE, true>,
                    (_, false) => post_common_sends::<IBV_WR_SEND, false>,
                    (_, true) => post_common_sends::<IBV_WR_SEND, true>,
                };
                wr = post_alike(batch, added_flags, (*wr).next);
            }
            if wr.is_null() {
                return Ok(());
            }
        },
    );
    // SAFETY: the caller's promise.
    posted.inspect_err(|_| unsafe { report(bad, wr) })
}

/// Adds requests from `wr` on while they are common and of one kind, and returns the first that it
/// has not added. The caller tries that one again, and reports its failure if it has one. This is
/// not inlined, so that its loop has the registers to itself.
///
/// # Safety
/// As for `ibv_post_send`.
#[inline(never)]
unsafe fn post_common_sends<const OPCODE: u32, const IS_INLINE: bool>(
    batch: &mut SendBatch<'_>,
    added_flags: u32,
    mut wr: *mut ibv_send_wr,
) -> *mut ibv_send_wr {
    while !wr.is_null() && batch.is_in_run() {
        // SAFETY: the caller's promise.
        unsafe {
            let is_inline = (*wr).send_flags & IBV_SEND_INLINE != 0;
            if (*wr).opcode != OPCODE || is_inline != IS_INLINE {
                break;
            }
            let posted = decode_common(
                added_flags,
                wr,
                #[inline(always)]
                |request| batch.post(request),
            );
            let Some(Ok(())) = posted else { break };
            wr = (*wr).next;
        }
    }
    wr
}

/// Keeps the loop over a list out of `post_recv`, where it would slow a single receive down.
///
/// # Safety
/// As for `ibv_post_recv`.
#[inline(never)]
unsafe fn post_own_receive_list(
    queue: &mut ReceiveQueue,
    wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> OrErrno {
    // SAFETY: the caller's promise.
    unsafe { post_receive_list(queue.batch(), wr, bad) }
}

/// Like [`post_send_list`], for receives.
///
/// # Safety
/// As for `ibv_post_recv`.
#[inline(always)]
unsafe fn post_receive_list(
    mut batch: impl ReceiveBatch,
    mut wr: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> OrErrno {
    let mut posted = Ok(());
    // SAFETY: the caller's promise.
    unsafe {
        while !wr.is_null() {
            let (id, list, count) = ((*wr).wr_id, (*wr).sg_list, (*wr).num_sge);
            posted = if let Some(segment) = lone_segment(list, count) {
                batch.post(id, segment).errno()
            } else {
                cold_path();
                match segments(list, count) {
                    Ok(segments) => batch.post(id, segments).errno(),
                    Err(error) => Err(error),
                }
            };
            if posted.is_err() {
                report(bad, wr);
                break;
            }
            wr = (*wr).next;
        }
    }
    batch.publish();
    posted
}

/// # Safety
/// As for [`segments`].
#[inline(always)]
unsafe fn lone_segment(list: *const ibv_sge, count: c_int) -> Option<LoneSegment> {
    if count != 1 {
        return None;
    }
    // SAFETY: the caller's promise, and the two types have one layout.
    LoneSegment::new(unsafe { list.cast::<Segment>().as_ref() }?)
}

/// # Safety
/// `list` must be null or point to `count` segments.
#[inline(always)]
unsafe fn segments<'a>(list: *const ibv_sge, count: c_int) -> Result<&'a [Segment], Errno> {
    match count {
        // SAFETY: the caller's promise, and the two types have one layout.
        1.. if !list.is_null() => Ok(unsafe { slice::from_raw_parts(list.cast(), count as usize) }),
        0 => Ok(&[]),
        _ => Err(Errno::INVAL),
    }
}

/// The flags that make a send uncommon.
const UNCOMMON_FLAGS: u32 = IBV_SEND_FENCE | IBV_SEND_SOLICITED;

/// The flags that [`decode_common`] adds to each send. No datagram is common, and saying so here
/// saves a test of the transport for each request of a list.
#[inline(always)]
fn added_flags(qp: &Qp) -> u32 {
    if qp.qp_type == IBV_QPT_UD { UNCOMMON_FLAGS } else { qp.forced_flags }
}

/// Passes a request to `post` if it is of a common kind: a send or a write of one segment on a
/// connected queue pair, without immediate data, and neither fenced nor solicited.
///
/// # Safety
/// As for [`decode`].
#[inline(always)]
unsafe fn decode_common(
    added_flags: u32,
    wr: *const ibv_send_wr,
    mut post: impl FnMut(SendRequest<'_, LoneSegment>) -> Result<(), PostError>,
) -> Option<OrErrno> {
    // SAFETY: the caller's promise.
    unsafe {
        let flags = (*wr).send_flags | added_flags;
        if flags & UNCOMMON_FLAGS != 0 {
            return None;
        }
        let send = SendRequest {
            id: (*wr).wr_id,
            operation: Operation::Send,
            segments: lone_segment((*wr).sg_list, (*wr).num_sge)?,
            immediate: None,
            is_inline: false,
            signaled: flags & IBV_SEND_SIGNALED != 0,
            solicited: false,
            fence: false,
        };
        let write = move || SendRequest { operation: Operation::Write(rdma_target(wr)), ..send };
        Some(match ((*wr).opcode, (*wr).send_flags & IBV_SEND_INLINE != 0) {
            (IBV_WR_SEND, false) => post(send).errno(),
            (IBV_WR_SEND, true) => post(SendRequest { is_inline: true, ..send }).errno(),
            (IBV_WR_RDMA_WRITE, false) => post(write()).errno(),
            (IBV_WR_RDMA_WRITE, true) => post(SendRequest { is_inline: true, ..write() }).errno(),
            _ => return None,
        })
    }
}

/// # Safety
/// `wr` must be an RDMA read or write.
#[inline(always)]
unsafe fn rdma_target(wr: *const ibv_send_wr) -> RemoteAddress {
    // SAFETY: the caller's promise.
    unsafe { RemoteAddress { address: (*wr).wr.rdma.remote_addr, key: (*wr).wr.rdma.rkey } }
}

/// Converts a request of any kind.
///
/// # Safety
/// `wr` must be a request whose fields are set as its opcode and the transport require.
#[inline(always)]
unsafe fn decode<'a>(
    qp: &Qp,
    wr: *const ibv_send_wr,
) -> Result<SendRequest<'a, &'a [Segment]>, Errno> {
    // SAFETY: the caller's promise. Each arm reads only the fields of its own opcode.
    unsafe {
        let (opcode, flags) = ((*wr).opcode, (*wr).send_flags | qp.forced_flags);
        let segments = segments((*wr).sg_list, (*wr).num_sge)?;
        let atomic = || {
            let (address, key) = ((*wr).wr.atomic.remote_addr, (*wr).wr.atomic.rkey);
            (RemoteAddress { address, key }, (*wr).wr.atomic.compare_add)
        };
        let operation = match (opcode, qp.qp_type) {
            (IBV_WR_SEND | IBV_WR_SEND_WITH_IMM, IBV_QPT_UD) => {
                let ibv_send_wr_ud { ah, remote_qpn, remote_qkey: qkey } = (*wr).wr.ud;
                crate::errors::require(!ah.is_null())?;
                let address = &Object::<Ah>::trusted(ah).vector;
                Operation::SendTo { address, qpn: remote_qpn & Number::MASK, qkey }
            }
            (IBV_WR_SEND | IBV_WR_SEND_WITH_IMM, _) => Operation::Send,
            (IBV_WR_RDMA_WRITE | IBV_WR_RDMA_WRITE_WITH_IMM, IBV_QPT_RC | IBV_QPT_UC) => {
                Operation::Write(rdma_target(wr))
            }
            (IBV_WR_RDMA_READ, IBV_QPT_RC) => Operation::Read(rdma_target(wr)),
            (IBV_WR_ATOMIC_CMP_AND_SWP, IBV_QPT_RC) => {
                let (at, expected) = atomic();
                Operation::CompareSwap { at, expected, new: (*wr).wr.atomic.swap }
            }
            (IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_QPT_RC) => {
                let (at, addend) = atomic();
                Operation::FetchAdd { at, addend }
            }
            // These belong to windows of type 2, and to newer cards.
            (IBV_WR_LOCAL_INV..=IBV_WR_DRIVER1 | IBV_WR_FLUSH | IBV_WR_ATOMIC_WRITE, _) => {
                return Err(Errno::OPNOTSUPP);
            }
            _ => return Err(Errno::INVAL),
        };
        let has_immediate = matches!(opcode, IBV_WR_SEND_WITH_IMM | IBV_WR_RDMA_WRITE_WITH_IMM);
        let carries_data = has_immediate || matches!(opcode, IBV_WR_SEND | IBV_WR_RDMA_WRITE);
        Ok(SendRequest {
            id: (*wr).wr_id,
            operation,
            segments,
            immediate: has_immediate.then(|| u32::from_be((*wr).imm_data)),
            is_inline: flags & IBV_SEND_INLINE != 0 && carries_data,
            signaled: flags & IBV_SEND_SIGNALED != 0,
            solicited: flags & IBV_SEND_SOLICITED != 0,
            fence: flags & IBV_SEND_FENCE != 0,
        })
    }
}

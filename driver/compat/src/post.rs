//! Posting lists of work requests. A failure stops at the request that `bad` then points to, and
//! the requests before that one stay posted.
//!
//! A program need not initialise the fields that a request does not use, so they are read one by
//! one, and never as a whole structure.

use std::ffi::c_int;
use std::slice;

use mthca::raw::{Operation, ReceiveBatch, Segment, SendRequest};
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
    /// The header's `ibv_post_send`.
    pub(crate) unsafe fn post_send(qp: *mut ibv_qp, first: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) -> OrErrno {
        let mut wr = first;
        // SAFETY: the header has followed `qp` to get here. The caller gives a list of requests and
        // a place for the bad one, and means the card to use the memory that the requests name.
        unsafe {
            let qp = Object::<Qp>::trusted(qp);
            let posted = match &mut *qp.send.lock() {
                _ if wr.is_null() => Ok(()),
                None => Err(Errno::INVAL),
                Some(queue) if (*wr).next.is_null() => {
                    decode(qp, wr, #[inline(always)] |request| queue.post(request))
                }
                Some(queue) => post_send_list(qp, queue, &mut wr),
            };
            posted.inspect_err(|_| report(bad, wr))
        }
    }

    /// The header's `ibv_post_recv`.
    pub(crate) unsafe fn post_recv(qp: *mut ibv_qp, first: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> OrErrno {
        let mut wr = first;
        // SAFETY: as in `post_send`.
        unsafe {
            let qp = Object::<Qp>::trusted(qp);
            let posted = match &mut *qp.receive.lock() {
                _ if wr.is_null() => Ok(()),
                Some(queue) if qp.srq.is_none() => match (*wr).next.is_null() {
                    true => segments((*wr).sg_list, (*wr).num_sge)
                        .and_then(#[inline(always)] |segments| queue.post((*wr).wr_id, segments).errno()),
                    false => post_receive_list(queue.batch(), &mut wr),
                },
                _ => Err(Errno::INVAL),
            };
            posted.inspect_err(|_| report(bad, wr))
        }
    }

    /// The header's `ibv_post_srq_recv`.
    pub(crate) unsafe fn post_srq_recv(srq: *mut ibv_srq, first: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> OrErrno {
        let mut wr = first;
        // SAFETY: as in `post_send`.
        unsafe {
            let posted = post_receive_list(Object::<Srq>::trusted(srq).queue.lock().batch(), &mut wr);
            posted.inspect_err(|_| report(bad, wr))
        }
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

/// Posts the list from `next` on, and leaves `next` at the first request that was not posted.
///
/// # Safety
/// As for `ibv_post_send`.
#[inline(never)]
unsafe fn post_send_list(
    qp: &Qp,
    queue: &mut mthca::raw::SendQueue,
    next: &mut *mut ibv_send_wr,
) -> OrErrno {
    queue.batch(
        #[inline(always)]
        |batch| {
            let mut wr = *next;
            while !wr.is_null() {
                // SAFETY: the caller's promise.
                unsafe {
                    decode(
                        qp,
                        wr,
                        #[inline(always)]
                        |request| batch.post(request),
                    )
                    .inspect_err(|_| *next = wr)?;
                    wr = (*wr).next;
                }
            }
            Ok(())
        },
    )
}

/// Like [`post_send_list`], for receives.
///
/// # Safety
/// As for `ibv_post_recv`.
#[inline(always)]
unsafe fn post_receive_list(mut batch: impl ReceiveBatch, next: &mut *mut ibv_recv_wr) -> OrErrno {
    let mut posted = Ok(());
    // SAFETY: the caller's promise.
    while let Some(wr) = unsafe { next.as_ref() } {
        // SAFETY: the caller's promise.
        posted = unsafe { segments(wr.sg_list, wr.num_sge) }.and_then(
            #[inline(always)]
            // SAFETY: the caller's promise.
            |segments| unsafe { batch.post(wr.wr_id, segments) }.errno(),
        );
        if posted.is_err() {
            break;
        }
        *next = wr.next;
    }
    batch.publish();
    posted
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

/// Passes a request to `post`. A plain send and a plain write each have their own copy of `post`, in
/// which the operation is a constant.
///
/// # Safety
/// `wr` must be a request whose fields are set as its opcode and the transport require.
#[inline(always)]
unsafe fn decode(
    qp: &Qp,
    wr: *const ibv_send_wr,
    mut post: impl FnMut(&SendRequest<'_>) -> Result<(), PostError>,
) -> OrErrno {
    // SAFETY: the caller's promise.
    unsafe {
        let flags = (*wr).send_flags | qp.forced_flags;
        let send = SendRequest {
            id: (*wr).wr_id,
            operation: Operation::Send,
            segments: segments((*wr).sg_list, (*wr).num_sge)?,
            immediate: None,
            is_inline: flags & IBV_SEND_INLINE != 0,
            signaled: flags & IBV_SEND_SIGNALED != 0,
            solicited: flags & IBV_SEND_SOLICITED != 0,
            fence: flags & IBV_SEND_FENCE != 0,
        };
        match ((*wr).opcode, qp.qp_type != IBV_QPT_UD) {
            (IBV_WR_SEND, true) => post(&send),
            (IBV_WR_RDMA_WRITE, true) => {
                post(&SendRequest { operation: Operation::Write(rdma_target(wr)), ..send })
            }
            _ => post(&decode_other(qp.qp_type, wr, send)?),
        }
        .errno()
    }
}

/// # Safety
/// `wr` must be an RDMA read or write.
#[inline(always)]
unsafe fn rdma_target(wr: *const ibv_send_wr) -> RemoteAddress {
    // SAFETY: the caller's promise.
    unsafe { RemoteAddress { address: (*wr).wr.rdma.remote_addr, key: (*wr).wr.rdma.rkey } }
}

/// Gives `send` the operation that `wr` asks for.
///
/// # Safety
/// As for [`decode`].
#[inline(always)]
unsafe fn decode_other(
    qp_type: u32,
    wr: *const ibv_send_wr,
    send: SendRequest<'_>,
) -> Result<SendRequest<'_>, Errno> {
    // SAFETY: the caller's promise. Each arm reads only the fields of its own opcode.
    unsafe {
        let opcode = (*wr).opcode;
        let atomic = || {
            let (address, key) = ((*wr).wr.atomic.remote_addr, (*wr).wr.atomic.rkey);
            (RemoteAddress { address, key }, (*wr).wr.atomic.compare_add)
        };
        let operation = match (opcode, qp_type) {
            (IBV_WR_SEND | IBV_WR_SEND_WITH_IMM, IBV_QPT_UD) => {
                let ibv_send_wr_ud { ah, remote_qpn, remote_qkey: qkey } = (*wr).wr.ud;
                crate::errors::require(!ah.is_null())?;
                let address = &Object::<Ah>::trusted(ah).vector;
                Operation::SendTo { address, qpn: remote_qpn & Number::MASK, qkey }
            }
            (IBV_WR_SEND_WITH_IMM, _) => Operation::Send,
            (IBV_WR_RDMA_WRITE_WITH_IMM, IBV_QPT_RC | IBV_QPT_UC) => {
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
        let carries_data = has_immediate || opcode == IBV_WR_SEND;
        Ok(SendRequest {
            operation,
            immediate: has_immediate.then(|| u32::from_be((*wr).imm_data)),
            is_inline: send.is_inline && carries_data,
            ..send
        })
    }
}

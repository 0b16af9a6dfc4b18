//! The steps that posting one send and posting a batch have in common: checking a request, and
//! writing it as a WQE.

use mthca_abi::card::wqe::{CtrlFlags, CtrlSegment};

use crate::error::{PostError, Refused};
use crate::ring::send::NextSegmentFields;
use crate::ring::send_batch::WqeDuties;
use crate::ring::wqe::WqeWriter;
use crate::verbs::memory::buffer::Extent;
use crate::verbs::op::EncodeOperation;
use crate::verbs::payload::Bounds;
use crate::verbs::posted::{Posted, Summary};
use crate::verbs::{Payload, Request};

/// A request that its queue can take.
pub(super) struct CheckedRequest<O, P> {
    request: Request<O, P>,
    len: u32,
    is_plain: bool,
}

/// Checks a request against its queue's limits. `is_plain` says whether the payload can take the
/// fast path. Callers pass a constant where they can, so that the branches on it are compiled away.
#[inline(always)]
pub(super) fn check<O: EncodeOperation, P: Payload>(
    request: Request<O, P>,
    bounds: &Bounds,
    is_plain: bool,
) -> Result<CheckedRequest<O, P>, Refused<P>> {
    let measured = request.payload.measure(bounds, Extent::Length, is_plain);
    match measured.and_then(|len| request.operation.check(bounds, len).map(|()| len)) {
        Ok(len) => Ok(CheckedRequest { request, len, is_plain }),
        Err(error) => Err(Refused::new(error, request.payload)),
    }
}

/// Refuses a request because its queue is full. A request that could never be posted gets its own
/// error instead, so that the application does not wait for room in vain.
#[inline(always)]
pub(super) fn refuse_as_full<O: EncodeOperation, P: Payload>(
    request: Request<O, P>,
    bounds: &Bounds,
) -> Refused<P> {
    std::hint::cold_path();
    let full: PostError = bounds.queue_full_error();
    match check(request, bounds, false) {
        Ok(checked) => Refused::new(full, checked.request.payload),
        Err(refused) => refused,
    }
}

impl<O: EncodeOperation, P: Payload> CheckedRequest<O, P> {
    #[inline(always)]
    pub fn link_fields(&self) -> NextSegmentFields {
        let Request { immediate, fence, .. } = self.request;
        NextSegmentFields { opcode: O::KIND.wqe_opcode(immediate.is_some()), fence }
    }

    /// Writes the WQE from its control segment on, and returns what its slot keeps.
    #[inline(always)]
    pub fn write(self, wqe: &mut WqeWriter<'_>, duties: WqeDuties) -> Posted {
        let Request { operation, payload, tag, immediate, signaled, silent, solicited, .. } =
            self.request;
        let (signaled, starts_batch) = (signaled || duties.must_signal, duties.starts_batch);
        let flags = CtrlFlags::pack(signaled, solicited);
        wqe.push(CtrlSegment { flags, immediate: immediate.unwrap_or(0).into() });
        operation.write(wqe);
        let summary = Summary { flags: 0, kind: O::KIND, starts_batch, len: self.len, tag }
            .with_if(signaled, Summary::SIGNALED)
            .with_if(silent, Summary::SILENT)
            .with_if(payload.keeps_memory(), Summary::KEEPS_MEMORY);
        payload.write(wqe, Extent::Length, self.is_plain, summary)
    }
}

//! Shared receive queues.

use std::ffi::c_int;
use std::sync::Arc;

use mthca::raw;

use crate::abi::*;
use crate::async_events::{Element, Subscription};
use crate::errors::{ErrnoResult, require};
use crate::export::{OrErrno, OrNull, export};
use crate::memory::Pd;
use crate::objects::{Dependency, Object, QueueLock, argument, give, kind};

pub(crate) struct Srq {
    pub queue: QueueLock<raw::SharedReceiveQueue>,
    pub events: Subscription,
    _pd: Dependency<Pd>,
}
kind!(Srq, ibv_srq);

export! {
    /// Creates a shared receive queue, and writes the sizes that it was granted back.
    "IBVERBS_1.1" unsafe fn ibv_create_srq(pd: *mut ibv_pd, init: *mut ibv_srq_init_attr) -> OrNull<ibv_srq> {
        // SAFETY: the caller gives the attributes.
        let ibv_srq_init_attr { srq_context, attr } = *unsafe { argument(init) }?;
        let pd = Object::<Pd>::find(pd)?;
        require(attr.max_wr > 0)?;
        let queue = raw::SharedReceiveQueue::new(&pd.domain, attr.max_wr, attr.max_sge).errno()?;
        let ((max_wr, max_sge), context) = (queue.sizes(), Arc::clone(&pd.context));
        // SAFETY: as above.
        unsafe { (*init).attr = ibv_srq_attr { max_wr, max_sge, ..attr } };
        let c = ibv_srq { context: context.as_ptr(), srq_context, pd: pd.as_ptr(), ..ibv_srq::default() };
        let events = Subscription::of(&context, Element::Srq(queue.number()));
        let srq = Object::create(&context, c, Srq { queue: QueueLock::new(queue), events, _pd: pd.into() });
        srq.events.start(srq.as_ptr());
        Ok(srq.as_ptr())
    }

    /// Sets the limit. As on Linux's driver, asking for another size is `EINVAL`.
    "IBVERBS_1.1" unsafe fn ibv_modify_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr, mask: c_int) -> OrErrno {
        // SAFETY: the caller gives the attributes.
        let (srq, attr) = (Object::<Srq>::find(srq)?, unsafe { argument(attr) }?);
        require(mask.cast_unsigned() & !IBV_SRQ_LIMIT == 0)?;
        if mask == 0 { Ok(()) } else { srq.queue.lock().arm(attr.srq_limit).errno() }
    }

    /// Gives the sizes and the limit.
    "IBVERBS_1.1" unsafe fn ibv_query_srq(srq: *mut ibv_srq, attr: *mut ibv_srq_attr) -> OrErrno {
        let srq = Object::<Srq>::find(srq)?;
        let queue = srq.queue.lock();
        let ((max_wr, max_sge), srq_limit) = (queue.sizes(), queue.limit().errno()?.into());
        // SAFETY: the caller gives a place for the result.
        unsafe { give(attr, ibv_srq_attr { max_wr, max_sge, srq_limit }) }
    }

    /// Destroys a shared receive queue, unless a queue pair uses it. It waits until the events that
    /// the program has taken are acknowledged.
    "IBVERBS_1.1" unsafe fn ibv_destroy_srq(srq: *mut ibv_srq) -> OrErrno {
        let srq = Object::<Srq>::take(srq, |_| Ok(()))?;
        srq.events.stop();
        srq.events.source.wait_for_acknowledgements();
        Ok(())
    }
}

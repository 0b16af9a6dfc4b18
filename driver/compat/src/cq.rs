//! Creating, arming, resizing and destroying completion queues.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, OnceLock};
use std::task::Waker;

use mthca::{Wake, raw};

use crate::abi::*;
use crate::async_events::{Element, Subscription};
use crate::channel::Attachment;
use crate::context::Context;
use crate::errors::{ErrnoResult, require};
use crate::export::{OrErrno, OrNull, callback, export};
use crate::objects::{Object, QueueLock, kind};

pub(crate) struct Cq {
    pub queue: QueueLock<raw::CompletionQueue>,
    pub events: Subscription,
    channel: Option<Attachment>,
    /// Puts an event on the channel, if there is one.
    waker: OnceLock<Waker>,
}
kind!(Cq, ibv_cq);

callback! {
    in data_path_guard;

    /// The header's `ibv_req_notify_cq`.
    pub(crate) unsafe fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> OrErrno {
        // SAFETY: the header has followed the pointer to get here.
        let cq = unsafe { Object::<Cq>::trusted(cq) };
        let wake = if solicited_only != 0 { Wake::Solicited } else { Wake::Any };
        // Without a channel, nobody could hear of the event.
        if let Some(waker) = cq.waker.get() {
            cq.queue.lock().arm(wake, waker);
        }
        Ok(())
    }
}

export! {
    /// Creates a completion queue.
    "IBVERBS_1.1" unsafe fn ibv_create_cq(
        pointer: *mut ibv_context,
        capacity: c_int,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        comp_vector: c_int,
    ) -> OrNull<ibv_cq> {
        let context = Context::find(pointer)?;
        require(capacity > 0 && comp_vector == 0)?;
        let queue = context.card.device.completion_queue(capacity.cast_unsigned()).errno()?;
        let queue = raw::CompletionQueue::new(queue);
        let cqe = queue.capacity().cast_signed();
        let c = ibv_cq { context: pointer, channel, cq_context, cqe, ..ibv_cq::default() };
        let events = Subscription::of(&context, Element::Cq(queue.number()));
        let channel = (!channel.is_null()).then(|| Attachment::new(channel, &events.source)).transpose()?;
        let state = Cq { queue: QueueLock::new(queue), events, channel, waker: OnceLock::new() };
        let cq = Object::create(&context, c, state);
        cq.events.start(cq.as_ptr());
        if let Some(channel) = &cq.channel {
            cq.waker.get_or_init(|| Arc::new(channel.waker(cq.as_ptr())).into());
        }
        Ok(cq.as_ptr())
    }

    /// Resizes a completion queue, but not below the completions that it holds.
    "IBVERBS_1.1" unsafe fn ibv_resize_cq(cq: *mut ibv_cq, capacity: c_int) -> OrErrno {
        let cq = Object::<Cq>::find(cq)?;
        require(capacity > 0)?;
        let mut queue = cq.queue.lock();
        queue.resize(capacity.cast_unsigned()).errno()?;
        // SAFETY: the CQ is alive, and libibverbs sets its size in this call too.
        unsafe { (*cq.as_ptr()).cqe = queue.capacity().cast_signed() };
        Ok(())
    }

    /// Destroys a completion queue, unless a queue pair uses it. It waits until the events that the
    /// program has taken are acknowledged.
    "IBVERBS_1.1" unsafe fn ibv_destroy_cq(cq: *mut ibv_cq) -> OrErrno {
        let cq = Object::<Cq>::take(cq, |_| Ok(()))?;
        cq.events.stop();
        cq.channel.iter().for_each(Attachment::stop);
        cq.events.source.wait_for_acknowledgements();
        Ok(())
    }
}

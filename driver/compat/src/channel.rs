//! Completion channels, through which a program sleeps until a completion.

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Arc, Mutex};
use std::task::Wake;

use crate::abi::*;
use crate::card::lock;
use crate::context::Context;
use crate::cq::Cq;
use crate::errors::require;
use crate::event_queue::{EventQueue, EventSource, Look, take_event};
use crate::export::{Errno, OrErrno, OrNull, export, version};
use crate::objects::Object;

/// The live channels, by the addresses that C knows them by. A channel outlives its context, as the
/// kernel's file does.
static CHANNELS: Mutex<BTreeMap<usize, Arc<Channel>>> = Mutex::new(BTreeMap::new());

pub(crate) struct Channel {
    c: UnsafeCell<ibv_comp_channel>,
    /// Each event is the address of a CQ.
    queue: Arc<EventQueue<usize>>,
}

// SAFETY: this library touches only the C structure's count of CQs, and only with `CHANNELS` locked.
unsafe impl Send for Channel {}
// SAFETY: as above.
unsafe impl Sync for Channel {}

/// A CQ's use of a channel.
pub(crate) struct Attachment {
    channel: Arc<Channel>,
    source: Arc<EventSource>,
}

/// The waker that an armed CQ leaves with the driver.
pub(crate) struct CqWaker {
    cq: usize,
    queue: Arc<EventQueue<usize>>,
    source: Arc<EventSource>,
}

impl Channel {
    fn find(pointer: *mut ibv_comp_channel) -> Result<Arc<Self>, Errno> {
        lock(&CHANNELS).get(&pointer.addr()).cloned().ok_or(Errno::BADF)
    }
}

impl Attachment {
    pub fn new(pointer: *mut ibv_comp_channel, source: &Arc<EventSource>) -> Result<Self, Errno> {
        let channels = lock(&CHANNELS);
        let channel = Arc::clone(channels.get(&pointer.addr()).ok_or(Errno::BADF)?);
        // SAFETY: `CHANNELS` is locked.
        unsafe { (*channel.c.get()).refcnt += 1 };
        Ok(Self { channel, source: Arc::clone(source) })
    }

    pub fn waker(&self, cq: *mut ibv_cq) -> CqWaker {
        let (queue, source) = (Arc::clone(&self.channel.queue), Arc::clone(&self.source));
        CqWaker { cq: cq.expose_provenance(), queue, source }
    }

    /// Drops the events that the program has not taken, and any later ones.
    pub fn stop(&self) {
        self.channel.queue.withdraw(&self.source);
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.stop();
        let _channels = lock(&CHANNELS);
        // SAFETY: `CHANNELS` is locked.
        unsafe { (*self.channel.c.get()).refcnt -= 1 };
    }
}

impl Wake for CqWaker {
    fn wake(self: Arc<Self>) {
        self.queue.push(self.cq, &self.source);
    }
}

/// Takes a channel's next event, and waits for one unless its descriptor is non-blocking.
///
/// # Safety
/// `cq` and `cq_context` must each be null or valid for writing.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn ibv_get_cq_event(
    channel: *mut ibv_comp_channel,
    cq: *mut *mut ibv_cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    take_event(move || {
        require(!cq.is_null() && !cq_context.is_null())?;
        let queue = &Channel::find(channel)?.queue;
        let Some(address) = queue.pop() else { return Ok(Look::Empty(queue.descriptor())) };
        let woken = ptr::with_exposed_provenance_mut::<ibv_cq>(address);
        // SAFETY: the CQ cannot be destroyed until this event is acknowledged. The caller gives the
        // two places.
        unsafe {
            cq.write(woken);
            cq_context.write((*woken).cq_context);
        }
        Ok(Look::Taken)
    })
}
version!("IBVERBS_1.1", ibv_get_cq_event);

export! {
    /// Creates a completion channel.
    "IBVERBS_1.0" unsafe fn ibv_create_comp_channel(context: *mut ibv_context) -> OrNull<ibv_comp_channel> {
        Context::find(context)?;
        let queue = Arc::new(EventQueue::new()?);
        let c = UnsafeCell::new(ibv_comp_channel { context, fd: queue.descriptor(), refcnt: 0 });
        let channel = Arc::new(Channel { c, queue });
        let pointer = channel.c.get();
        lock(&CHANNELS).insert(pointer.addr(), channel);
        Ok(pointer)
    }

    /// Destroys a channel, unless a CQ still uses it.
    "IBVERBS_1.0" unsafe fn ibv_destroy_comp_channel(pointer: *mut ibv_comp_channel) -> OrErrno {
        let mut channels = lock(&CHANNELS);
        let channel = channels.get(&pointer.addr()).ok_or(Errno::INVAL)?;
        // SAFETY: `CHANNELS` is locked.
        if unsafe { (*channel.c.get()).refcnt } > 0 {
            return Err(Errno::BUSY);
        }
        channels.remove(&pointer.addr());
        Ok(())
    }

    /// Acknowledges a CQ's events, so that it can be destroyed.
    "IBVERBS_1.1" unsafe fn ibv_ack_cq_events(cq: *mut ibv_cq, count: u32) {
        if !cq.is_null() {
            // SAFETY: the CQ's destruction waits for this call. The CQ may be freed as soon as the
            // count falls, so the count is kept alive apart.
            Arc::clone(&unsafe { Object::<Cq>::trusted(cq) }.events.source).acknowledge(count);
        }
    }
}

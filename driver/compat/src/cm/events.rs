//! Event channels, and the synchronous use of an identifier.

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::mem;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};

use mthca::raw_cm::{Lookup, Membership, Terms};
use mthca::{ConnectionRequest, DatagramService, Error, ErrorKind, Path, Rc};
use mthca_abi::wire::sa::PathRec;

use super::id::{Id, field};
use crate::abi::*;
use crate::card::{lock, named_card};
use crate::errors::{errno_of, require};
use crate::event_queue::{EventQueue, EventSource, Look, take_event};
use crate::export::{Errno, OrErrno, OrMinusOne, OrNull, export, version};

/// The channels that the program has created, by the addresses that C knows them by.
static CHANNELS: Mutex<BTreeMap<usize, Weak<Channel>>> = Mutex::new(BTreeMap::new());
/// The address of the channel that was destroyed last. rping destroys its channel as it exits, while
/// its event thread may be about to wait on it again, and that wait must not fail.
static LAST_DESTROYED: AtomicUsize = AtomicUsize::new(usize::MAX);

#[repr(C)]
pub(super) struct Channel {
    c: UnsafeCell<rdma_event_channel>,
    pub queue: EventQueue<(Arc<Id>, Notice)>,
    /// For a channel of the program's, a reference that lasts until the program destroys it.
    kept: Mutex<Option<Arc<Channel>>>,
}

// SAFETY: this library neither reads nor writes the C structure once it has been made.
unsafe impl Send for Channel {}
// SAFETY: as above.
unsafe impl Sync for Channel {}

/// What has happened to an identifier, before the program has taken it as an event.
pub(super) enum Notice {
    /// A multicast address has no path.
    AddressResolved(Option<PathRec>),
    Request(Box<ConnectionRequest<Rc>>),
    Lookup(Box<Lookup>),
    Replied(Box<Terms>),
    Rejected(u16, Vec<u8>),
    Disconnected {
        status: c_int,
    },
    Found(mthca::Result<DatagramService>),
    Joined(Weak<Membership>, mthca::Result<(Path, u32)>),
    /// An event that changes nothing, and has no parameters.
    Plain {
        event: u32,
        status: c_int,
    },
}

/// An event that the program has, until it acknowledges it.
#[repr(C)]
pub(super) struct Event {
    pub c: rdma_cm_event,
    /// What the event's `private_data` points to.
    private_data: Vec<u8>,
    source: Arc<EventSource>,
}

impl Notice {
    pub fn plain(event: u32, status: c_int) -> Self {
        Self::Plain { event, status }
    }
}

/// The status of an event that reports `error`.
pub(super) fn status_of(error: &Error) -> c_int {
    let errno = match error.kind() {
        // Linux waits out its timeout for whatever does not answer.
        ErrorKind::Unreachable | ErrorKind::TimedOut | ErrorKind::PeerLost | ErrorKind::Subnet => {
            Errno::TIMEDOUT
        }
        ErrorKind::Protocol => Errno::INVAL,
        _ => errno_of(error),
    };
    -errno.raw_os_error()
}

impl Channel {
    pub fn new() -> Result<Arc<Self>, Errno> {
        named_card().ok_or(Errno::NODEV)?;
        let queue = EventQueue::new()?;
        let c = UnsafeCell::new(rdma_event_channel { fd: queue.descriptor() });
        let channel = Arc::new(Self { c, queue, kept: Mutex::default() });
        lock(&CHANNELS).insert(channel.as_ptr().addr(), Arc::downgrade(&channel));
        Ok(channel)
    }

    pub fn as_ptr(&self) -> *mut rdma_event_channel {
        self.c.get()
    }

    pub fn find(pointer: *mut rdma_event_channel) -> Result<Arc<Self>, Errno> {
        lock(&CHANNELS).get(&pointer.addr()).and_then(Weak::upgrade).ok_or(Errno::INVAL)
    }

    pub fn push(&self, id: &Arc<Id>, notice: Notice) {
        self.queue.push((Arc::clone(id), notice), &id.source);
    }

    /// Takes the next event, if there is one.
    pub fn pop(&self) -> Option<Box<Event>> {
        loop {
            let (id, notice) = self.queue.pop()?;
            // A notice that has been overtaken is dropped, which acknowledges it.
            let mut event = Event::new(&id);
            if id.deliver(notice, &mut event).is_some() {
                return Some(event);
            }
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        lock(&CHANNELS).remove(&self.as_ptr().addr());
    }
}

impl Event {
    fn new(id: &Id) -> Box<Self> {
        let c = rdma_cm_event { id: id.as_ptr(), ..rdma_cm_event::default() };
        Box::new(Self { c, private_data: Vec::new(), source: Arc::clone(&id.source) })
    }

    pub fn set(&mut self, event: u32, status: c_int) {
        (self.c.event, self.c.status) = (event, status);
    }

    /// Gives the event private data. Call this after setting its other parameters.
    pub fn attach(&mut self, private_data: Vec<u8>) {
        self.private_data = private_data;
        // Both kinds of parameters start with these two fields.
        self.c.param.conn.private_data = self.private_data.as_ptr().cast();
        self.c.param.conn.private_data_len = self.private_data.len() as u8;
    }

    /// The errno with which a synchronous call reports the event, if it is a failure.
    pub fn result(&self) -> OrErrno {
        match (self.c.event, self.c.status) {
            (_, 0) => Ok(()),
            (RDMA_CM_EVENT_REJECTED, _) => Err(Errno::CONNREFUSED),
            (_, status) => Err(Errno::from_raw_os_error(status.abs())),
        }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        self.source.acknowledge(1);
    }
}

impl Id {
    /// Acts on a notice, and describes it in `event`. Returns `None` if it no longer applies.
    fn deliver(self: &Arc<Self>, notice: Notice, event: &mut Event) -> Option<()> {
        match notice {
            Notice::AddressResolved(record) => self.deliver_address(record, event),
            Notice::Request(request) => self.deliver_request(*request, event),
            Notice::Lookup(lookup) => self.deliver_lookup(lookup, event),
            Notice::Replied(terms) => self.deliver_reply(terms, event),
            Notice::Rejected(reason, data) => self.deliver_rejection(reason, data, event),
            Notice::Disconnected { status } => self.deliver_disconnection(status, event),
            Notice::Found(result) => self.deliver_service(result, event),
            Notice::Joined(membership, result) => self.deliver_join(&membership, result, event),
            Notice::Plain { event: code, status } => {
                if code == RDMA_CM_EVENT_ADDR_ERROR {
                    self.forget_address();
                }
                event.set(code, status);
                Some(())
            }
        }
    }

    /// Ends a call that has started some work. A synchronous identifier waits for the work's event,
    /// and keeps it in its `event` field.
    pub fn complete(&self) -> OrMinusOne {
        let state = self.state();
        let Some(channel) = state.is_synchronous.then(|| Arc::clone(&state.channel)) else {
            return Ok(0);
        };
        drop(state);
        self.acknowledge_kept_event();
        let event = loop {
            match channel.pop() {
                Some(event) => break event,
                None => channel.queue.wait()?,
            }
        };
        let result = event.result();
        self.keep_event(event);
        result.map(|()| 0)
    }

    pub fn keep_event(&self, event: Box<Event>) {
        field!(self.event).set(Box::into_raw(event).cast());
    }

    pub fn acknowledge_kept_event(&self) {
        let event = field!(self.event).take();
        if !event.is_null() {
            // SAFETY: `keep_event` put it there, and a program that acknowledges it clears the field.
            drop(unsafe { Box::from_raw(event.cast::<Event>()) });
        }
    }
}

/// Takes a channel's next event, and waits for one unless its descriptor is non-blocking.
///
/// # Safety
/// `event` must be null or valid for writing.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rdma_get_cm_event(
    channel: *mut rdma_event_channel,
    event: *mut *mut rdma_cm_event,
) -> c_int {
    take_event(move || {
        require(!event.is_null())?;
        let channel = match Channel::find(channel) {
            Err(_) if channel.addr() == LAST_DESTROYED.load(Ordering::SeqCst) => {
                return Ok(Look::Destroyed);
            }
            found => found?,
        };
        let Some(taken) = channel.pop() else { return Ok(Look::Empty(channel.queue.descriptor())) };
        // SAFETY: the caller's promise.
        unsafe { event.write(Box::into_raw(taken).cast()) };
        Ok(Look::Taken)
    })
}
version!("RDMACM_1.0", rdma_get_cm_event);

export! {
    /// Creates an event channel, without opening the card.
    "RDMACM_1.0" unsafe fn rdma_create_event_channel() -> OrNull<rdma_event_channel> {
        let channel = Channel::new()?;
        *lock(&channel.kept) = Some(Arc::clone(&channel));
        Ok(channel.as_ptr())
    }

    /// Destroys an event channel, once no identifier uses it.
    "RDMACM_1.0" unsafe fn rdma_destroy_event_channel(channel: *mut rdma_event_channel) {
        if let Ok(channel) = Channel::find(channel) {
            LAST_DESTROYED.store(channel.as_ptr().addr(), Ordering::SeqCst);
            lock(&channel.kept).take();
        }
    }

    /// Frees an event.
    "RDMACM_1.0" unsafe fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> OrMinusOne {
        require(!event.is_null())?;
        // SAFETY: the event came from `rdma_get_cm_event`, as the first field of an `Event`.
        drop(unsafe { Box::from_raw(event.cast::<Event>()) });
        Ok(0)
    }

    /// Moves an identifier and its waiting events to another channel, or makes it synchronous. It
    /// waits until the events that the program has taken are acknowledged.
    "RDMACM_1.0" unsafe fn rdma_migrate_id(id: *mut rdma_cm_id, to: *mut rdma_event_channel) -> OrMinusOne {
        let id = Id::find(id)?;
        let mut state = id.state();
        require(!(state.is_synchronous && to.is_null()))?;
        let new = if to.is_null() { Channel::new() } else { Channel::find(to) }?;
        let old = mem::replace(&mut state.channel, Arc::clone(&new));
        old.queue.take_all_of(&id.source).into_iter().for_each(|(_, notice)| new.push(&id, notice));
        state.is_synchronous = to.is_null();
        drop(state);
        field!(id.channel).set(new.as_ptr());
        id.acknowledge_kept_event();
        id.source.wait_for_acknowledgements();
        Ok(0)
    }
}

//! A queue of events behind a file descriptor, which is what the kernel gives libibverbs for
//! completion events and for asynchronous ones.

use std::collections::VecDeque;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socketpair,
};

use crate::card::lock;
use crate::export::{Errno, OrMinusOne, guard};

/// Events in the order of their arrival. One byte waits in a socket for as long as there is an
/// event. A reader peeks at it, so it blocks or not as the program has set the descriptor, and a
/// signal interrupts it just as it would interrupt a read.
pub(crate) struct EventQueue<T> {
    events: Mutex<VecDeque<(T, Arc<EventSource>)>>,
    reader: OwnedFd,
    writer: OwnedFd,
}

/// The object that events point to. It cannot be destroyed while the program has one of them.
#[derive(Default)]
pub(crate) struct EventSource {
    state: Mutex<SourceState>,
    acknowledged: Condvar,
}

#[derive(Default)]
struct SourceState {
    unacknowledged: u64,
    is_closed: bool,
    /// Spares every other acknowledgement a system call.
    has_waiter: bool,
}

impl<T> EventQueue<T> {
    pub fn new() -> Result<Self, Errno> {
        let (reader, writer) =
            socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        Ok(Self { events: Mutex::default(), reader, writer })
    }

    /// The descriptor that the program watches.
    pub fn descriptor(&self) -> c_int {
        self.reader.as_raw_fd()
    }

    pub fn push(&self, event: T, source: &Arc<EventSource>) {
        let mut events = lock(&self.events);
        if lock(&source.state).is_closed {
            return;
        }
        // Every event sends a byte, so that an edge-triggered epoll hears of each. This fails only if
        // the program has closed the descriptor, and then nobody is listening.
        let _ = send(&self.writer, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
        if !events.is_empty() {
            self.take_byte();
        }
        events.push_back((event, Arc::clone(source)));
    }

    /// Takes the oldest event, which the program must then acknowledge.
    pub fn pop(&self) -> Option<T> {
        let mut events = lock(&self.events);
        let (event, source) = events.pop_front()?;
        lock(&source.state).unacknowledged += 1;
        if events.is_empty() {
            self.take_byte();
        }
        Some(event)
    }

    /// Removes the events of `source`, and refuses any that it has later.
    pub fn withdraw(&self, source: &Arc<EventSource>) {
        lock(&source.state).is_closed = true;
        self.take_all_of(source);
    }

    /// Removes the events of `source`, and returns them in order.
    pub fn take_all_of(&self, source: &Arc<EventSource>) -> Vec<T> {
        let mut events = lock(&self.events);
        let (taken, left): (VecDeque<_>, _) =
            events.drain(..).partition(|(_, of)| Arc::ptr_eq(of, source));
        *events = left;
        if !taken.is_empty() && events.is_empty() {
            self.take_byte();
        }
        taken.into_iter().map(|(event, _)| event).collect()
    }

    /// Waits until there may be an event. Unlike [`take_event`], this cannot be cancelled.
    pub fn wait(&self) -> Result<(), Errno> {
        recv(&self.reader, &mut [0], RecvFlags::PEEK).map(drop)
    }

    fn take_byte(&self) {
        let _ = recv(&self.reader, &mut [0], RecvFlags::DONTWAIT);
    }
}

impl EventSource {
    pub fn acknowledge(&self, count: u32) {
        let mut state = lock(&self.state);
        state.unacknowledged = state.unacknowledged.saturating_sub(count.into());
        if state.has_waiter {
            self.acknowledged.notify_all();
        }
    }

    /// Waits until the program has acknowledged every event, as libibverbs does when it destroys an
    /// object.
    pub fn wait_for_acknowledgements(&self) {
        let state = self.acknowledged.wait_while(lock(&self.state), |state| {
            state.has_waiter = true;
            state.unacknowledged > 0
        });
        drop(state.unwrap_or_else(PoisonError::into_inner));
    }
}

/// What a look at an [`EventQueue`] has found.
pub(crate) enum Look {
    /// An event, which has been given to the program.
    Taken,
    /// No event. This is the queue's descriptor.
    Empty(c_int),
    /// Another thread has just destroyed the queue.
    Destroyed,
}

/// Repeats `look` until it has taken an event, and returns 0. A failure returns -1 and sets `errno`.
///
/// Programs end their event threads with `pthread_cancel`, which unwinds the stack from inside the
/// wait. So the wait lies outside [`guard`], and nothing here or in the caller may need dropping.
pub(crate) fn take_event(look: impl Fn() -> Result<Look, Errno> + Copy) -> c_int {
    unsafe extern "C-unwind" {
        #[link_name = "recv"]
        fn cancellable_recv(socket: c_int, into: *mut c_void, len: usize, flags: c_int) -> isize;
    }
    let mut was_closed = false;
    loop {
        let mut found = Look::Taken;
        let result = guard(|| -> OrMinusOne {
            found = look()?;
            Ok(0)
        });
        let descriptor = match found {
            Look::Taken => return result,
            Look::Empty(descriptor) => descriptor,
            Look::Destroyed => return wait_for_nothing(),
        };
        let mut byte = 0_u8;
        // SAFETY: the kernel writes at most the one byte.
        match unsafe { cancellable_recv(descriptor, (&raw mut byte).cast(), 1, libc::MSG_PEEK) } {
            // Another thread has destroyed the queue.
            0 => return wait_for_nothing(),
            1 => {}
            // Another look tells whether the queue was destroyed just before the call.
            _ if errno::errno().0 == libc::EBADF && !was_closed => was_closed = true,
            _ => return -1,
        }
    }
}

/// Waits until the thread is cancelled, or a signal interrupts it, and then returns -1.
///
/// On Linux a thread goes on waiting when another destroys its channel. rping relies on that, and
/// exits with a failure if the wait ends.
fn wait_for_nothing() -> c_int {
    unsafe extern "C-unwind" {
        // Unlike `pause`, this obeys `SA_RESTART` as a read does.
        fn sem_wait(semaphore: *mut libc::sem_t) -> c_int;
    }
    let mut never_posted = MaybeUninit::uninit();
    // SAFETY: the semaphore is initialised before the wait, and stays in place during it.
    unsafe {
        libc::sem_init(never_posted.as_mut_ptr(), 0, 0);
        sem_wait(never_posted.as_mut_ptr())
    }
}

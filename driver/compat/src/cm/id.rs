//! Identifiers (`rdma_cm_id`): their state, and creating, configuring and destroying them.

use std::cell::{Cell, UnsafeCell};
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::Wake;
use std::thread::sleep;
use std::time::{Duration, Instant};
use std::{mem, process};

use mthca::raw_cm::{self, Lookup};
use mthca_abi::wire::sa::PathRec;

use super::connection::Connection;
use super::datagram::Group;
use super::events::{Channel, Notice};
use super::host::{Host, Interface};
use super::listener::Listening;
use super::ports::PortLease;
use super::sockaddr;
use crate::abi::*;
use crate::card::lock;
use crate::errors::require;
use crate::event_queue::EventSource;
use crate::export::{Errno, OrErrno, OrMinusOne, export};
use crate::objects::{argument, give};

/// How long an exit waits for the peers to confirm that their connections have ended.
const EXIT_TIMEOUT: Duration = Duration::from_millis(1200);
/// Gives the card time to send the last message, which may be one that nobody confirms.
const EXIT_PAUSE: Duration = Duration::from_millis(10);

/// The live identifiers, by the addresses that C knows them by.
static IDS: Mutex<BTreeMap<usize, Arc<Id>>> = Mutex::new(BTreeMap::new());

/// One field of an identifier's C structure, as a `Cell`. The program's other threads may be using the
/// other fields, so the whole is never borrowed or copied.
macro_rules! field {
    ($id:ident . $($path:ident).+) => {
        $id.field(std::mem::offset_of!($crate::abi::rdma_cm_id, $($path).+), |c| &c.$($path).+)
    };
}
pub(super) use field;

pub(super) struct Id {
    c: UnsafeCell<rdma_cm_id>,
    state: Mutex<State>,
    pub source: Arc<EventSource>,
    pub space: u32,
    /// The process that made the identifier.
    owner: u32,
}

// SAFETY: the C structure, and the pointers in the state, are used only by the program's own calls,
// for which a program that shares an identifier between threads has the same duties as in librdmacm.
unsafe impl Send for Id {}
// SAFETY: as above.
unsafe impl Sync for Id {}

pub(super) struct State {
    pub channel: Arc<Channel>,
    /// Whether the channel is the identifier's own, and each call waits for its event.
    pub is_synchronous: bool,
    pub phase: Phase,
    pub lease: Option<PortLease>,
    /// The value of `RDMA_OPTION_ID_REUSEADDR`.
    pub may_share_port: bool,
    /// Known once the identifier is bound.
    pub interface: Option<(&'static Host, &'static Interface)>,
    pub peer: Option<SocketAddr>,
    /// What `route.path_rec` points to.
    pub path_rec: Box<ibv_sa_path_rec>,
    pub ack_timeout: Option<u8>,
    pub groups: Vec<Group>,
    /// For a listening endpoint, the attributes of the queue pair that each request is to get.
    pub qp_template: Option<ibv_qp_init_attr>,
}

pub(super) enum Phase {
    /// Not bound, or bound and no more.
    Idle,
    ResolvingAddress,
    /// A multicast address has no path.
    AddressResolved(Option<PathRec>),
    RouteResolved,
    Listening(Listening),
    Connection(Box<Connection>),
    /// The active side of a lookup, during it and afterwards.
    LookingUp,
    LookedUp(Box<Lookup>),
    Destroyed,
}

impl Id {
    /// Creates an identifier on `channel`, or else a synchronous one.
    pub fn create(
        channel: Option<Arc<Channel>>,
        context: *mut c_void,
        space: u32,
    ) -> Result<Arc<Self>, Errno> {
        let qp_type = match space {
            RDMA_PS_TCP => IBV_QPT_RC,
            RDMA_PS_UDP => IBV_QPT_UD,
            RDMA_PS_IPOIB | RDMA_PS_IB => return Err(Errno::OPNOTSUPP),
            _ => return Err(Errno::INVAL),
        };
        let (is_synchronous, channel) = (channel.is_none(), channel.map_or_else(Channel::new, Ok)?);
        let c = rdma_cm_id {
            channel: channel.as_ptr(),
            context,
            ps: space,
            qp_type,
            ..rdma_cm_id::default()
        };
        let state = State {
            channel,
            is_synchronous,
            phase: Phase::Idle,
            lease: None,
            may_share_port: false,
            interface: None,
            peer: None,
            path_rec: Box::default(),
            ack_timeout: None,
            groups: Vec::new(),
            qp_template: None,
        };
        let (c, state, owner) = (UnsafeCell::new(c), Mutex::new(state), process::id());
        let id = Arc::new(Self { c, state, source: Arc::default(), space, owner });
        lock(&IDS).insert(id.as_ptr().addr(), Arc::clone(&id));
        Ok(id)
    }

    pub fn find(pointer: *mut rdma_cm_id) -> Result<Arc<Self>, Errno> {
        let id = lock(&IDS).get(&pointer.addr()).cloned().ok_or(Errno::INVAL)?;
        if id.owner == process::id() { Ok(id) } else { Err(Errno::ACCESS) }
    }

    pub fn as_ptr(&self) -> *mut rdma_cm_id {
        self.c.get()
    }

    /// The field at `offset` in the structure that C sees. Use it through [`field!`].
    pub fn field<T>(&self, offset: usize, _its_type: fn(&rdma_cm_id) -> &T) -> &Cell<T> {
        assert!(offset + size_of::<T>() <= size_of::<rdma_cm_id>());
        // SAFETY: the macro gives a field's own offset and type. Only the program's calls come here,
        // and librdmacm reads and writes the same fields in the same calls.
        unsafe { &*self.as_ptr().byte_add(offset).cast() }
    }

    /// Nothing that waits for the service thread may be done under this lock, once the identifier
    /// has left a waker with the driver.
    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Puts a notice on the identifier's channel.
    pub fn notify(self: &Arc<Self>, notice: Notice) {
        self.state().channel.push(self, notice);
    }

    /// Ends whatever the identifier is doing, and waits until its events have been acknowledged.
    pub fn destroy(self: &Arc<Self>) {
        lock(&IDS).remove(&self.as_ptr().addr());
        self.end();
        self.acknowledge_kept_event();
        self.source.wait_for_acknowledgements();
    }

    fn end(&self) {
        let mut state = self.state();
        state.channel.queue.withdraw(&self.source);
        (state.phase, state.lease) = (Phase::Destroyed, None);
        state.groups.clear();
    }
}

/// The driver wakes an identifier when its connection or its listener has news.
impl Wake for Id {
    fn wake(self: Arc<Self>) {
        self.advance(&mut self.state());
    }
}

impl Id {
    /// Turns the driver's news into notices.
    pub fn advance(self: &Arc<Self>, state: &mut State) {
        match state.phase {
            Phase::Listening(_) => self.take_requests(state),
            Phase::Connection(_) => self.take_progress(state),
            _ => {}
        }
    }
}

impl State {
    /// The host and the interface of an identifier that is bound.
    pub fn bound(&self) -> Result<(&'static Host, &'static Interface), Errno> {
        self.interface.ok_or(Errno::INVAL)
    }

    /// As on Linux, sharing can be forbidden only before binding, and a listener cannot allow it.
    fn set_port_sharing(&mut self, may_share: bool) -> OrErrno {
        require(!matches!(self.phase, Phase::Listening(_)))?;
        require(may_share || self.interface.is_none())?;
        self.may_share_port = may_share;
        self.lease.as_mut().map_or(Ok(()), |lease| lease.set_sharing(may_share))
    }
}

/// Has the process end its connections as it exits, which Linux would do for it.
pub(super) fn end_connections_at_exit() {
    extern "C" fn end_all() {
        crate::export::guard(|| {
            let Some(interface) = Host::own_interface() else { return };
            let ours = |id: &&Arc<Id>| id.owner == process::id();
            let ids: Vec<_> = lock(&IDS).values().filter(ours).cloned().collect();
            // An exit from a signal handler may have interrupted a call that holds an identifier.
            for mut state in ids.iter().filter_map(|id| id.state.try_lock().ok()) {
                drop(mem::replace(&mut state.phase, Phase::Destroyed));
            }
            let start = Instant::now();
            sleep(EXIT_PAUSE);
            while raw_cm::has_unanswered_dreqs(&interface.port) && start.elapsed() < EXIT_TIMEOUT {
                sleep(EXIT_PAUSE);
            }
        });
    }
    // SAFETY: the function does not unwind. glibc calls it early if the library is unloaded.
    unsafe { libc::atexit(end_all) };
}

export! {
    /// Creates an identifier. Without a channel it is synchronous.
    "RDMACM_1.0" unsafe fn rdma_create_id(
        channel: *mut rdma_event_channel,
        id: *mut *mut rdma_cm_id,
        context: *mut c_void,
        space: u32,
    ) -> OrMinusOne {
        require(!id.is_null())?;
        let channel = (!channel.is_null()).then(|| Channel::find(channel)).transpose()?;
        // SAFETY: the caller gives a place for the result.
        unsafe { give(id, Id::create(channel, context, space)?.as_ptr()) }.map(|()| 0)
    }

    /// Destroys an identifier, which ends its connection.
    "RDMACM_1.0" unsafe fn rdma_destroy_id(id: *mut rdma_cm_id) -> OrMinusOne {
        Id::find(id)?.destroy();
        Ok(0)
    }

    /// Sets an option.
    "RDMACM_1.0" unsafe fn rdma_set_option(
        id: *mut rdma_cm_id,
        level: c_int,
        name: c_int,
        value: *mut c_void,
        len: usize,
    ) -> OrMinusOne {
        let id = Id::find(id)?;
        match (level, name) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT) => {
                require(len == 1 && id.space == RDMA_PS_TCP)?;
                // SAFETY: the caller gives a value of that length.
                id.state().ack_timeout = Some(*unsafe { argument(value.cast::<u8>()) }?);
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS) => require(len == 1)?,
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR) => {
                require(len == size_of::<c_int>())?;
                // SAFETY: the caller gives a value of that length.
                let bytes = *unsafe { argument(value.cast::<[u8; size_of::<c_int>()]>()) }?;
                id.state().set_port_sharing(c_int::from_ne_bytes(bytes) != 0)?;
            }
            // With one family of addresses, this changes nothing.
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY) => {
                require(len == size_of::<c_int>() && matches!(id.state().phase, Phase::Idle))?;
            }
            (RDMA_OPTION_IB, RDMA_OPTION_IB_PATH) => return Err(Errno::OPNOTSUPP),
            _ => return Err(Errno::NOSYS),
        }
        Ok(0)
    }

    /// Returns the local port number, in network byte order.
    "RDMACM_1.0" unsafe fn rdma_get_src_port(id: *mut rdma_cm_id) -> u32 {
        Id::find(id).map_or(0, |id| sockaddr::port_of(&field!(id.route.addr.src_storage).get()).into())
    }

    /// Returns the peer's port number, in network byte order.
    "RDMACM_1.0" unsafe fn rdma_get_dst_port(id: *mut rdma_cm_id) -> u32 {
        Id::find(id).map_or(0, |id| sockaddr::port_of(&field!(id.route.addr.dst_storage).get()).into())
    }
}

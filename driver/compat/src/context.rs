//! The device list, and opening and closing the device.

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::ffi::{c_char, c_int};
use std::ptr;
use std::sync::{Arc, LazyLock, Mutex};

use crate::abi::*;
use crate::address::Ah;
use crate::async_events::{Element, Subscription};
use crate::card::{Card, lock, named_card};
use crate::cq::{self, Cq};
use crate::errors::require;
use crate::event_queue::EventQueue;
use crate::export::{Errno, OrMinusOne, OrNull, export};
use crate::memory::{Mr, Pd};
use crate::objects::Object;
use crate::qp::Qp;
use crate::srq::Srq;
use crate::window::{self, Mw};
use crate::{poll, post, query};

/// Some programs work around these cards' quirks by this name.
const DEVICE_NAME: &str = "mthca0";
/// No such folder exists. [`query::ibv_read_sysfs_file`] answers for the files in it.
pub(crate) const DEVICE_FOLDER: &str = "/sys/class/mthca-compat/mthca0";

/// The one entry of the device list.
#[repr(C)]
struct ListedDevice {
    c: UnsafeCell<ibv_device>,
    /// Vendors' libraries, such as libmlx5, read on past the structure to recognise their own devices.
    _not_a_vendors: [usize; 16],
}

// SAFETY: nothing writes the structure once it has been made.
unsafe impl Sync for ListedDevice {}

static DEVICE: LazyLock<ListedDevice> = LazyLock::new(|| ListedDevice {
    c: UnsafeCell::new(ibv_device {
        node_type: IBV_NODE_CA,
        transport_type: IBV_TRANSPORT_IB,
        name: c_text(DEVICE_NAME),
        dev_name: c_text(DEVICE_NAME),
        dev_path: c_text(DEVICE_FOLDER),
        ibdev_path: c_text(DEVICE_FOLDER),
        ..ibv_device::default()
    }),
    _not_a_vendors: [0; 16],
});

/// The open contexts, by the addresses that C knows them by.
static CONTEXTS: Mutex<BTreeMap<usize, Arc<Context>>> = Mutex::new(BTreeMap::new());

/// One opening of the device. Objects of different contexts cannot be used together.
pub(crate) struct Context {
    c: UnsafeCell<verbs_context>,
    pub card: &'static Card,
    pub events: Subscription,
}

// SAFETY: this library neither reads nor writes the C structure once it has been made.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// `text` as a C string in an array, cut short if it must be.
pub(crate) fn c_text<const N: usize>(text: &str) -> [c_char; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).filter(|_| at + 1 < N).map_or(0, |&b| b as _))
}

impl Context {
    pub fn open() -> Result<Arc<Self>, Errno> {
        Self::open_on(Card::get()?)
    }

    fn open_on(card: &'static Card) -> Result<Arc<Self>, Errno> {
        let queue = Arc::new(EventQueue::new()?);
        let ops = ibv_context_ops {
            _compat_query_device: Some(query::ibv_query_device),
            _compat_query_port: Some(query::ibv_query_port),
            alloc_mw: Some(window::alloc_mw),
            bind_mw: Some(window::bind_mw),
            dealloc_mw: Some(window::dealloc_mw),
            poll_cq: Some(poll::poll_cq),
            req_notify_cq: Some(cq::req_notify_cq),
            post_srq_recv: Some(post::post_srq_recv),
            post_send: Some(post::post_send),
            post_recv: Some(post::post_recv),
            ..ibv_context_ops::default()
        };
        let c = verbs_context {
            query_port: Some(query::query_port),
            query_device_ex: Some(query::query_device_ex),
            sz: size_of::<verbs_context>(),
            context: ibv_context {
                device: DEVICE.c.get(),
                ops,
                cmd_fd: -1,
                async_fd: queue.descriptor(),
                num_comp_vectors: 1,
                abi_compat: VERBS_ABI_IS_EXTENDED,
                ..ibv_context::default()
            },
            ..verbs_context::default()
        };
        let events = Subscription::new(card, &queue, Element::Device(queue.descriptor()));
        let context = Arc::new(Self { c: UnsafeCell::new(c), card, events });
        context.events.start(context.as_ptr());
        lock(&CONTEXTS).insert(context.as_ptr().addr(), Arc::clone(&context));
        Ok(context)
    }

    /// The pointer that C knows the context by.
    pub fn as_ptr(&self) -> *mut ibv_context {
        self.c.get().wrapping_byte_add(std::mem::offset_of!(verbs_context, context)).cast()
    }

    pub fn find(pointer: *mut ibv_context) -> Result<Arc<Self>, Errno> {
        let context = lock(&CONTEXTS).get(&pointer.addr()).cloned().ok_or(Errno::INVAL)?;
        context.require_owner().map(|()| context)
    }

    /// Refuses a context that the process has inherited, as Linux's `ib_uverbs_write` does.
    pub fn require_owner(&self) -> Result<(), Errno> {
        if self.card.is_ours() { Ok(()) } else { Err(Errno::ACCESS) }
    }
}

/// Opens a context on a device that the benchmark has opened. The shared library does not export
/// this, and never calls it.
#[doc(hidden)]
pub fn open_for_benchmark(device: mthca::Device) -> Result<*mut ibv_context, Errno> {
    Ok(Context::open_on(Box::leak(Box::new(Card::on(device)?)))?.as_ptr())
}

fn require_listed(device: *mut ibv_device) -> Result<(), Errno> {
    require(device == DEVICE.c.get())
}

export! {
    /// Lists the card that `MTHCA_DEVICE` names, without opening it.
    "IBVERBS_1.1" unsafe fn ibv_get_device_list(count: *mut c_int) -> OrNull<*mut ibv_device> {
        let device = named_card().map_or(ptr::null_mut(), |_| DEVICE.c.get());
        if !count.is_null() {
            // SAFETY: the caller gives a place for the count.
            unsafe { count.write((!device.is_null()).into()) };
        }
        Ok(Box::into_raw(Box::new([device, ptr::null_mut()])).cast())
    }

    /// Frees a list. Its device stays valid.
    "IBVERBS_1.1" unsafe fn ibv_free_device_list(list: *mut *mut ibv_device) {
        if !list.is_null() {
            // SAFETY: the list came from `ibv_get_device_list`.
            drop(unsafe { Box::from_raw(list.cast::<[*mut ibv_device; 2]>()) });
        }
    }

    /// Returns the device's name.
    "IBVERBS_1.1" unsafe fn ibv_get_device_name(device: *mut ibv_device) -> *const c_char {
        let name = device.wrapping_byte_add(std::mem::offset_of!(ibv_device, name));
        require_listed(device).map_or(ptr::null(), |()| name.cast())
    }

    /// Returns the node GUID, or 0. Only the card knows it, so this opens the card.
    "IBVERBS_1.1" unsafe fn ibv_get_device_guid(device: *mut ibv_device) -> be64 {
        let card = require_listed(device).and_then(|()| Card::get());
        card.map_or(0, |card| card.device.info().node_guid.to_be())
    }

    /// Returns -1, which says that the kernel has no index for the device.
    "IBVERBS_1.9" unsafe fn ibv_get_device_index(_: *mut ibv_device) -> c_int {
        -1
    }

    /// Opens a context. The first in a process opens the card, and waits for a port to be active.
    "IBVERBS_1.1" unsafe fn ibv_open_device(device: *mut ibv_device) -> OrNull<ibv_context> {
        require_listed(device)?;
        Ok(Context::open()?.as_ptr())
    }

    /// Closes a context, and destroys the objects that it still has.
    "IBVERBS_1.1" unsafe fn ibv_close_device(pointer: *mut ibv_context) -> OrMinusOne {
        let context = Context::find(pointer)?;
        lock(&CONTEXTS).remove(&pointer.addr());
        // Each kind goes before those that it depends on. Firmware keeps a region that has a window.
        Object::<Qp>::destroy_all_of(&context);
        Object::<Ah>::destroy_all_of(&context);
        Object::<Mw>::destroy_all_of(&context);
        Object::<Mr>::destroy_all_of(&context);
        Object::<Srq>::destroy_all_of(&context);
        Object::<Cq>::destroy_all_of(&context);
        Object::<Pd>::destroy_all_of(&context);
        Ok(0)
    }
}

//! The objects that C holds pointers to, and the tables that tell a live pointer from a wrong one.
//!
//! An object starts with the structure that C sees, so a pointer to one is a pointer to the other.
//! Posting and polling trust that pointer, as the header's inline functions have followed it already.
//! Every other call looks it up.

use std::cell::UnsafeCell;
use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use crate::card::lock;
use crate::context::Context;
use crate::export::Errno;

/// The lock of a queue. Unlocking it is a plain store, which makes it cheaper than a `Mutex`.
pub(crate) type QueueLock<T> = spin::mutex::SpinMutex<T, spin::relax::Yield>;

/// The live objects of one kind, by their addresses.
pub(crate) type Table<T> = Mutex<BTreeMap<usize, Arc<Object<T>>>>;

/// What this library keeps for one kind of object.
pub(crate) trait Kind: Sized + Send + Sync + 'static {
    /// The structure that C sees.
    type C;
    /// The offset in that structure of the kernel's number for the object.
    const HANDLE: usize;

    fn table() -> &'static Table<Self>;
}

macro_rules! kind {
    ($kind:ty, $c:ty) => {
        impl $crate::objects::Kind for $kind {
            type C = $c;
            const HANDLE: usize = std::mem::offset_of!($c, handle);

            fn table() -> &'static $crate::objects::Table<Self> {
                static TABLE: $crate::objects::Table<$kind> =
                    std::sync::Mutex::new(std::collections::BTreeMap::new());
                &TABLE
            }
        }
    };
}
pub(crate) use kind;

/// The structure that C sees, and what this library keeps beside it.
#[repr(C)]
pub(crate) struct Object<T: Kind> {
    c: UnsafeCell<T::C>,
    state: T,
    pub context: Arc<Context>,
    handle: u32,
    dependants: AtomicU32,
}

/// One object's hold on another, which makes that one busy. A call that is under way does not: an
/// event's handler may still be using an object when another thread destroys it.
pub(crate) struct Dependency<T: Kind>(Arc<Object<T>>);

// SAFETY: this library never follows the pointers in the C structure. It writes the structure only
// where libibverbs does, so a program that shares it between threads has the same duties here.
unsafe impl<T: Kind> Send for Object<T> {}
// SAFETY: as above.
unsafe impl<T: Kind> Sync for Object<T> {}

impl<T: Kind> Object<T> {
    /// Makes an object live. `c` needs no handle.
    pub fn create(context: &Arc<Context>, c: T::C, state: T) -> Arc<Self> {
        static NEXT_HANDLE: AtomicU32 = AtomicU32::new(1);
        let (context, handle) = (Arc::clone(context), NEXT_HANDLE.fetch_add(1, Relaxed));
        let (c, dependants) = (UnsafeCell::new(c), AtomicU32::new(0));
        let object = Arc::new(Self { c, state, context, handle, dependants });
        // SAFETY: nobody else has the object yet.
        unsafe { object.handle_in_c().write(handle) };
        lock(T::table()).insert(object.as_ptr().addr(), Arc::clone(&object));
        object
    }

    /// The pointer that C knows the object by.
    pub fn as_ptr(&self) -> *mut T::C {
        self.c.get()
    }

    /// The object behind a pointer that is known to be live.
    ///
    /// # Safety
    /// `pointer` must have come from [`as_ptr`](Self::as_ptr), and the object must outlive the result.
    #[inline(always)]
    pub unsafe fn trusted<'a>(pointer: *mut T::C) -> &'a Self {
        // SAFETY: the C structure is the object's first field.
        unsafe { &*pointer.cast() }
    }

    /// Looks a pointer up.
    pub fn find(pointer: *mut T::C) -> Result<Arc<Self>, Errno> {
        Self::find_in(&lock(T::table()), pointer).cloned()
    }

    /// Looks up an object that is to be used together with those of `context`.
    pub fn find_for(context: &Arc<Context>, pointer: *mut T::C) -> Result<Arc<Self>, Errno> {
        let object = Self::find(pointer)?;
        if Arc::ptr_eq(&object.context, context) { Ok(object) } else { Err(Errno::INVAL) }
    }

    /// Takes an object out of its table, unless another depends on it or `release` fails.
    pub fn take(
        pointer: *mut T::C,
        release: impl FnOnce(&T) -> Result<(), Errno>,
    ) -> Result<Arc<Self>, Errno> {
        let mut table = lock(T::table());
        let object = Self::find_in(&table, pointer)?;
        if object.dependants.load(Relaxed) > 0 {
            return Err(Errno::BUSY);
        }
        release(object)?;
        table.remove(&pointer.addr()).ok_or(Errno::NOENT)
    }

    /// Destroys the objects that a context still has when it is closed.
    pub fn destroy_all_of(context: &Arc<Context>) {
        let is_left = |_: &usize, object: &mut Arc<Self>| Arc::ptr_eq(&object.context, context);
        let left: Vec<_> = lock(T::table()).extract_if(.., is_left).collect();
        drop(left);
    }

    /// Linux says `ENOENT` for a handle that names no object (`lookup_get_idr_uobject`).
    fn find_in(
        table: &BTreeMap<usize, Arc<Self>>,
        pointer: *mut T::C,
    ) -> Result<&Arc<Self>, Errno> {
        let missing = if pointer.is_null() { Errno::INVAL } else { Errno::NOENT };
        let object = table.get(&pointer.addr()).ok_or(missing)?;
        object.context.require_owner()?;
        // SAFETY: the table keeps the object alive.
        if unsafe { object.handle_in_c().read() } == object.handle {
            Ok(object)
        } else {
            Err(missing)
        }
    }

    fn handle_in_c(&self) -> *mut u32 {
        self.as_ptr().wrapping_byte_add(T::HANDLE).cast()
    }
}

impl<T: Kind> Deref for Object<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.state
    }
}

impl<T: Kind> From<Arc<Object<T>>> for Dependency<T> {
    fn from(object: Arc<Object<T>>) -> Self {
        object.dependants.fetch_add(1, Relaxed);
        Self(object)
    }
}

impl<T: Kind> Deref for Dependency<T> {
    type Target = Arc<Object<T>>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T: Kind> Drop for Dependency<T> {
    fn drop(&mut self) {
        self.0.dependants.fetch_sub(1, Relaxed);
    }
}

/// Reads an argument that C has passed by pointer.
///
/// # Safety
/// `pointer` must be null or valid for `'a`.
pub(crate) unsafe fn argument<'a, T>(pointer: *const T) -> Result<&'a T, Errno> {
    // SAFETY: the caller's promise.
    unsafe { pointer.as_ref() }.ok_or(Errno::INVAL)
}

/// Stores a result where C has asked for it.
///
/// # Safety
/// `pointer` must be null or valid for writing.
pub(crate) unsafe fn give<T>(pointer: *mut T, value: T) -> Result<(), Errno> {
    crate::errors::require(!pointer.is_null())?;
    // SAFETY: the caller's promise.
    unsafe { pointer.write(value) };
    Ok(())
}

/// Like [`give`], for a structure whose size depends on the caller's headers. Fields that only the
/// caller knows are zeroed.
///
/// # Safety
/// `pointer` must be null or valid for writing `size` bytes.
pub(crate) unsafe fn give_sized<T>(pointer: *mut T, size: usize, value: &T) -> Result<(), Errno> {
    crate::errors::require(!pointer.is_null())?;
    let (from, to) = (std::ptr::from_ref(value).cast::<u8>(), pointer.cast::<u8>());
    // SAFETY: neither call goes beyond `size` bytes of the destination, or beyond `value`.
    unsafe {
        to.write_bytes(0, size);
        to.copy_from(from, size.min(size_of::<T>()));
    }
    Ok(())
}

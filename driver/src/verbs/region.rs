//! Memory that peers can reach.

use std::fmt;
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::access::{self, Access};
use super::domain::{ProtectionDomain, Registration};
use crate::error::{Error, Refused, Result};
use crate::hca::KeyAccess;

/// Memory that the peers of its domain's queue pairs can reach by RDMA, as `A` allows.
///
/// A peer may write at any moment, so such a region gives only copies, never a slice. Dropping it
/// cuts the peers off, except from the [windows](crate::MemoryWindow) that are bound to it.
///
/// ```
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
/// # fn main() -> mthca::Result<()> { set_up!(pd, tx, _rx, cq);
/// use mthca::{Inline, Request, access};
///
/// let region = pd.region(4096, access::ReadWrite)?;
/// // A peer that is told `region.remote()` can then:
/// let place = region.remote().offset(100);
/// tx.post(Request::write(Inline(b"ping"), place, 1).unsignaled())?;
/// tx.read(pd.buffer(4)?, place, 2)?;
/// # cq.wait(TIMEOUT)?;
/// # assert_eq!(cq.wait(TIMEOUT)?.unwrap().into_buffer().as_deref(), Some(&b"ping"[..]));
/// # Ok(()) }
/// ```
pub struct MemoryRegion<A> {
    /// Shared only with the windows that are bound to it.
    pub(super) registration: Arc<Registration>,
    access: PhantomData<A>,
}

/// A place in a peer's [`MemoryRegion`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RemoteAddress {
    /// As the peer's card knows it. This is not a virtual address.
    pub address: u64,
    /// The region's remote key.
    pub key: u32,
}

impl ProtectionDomain {
    /// A new, zeroed region of `len` bytes.
    ///
    /// # Errors
    /// [`Error::Pin`] if the memory cannot be pinned, and [`Error::Exhausted`] if the card has no
    /// key or translation entries left.
    pub fn region<A: Access>(&self, len: usize, _access: A) -> Result<MemoryRegion<A>> {
        Registration::allocate(self, len, rights::<A>()).map(MemoryRegion::new)
    }

    /// Makes a region of `memory` where it lies. [`MemoryRegion::into_vec`] gives it back.
    ///
    /// The note on `fork` at [`register`](Self::register) holds here too.
    ///
    /// # Errors
    /// As for [`region`](Self::region), together with the memory. A card behind a socket always
    /// gives [`Error::PrivateMemory`].
    pub fn register_region<A: Access>(
        &self,
        memory: Vec<u8>,
        _access: A,
    ) -> Result<MemoryRegion<A>, Refused<Vec<u8>, Error>> {
        Registration::pin(self, memory, rights::<A>()).map(MemoryRegion::new)
    }
}

pub(super) fn rights<A: Access>() -> KeyAccess {
    KeyAccess {
        local_write: A::WRITE || A::BINDABLE,
        remote_read: A::READ,
        remote_write: A::WRITE,
        atomic: A::ATOMIC,
        bindable: A::BINDABLE,
    }
}

impl<A> MemoryRegion<A> {
    pub(super) fn new(registration: Registration) -> Self {
        Self { registration: Arc::new(registration), access: PhantomData }
    }

    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.registration.memory.len()
    }

    /// Whether its size is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// What a peer needs to reach its first byte.
    pub fn remote(&self) -> RemoteAddress {
        RemoteAddress { address: self.registration.memory.iova(), key: self.registration.key() }
    }

    /// Copies bytes out. If a peer writes them meanwhile, the copy may be part old and part new.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`].
    pub fn read_at(&self, offset: usize, out: &mut [u8]) -> Result<()> {
        self.registration.memory.read(offset, out)
    }

    /// Copies bytes in. A peer that reads them meanwhile may see part of the change.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`].
    pub fn write_at(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        self.registration.memory.write(offset, data)
    }

    /// The value at `offset`, as a peer's atomic operation sees it: in one piece.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`], or [`Error::Invalid`] unless its address is a multiple of 8.
    pub fn load_u64(&self, offset: usize) -> Result<u64> {
        Ok(self.registration.memory.word(offset)?.load(Acquire))
    }

    /// Stores a value in one piece. A peer's atomic operation that is under way may overwrite it,
    /// as the card's atomics exclude only each other.
    ///
    /// # Errors
    /// As for [`load_u64`](Self::load_u64).
    pub fn store_u64(&mut self, offset: usize, value: u64) -> Result<()> {
        self.registration.memory.word(offset).map(|word| word.store(value, Release))
    }

    /// Drops the region and gives its bytes: the very vector that was registered, or a copy if
    /// there was none or a window still has it.
    pub fn into_vec(self) -> Vec<u8> {
        Arc::try_unwrap(self.registration).map_or_else(
            |shared| {
                let mut copy = vec![0; shared.memory.len()];
                shared.memory.read(0, &mut copy).expect("the copy is as long as the memory");
                copy
            },
            Registration::into_vec,
        )
    }
}

impl MemoryRegion<access::Read> {
    /// Its bytes, which no peer can change.
    #[allow(unsafe_code)]
    pub fn as_slice(&self) -> &[u8] {
        let memory = &self.registration.memory;
        // SAFETY: the bytes are initialised, their key lets the card write none of them, and our
        // own writes take `&mut self`.
        unsafe { NonNull::slice_from_raw_parts(memory.as_ptr(), memory.len()).as_ref() }
    }
}

impl RemoteAddress {
    /// The place `bytes` further on. It is the peer's card that checks the bounds.
    #[inline]
    #[must_use]
    pub fn offset(self, bytes: u64) -> Self {
        Self { address: self.address.saturating_add(bytes), ..self }
    }
}

impl<A> fmt::Debug for MemoryRegion<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryRegion").field("len", &self.len()).finish_non_exhaustive()
    }
}

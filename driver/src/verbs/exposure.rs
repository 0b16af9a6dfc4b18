//! A buffer that is lent to peers for a time.

#![allow(unsafe_code)]

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Deref;

use super::access::Direct;
use super::domain::{ProtectionDomain, Registration};
use super::region::rights;
use super::{Buffer, MemoryRegion};
use crate::error::{Error, PostError, Refused, Result};

/// A [`Buffer`] that peers can reach as `A` allows, under a key of its own, until it is
/// [revoked](Self::revoke) or dropped. Meanwhile it is a [`MemoryRegion`].
///
/// It belongs to the protection domain and to no connection, so any peer of that domain who has the
/// key can use it. Exposing and revoking are firmware commands; neither pins nor unpins memory.
///
/// ```
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
/// # fn main() -> mthca::Result<()> { set_up!(pd, tx, _rx, cq);
/// let exposure = pd.expose(pd.buffer(4)?, mthca::access::Write)?;
/// // A peer that is told `exposure.descriptor()` or `exposure.remote()` can write it.
/// # tx.write(mthca::Inline(b"ping"), exposure.remote(), 1)?;
/// # cq.wait(TIMEOUT)?;
/// assert_eq!(&exposure.revoke()?[..], b"ping");
/// # Ok(()) }
/// ```
#[must_use = "dropping it revokes it"]
pub struct Exposure<A> {
    // The key goes before the buffer. Nothing else may hold the region or its registration.
    region: MemoryRegion<A>,
    buffer: Guarded,
}

/// Leaks the buffer if the card has failed and can still reach it.
struct Guarded {
    buffer: ManuallyDrop<Option<Buffer>>,
    domain: ProtectionDomain,
}

impl ProtectionDomain {
    /// Opens `buffer`, up to its length, to peers.
    ///
    /// # Errors
    /// [`PostError::WrongDomain`], or [`Error::Exhausted`] if the card has no key left, together
    /// with the buffer.
    pub fn expose<A: Direct>(
        &self,
        buffer: Buffer,
        _access: A,
    ) -> Result<Exposure<A>, Refused<Buffer, Error>> {
        if !self.owns(&buffer) {
            return Err(Refused::new(PostError::WrongDomain.into(), buffer));
        }
        // SAFETY: the exposure holds the buffer, and lends it to nobody, until the region has gone.
        // A window could keep a region longer, but `A` allows none.
        let memory = unsafe { buffer.as_dma_memory() };
        match Registration::new(self, memory, rights::<A>()) {
            Ok(registration) => Ok(Exposure {
                region: MemoryRegion::new(registration),
                buffer: Guarded { buffer: ManuallyDrop::new(Some(buffer)), domain: self.clone() },
            }),
            // No peer has been told of a key that was never made.
            Err(Refused { error, .. }) => Err(Refused::new(error, buffer)),
        }
    }
}

impl<A> Exposure<A> {
    /// Cuts every peer off before it returns, whatever has become of their connections. A peer that
    /// then uses the key fails, and so does its connection.
    ///
    /// # Errors
    /// [`Error::DeviceFailed`] if the card has failed and cannot even be cut off from memory. The
    /// buffer is then leaked.
    pub fn revoke(self) -> Result<Buffer> {
        let Self { region, mut buffer } = self;
        drop(region);
        buffer.release().map(|buffer| buffer.expect("only this and the drop take the buffer"))
    }

    /// As [`MemoryRegion::write_at`].
    ///
    /// # Errors
    /// [`Error::OutOfBounds`].
    pub fn write_at(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        self.region.write_at(offset, data)
    }

    /// As [`MemoryRegion::store_u64`].
    ///
    /// # Errors
    /// As for that.
    pub fn store_u64(&mut self, offset: usize, value: u64) -> Result<()> {
        self.region.store_u64(offset, value)
    }
}

/// Not `DerefMut`, through which the region could be taken out.
impl<A> Deref for Exposure<A> {
    type Target = MemoryRegion<A>;

    fn deref(&self) -> &MemoryRegion<A> {
        &self.region
    }
}

impl Guarded {
    /// Once the key has been dropped. If firmware would not take it back, the card has been stopped.
    fn release(&mut self) -> Result<Option<Buffer>> {
        match self.domain.hca().firmware.stopped() {
            Some(stopped) if !stopped.cut_off => Err(Error::DeviceFailed(stopped.fault)),
            _ => Ok(self.buffer.take()),
        }
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        if self.buffer.is_some() && self.release().is_err() {
            tracing::error!("leaking a buffer that cannot be revoked");
        }
    }
}

impl<A> fmt::Debug for Exposure<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Exposure").field("len", &self.len()).finish_non_exhaustive()
    }
}

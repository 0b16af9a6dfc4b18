//! Memory windows: access to part of a region that a request can grant and take back.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use mthca_abi::card::query::Capabilities;
use mthca_abi::card::wqe::{BindAccess, BindSegment, Control, ControlFlags, WqeOpcode};

use super::access::{Direct, Windows};
use super::domain::Registration;
use super::posted::Posted;
use super::{Connected, MemoryRegion, ProtectionDomain, RemoteAddress, SendQueue};
use crate::error::{PostError, Refused, Result};
use crate::hca::HardwareWindow;
use crate::ring::send::Announcement;

/// A key whose range and rights are set by [`SendQueue::bind`], at the cost of a request instead of
/// a firmware command. Each bind makes the key before it stale.
///
/// A window keeps the memory that it is bound to alive, and dropping it cuts the peers off.
///
/// Windows are experimental on mem-free cards, where no other driver is known to have used them.
///
/// ```
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
/// # fn main() -> mthca::Result<()> { set_up!(pd, tx, _rx, cq);
/// use mthca::access;
///
/// let region = pd.region(4096, access::Windows)?;
/// let lent = tx.bind(pd.window()?, &region, 1024..2048, access::Read, 1)?;
/// let window = cq.wait(TIMEOUT)?.unwrap().into_window().unwrap();
/// // A peer that is told `lent` can now read those 1024 bytes, until:
/// tx.unbind(window, 2)?;
/// # assert_eq!(cq.wait(TIMEOUT)?.unwrap().result, Ok(()));
/// # Ok(()) }
/// ```
pub struct MemoryWindow(Box<Window>);

struct Window {
    // The card lets go of the regions before they go.
    hardware: HardwareWindow,
    /// Every region that it may be bound to, as a bind that fails may or may not have taken effect.
    regions: Vec<Arc<Registration>>,
    /// Whether its last request was to bind it to the last of those.
    bound: bool,
    domain: ProtectionDomain,
}

impl ProtectionDomain {
    /// A new, unbound window.
    ///
    /// # Errors
    /// [`Error::Unsupported`](crate::Error::Unsupported) if firmware has no windows, and
    /// [`Error::Exhausted`](crate::Error::Exhausted) if the card has no key left.
    pub fn window(&self) -> Result<MemoryWindow> {
        self.hca().limits.require(Capabilities::MEMORY_WINDOWS, "memory windows")?;
        let hardware = HardwareWindow::create(self.hca(), self.number())?;
        let window = Window { hardware, regions: Vec::new(), bound: false, domain: self.clone() };
        Ok(MemoryWindow(Box::new(window)))
    }
}

impl MemoryWindow {
    /// Lets go of the regions that a successful request has taken it off.
    pub(super) fn settle(&mut self) {
        let Window { regions, bound, .. } = &mut *self.0;
        regions.drain(..regions.len() - usize::from(*bound));
    }
}

impl<T: Connected> SendQueue<T> {
    /// Has `window` give peers `access` to `range` of `region`, in place of what it gave before.
    ///
    /// The address is good once the request has completed, or in any later request of this queue.
    /// [`Completion::into_window`](crate::Completion::into_window) gives the window back.
    ///
    /// ```
    /// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc_setup.in"));
    /// # fn main() -> mthca::Result<()> { set_up!(pd, tx, _rx, cq);
    /// use mthca::{Inline, access};
    ///
    /// let region = pd.region(4096, access::Windows)?;
    /// let first = tx.bind(pd.window()?, &region, 0..1024, access::Write, 1)?;
    /// let window = cq.wait(TIMEOUT)?.unwrap().into_window().unwrap();
    /// tx.bind(window, &region, 1024..2048, access::Write, 2)?;
    /// let _window = cq.wait(TIMEOUT)?.unwrap().into_window();
    ///
    /// // A peer that still uses the first key is refused:
    /// tx.write(Inline(b"late"), first, 3)?;
    /// assert!(cq.wait(TIMEOUT)?.unwrap().result.is_err());
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`PostError::BadRange`], [`PostError::WrongDomain`] or [`PostError::QueueFull`], with the window.
    pub fn bind<A: Direct>(
        &mut self,
        window: MemoryWindow,
        region: &MemoryRegion<Windows>,
        range: Range<usize>,
        _access: A,
        tag: u64,
    ) -> Result<RemoteAddress, Refused<MemoryWindow>> {
        if range.is_empty() || range.end > region.len() {
            return Err(Refused::new(PostError::BadRange, window));
        }
        let RemoteAddress { address, key } = region.remote().offset(range.start as u64);
        let segment = BindSegment {
            access: BindAccess::new()
                .with_remote_read(A::READ)
                .with_remote_write(A::WRITE)
                .with_atomic(A::ATOMIC),
            region_key: key.into(),
            address: address.into(),
            length: (range.len() as u64).into(),
            ..BindSegment::default()
        };
        let key = self.post_bind(window, Some(&region.registration), segment, tag)?;
        Ok(RemoteAddress { address, key })
    }

    /// Has `window` give no access to anything.
    ///
    /// # Errors
    /// [`PostError::NotBound`], [`PostError::WrongDomain`] or [`PostError::QueueFull`], with the window.
    pub fn unbind(&mut self, window: MemoryWindow, tag: u64) -> Result<(), Refused<MemoryWindow>> {
        // The card may check the region's key even so.
        let Some(region_key) = window.0.regions.last().map(|region| region.key().into()) else {
            return Err(Refused::new(PostError::NotBound, window));
        };
        let segment = BindSegment { region_key, ..BindSegment::default() };
        self.post_bind(window, None, segment, tag).map(drop)
    }

    /// Returns the window's new key.
    fn post_bind(
        &mut self,
        mut window: MemoryWindow,
        region: Option<&Arc<Registration>>,
        segment: BindSegment,
        tag: u64,
    ) -> Result<u32, Refused<MemoryWindow>> {
        let is_foreign = |domain: &ProtectionDomain| domain.identity() != self.bounds.domain;
        if is_foreign(&window.0.domain) || region.is_some_and(|region| is_foreign(&region.domain)) {
            return Err(Refused::new(PostError::WrongDomain, window));
        }
        let Some(vacancy) = self.ring.vacancy() else {
            return Err(Refused::new(self.bounds.full(), window));
        };
        window.0.regions.extend(region.cloned());
        window.0.bound = region.is_some();
        let key = window.0.hardware.next_key();
        let announcement =
            Announcement { opcode: WqeOpcode::Bind, fence: true, starts_batch: true };
        let written = vacancy.write(announcement, |wqe| {
            wqe.push(Control { flags: ControlFlags::pack(true, false), immediate: 0.into() });
            wqe.push(BindSegment { new_key: key.into(), ..segment });
            Posted::Bind { tag, window }
        });
        self.ring.ring(written, 1);
        Ok(key)
    }
}

impl fmt::Debug for MemoryWindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryWindow").field("bound", &self.0.bound).finish_non_exhaustive()
    }
}

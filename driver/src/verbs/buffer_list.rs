//! Scatter and gather lists.

use std::fmt;

use super::Buffer;

/// Buffers that make up one message, in order. It is one pointer, and never allocates.
///
/// Iterating takes the buffers out, first to last.
#[derive(Default)]
pub struct BufferList(Option<Buffer>);

impl BufferList {
    /// An empty list, which is also the payload of a message of no bytes.
    #[inline]
    pub fn new() -> Self {
        Self(None)
    }

    /// Adds a buffer at the end.
    pub fn push(&mut self, buffer: Buffer) {
        self.extend([buffer]);
    }

    /// Whether it has no buffers.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// The buffers, left in the list.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &Buffer> + Clone {
        std::iter::successors(self.0.as_ref(), |buffer| buffer.next())
    }

    /// Sets the lengths as for a message of `len` bytes, which fills each buffer in turn.
    /// Returns `false` if there are buffers and it does not fit them.
    #[inline(always)]
    pub(super) fn spread(&mut self, mut len: u32) -> bool {
        self.for_each_mut(|buffer| len = buffer.take_len(len));
        len == 0 || self.is_empty()
    }

    #[inline(always)]
    pub(super) fn for_each_mut(&mut self, mut change: impl FnMut(&mut Buffer)) {
        let mut place = &mut self.0;
        while let Some(buffer) = place {
            change(buffer);
            place = buffer.next_mut();
        }
    }

    #[inline(never)]
    fn drop_buffers(first: Buffer) {
        // One at a time, as each goes to its pool alone.
        Self(Some(first)).by_ref().for_each(drop);
    }
}

impl Iterator for BufferList {
    type Item = Buffer;

    #[inline]
    fn next(&mut self) -> Option<Buffer> {
        let mut first = self.0.take()?;
        self.0 = first.next_mut().take();
        Some(first)
    }
}

impl Extend<Buffer> for BufferList {
    fn extend<I: IntoIterator<Item = Buffer>>(&mut self, buffers: I) {
        let mut end = &mut self.0;
        while let Some(buffer) = end {
            end = buffer.next_mut();
        }
        for buffer in buffers {
            end = end.insert(buffer).next_mut();
        }
    }
}

impl FromIterator<Buffer> for BufferList {
    fn from_iter<I: IntoIterator<Item = Buffer>>(buffers: I) -> Self {
        let mut list = Self::new();
        list.extend(buffers);
        list
    }
}

impl From<Buffer> for BufferList {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        Self(Some(buffer))
    }
}

impl<const N: usize> From<[Buffer; N]> for BufferList {
    fn from(buffers: [Buffer; N]) -> Self {
        buffers.into_iter().collect()
    }
}

impl Drop for BufferList {
    #[inline]
    fn drop(&mut self) {
        if let Some(first) = self.0.take() {
            Self::drop_buffers(first);
        }
    }
}

impl fmt::Debug for BufferList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

//! Scatter/gather lists of buffers, linked through the buffers themselves.

use std::fmt;

use super::buffer::Buffer;

/// A scatter/gather list: the buffers that make up one message, in order. The list is one pointer
/// in size, and never allocates.
#[doc(alias("sg_list", "ibv_sge"))]
#[derive(Default)]
pub struct BufferList(Option<Buffer>);

/// An iterator that borrows the buffers of a [`BufferList`].
#[derive(Clone, Debug)]
pub struct Buffers<'a>(Option<&'a Buffer>);

/// An iterator that takes the buffers out of a [`BufferList`].
#[derive(Debug)]
pub struct IntoBuffers(BufferList);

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

    /// Takes the first buffer out.
    #[inline]
    pub fn pop_front(&mut self) -> Option<Buffer> {
        let mut first = self.0.take()?;
        self.0 = first.next_mut().take();
        Some(first)
    }

    /// The number of buffers in the list, not of their bytes.
    #[doc(alias = "num_sge")]
    pub fn len(&self) -> usize {
        self.iter().count()
    }

    /// Whether the list has no buffers.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Iterates over the buffers, and leaves them in the list.
    #[inline]
    pub fn iter(&self) -> Buffers<'_> {
        Buffers(self.0.as_ref())
    }

    /// Sets the buffers' lengths for a received message of `len` bytes, which fills each buffer in
    /// turn. Returns whether the message fits, or `None` if the list is empty.
    #[inline(always)]
    pub(in crate::verbs) fn scatter_len(&mut self, mut len: u32) -> Option<bool> {
        let first = self.0.as_mut()?;
        // Most lists have one buffer. Taking it apart from the rest keeps the list in a register.
        if first.next().is_none() && len <= first.capacity() as u32 {
            first.fill_up_to(len);
            return Some(true);
        }
        std::hint::cold_path();
        len = first.fill_up_to(len);
        for_each_from(first.next_mut(), |buffer| len = buffer.fill_up_to(len));
        Some(len == 0)
    }

    #[inline(always)]
    pub(in crate::verbs) fn for_each_mut(&mut self, change: impl FnMut(&mut Buffer)) {
        for_each_from(&mut self.0, change);
    }

    #[inline(never)]
    fn drop_buffers(first: Buffer) {
        if first.next().is_some() {
            Self(Some(first)).drop_several();
        }
    }

    #[cold]
    #[inline(never)]
    fn drop_several(self) {
        // Each buffer is unlinked before it is dropped, or it would take the rest of the list with
        // it into its pool.
        self.into_iter().for_each(drop);
    }
}

#[inline(always)]
fn for_each_from(mut place: &mut Option<Buffer>, mut change: impl FnMut(&mut Buffer)) {
    while let Some(buffer) = place {
        change(buffer);
        place = buffer.next_mut();
    }
}

impl<'a> Iterator for Buffers<'a> {
    type Item = &'a Buffer;

    #[inline]
    fn next(&mut self) -> Option<&'a Buffer> {
        self.0.inspect(|buffer| self.0 = buffer.next())
    }
}

impl Iterator for IntoBuffers {
    type Item = Buffer;

    #[inline]
    fn next(&mut self) -> Option<Buffer> {
        self.0.pop_front()
    }
}

impl<'a> IntoIterator for &'a BufferList {
    type Item = &'a Buffer;
    type IntoIter = Buffers<'a>;

    #[inline]
    fn into_iter(self) -> Buffers<'a> {
        self.iter()
    }
}

impl IntoIterator for BufferList {
    type Item = Buffer;
    type IntoIter = IntoBuffers;

    #[inline]
    fn into_iter(self) -> IntoBuffers {
        IntoBuffers(self)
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

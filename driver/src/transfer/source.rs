//! What can be written or sent.

use crate::verbs::{Buffer, BufferList};

/// A [`Buffer`], an array of them or a [`BufferList`], which the card reads where they lie. Or plain
/// bytes, such as `&[u8]`, `&str` or `Vec<u8>`, which are copied a few KiB at a time.
///
/// Only buffers come back from a transfer. Lend a vector that is to be tried again after a refusal.
#[expect(private_bounds, reason = "it seals the trait")]
pub trait Source: Giving {}

pub(crate) enum Given {
    Buffers(BufferList),
    Bytes(Vec<u8>),
}

pub(crate) trait Giving {
    /// Borrowed bytes are copied into the storage of `spare`, which is empty.
    fn give(self, spare: &mut Vec<u8>) -> Given;
}

impl Source for Buffer {}
impl Source for BufferList {}
impl<const N: usize> Source for [Buffer; N] {}
impl Source for Vec<u8> {}
impl<T: AsRef<[u8]> + ?Sized> Source for &T {}

impl Giving for Buffer {
    fn give(self, _: &mut Vec<u8>) -> Given {
        Given::Buffers(self.into())
    }
}

impl Giving for BufferList {
    fn give(self, _: &mut Vec<u8>) -> Given {
        Given::Buffers(self)
    }
}

impl<const N: usize> Giving for [Buffer; N] {
    fn give(self, _: &mut Vec<u8>) -> Given {
        Given::Buffers(self.into())
    }
}

impl Giving for Vec<u8> {
    fn give(self, _: &mut Vec<u8>) -> Given {
        Given::Bytes(self)
    }
}

impl<T: AsRef<[u8]> + ?Sized> Giving for &T {
    fn give(self, spare: &mut Vec<u8>) -> Given {
        spare.extend_from_slice(self.as_ref());
        Given::Bytes(std::mem::take(spare))
    }
}

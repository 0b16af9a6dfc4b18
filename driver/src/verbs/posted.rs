//! What a slot keeps while the card has the request.

use mthca_abi::wire::header::Grh;

use super::{BufferList, CompletionKind, MemoryWindow};
use crate::ring::completion::Held;

pub enum Posted {
    Transfer(Transfer),
    /// Signalled, and with a doorbell of its own.
    Bind {
        tag: u64,
        window: MemoryWindow,
    },
}

// Each word is a store on every post.
static_assertions::assert_eq_size!(Posted, [u64; 3]);

pub struct Transfer {
    pub tag: u64,
    pub buffers: BufferList,
    /// Of a receive, a bound on what fits.
    pub len: u32,
    pub kind: CompletionKind,
    pub signaled: bool,
    pub starts_batch: bool,
    /// Whether it is a receive whose count of bytes includes room for a GRH.
    pub datagram: bool,
}

impl Transfer {
    /// A signalled request with a doorbell of its own.
    #[inline(always)]
    pub fn new(kind: CompletionKind, tag: u64, buffers: BufferList, len: u32) -> Self {
        Self { tag, buffers, len, kind, signaled: true, starts_batch: true, datagram: false }
    }
}

impl Held for Posted {
    #[inline(always)]
    fn is_signaled(&self) -> bool {
        !matches!(self, Self::Transfer(Transfer { signaled: false, .. }))
    }

    fn starts_batch(&self) -> bool {
        !matches!(self, Self::Transfer(Transfer { starts_batch: false, .. }))
    }

    #[inline(always)]
    fn keep_grh(&mut self, grh: Grh) {
        if let Self::Transfer(transfer) = self {
            transfer.buffers.for_each_mut(|buffer| buffer.set_grh(grh));
        }
    }
}

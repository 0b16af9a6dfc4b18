//! What the driver keeps for each work request while the card has it. This state is in the work
//! queue's slot for that WQE, and becomes the request's completion.

use std::sync::Arc;

use mthca_abi::wire::header::Grh;

use super::memory::buffer::BufferShare;
use super::memory::registration::Registration;
use super::{BufferList, CompletionKind, MemoryWindow};
use crate::ring::completion::InFlight;

/// A work request that has been posted and has not been polled, with what keeps its memory alive.
///
/// The representation puts the summary at the same place in every variant, so reading it needs no
/// branch.
#[repr(u8)]
pub enum Posted {
    /// The list is empty if the request's memory is inline, raw or the queue's own.
    Owned(Summary, BufferList),
    Shared(Summary, BufferShare),
    Region(Summary, Arc<Registration>),
    /// A bind or unbind of a memory window.
    Bind(Summary, MemoryWindow),
}

// Each word of `Posted` costs a store on every post, so it must not grow unnoticed.
static_assertions::assert_eq_size!(Posted, [u64; 3]);

/// The facts about a request that its completion needs. It is packed so that it shares its two
/// words with the discriminant of [`Posted`].
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub struct Summary {
    /// The constants of this type, or'ed together.
    pub flags: u8,
    pub kind: CompletionKind,
    /// Whether this is the first of the requests that one doorbell announces.
    pub starts_batch: bool,
    /// The length of the message. For a receive, it is an upper bound on what fits in the buffers.
    pub len: u32,
    pub tag: u64,
}

impl Summary {
    /// The card writes a CQE for the request even if it succeeds.
    pub const SIGNALED: u8 = 1;
    /// The application is told of the request only if it fails.
    pub const SILENT: u8 = 2;
    /// The slot may hold something that must be dropped.
    pub const KEEPS_MEMORY: u8 = 4;
    /// The request is a UD receive, whose CQE counts 40 bytes for the GRH on top of the payload.
    pub const DATAGRAM: u8 = 8;

    /// A signalled request with a doorbell of its own.
    #[inline(always)]
    pub fn new(kind: CompletionKind, tag: u64, len: u32) -> Self {
        Self { flags: Self::SIGNALED, kind, starts_batch: true, len, tag }
    }

    #[inline(always)]
    pub fn receive(tag: u64, len: u32, is_datagram: bool) -> Self {
        Self::new(CompletionKind::Receive, tag, len).with_if(is_datagram, Self::DATAGRAM)
    }

    #[inline(always)]
    pub fn with_if(self, condition: bool, flag: u8) -> Self {
        Self { flags: self.flags | if condition { flag } else { 0 }, ..self }
    }

    #[inline(always)]
    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}

impl Posted {
    #[inline(always)]
    pub fn summary(&self) -> &Summary {
        let (Self::Owned(summary, _)
        | Self::Shared(summary, _)
        | Self::Region(summary, _)
        | Self::Bind(summary, _)) = self;
        summary
    }
}

impl InFlight for Posted {
    #[inline(always)]
    fn is_signaled(&self) -> bool {
        self.summary().has(Summary::SIGNALED)
    }

    #[inline(always)]
    fn is_silent(&self) -> bool {
        self.summary().has(Summary::SILENT)
    }

    #[inline(always)]
    fn is_forgettable(&self) -> bool {
        self.summary().flags == Summary::SILENT
    }

    fn starts_batch(&self) -> bool {
        self.summary().starts_batch
    }

    #[inline(always)]
    fn keep_grh(&mut self, grh: Grh) {
        if let Self::Owned(_, buffers) = self {
            buffers.for_each_mut(|buffer| buffer.set_grh(grh));
        }
    }
}

//! The memory of work queues.

use std::sync::Arc;

use mthca_abi::card::wqe::{MIN_STRIDE, UNIT};

use super::{Hca, KeyAccess, MemoryKey};
use crate::error::Result;
use crate::platform::{DmaMemory, Entries};
use crate::ring::wqe::{Annex, WqeEntries};

#[derive(Clone, Copy)]
pub struct QueueShape {
    /// The requests that it takes at once.
    pub capacity: u32,
    /// Of each WQE: a power of two.
    pub stride: u32,
    /// The buffers in one request.
    pub segments: u32,
}

/// Memory that a key shows to the card at address 0.
pub(super) struct QueueMemory {
    pub key: MemoryKey,
    memory: Arc<DmaMemory>,
}

impl QueueShape {
    /// At least two, as a Tavor WQE cannot be its own predecessor.
    pub fn wqes(self) -> u32 {
        self.capacity.max(2).next_power_of_two()
    }

    pub(super) fn len(self) -> u32 {
        self.wqes() * self.stride
    }

    /// The shape of its annex.
    pub(super) fn annex(self) -> Self {
        Self { stride: MIN_STRIDE as u32, ..self }
    }

    pub(super) fn stride_code(self) -> u8 {
        (self.stride / UNIT as u32).ilog2() as u8
    }
}

impl QueueMemory {
    pub fn new(hca: &Arc<Hca>, pd: u32, len: u32, access: KeyAccess) -> Result<Self> {
        let memory = Arc::new(hca.firmware.allocate(len as usize)?);
        Ok(Self { key: MemoryKey::for_ring(hca, pd, &memory, access)?, memory })
    }

    /// Room for the GRH of each of a UD queue's receives.
    pub fn for_grhs(hca: &Arc<Hca>, pd: u32, shape: QueueShape) -> Result<Self> {
        Self::new(hca, pd, shape.annex().len(), KeyAccess::LOCAL_WRITE)
    }

    pub fn entries<const MIN: usize>(&self, base: u32, count: u32, size: u32) -> Entries<MIN> {
        Entries::new(&self.memory, base as usize, count, size)
    }

    pub fn wqes(&self, base: u32, shape: QueueShape) -> WqeEntries {
        self.entries(base, shape.wqes(), shape.stride)
    }

    /// The annex, at `base`, of a queue of this shape.
    pub fn annex(&self, base: u32, shape: QueueShape) -> Annex {
        Annex {
            entries: self.wqes(base, shape.annex()),
            address: base.into(),
            key: self.key.value(),
        }
    }

    /// The card must not be using it.
    pub fn clear(&self) -> Result<()> {
        self.memory.write(0, &vec![0; self.memory.len()])
    }
}

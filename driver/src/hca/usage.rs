//! How much of each of the card's tables is in use.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::Hca;
use crate::platform::sync::lock;

/// How much of each resource is in use, by the application and by the driver itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "status-socket", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Resources {
    /// Queue pairs.
    pub queue_pairs: Usage,
    /// Completion queues.
    pub completion_queues: Usage,
    /// Shared receive queues.
    pub shared_receive_queues: Usage,
    /// Protection domains.
    pub protection_domains: Usage,
    /// [Memory keys](crate::Limits::memory_keys).
    pub memory_keys: Usage,
    /// [Segments](crate::OpenOptions::translation_segments) of the memory translation table.
    pub translation_segments: Usage,
    /// Multicast groups that have a queue pair attached.
    pub multicast_groups: Usage,
    /// The bytes that are pinned for this card. The limit is the process's `RLIMIT_MEMLOCK`, which
    /// all its cards share. It does not bind root, nor a simulated card.
    pub pinned_bytes: Usage,
}

/// How much of one resource is in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "status-socket", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Usage {
    /// How much is in use.
    pub used: u64,
    /// The most that can be in use, if there is a limit.
    pub limit: Option<u64>,
}

impl Usage {
    pub(super) fn of(used: usize, limit: usize) -> Self {
        Self { used: used as u64, limit: Some(limit as u64) }
    }
}

impl Hca {
    pub fn resources(&self) -> Resources {
        let segments = lock(&self.mr_table.mtt_segments);
        let (used, limit) = (segments.total() - segments.free(), Some(segments.total()));
        drop(segments);
        let is_exempt =
            capabilities(None).is_ok_and(|own| own.effective.contains(CapabilitySet::IPC_LOCK));
        Resources {
            queue_pairs: self.qpns.usage(),
            completion_queues: self.cqns.usage(),
            shared_receive_queues: self.srqns.usage(),
            protection_domains: self.pds.usage(),
            memory_keys: self.mr_table.keys.usage(),
            translation_segments: Usage { used, limit },
            multicast_groups: Usage::of(
                self.mcg_table.len(),
                self.limits.multicast_groups as usize,
            ),
            pinned_bytes: Usage {
                used: self.dma().pinned_bytes(),
                limit: getrlimit(Resource::Memlock).current.filter(|_| !is_exempt),
            },
        }
    }
}

//! How much a completion queue holds, and how much of that is promised to work queues.

use std::sync::{Arc, Mutex};

use super::cq::SharedCq;
use crate::error::{Error, Result, within};
use crate::hca::Hca;
use crate::platform::sync::lock;
use crate::ring::cqes::TAVOR_LAG;

pub(super) struct Room {
    pub capacity: u32,
    pub reserved: u64,
}

/// Room that is promised to one work queue.
pub(super) struct Reservation {
    entries: u32,
    room: Arc<Mutex<Room>>,
}

/// A ring's entries, of which one always stays empty and `lag` may be read without Tavor knowing.
pub(super) struct Size {
    pub entries: u32,
    pub lag: u32,
    pub capacity: u32,
}

impl Size {
    pub fn holding(hca: &Hca, capacity: u32) -> Result<Self> {
        let limit = hca.limits.completion_depth;
        let wanted = within("a completion queue size", capacity, limit)?.max(1);
        let lag = if hca.model.is_tavor() { TAVOR_LAG.min(limit - wanted) } else { 0 };
        let entries = (wanted + lag + 1).next_power_of_two();
        Ok(Self { entries, lag, capacity: entries - 1 - lag })
    }
}

impl SharedCq {
    pub fn reserve(&self, entries: u32, overcommit: bool) -> Result<Arc<Reservation>> {
        let mut room = lock(&self.room);
        let free = u64::from(room.capacity).saturating_sub(room.reserved) as u32;
        if entries > free && !overcommit {
            return Err(Error::NoCompletionRoom { needed: entries, free, capacity: room.capacity });
        }
        room.reserved += u64::from(entries);
        Ok(Arc::new(Reservation { entries, room: Arc::clone(&self.room) }))
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        lock(&self.room).reserved -= u64::from(self.entries);
    }
}

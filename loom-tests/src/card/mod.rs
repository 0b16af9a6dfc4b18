//! A card with one work queue. It panics at anything half written, and at an overrun.

mod completions;
mod events;
mod work;

pub use completions::{CardCq, fill_entry};
pub use events::{CardEq, EventReader};
use mthca_abi::card::cq::Cqe;
pub use work::WorkQueue;

/// How the card comes by its next CQE, if it does.
pub type Way = fn(&mut WorkQueue) -> Option<Cqe>;

pub struct Card {
    pub queue: WorkQueue,
    pub cq: CardCq,
}

impl Card {
    pub fn step(&mut self, way: Way) {
        if let Some(cqe) = way(&mut self.queue) {
            self.cq.push(cqe);
        }
    }

    pub fn run(&mut self) {
        self.step(WorkQueue::run);
    }

    /// Reports the next request without a look at anything that the driver wrote, and so without
    /// passing on any order between poster and poller.
    pub fn lie(&mut self, garble: impl FnOnce(&mut Cqe)) {
        let mut cqe = self.queue.invent();
        garble(&mut cqe);
        self.cq.push_unchecked(cqe);
    }
}

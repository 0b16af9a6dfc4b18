//! Faults that users of these cards, of vfio and of other RDMA libraries have met.

#[path = "../support/mod.rs"]
mod support;

mod applications;
mod destroying;
mod hosts;
mod posting;
mod resources;
mod threads;

use mthca::{CompletionQueue, QueuePairBuilder, Rc, ReceiveQueue, SendQueue, WorkError};

/// A queue pair that is connected to itself.
fn looped(builder: QueuePairBuilder<Rc>) -> (SendQueue<Rc>, ReceiveQueue<Rc>) {
    let qp = builder.build().unwrap();
    let itself = qp.endpoint().unwrap();
    qp.connect(itself).unwrap()
}

/// The queue pair, tag and result of each completion that is waiting.
fn drain(cq: &mut CompletionQueue) -> Vec<(u32, u64, Result<(), WorkError>)> {
    let waiting = std::iter::from_fn(|| cq.poll().unwrap());
    waiting.map(|done| (done.queue_pair, done.tag, done.result)).collect()
}

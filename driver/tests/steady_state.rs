//! What posting and polling do not do. `benches/instructions` counts their locks too.

#![allow(unsafe_code)]

#[allow(dead_code, reason = "shared with the benchmark")]
#[path = "support/played.rs"]
mod played;
#[path = "support/system_calls.rs"]
mod system_calls;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use mthca::sim::Model;
use mthca::{BufferPool, Inline, RemoteAddress, Request};
use mthca_abi::wire::header::Operation;

use self::played::{Bench, Played, QKEY, REMOTE_QP};
use self::system_calls::first_system_call;

const BATCH: usize = 16;
const REMOTE: RemoteAddress = RemoteAddress { address: 4096, key: 1 };

struct Counting;

thread_local! {
    static ALLOCATOR_CALLS: Cell<u64> = const { Cell::new(0) };
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATOR_CALLS.set(ALLOCATOR_CALLS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        ALLOCATOR_CALLS.set(ALLOCATOR_CALLS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// Its allocator calls, its first system call and its reads of the card's registers.
fn cost_of(bench: &Bench, action: impl FnOnce()) -> (u64, Option<i64>, u64) {
    let reads = || bench.card.transactions().register_reads;
    let before = (reads(), ALLOCATOR_CALLS.get());
    let system_call = first_system_call(action);
    (ALLOCATOR_CALLS.get() - before.1, system_call, reads() - before.0)
}

/// Posts one batch's worth.
fn post(case: &str, queues: &mut Played, pool: &mut BufferPool) {
    let mut buffers = std::iter::repeat_with(|| pool.take().unwrap()).take(BATCH);
    let Played { tx, rx, ud, srq, .. } = queues;
    let posted = match (case, ud, srq) {
        ("send", ..) => buffers.all(|buffer| tx.send(buffer, 0).is_ok()),
        ("send-inline", ..) => buffers.all(|buffer| tx.write(Inline(&buffer), REMOTE, 0).is_ok()),
        ("read", ..) => buffers.all(|buffer| tx.read(buffer, REMOTE, 0).is_ok()),
        ("atomic", ..) => buffers.all(|buffer| tx.fetch_add(buffer, REMOTE, 1, 0).is_ok()),
        ("batch", ..) => {
            tx.batch(|batch| buffers.all(|buffer| batch.post(Request::send(buffer, 0)).is_ok()))
        }
        ("recv", ..) => buffers.all(|buffer| rx.post(buffer, 0).is_ok()),
        ("recv-batch", ..) => rx.batch(|batch| buffers.all(|buffer| batch.post(buffer, 0).is_ok())),
        (_, Some((tx, handle)), _) => {
            buffers.all(|buffer| tx.send_to(buffer, handle.recipient(REMOTE_QP, QKEY), 0).is_ok())
        }
        (_, _, srq) => buffers.all(|buffer| srq.as_mut().unwrap().post(buffer, 0).is_ok()),
    };
    assert!(posted);
}

#[test]
fn posting_and_polling_allocate_nothing_call_no_kernel_and_read_no_register() {
    for &model in Model::ALL {
        let bench = Bench::new(model);
        let control = cost_of(&bench, || drop(bench.device.events().and(bench.pd.buffer(8))));
        assert!(matches!(control, (1.., Some(_), 1..)), "{control:?}");

        for case in [
            "send",
            "send-inline",
            "read",
            "atomic",
            "batch",
            "ud-send",
            "recv",
            "recv-batch",
            "srq-recv",
        ] {
            let (mut queues, mut pool) =
                (bench.queues(case), bench.pd.buffer_pool(BATCH, 8).unwrap());
            // More than a lap of every ring.
            for _ in 0..70 {
                let posting = cost_of(&bench, || post(case, &mut queues, &mut pool));
                queues.complete(!case.contains("recv"), Operation::SendOnly.0, 8, BATCH);
                let polling = cost_of(&bench, || {
                    let succeeded = std::iter::from_fn(|| queues.cq.poll().unwrap());
                    assert_eq!(succeeded.filter(|done| done.result.is_ok()).count(), BATCH);
                });
                assert_eq!([posting, polling], [(0, None, 0); 2], "{case} on {model}");
            }
        }
    }
}

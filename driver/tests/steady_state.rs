//! Checks that posting, polling and hits in the registration cache allocate nothing, make no system
//! call and read no register. `benches/instructions` checks that they take no lock.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::Duration;

use mthca::sim::{Card, Model};
use mthca::transfer::RegistrationCache;
use mthca::{BufferPool, InPlace, Inline, Polled, RemoteAddress, Request};
use mthca_abi::wire::header::PacketOperation;
use mthca_test_support::played::{Direction, PlayedCard, PlayedQueues, QKEY, REMOTE_QPN};
use mthca_test_support::played_peer::PlayedPeer;
use mthca_test_support::system_calls::first_system_call;

const BATCH: usize = 16;
const REMOTE: RemoteAddress = RemoteAddress { address: 4096, key: 1 };

/// The system's allocator, with a count of each thread's calls.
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
        // SAFETY: the caller keeps `GlobalAlloc`'s contract, which is also `System`'s.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        ALLOCATOR_CALLS.set(ALLOCATOR_CALLS.get() + 1);
        // SAFETY: the caller keeps `GlobalAlloc`'s contract, which is also `System`'s.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Cost {
    allocator_calls: u64,
    first_system_call: Option<i64>,
    register_reads: u64,
}

const FREE: Cost = Cost { allocator_calls: 0, first_system_call: None, register_reads: 0 };

fn cost_of(card: &Card, action: impl FnOnce()) -> Cost {
    let reads = || card.transactions().register_reads;
    let (reads_before, calls_before) = (reads(), ALLOCATOR_CALLS.get());
    let first_system_call = first_system_call(action);
    Cost {
        allocator_calls: ALLOCATOR_CALLS.get() - calls_before,
        first_system_call,
        register_reads: reads() - reads_before,
    }
}

/// Posts `BATCH` requests of the kind that `case` names.
fn post(case: &str, queues: &mut PlayedQueues, pool: &mut BufferPool) {
    let mut buffers = std::iter::repeat_with(|| pool.take().unwrap()).take(BATCH);
    let PlayedQueues { tx, rx, ud, srq, .. } = queues;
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
            buffers.all(|buffer| tx.send_to(buffer, handle.recipient(REMOTE_QPN, QKEY), 0).is_ok())
        }
        (_, _, srq) => buffers.all(|buffer| srq.as_mut().unwrap().post(buffer, 0).is_ok()),
    };
    assert!(posted);
}

#[test]
fn posting_and_polling_allocate_nothing_call_no_kernel_and_read_no_register() {
    for &model in Model::ALL {
        let bench = PlayedCard::new(model);
        // A control-path call has all three costs, which shows that each is detected.
        let control = cost_of(&bench.card, || drop(bench.device.events().and(bench.pd.buffer(8))));
        assert!(
            matches!(
                control,
                Cost { allocator_calls: 1.., first_system_call: Some(_), register_reads: 1.. }
            ),
            "{control:?}"
        );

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
            // The rounds go more than once around every ring.
            for _ in 0..70 {
                let posting = cost_of(&bench.card, || post(case, &mut queues, &mut pool));
                queues.complete(Direction::of_case(case), PacketOperation::SendOnly.0, 8, BATCH);
                let polling = cost_of(&bench.card, || {
                    let succeeded = std::iter::from_fn(|| queues.cq.poll().unwrap());
                    assert_eq!(succeeded.filter(|done| done.result.is_ok()).count(), BATCH);
                });
                assert_eq!([posting, polling], [FREE; 2], "{case} on {model}");
            }
        }
    }
}

#[test]
fn own_shared_and_arena_buffers_cost_as_little() {
    for &model in Model::ALL {
        let bench = PlayedCard::new(model);
        let mut queues =
            bench.queues_with("send", |builder| builder.send_buffer_len(8).receive_buffer_len(8));
        let mut arena = bench.pd.buffer_arena(BATCH, 1 << 16).unwrap();
        let region = bench.pd.region(8, mthca::access::Write).unwrap();
        for round in 0..70 {
            let PlayedQueues { tx, .. } = &mut queues;
            let posting = cost_of(&bench.card, || {
                let shared = arena.take(8 + 40 * round).unwrap().freeze();
                assert!(tx.post(Request::send(shared.slice(..4).unwrap(), 0).silent()).is_ok());
                assert!(tx.post(Request::send(InPlace::new(|_| 8), 0).silent()).is_ok());
                assert!(tx.send(region.slice(..).unwrap(), 0).is_ok());
                assert!(tx.send(shared, 0).is_ok());
            });
            queues.complete(Direction::Receive, PacketOperation::SendOnly.0, 8, BATCH);
            queues.complete(Direction::Send, PacketOperation::SendOnly.0, 8, 4);
            let PlayedQueues { rx, cq, .. } = &mut queues;
            let polling = cost_of(&bench.card, || {
                let polled = cq.poll_messages(rx, BATCH, |message| assert_eq!(message.len(), 8));
                assert!(matches!(polled, Ok(Polled::Messages(BATCH))));
                assert_eq!(cq.poll_each(BATCH, |done| assert!(done.result.is_ok())), Ok(2));
            });
            assert_eq!([posting, polling], [FREE; 2], "on {model}");
        }
    }
}

#[test]
fn receiving_and_answering_on_a_channel_cost_as_little() {
    for &model in Model::ALL {
        let (mut peer, mut channel) = PlayedPeer::connect(model);
        // The first poll takes in the new queue pair.
        assert!(channel.receive().wait(Duration::ZERO).is_err());
        let mut room = [0; 64];
        for round in 0..300 {
            let count = 1 + round % 4;
            peer.send(2 * count, 64);
            let cost = cost_of(&peer.card, || {
                for _ in 0..count {
                    let lent = channel.receive_in_place().wait(Duration::ZERO);
                    assert_eq!(lent.unwrap().unwrap().len(), 64);
                    channel.send_silent(&[1; 64]).unwrap();
                    assert_eq!(channel.receive_into(&mut room).wait(Duration::ZERO), Ok(Some(64)));
                    channel.send_silent(&[2; 1000]).unwrap();
                }
                assert!(channel.receive_in_place().wait(Duration::ZERO).is_err());
            });
            assert_eq!((cost, peer.take_sends()), (FREE, 2 * count), "on {model}");
        }
        drop((peer, channel));
    }
}

#[test]
fn hits_in_the_registration_cache_cost_as_little() {
    const PAGE: usize = 4096;
    let memory = memmap2::MmapMut::map_anon(200 * PAGE).unwrap();
    let page = |index: usize| &raw const memory[index * PAGE..][..PAGE];
    for &model in Model::ALL {
        let bench = PlayedCard::new(model);
        let mut cache = bench.pd.registration_cache(100 * PAGE);
        // SAFETY: nothing writes the memory, and it outlives the cache and every buffer.
        let source = |cache: &mut RegistrationCache, n| unsafe { cache.source(page(n)) }.unwrap();
        // The hits below collect the drops of registrations that an eviction has passed over, and
        // of registrations that were invalidated while in use.
        let mut held: Vec<_> = (0..80).map(|n| source(&mut cache, n)).collect();
        (80..140).for_each(|n| drop(source(&mut cache, n)));
        (0..40).for_each(|n| cache.invalidate(page(n)));
        held.clear();
        let cost = cost_of(&bench.card, || {
            for round in 0..3 {
                let pages = (40..80).chain(120..140).chain(round + 40..round + 60);
                held.extend(pages.map(|n| source(&mut cache, n)));
                held.clear();
            }
        });
        assert_eq!((cost, cache.info().hits), (FREE, 240), "on {model}");
    }
}

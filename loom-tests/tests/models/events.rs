//! The event ring, with the card and the service thread.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use loom::sync::atomic::AtomicU32;
use loom::thread;
use mthca_abi::card::doorbell;
use mthca_abi::card::tavor::{EqCommand, EqDoorbell, EqRequest};
use mthca_loom_tests::card::fill_entry;
use mthca_loom_tests::platform::{DoorbellPage, Register};
use mthca_loom_tests::rig::{GENERATIONS, Generation, owned_ring};
use mthca_loom_tests::ring::owned::{ENTRY_SIZE, OwnedRing};
use mthca_loom_tests::{check, repeat, sometimes};
use zerocopy::transmute;

const ENTRIES: u32 = 2;

fn event(number: u32) -> [u32; 8] {
    [number + 1, number + 1, 0, 0, 0, 0, 0, 0]
}

/// One entry always stays empty, so the third event takes the first one's.
#[test]
fn events_arrive_whole_once_and_in_order_round_the_ring() {
    for (generation, spare) in GENERATIONS.into_iter().flat_map(|g| [(g, 1), (g, 128)]) {
        check(3, move || {
            let ((ring, memory), (mut page, doorbells)) =
                (owned_ring(ENTRIES), DoorbellPage::new());
            let register = Register::default();
            let consumer = register.clone();
            let report = move |position: u32| match generation {
                Generation::MemFree => register.write(position),
                Generation::Tavor => doorbells.ring::<{ doorbell::TAVOR_EQ }>(EqDoorbell {
                    request: EqRequest::new().with_command(EqCommand::SetConsumer),
                    parameter: (position % ENTRIES).into(),
                }),
            };
            // loom overlooks a race with the card's write, as the card reads that word just before.
            // Touching this makes it try the two sides' steps in every order, and orders nothing.
            let turns = Arc::new(AtomicU32::new(0));
            let take_turn = move || turns.fetch_add(1, Relaxed);
            let services_turn = take_turn.clone();
            let drain = move |(ring, seen): &mut (OwnedRing, Vec<[u32; 8]>)| {
                services_turn();
                ring.drain(spare, &report, |event| seen.push(event));
            };
            let (mut produced, mut consumed) = (0, 0);
            let mut push = || {
                take_turn();
                if generation == Generation::MemFree {
                    consumed = consumer.read_by_card();
                }
                while let Some(doorbell) = page.take() {
                    let EqDoorbell { parameter, .. } = transmute!(doorbell);
                    consumed = parameter.get();
                }
                let has_room = produced < 3 && produced % ENTRIES == consumed % ENTRIES;
                if has_room {
                    fill_entry(&memory, produced, event(produced));
                    produced += 1;
                }
                has_room
            };

            push();
            let service = repeat((ring, Vec::new()), 2, drain.clone());
            sometimes("the card wraps around", push() && push());
            let mut reader = service.join().unwrap();
            for _ in 0..3 {
                push();
                drain(&mut reader);
            }
            assert_eq!(reader.1, [0, 1, 2].map(event));
        });
    }
}

#[test]
fn a_card_that_ignores_the_consumer_index_holds_the_service_thread_for_a_lap_at_most() {
    check(3, || {
        let (mut ring, memory) = owned_ring(ENTRIES);
        let fill = move |n| memory.fill((n % ENTRIES) as usize * ENTRY_SIZE, event(0));
        (0..ENTRIES).for_each(&fill);
        let card = thread::spawn(move || fill(ENTRIES));
        let mut handled = 0;
        ring.drain(1, |_| (), |_| handled += 1);
        card.join().unwrap();
        assert_eq!(handled, ENTRIES);
    });
}

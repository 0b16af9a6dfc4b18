//! The models. One binary holds them all, so that `mutate` builds only once.

mod arming;
mod completing;
mod destroying;
mod events;
mod pool;
mod posting;
mod shared_slots;

use loom::thread::JoinHandle;
use mthca_loom_tests::card::Card;
use mthca_loom_tests::platform::Register;
use mthca_loom_tests::sometimes;

/// Runs `then` once the card has answered a command in `status`. If it has at the first look, that
/// read is all that orders the two.
fn after_command(status: &Register, card: JoinHandle<Card>, then: impl FnOnce()) -> Card {
    let has_answered = status.read() != 0;
    sometimes("the card has answered at the first look", has_answered);
    if !has_answered {
        let card = card.join().unwrap();
        then();
        return card;
    }
    then();
    card.join().unwrap()
}

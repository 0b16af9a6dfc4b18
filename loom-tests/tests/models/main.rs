//! The loom models. One binary holds them all, so that `mutate` builds only once.

mod arming;
mod completing;
mod counting;
mod destroying;
mod events;
mod late_receives;
mod pool;
mod posting;
mod reposting;
mod shared_slots;
mod silent;

use loom::thread::JoinHandle;
use mthca_loom_tests::card::ModelCard;
use mthca_loom_tests::platform::Register;
use mthca_loom_tests::sometimes;

/// Runs `then` once the `card` thread has answered a firmware command by writing `status`.
///
/// If the answer is there at the first read, `then` runs before the thread is joined, so that only
/// the register read orders the card's writes before `then`.
fn after_command(status: &Register, card: JoinHandle<ModelCard>, then: impl FnOnce()) -> ModelCard {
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

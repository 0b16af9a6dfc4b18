//! The driver on a card and a wire that misbehave.

mod card_failure;
mod channels;
mod counters;
mod every_call;
mod garbage;
mod life;
mod packets;
mod reopening;
mod soak;
mod trial;

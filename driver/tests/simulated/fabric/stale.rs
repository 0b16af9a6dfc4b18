//! A queue pair that connects again while the peer still has its last connection.

use mthca::sim::{Fabric, Fate};
use mthca::{Error, RejectReason, WorkError};
use mthca_abi::wire::cm::attribute::{DISCONNECT, DISCONNECT_REPLY, READY};

use super::wire::{Tap, message};
use super::*;
use crate::support::dialing::*;
use crate::support::*;

/// Returns card 0's queue pair, reset without card 1 hearing of it, and card 1's end.
fn half_closed(fabric: &Fabric, cards: &Cards) -> (Parts<mthca::Rc>, Opened) {
    let ((a, _), mut old) = cards.dial();
    old.0.post_receive(8, 1);
    Tap::losing(fabric, |kind| kind == DISCONNECT);
    (a.reset(), old)
}

#[test]
fn its_request_is_rejected_once_and_ends_the_old_connection() {
    stepped(|fabric| {
        let cards = Cards::open(fabric);
        let (again, (mut b, old)) = half_closed(fabric, &cards);
        let (listener, address) = listen::<mthca::Rc>(&cards.b);
        let error = again.dial(address).fails();
        assert!(matches!(error, Error::Rejected { reason: RejectReason::Stale, .. }), "{error}");
        assert!(!old.is_open());
        b.fails(1, WorkError::Flushed);
        drop(listener);
        assert_nothing_stays(fabric, &cards);
    });
}

#[test]
fn its_reply_ends_the_old_connection_and_opens_the_new() {
    stepped(|fabric| {
        let cards = Cards::open(fabric);
        let (again, (mut b, old)) = half_closed(fabric, &cards);
        let (mut listener, address) = listen(&cards.a);
        let client = rc(&cards.b).dial(address);
        let server = again.answer(next_request(&mut listener));
        let ((mut new_b, new), (mut a, _)) = (client.opens(), server.opens());
        assert!(!old.is_open());
        b.fails(1, WorkError::Flushed);

        // The old connection's repeated DREQ does not touch the new one.
        Tap::watching(fabric);
        fabric.advance(seconds(1));
        assert!(new.is_open());
        pass_a_message(&mut a, &mut new_b);
    });
}

#[test]
fn it_is_welcome_at_a_peer_that_only_lacks_the_answer_to_its_own_disconnection() {
    stepped(|fabric| {
        let cards = Cards::open(fabric);
        let ((a, mut to_b), (b, to_a)) = cards.dial();
        Tap::once(fabric, DISCONNECT_REPLY, Fate::Lose);
        drop(b);
        assert!(to_b.wait_closed(A_MOMENT).unwrap() && to_a.is_open());

        let (mut listener, address) = listen(&cards.b);
        let client = a.reset().dial(address);
        let server = rc(&cards.b).answer(next_request(&mut listener));
        pass_a_message(&mut client.opens().0, &mut server.opens().0);
        assert!(!to_a.is_open());
    });
}

#[test]
fn a_late_confirmation_of_its_last_connection_does_not_end_the_new_one() {
    stepped(|fabric| {
        let cards = Cards::open(fabric);
        let (mut listener, address) = listen(&cards.b);
        Tap::new(fabric, |mad| match message(mad) {
            Some(READY) => Fate::Delay(seconds(2)),
            kind => Fate::lose_if(kind == Some(DISCONNECT)),
        });
        let client = rc(&cards.a).dial(address);
        let old = rc(&cards.b).answer(next_request(&mut listener));
        let again = client.opens().0.reset();
        fabric.advance(A_MOMENT);

        Tap::losing(fabric, |kind| kind == DISCONNECT);
        let client = again.dial(address);
        let server = rc(&cards.b).answer(next_request(&mut listener));
        fabric.advance(seconds(3));
        assert!(matches!(old.fails(), Error::Rejected { reason: RejectReason::TimedOut, .. }));
        pass_a_message(&mut client.opens().0, &mut server.opens().0);
    });
}

//! CQEs that cannot be true.

use mthca::sim::Model;
use mthca::{PollError, WorkError};
use mthca_abi::card::Number;
use mthca_abi::card::cq::{Cqe, CqeError, OPCODE_RECEIVE_ERROR, OPCODE_SEND_ERROR, Syndrome};
use mthca_test_support::played::{DEPTH, Direction, PlayedCard};
use mthca_test_support::process::leaving_nothing;

/// The BTH opcode that the CQE of a receive has.
const SEND_ONLY: u8 = 0x04;

#[test]
fn an_entry_that_matches_no_request_is_an_error_and_takes_no_buffer() {
    leaving_nothing(|| {
        let bench = PlayedCard::new(Model::Sinai);
        let mut queues = bench.queues("send");
        (0..2).for_each(|tag| queues.rx.post(bench.pd.buffer(8).unwrap(), tag).unwrap());
        let honest = queues.next_cqe(Direction::Receive, SEND_ONLY, 8);
        for lie in [
            Cqe { my_qpn: Number::of(honest.my_qpn.value() ^ 0x80_0000), ..honest },
            // These name a WQE that is out of order, not yet posted, beyond the ring, before the
            // ring, and on the idle send queue.
            Cqe { wqe_addr: 64.into(), ..honest },
            Cqe { wqe_addr: 128.into(), ..honest },
            Cqe { wqe_addr: (DEPTH * 64).into(), ..honest },
            Cqe { wqe_addr: u32::MAX.into(), ..honest },
            queues.next_cqe(Direction::Send, 0x0a, 8),
        ] {
            queues.write(&[lie]);
            let expected = PollError::UnknownRequest {
                queue_pair: lie.my_qpn.value(),
                address: lie.wqe_addr.get(),
            };
            assert_eq!(queues.cq.poll().unwrap_err(), expected);
        }
        queues.write(&[honest]);
        assert_eq!(queues.cq.poll().unwrap().unwrap().tag, 0);
    });
}

/// An SRQ's receives complete in any order, so the driver has to take the card's word for which one
/// has ended.
#[test]
fn an_entry_ends_any_posted_receive_of_a_shared_queue_but_only_once() {
    leaving_nothing(|| {
        let bench = PlayedCard::new(Model::Sinai);
        let mut queues = bench.queues("srq-recv");
        let srq = queues.srq.as_mut().unwrap();
        (0..2).for_each(|tag| srq.post(bench.pd.buffer(8).unwrap(), tag).unwrap());
        let [first, second, unposted] =
            [(); 3].map(|()| queues.next_cqe(Direction::Receive, SEND_ONLY, 8));
        queues.write(&[second, second, unposted, first]);
        let tags = [(); 4].map(|()| queues.cq.poll().ok().map(|done| done.unwrap().tag));
        assert_eq!(tags, [Some(1), None, None, Some(0)]);
    });
}

#[test]
fn an_entry_cannot_end_an_earlier_request_that_was_signaled() {
    leaving_nothing(|| {
        let bench = PlayedCard::new(Model::Sinai);
        let mut queues = bench.queues("send");
        (0..2).for_each(|tag| queues.tx.send(bench.pd.buffer(8).unwrap(), tag).unwrap());
        let [_, second] = [(); 2].map(|()| queues.next_cqe(Direction::Send, 0x0a, 8));
        queues.write(&[second]);
        assert!(matches!(queues.cq.poll(), Err(PollError::UnknownRequest { .. })));
        assert!(queues.cq.poll().unwrap().is_none());
    });
}

#[test]
fn an_impossible_length_fails_its_receive() {
    leaving_nothing(|| {
        let bench = PlayedCard::new(Model::Sinai);
        let mut queues = bench.queues("send");
        for (opcode, len) in
            [(SEND_ONLY, 9), (SEND_ONLY, u32::MAX), (0x05, 9), (0x0a, 9), (0x11, 9)]
        {
            queues.rx.post(bench.pd.buffer(8).unwrap(), 0).unwrap();
            queues.complete(Direction::Receive, opcode, len, 1);
            let done = queues.cq.poll().unwrap().unwrap();
            assert_eq!((done.result, done.immediate), (Err(WorkError::BadCompletion), None));
            assert!(done.into_buffer().unwrap().is_empty());
        }
    });
}

/// Linux's `mthca_poll_one` looks at only five bits of a receive's opcode, and only to see whether
/// there is immediate data.
#[test]
fn a_receive_of_any_other_opcode_is_a_message() {
    leaving_nothing(|| {
        let bench = PlayedCard::new(Model::Sinai);
        let mut queues = bench.queues("send");
        for opcode in [0x00, 0x0a, 0x11, 0x1f, 0xa4] {
            queues.rx.post(bench.pd.buffer(8).unwrap(), 0).unwrap();
            queues.complete(Direction::Receive, opcode, 3, 1);
            let done = queues.cq.poll().unwrap().unwrap();
            assert_eq!((done.result, done.len, done.immediate), (Ok(()), 3, None));
        }
    });
}

#[test]
fn old_firmwares_address_for_the_last_receive_is_understood() {
    leaving_nothing(|| {
        let bench = PlayedCard::new(Model::Sinai);
        let mut queues = bench.queues("send");
        (0..DEPTH).for_each(|tag| queues.rx.post(mthca::BufferList::new(), tag.into()).unwrap());
        for tag in 0..DEPTH {
            let mut flushed = queues.next_cqe(Direction::Receive, OPCODE_RECEIVE_ERROR, 0);
            // The syndrome is a flush, and the doorbell count is junk, as mem-free cards do not
            // keep one.
            flushed.imm_etype_pkey = 0x0500_1234.into();
            if tag == DEPTH - 1 {
                flushed.wqe_addr = u32::MAX.into();
            }
            queues.write(&[flushed]);
            let done = queues.cq.poll().unwrap().unwrap();
            assert_eq!((done.tag, done.result), (tag.into(), Err(WorkError::Flushed)));
        }
    });
}

#[test]
fn a_failed_chain_on_tavor_never_takes_in_a_later_request() {
    leaving_nothing(|| {
        for behind in [0, 2] {
            let mut queues = PlayedCard::new(Model::Tavor).queues("send");
            (0..=behind).for_each(|tag| queues.tx.send_inline(b"", tag).unwrap());
            let detail =
                CqeError { syndrome: Syndrome::LocalLength, vendor_err: 0, db_cnt: 9.into() };
            let immediate = zerocopy::transmute!(detail);
            let cqe = Cqe {
                imm_etype_pkey: immediate,
                ..queues.next_cqe(Direction::Send, OPCODE_SEND_ERROR, 0)
            };
            queues.write(&[cqe]);
            for tag in 0..=behind {
                let done = queues.cq.poll().unwrap().unwrap();
                assert_eq!(
                    (done.tag, done.result),
                    (tag, Err(if tag == 0 { WorkError::LocalLength } else { WorkError::Flushed }))
                );
            }
            queues.tx.send_inline(b"", 9).unwrap();
            assert!(queues.cq.poll().unwrap().is_none());
        }
    });
}

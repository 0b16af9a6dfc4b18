//! Completion entries that cannot be true.

use mthca::sim::Model;
use mthca::{PollError, WorkError};
use mthca_abi::card::Number;
use mthca_abi::card::cq::{Cqe, ErrorDetail, OPCODE_RECEIVE_ERROR, OPCODE_SEND_ERROR, Syndrome};

use crate::support::played::{Bench, DEPTH};
use crate::support::process::leaving_nothing;

const SEND_ONLY: u8 = 0x04;

#[test]
fn an_entry_that_matches_no_request_is_an_error_and_takes_no_buffer() {
    leaving_nothing(|| {
        let bench = Bench::new(Model::Sinai);
        let mut queues = bench.queues("send");
        (0..2).for_each(|tag| queues.rx.post(bench.pd.buffer(8).unwrap(), tag).unwrap());
        let honest = queues.next_cqe(false, SEND_ONLY, 8);
        for lie in [
            Cqe { qp: Number::of(honest.qp.value() ^ 0x80_0000), ..honest },
            // Out of order, not yet posted, beyond the ring, before it, and on the idle send queue.
            Cqe { wqe: 64.into(), ..honest },
            Cqe { wqe: 128.into(), ..honest },
            Cqe { wqe: (DEPTH * 64).into(), ..honest },
            Cqe { wqe: u32::MAX.into(), ..honest },
            queues.next_cqe(true, 0x0a, 8),
        ] {
            queues.write(&[lie]);
            let expected =
                PollError::UnknownRequest { queue_pair: lie.qp.value(), address: lie.wqe.get() };
            assert_eq!(queues.cq.poll().unwrap_err(), expected);
        }
        queues.write(&[honest]);
        assert_eq!(queues.cq.poll().unwrap().unwrap().tag, 0);
    });
}

#[test]
fn an_entry_cannot_end_an_earlier_request_that_was_signaled() {
    leaving_nothing(|| {
        let bench = Bench::new(Model::Sinai);
        let mut queues = bench.queues("send");
        (0..2).for_each(|tag| queues.tx.send(bench.pd.buffer(8).unwrap(), tag).unwrap());
        let [_, second] = [(); 2].map(|()| queues.next_cqe(true, 0x0a, 8));
        queues.write(&[second]);
        assert!(matches!(queues.cq.poll(), Err(PollError::UnknownRequest { .. })));
        assert!(queues.cq.poll().unwrap().is_none());
    });
}

#[test]
fn an_impossible_length_or_opcode_fails_its_receive() {
    leaving_nothing(|| {
        let bench = Bench::new(Model::Sinai);
        let mut queues = bench.queues("send");
        for (opcode, len) in [(SEND_ONLY, 9), (SEND_ONLY, u32::MAX), (0x0a, 1), (0x11, 1)] {
            queues.rx.post(bench.pd.buffer(8).unwrap(), 0).unwrap();
            queues.complete(false, opcode, len, 1);
            let done = queues.cq.poll().unwrap().unwrap();
            assert_eq!(done.result, Err(WorkError::BadCompletion));
            assert!(done.into_buffer().unwrap().is_empty());
        }
    });
}

#[test]
fn old_firmwares_address_for_the_last_receive_is_understood() {
    leaving_nothing(|| {
        let bench = Bench::new(Model::Sinai);
        let mut queues = bench.queues("send");
        (0..DEPTH).for_each(|tag| queues.rx.post(mthca::BufferList::new(), tag.into()).unwrap());
        for tag in 0..DEPTH {
            let mut flushed = queues.next_cqe(false, OPCODE_RECEIVE_ERROR, 0);
            // With junk for a doorbell count, which mem-free cards do not keep.
            flushed.immediate = 0x0500_1234.into();
            if tag == DEPTH - 1 {
                flushed.wqe = u32::MAX.into();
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
            let mut queues = Bench::new(Model::Tavor).queues("send");
            (0..=behind).for_each(|tag| queues.tx.send_inline(b"", tag).unwrap());
            let detail = ErrorDetail {
                syndrome: Syndrome::LocalLength,
                vendor_code: 0,
                doorbell_count: 9.into(),
            };
            let immediate = zerocopy::transmute!(detail);
            let cqe = Cqe { immediate, ..queues.next_cqe(true, OPCODE_SEND_ERROR, 0) };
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

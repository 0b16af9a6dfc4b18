//! Our WQEs, records and doorbells against those that libmthca writes for the same requests.
//!
//! `libmthca-dump.txt` is output of `benches/peer/run --dump`, which CI checks it against.

#![allow(unsafe_code)]

use std::fmt::Write;

use mthca::sim::Model;
use mthca::{Inline, RawSegment, RawSegments, RemoteAddress, Request};
use mthca_abi::card::doorbell;

use crate::support::played::{Bench, Played};

const DUMP: &str = include_str!("libmthca-dump.txt");
/// The numbers that the peer's mock kernel gives its queues. Ours are the card's.
const PEER_QP: u32 = 0x405;
const PEER_CQ: u32 = 0x83;

fn segment() -> RawSegments<'static> {
    const SEGMENT: RawSegment =
        RawSegment { address: 0x1122_3344_5566_7788, len: 32, key: 0xa1a2_a3a4 };
    // SAFETY: the card is only played, and touches no memory.
    unsafe { RawSegments::new(&[SEGMENT]) }
}

fn post(queues: &mut Played, case: &str) {
    let remote = RemoteAddress { address: 0x0102_0304_0506_0708, key: 0xb1b2_b3b4 };
    match case {
        "send" | "poll1" => queues.tx.send(segment(), 0).unwrap(),
        "send-inline" => queues.tx.send(Inline(b"0123456789abcdefghijklmnopqrstuv"), 0).unwrap(),
        "write" => queues.tx.write(segment(), remote, 0).unwrap(),
        "send-batch16" | "poll16" => queues.tx.batch(|batch| {
            (0..16).for_each(|tag| batch.post(Request::send(segment(), tag)).unwrap());
        }),
        "recv" => queues.rx.post(segment(), 0).unwrap(),
        "recv-batch16" => {
            queues.rx.batch(|batch| (0..16).for_each(|tag| batch.post(segment(), tag).unwrap()));
        }
        _ => panic!("no case {case}"),
    }
}

/// What the peer would print for `case`, if it had written our bytes.
fn dump(model: Model, case: &str) -> String {
    let bench = Bench::new(model);
    let mut queues = bench.queues(if case == "send-inline" { 32 } else { 0 });
    post(&mut queues, case);
    post(&mut queues, case);

    let mut text = String::new();
    let mut line = |what: &str, bytes: &[u8]| {
        let dwords = bytes.as_chunks().0.iter().map(|&d| format!("{:08x}", u32::from_be_bytes(d)));
        writeln!(text, "sinai\t{case}\t{what}\t{}", dwords.collect::<Vec<_>>().join(" ")).unwrap();
    };
    let renumbered = |mut bytes: [u8; 8], ours: u32, theirs: u32| {
        assert_eq!(bytes[4..7], ours.to_be_bytes()[1..]);
        bytes[4..7].copy_from_slice(&theirs.to_be_bytes()[1..]);
        bytes
    };
    let (context, qp) = (queues.qp_context, queues.tx.queue_pair());
    let record = |index: u32| bench.card.doorbell_record(context.uar.value(), index).unwrap();

    if let Some(batch) = case.strip_prefix("poll").map(|batch| batch.parse().unwrap()) {
        queues.complete(true, 0x0a, 32, 2 * batch);
        for _ in 0..2 {
            assert_eq!(queues.cq.poll_each(batch, drop), Ok(batch));
        }
        let bytes = record(queues.cq_context.consumer_record.get());
        line("record", &renumbered(bytes, queues.cq.number(), PEER_CQ));
        return text;
    }
    let is_send = !case.starts_with("recv");
    for position in 0..2 {
        let (address, stride) = queues.wqe(is_send, position);
        let mut bytes = vec![0; stride as usize];
        bench.card.read_region(context.wqe_key.get(), address.into(), &mut bytes).unwrap();
        line(&format!("wqe{position}"), &bytes);
    }
    let index = if is_send { context.send_record } else { context.receive_record };
    line("record", &renumbered(record(index.get()), qp, PEER_QP));
    for offset in [doorbell::SEND, doorbell::TAVOR_RECEIVE] {
        let bytes = bench.card.plain_doorbell(context.uar.value(), offset).unwrap();
        if bytes != [0; 8] {
            line(&format!("uar+{offset:#x}"), &renumbered(bytes, qp, PEER_QP));
        }
    }
    text
}

#[test]
fn wqes_records_and_doorbells_equal_libmthcas() {
    let mut cases: Vec<&str> = DUMP.lines().map(|line| line.split('\t').nth(1).unwrap()).collect();
    cases.dedup();
    assert_eq!(cases.len(), 8);
    for &model in Model::ALL {
        let ours: String = cases.iter().map(|case| dump(model, case)).collect();
        assert_eq!(ours.lines().count(), DUMP.lines().count());
        ours.lines().zip(DUMP.lines()).for_each(|(ours, theirs)| assert_eq!(ours, theirs));
    }
}

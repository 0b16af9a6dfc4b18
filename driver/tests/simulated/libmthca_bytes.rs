//! Our WQEs, records and doorbells against those that libmthca writes for the same requests.
//!
//! `libmthca-dump.txt` is output of `benches/peer/run --dump`, which CI checks it against. Its
//! pointer to Tavor's address vector, which differs from run to run, is zeroed.

#![allow(unsafe_code)]

use mthca::sim::Model;
use mthca::{Inline, RawSegment, RawSegments, RemoteAddress, Request};
use mthca_abi::card::doorbell;
use mthca_abi::card::srq::{SrqContext, TavorSrqContext};
use zerocopy::FromBytes;

use crate::support::is_tavor;
use crate::support::played::{Bench, Played, QKEY, REMOTE_QP};

const DUMP: &str = include_str!("libmthca-dump.txt");
/// The numbers that the peer's mock kernel gives its queues. Ours are the card's.
const PEER_QP: u32 = 0x405;
const PEER_CQ: u32 = 0x83;
const PEER_SRQ: u32 = 0x11;
const PEER_PD: u32 = 7;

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
        "ud-send" => {
            let (tx, handle) = queues.ud.as_mut().unwrap();
            tx.send_to(segment(), handle.recipient(REMOTE_QP, QKEY), 0).unwrap();
        }
        "srq-recv" => queues.srq.as_mut().unwrap().post(segment(), 0).unwrap(),
        "recv" => queues.rx.post(segment(), 0).unwrap(),
        "recv-batch16" => {
            queues.rx.batch(|batch| (0..16).for_each(|tag| batch.post(segment(), tag).unwrap()));
        }
        _ => panic!("no case {case}"),
    }
}

fn generation(model: Model) -> &'static str {
    if is_tavor(model) { "tavor" } else { "sinai" }
}

/// Checks that the number in the three bytes at `at` is `ours`, and makes it `theirs`.
fn renumber(bytes: &mut [u8], at: usize, ours: u32, theirs: u32) {
    assert_eq!(bytes[at..at + 3], ours.to_be_bytes()[1..]);
    bytes[at..at + 3].copy_from_slice(&theirs.to_be_bytes()[1..]);
}

/// The names and bytes of what the peer prints for a poll.
fn after_polls(bench: &Bench, queues: &mut Played, batch: usize) -> Vec<(String, Vec<u8>)> {
    let (uar, cq) = (queues.qp_context.uar.value(), queues.cq.number());
    queues.complete(true, 0x0a, 32, 2 * batch);
    for _ in 0..2 {
        assert_eq!(queues.cq.poll_each(batch, drop), Ok(batch));
        // Tavor is told only now and then, as before a resize.
        queues.cq.resize(queues.cq.capacity()).unwrap();
    }
    if is_tavor(bench.card.model()) {
        let mut bytes = bench.card.plain_doorbell(uar, doorbell::CQ).unwrap();
        renumber(&mut bytes, 1, cq, PEER_CQ);
        return vec![("uar+0x20".into(), bytes.into())];
    }
    let mut bytes =
        bench.card.doorbell_record(uar, queues.cq_context.consumer_record.get()).unwrap();
    renumber(&mut bytes, 4, cq, PEER_CQ);
    vec![("record".into(), bytes.into())]
}

/// Likewise for a post.
fn after_posts(
    bench: &Bench,
    queues: &Played,
    is_send: bool,
    stale: [u8; 8],
) -> Vec<(String, Vec<u8>)> {
    let (context, is_tavor) = (queues.qp_context, is_tavor(bench.card.model()));
    let (key, record, ours, theirs) = match &queues.srq {
        Some(srq) => {
            let bytes = bench.card.srq_context(srq.number()).unwrap();
            let (tavor, mem_free) =
                (TavorSrqContext::read_from_prefix(&bytes), SrqContext::read_from_prefix(&bytes));
            let (key, record) = match is_tavor {
                true => (tavor.unwrap().0.key, 0.into()),
                false => mem_free.map(|(context, _)| (context.key, context.record)).unwrap(),
            };
            (key, record, srq.number(), PEER_SRQ)
        }
        None if is_send => (context.wqe_key, context.send_record, queues.queue_pair(), PEER_QP),
        None => (context.wqe_key, context.receive_record, queues.queue_pair(), PEER_QP),
    };

    let mut lines = Vec::new();
    for position in 0..2 {
        let (address, stride) = queues.wqe(is_send, position);
        let mut bytes = vec![0; stride as usize];
        bench.card.read_region(key.get(), address.into(), &mut bytes).unwrap();
        match (&queues.ud, is_tavor) {
            (Some(_), true) => bytes[20..32].fill(0),
            (Some(_), false) => renumber(&mut bytes, 17, context.pd.value(), PEER_PD),
            (None, _) => {}
        }
        lines.push((format!("wqe{position}"), bytes));
    }
    let uar = context.uar.value();
    let record =
        (!is_tavor).then(|| ("record".into(), bench.card.doorbell_record(uar, record.get())));
    let rung = [doorbell::SEND, doorbell::TAVOR_RECEIVE]
        .map(|at| (format!("uar+{at:#x}"), bench.card.plain_doorbell(uar, at)));
    for (name, bytes) in record.into_iter().chain(rung) {
        let mut bytes = bytes.unwrap();
        if bytes != [0; 8] && bytes != stale {
            renumber(&mut bytes, 4, ours, theirs);
            lines.push((name, bytes.into()));
        }
    }
    lines
}

/// What the peer would print for `case`, if it had written our bytes.
fn dump(model: Model, case: &str) -> Vec<String> {
    let bench = Bench::new(model);
    let mut queues = bench.queues(case);
    // The driver's own QP0 has posted its receives.
    let uar = queues.qp_context.uar.value();
    let before = bench.card.plain_doorbell(uar, doorbell::TAVOR_RECEIVE).unwrap();
    post(&mut queues, case);
    post(&mut queues, case);
    let lines = match case.strip_prefix("poll") {
        Some(batch) => after_polls(&bench, &mut queues, batch.parse().unwrap()),
        None => after_posts(&bench, &queues, !case.contains("recv"), before),
    };
    let line = |(name, bytes): (String, Vec<u8>)| {
        let dwords = bytes.as_chunks().0.iter().map(|&d| format!("{:08x}", u32::from_be_bytes(d)));
        format!("{}\t{case}\t{name}\t{}", generation(model), dwords.collect::<Vec<_>>().join(" "))
    };
    lines.into_iter().map(line).collect()
}

#[test]
fn wqes_records_and_doorbells_equal_libmthcas() {
    for &model in Model::ALL {
        let theirs: Vec<&str> =
            DUMP.lines().filter(|line| line.starts_with(generation(model))).collect();
        let mut cases: Vec<&str> =
            theirs.iter().map(|line| line.split('\t').nth(1).unwrap()).collect();
        cases.dedup();
        assert_eq!(cases.len(), 10);
        let ours: Vec<String> = cases.iter().flat_map(|case| dump(model, case)).collect();
        ours.iter().zip(&theirs).for_each(|(ours, theirs)| assert_eq!(ours, theirs));
        assert_eq!(ours.len(), theirs.len());
    }
}

//! The CPU cost of posting and polling through the safe API, measured as `peer/` measures libmthca.
//!
//! Doorbells are the same store as on a card, but into ordinary memory, and the card is played
//! outside the timed regions. So MMIO, DMA and the cache misses that they cause are not counted.
//!
//! Usage: datapath [--passes N]. It prints `generation<TAB>case<TAB>median ns per operation`.

#[allow(dead_code, reason = "shared with the tests")]
#[path = "../tests/support/played.rs"]
mod played;

use std::hint::black_box;
use std::time::{Duration, Instant};

use mthca::sim::Model;
use mthca::{Buffer, Completion, CompletionKind, RemoteAddress, Request};
use mthca_abi::card::wqe::WqeOpcode;
use mthca_abi::wire::header::Operation;

use self::played::{Bench, Played, QKEY, REMOTE_QP};

/// Operations in one timed round.
const OPS: usize = 128;
const ROUNDS: usize = 200;
const BATCH: usize = 16;
const PAYLOAD: &[u8] = b"0123456789abcdefghijklmnopqrstuv";
const REMOTE: RemoteAddress = RemoteAddress { address: 0x0102_0304_0506_0708, key: 0xb1b2_b3b4 };

/// Each is `None` while the card has it.
type Buffers = [Option<Buffer>; OPS];
/// Posts a round, numbered from `tag`, and says whether all were taken.
type Post = fn(&mut Played, &mut Buffers, u64) -> bool;
/// Polls for a round, and says whether that went without error.
type Poll = fn(&mut Played, &mut Vec<Completion>) -> bool;

#[derive(Clone, Copy, PartialEq)]
enum Timed {
    Post,
    Poll,
    EmptyPoll,
}

struct Case(&'static str, CompletionKind, Post, Poll, Timed);

const CASES: [Case; 11] = {
    use CompletionKind::{Receive, Send, Write};
    [
        Case("send", Send, timed_send, timed_poll16, Timed::Post),
        Case("send-inline", Send, timed_send_inline, timed_poll16, Timed::Post),
        Case("write", Write, timed_write, timed_poll16, Timed::Post),
        Case("send-batch16", Send, timed_send_batch, timed_poll16, Timed::Post),
        Case("ud-send", Send, timed_send_datagram, timed_poll16, Timed::Post),
        Case("recv", Receive, timed_receive, timed_poll16, Timed::Post),
        Case("recv-batch16", Receive, timed_receive_batch, timed_poll16, Timed::Post),
        Case("srq-recv", Receive, timed_receive_shared, timed_poll16, Timed::Post),
        Case("poll1", Send, timed_send, timed_poll1, Timed::Poll),
        Case("poll16", Send, timed_send_batch, timed_poll16, Timed::Poll),
        Case("poll-empty", Send, timed_send, timed_poll1, Timed::EmptyPoll),
    ]
};

#[inline(always)]
fn post_each(
    buffers: &mut [Option<Buffer>],
    first_tag: u64,
    mut post: impl FnMut(Buffer, u64) -> bool,
) -> bool {
    for (n, place) in buffers.iter_mut().enumerate() {
        if !post(place.take().expect("every buffer is back"), first_tag + n as u64) {
            return false;
        }
    }
    true
}

#[inline(never)]
fn timed_send(queues: &mut Played, buffers: &mut Buffers, tag: u64) -> bool {
    post_each(buffers, tag, |buffer, tag| queues.tx.send(buffer, tag).is_ok())
}

#[inline(never)]
fn timed_send_inline(queues: &mut Played, _: &mut Buffers, tag: u64) -> bool {
    // The peer does not know the length at compile time either.
    let payload = black_box(PAYLOAD);
    (tag..tag + OPS as u64).all(|tag| queues.tx.send_inline(payload, tag).is_ok())
}

#[inline(never)]
fn timed_write(queues: &mut Played, buffers: &mut Buffers, tag: u64) -> bool {
    let remote = black_box(REMOTE);
    post_each(buffers, tag, |buffer, tag| queues.tx.write(buffer, remote, tag).is_ok())
}

#[inline(never)]
fn timed_send_batch(queues: &mut Played, buffers: &mut Buffers, tag: u64) -> bool {
    let mut posted = true;
    for (n, chunk) in buffers.as_chunks_mut::<BATCH>().0.iter_mut().enumerate() {
        let first = tag + (n * BATCH) as u64;
        posted &= queues.tx.batch(|batch| {
            post_each(chunk, first, |buffer, tag| batch.post(Request::send(buffer, tag)).is_ok())
        });
    }
    posted
}

#[inline(never)]
fn timed_send_datagram(queues: &mut Played, buffers: &mut Buffers, tag: u64) -> bool {
    let Some((tx, handle)) = &mut queues.ud else { return false };
    let to = black_box(handle.recipient(REMOTE_QP, QKEY));
    post_each(buffers, tag, |buffer, tag| tx.send_to(buffer, to, tag).is_ok())
}

#[inline(never)]
fn timed_receive_shared(queues: &mut Played, buffers: &mut Buffers, tag: u64) -> bool {
    let Some(srq) = &mut queues.srq else { return false };
    post_each(buffers, tag, |buffer, tag| srq.post(buffer, tag).is_ok())
}

#[inline(never)]
fn timed_receive(queues: &mut Played, buffers: &mut Buffers, tag: u64) -> bool {
    post_each(buffers, tag, |buffer, tag| queues.rx.post(buffer, tag).is_ok())
}

#[inline(never)]
fn timed_receive_batch(queues: &mut Played, buffers: &mut Buffers, tag: u64) -> bool {
    let mut posted = true;
    for (n, chunk) in buffers.as_chunks_mut::<BATCH>().0.iter_mut().enumerate() {
        let first = tag + (n * BATCH) as u64;
        posted &= queues
            .rx
            .batch(|batch| post_each(chunk, first, |buffer, tag| batch.post(buffer, tag).is_ok()));
    }
    posted
}

/// Like the peer's array, `done` never grows.
#[inline(always)]
fn keep(done: &mut Vec<Completion>, completion: Completion) {
    if done.len() < done.capacity() {
        done.push(completion);
    }
}

#[inline(never)]
fn timed_poll1(queues: &mut Played, done: &mut Vec<Completion>) -> bool {
    for _ in 0..OPS {
        match queues.cq.poll() {
            Ok(Some(completion)) => keep(done, completion),
            Ok(None) => {}
            Err(_) => return false,
        }
    }
    true
}

#[inline(never)]
fn timed_poll16(queues: &mut Played, done: &mut Vec<Completion>) -> bool {
    (0..OPS / BATCH)
        .all(|_| queues.cq.poll_each(BATCH, |completion| keep(done, completion)).is_ok())
}

/// Runs one case's rounds on fresh queues, and checks every completion.
fn measure(bench: &Bench, case: &Case, samples: &mut Vec<Duration>) {
    let &Case(name, kind, post, poll, timed) = case;
    let mut queues = bench.queues(name);
    let mut pool = bench.pd.buffer_pool(OPS, PAYLOAD.len()).unwrap();
    let mut buffers: Buffers = std::array::from_fn(|_| pool.take().ok());
    let mut done: Vec<Completion> = Vec::with_capacity(OPS);
    let opcode = match kind {
        CompletionKind::Receive => Operation::SendOnly.0,
        CompletionKind::Write => WqeOpcode::Write.0,
        _ => WqeOpcode::Send.0,
    };
    let mut run = |phase: Timed, action: &mut dyn FnMut() -> bool| {
        let start = Instant::now();
        let succeeded = action();
        let elapsed = start.elapsed();
        assert!(succeeded, "{name} failed");
        if phase == timed {
            samples.push(elapsed);
        }
    };

    for first_tag in (1 << 40..).step_by(OPS).take(ROUNDS) {
        if timed == Timed::EmptyPoll {
            run(timed, &mut || poll(&mut queues, &mut done));
            assert!(done.is_empty());
            continue;
        }
        run(Timed::Post, &mut || post(&mut queues, &mut buffers, first_tag));
        queues.complete(kind != CompletionKind::Receive, opcode, PAYLOAD.len() as u32, OPS);
        run(Timed::Poll, &mut || poll(&mut queues, &mut done));
        assert_eq!(done.len(), OPS);
        for ((completion, tag), place) in done.drain(..).zip(first_tag..).zip(&mut buffers) {
            let Completion { result, len, queue_pair, .. } = completion;
            assert_eq!((completion.tag, completion.kind, result), (tag, kind, Ok(())));
            assert_eq!((len as usize, queue_pair), (PAYLOAD.len(), queues.queue_pair()));
            *place = completion.into_buffer().or(place.take());
        }
        assert!(buffers.iter().all(Option::is_some));
    }
}

fn main() {
    // cargo adds --bench.
    let arguments: Vec<String> =
        std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let passes = match &arguments[..] {
        [] => Some(200),
        [flag, count] if flag == "--passes" => {
            count.parse().ok().filter(|&count: &usize| count > 0)
        }
        _ => None,
    };
    let Some(passes) = passes else {
        eprintln!("usage: datapath [--passes N]");
        std::process::exit(2);
    };

    let benches = [Model::Tavor, Model::Sinai].map(|model| (model, Bench::new(model)));
    let rows = || {
        benches.iter().flat_map(|(model, bench)| CASES.iter().map(move |case| (model, bench, case)))
    };
    let mut samples: Vec<_> = rows().map(|_| Vec::with_capacity(passes * ROUNDS)).collect();
    // Each pass runs every case, so that all see the same drift in the machine's speed.
    for _ in 0..passes {
        rows()
            .zip(&mut samples)
            .for_each(|((_, bench, case), samples)| measure(bench, case, samples));
    }
    for ((model, _, case), mut samples) in rows().zip(samples) {
        samples.sort_unstable();
        let median = samples[samples.len() / 2].as_nanos() as f64 / OPS as f64;
        println!("{model}\t{}\t{median:.2}", case.0);
    }
}

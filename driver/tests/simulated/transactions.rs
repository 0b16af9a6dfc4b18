//! What each message costs on the PCI bus. sim/lab/count-transactions.c does the same work on
//! libmthca, and the lab holds its columns of the docs' table to that.

use std::time::Duration;

use mthca::sim::{Fabric, Transactions};
use mthca::{
    Buffer, BufferPool, CompletionQueue, ConnectOptions, Device, Inline, Path, Port,
    ProtectionDomain, QueuePairBuilder, Rc, Request, SendBatch, Transport, Ud, access,
};

use crate::support::{Cards, End, Parts, QKEY, card, is_tavor, join, port, stepped};

const DOCS: &str = include_str!("../../docs/performance.md");
const SIZE: usize = 24;
const BATCH: usize = 16;
const SENDS: u32 = 64;
const RECEIVES: u32 = 256;
/// Enough for 16 completions of batches.
const MESSAGES: usize = 256;
/// The least of these has no cold cache and none of the manager's traffic.
const TRIES: usize = 4;

/// Doorbells, register reads and DMA reads for each message.
type Cost = [f64; 3];

struct Bench<'a, T> {
    fabric: &'a Fabric,
    ends: [End<T>; 2],
    pools: [BufferPool; 2],
}

impl<'a, T: Transport> Bench<'a, T> {
    fn new(fabric: &'a Fabric, ends: [End<T>; 2]) -> Self {
        let pools = ends.each_ref().map(|end| end.pd.buffer_pool(RECEIVES as usize, SIZE).unwrap());
        let mut bench = Self { fabric, ends, pools };
        bench.post_receives(RECEIVES as usize);
        bench
    }

    fn post_receives(&mut self, count: usize) {
        let pool = &mut self.pools[1];
        let rx = &mut self.ends[1].rx;
        rx.batch(|batch| (0..count).for_each(|_| batch.post(pool.take().unwrap(), 0).unwrap()));
    }

    /// Without arming the queue, which takes a doorbell.
    fn poll(&mut self, side: usize, count: usize) {
        for _ in 0..count {
            let done = (0..1000).find_map(|_| {
                self.fabric.advance(Duration::from_micros(2));
                self.ends[side].cq.poll().unwrap()
            });
            assert_eq!(done.map(|done| done.result), Some(Ok(())));
        }
    }

    /// The sender's and the receiver's. `post` is told whether its request is the last of a batch.
    fn cost(
        &mut self,
        (batch, receives): (usize, usize),
        post: impl Fn(&mut SendBatch<'_, T>, Buffer, bool),
    ) -> [Cost; 2] {
        let fabric = self.fabric;
        let counts = |side| {
            let Transactions { doorbells, register_reads, dma_reads, .. } =
                card(fabric, side).transactions();
            [doorbells, register_reads, dma_reads]
        };
        let mut least = [[u64::MAX; 3]; 2];
        for _ in 0..TRIES {
            let before = [0, 1].map(counts);
            for _ in 0..MESSAGES / batch {
                let pool = &mut self.pools[0];
                self.ends[0].tx.batch(|requests| {
                    (1..=batch).for_each(|n| post(requests, pool.take().unwrap(), n == batch));
                });
                self.poll(0, batch);
                self.poll(1, receives);
                self.post_receives(receives);
            }
            least = [0, 1].map(|side| {
                [0, 1, 2].map(|n| least[side][n].min(counts(side)[n] - before[side][n]))
            });
        }
        least.map(|side| side.map(|count| count as f64 / MESSAGES as f64))
    }
}

/// Of the lab's sizes. The card would have to fetch the translations of larger rings again and again.
fn parts<T: Transport>(
    device: &Device,
    begin: fn(&ProtectionDomain, &Port, &CompletionQueue) -> QueuePairBuilder<T>,
) -> Parts<T> {
    let (pd, port) = (device.protection_domain().unwrap(), port(device));
    let cq = device.completion_queue(SENDS + RECEIVES).unwrap();
    let qp = begin(&pd, &port, &cq).send_depth(SENDS).receive_depth(RECEIVES).build().unwrap();
    Parts { qp, cq, pd, port }
}

fn connected<'a>(fabric: &'a Fabric, cards: &Cards) -> Bench<'a, Rc> {
    let parts = [&cards.a, &cards.b].map(|device| parts(device, ProtectionDomain::rc_queue_pair));
    Bench::new(fabric, join(parts, &ConnectOptions::new()).into())
}

fn datagrams<'a>(fabric: &'a Fabric, cards: &Cards) -> Bench<'a, Ud> {
    let end = |device: &Device| {
        let Parts { qp, cq, pd, port } =
            parts(device, |pd, port, cq| pd.ud_queue_pair(port, cq).qkey(QKEY));
        let (tx, rx) = qp.activate().unwrap();
        End { tx, rx, cq, pd, port }
    };
    Bench::new(fabric, [&cards.a, &cards.b].map(end))
}

fn send(batch: &mut SendBatch<'_, Rc>, buffer: Buffer, signaled: bool) {
    let request = Request::send(buffer, 0);
    batch.post(if signaled { request } else { request.unsignaled() }).unwrap();
}

fn measure(fabric: &Fabric) -> [(&'static str, Cost); 10] {
    let cards = Cards::open(fabric);
    let rc = &mut connected(fabric, &cards);
    let region = rc.ends[1].pd.region(SIZE, access::ReadWrite).unwrap();
    let (place, single, one_sided) = (region.remote(), (1, 1), (1, 0));

    let [sends, receives] = rc.cost(single, send);
    let [inline, _] =
        rc.cost(single, |to, data, _| to.post(Request::send(Inline(&data), 0)).unwrap());
    let [write, _] =
        rc.cost(one_sided, |to, data, _| to.post(Request::write(data, place, 0)).unwrap());
    let [read, _] =
        rc.cost(one_sided, |to, data, _| to.post(Request::read(data, place, 0)).unwrap());
    let [send_batch, receive_batch] = rc.cost((BATCH, BATCH), send);
    let [polls, _] = rc.cost((BATCH, BATCH), |to, data, _| send(to, data, true));

    let mut ud = datagrams(fabric, &cards);
    let (path, peer) = (ud.ends[0].handle(Path::to(ud.ends[1].lid())), ud.ends[1].rx.queue_pair());
    let [ud_send, ud_receive] = ud.cost(single, |to, data, _| {
        to.post(Request::send_to(data, path.recipient(peer, QKEY), 0)).unwrap();
    });
    [
        ("send", sends),
        ("send-inline", inline),
        ("write", write),
        ("read", read),
        ("send-batch16", send_batch),
        ("poll1", polls),
        ("ud-send", ud_send),
        ("recv", receives),
        ("recv-batch16", receive_batch),
        ("ud-recv", ud_receive),
    ]
}

/// Each row's name, libmthca's cost and ours.
fn published(tavor: bool) -> Vec<(&'static str, Cost, Cost)> {
    let section = DOCS.split("\n## ").find(|text| text.starts_with("PCI transactions")).unwrap();
    let row = |line: &'static str| {
        let (name, cells) = line.strip_prefix("| `")?.split_once('`')?;
        let figures: Vec<f64> = cells.split(' ').filter_map(|word| word.parse().ok()).collect();
        let (costs, first) = (figures.as_chunks().0, if tavor { 2 } else { 0 });
        Some((name, costs[first], costs[first + 1]))
    };
    section.lines().filter_map(row).collect()
}

#[test]
fn our_costs_are_those_published_and_nowhere_above_libmthcas() {
    stepped(|fabric| {
        let table = published(is_tavor(card(fabric, 0).model()));
        let ours: Vec<_> = table.iter().map(|&(name, _, ours)| (name, ours)).collect();
        assert_eq!(measure(fabric)[..], ours);
        for (name, theirs, ours) in table {
            assert!(ours.iter().zip(theirs).all(|(&ours, theirs)| ours <= theirs), "{name}");
        }
    });
}

#[test]
fn tavor_hears_of_16_completions_at_a_time_when_they_are_polled_singly() {
    stepped(|fabric| {
        let cards = Cards::open(fabric);
        let mut bench = connected(fabric, &cards);
        for _ in 0..SENDS {
            bench.ends[0].tx.send_inline(b"", 0).unwrap();
        }
        fabric.advance(Duration::from_millis(1));
        let doorbells = || card(fabric, 0).transactions().doorbells;
        let before = doorbells();
        for polled in 1..=u64::from(SENDS) {
            assert!(bench.ends[0].cq.poll().unwrap().is_some());
            let allowed = if is_tavor(card(fabric, 0).model()) { polled / 16 } else { 0 };
            assert_eq!(doorbells() - before, allowed, "after {polled}");
        }
    });
}

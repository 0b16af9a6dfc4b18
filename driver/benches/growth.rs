//! What each call costs among few objects and among 100 times as many, on the simulator.
//!
//!     growth [WORD]   prints a Markdown table of the scenarios whose names contain WORD
//!
//! A time includes the simulated card's share of the call. docs/scaling.md has the method.

#![allow(unsafe_code, reason = "the registration cache is an unsafe API")]

use std::hint::black_box;
use std::net::Ipv6Addr;
use std::time::{Duration, Instant};

use memmap2::MmapMut;
use mthca::sim::{Fabric, Model};
use mthca::transfer::RegistrationCache;
use mthca::{
    Buffer, CompletionQueue, ConnectOptions, Device, Path, Port, ProtectionDomain, QueuePair, Rc,
    access,
};
use mthca_test_support::handshakes::{SERVICE_ID, address_of, listen};
use mthca_test_support::{Cards, TIMEOUT, card, datagram_end, port, with_manager};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

const GROWTH: usize = 100;
const PAGE: usize = 4096;
/// A call's cost is the median, over this many batches, of its mean in a batch. The mean counts
/// work that only some calls do, and the median leaves out the batches that the host disturbed.
const BATCHES: usize = 15;
const BATCH_LEN: usize = 32;

/// The name and the cost of each call that a scenario has timed.
type Costs = Vec<(&'static str, Duration)>;
/// Times some calls among the given number of objects.
type Scenario = fn(&Rig, usize) -> Costs;

/// Each scenario's name, and how many objects count as few.
const SCENARIOS: &[(&str, usize, Scenario)] = &[
    ("Protection domains", 100, |rig, n| churn(n, || rig.cards.a.protection_domain().unwrap())),
    ("Address handles", 100, |rig, n| {
        churn(n, || rig.a.pd.address_handle(&rig.a.port, &Path::to(1)).unwrap())
    }),
    ("Buffers of 4 KiB", 200, |rig, n| churn(n, || rig.a.pd.buffer(PAGE).unwrap())),
    ("Buffers of 1 to 16 pages", 100, |rig, n| {
        let mut random = fastrand::Rng::with_seed(2);
        churn(n, || rig.a.pd.buffer(random.usize(1..=16) * PAGE).unwrap())
    }),
    ("Regions of 2 MiB", 20, |rig, n| churn(n, || rig.a.pd.region(2 << 20, access::Read).unwrap())),
    ("Registered vectors", 200, |rig, n| churn(n, || rig.a.pd.register(vec![1; 5000]).unwrap())),
    ("Pools", 100, |rig, n| churn(n, || rig.a.pd.buffer_pool(8, 1024).unwrap())),
    ("Windows", 200, |rig, n| churn(n, || rig.a.pd.window().unwrap())),
    ("Completion queues", 50, |rig, n| churn(n, || rig.cards.a.completion_queue(64).unwrap())),
    ("Shared receive queues", 4, |rig, n| {
        churn(n, || rig.a.pd.rc_shared_receive_queue(16, 1).unwrap())
    }),
    ("Queue pairs", 50, |rig, n| churn(n, || rig.a.queue_pair())),
    ("Queue pairs, connected directly", 50, direct_connections),
    ("Connections", 30, connections),
    ("Unanswered connection requests", 30, unanswered_requests),
    ("Listeners on port 0", 20, |rig, n| churn(n, || rig.a.port.listen::<Rc>(0).unwrap())),
    ("Event streams", 20, |rig, n| churn(n, || rig.cards.a.events().unwrap())),
    ("Multicast attachments", 20, attachments),
    ("Multicast joins", 5, joins),
    ("Cached pages", 200, cached_pages),
    ("Cached pages, a plain array for comparison", 200, plain_array),
    ("Cached pages, all in use", 200, cached_pages_in_use),
    ("Cached pages that fill the budget while in use", 200, cached_pages_filling_the_budget),
    ("Cached pages, among as many mappings", 50, cached_pages_among_mappings),
    ("Queue pairs of a failed card", 30, failed_card),
];

/// Two cards on a switch, in virtual time, with room for many objects.
struct Rig {
    a: Side,
    b: Side,
    cards: Cards,
    fabric: Fabric,
}

/// What the queue pairs of one card share.
struct Side {
    pd: ProtectionDomain,
    cq: CompletionQueue,
    port: Port,
}

fn main() {
    // `cargo bench` adds the argument `--bench`.
    let word = std::env::args().skip(1).find(|word| word != "--bench").unwrap_or_default();
    // Each listener and event stream has a file descriptor.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();

    println!("| Objects | Few | Call | Among few, µs | Among {GROWTH} times as many, µs | Ratio |");
    println!("|---|--:|---|--:|--:|--:|");
    for &(name, few, scenario) in SCENARIOS.iter().filter(|(name, ..)| name.contains(&word)) {
        let [among_few, among_many] = [few, few * GROWTH].map(|n| scenario(&Rig::new(), n));
        for ((call, before), (_, after)) in among_few.into_iter().zip(among_many) {
            let [before, after] = [before, after].map(|cost| cost.as_secs_f64() * 1e6);
            let ratio = after / before;
            println!("| {name} | {few} | {call} | {before:.2} | {after:.2} | {ratio:.1} |");
        }
    }
    if "Pinned memory".contains(&word) {
        report_pinned_memory(&Rig::new());
    }
}

/// Churns buffers of 4 KiB to 1 MiB, drops those above 16 KiB, and prints what stays pinned.
fn report_pinned_memory(rig: &Rig) {
    let pinned = || card(&rig.fabric, 0).usage().pinned_bytes;
    let (before, mut random) = (pinned(), fastrand::Rng::with_seed(1));
    let mut live = Vec::new();
    for _ in 0..5000 {
        live.push(rig.a.pd.buffer(PAGE << random.usize(..=8)).unwrap());
        if live.len() > 1400 {
            live.swap_remove(random.usize(..live.len()));
        }
    }
    live.retain(|buffer| buffer.len() <= 4 * PAGE);
    let in_use: usize = live.iter().map(|buffer| buffer.len()).sum();
    let [in_use, added] = [in_use as f64, (pinned() - before) as f64].map(|n| n / 1024.0 / 1024.0);
    println!("\nPinned memory: {in_use:.1} MiB of small buffers keep {added:.1} MiB pinned.");
}

impl Rig {
    fn new() -> Self {
        let builder = Fabric::builder().card(Model::Sinai).card(Model::Sinai).switch().seed(1);
        let fabric = builder.stepped().build().unwrap();
        let options = with_manager()
            .queue_pairs(20_000)
            .completion_queues(20_000)
            .memory_regions(50_000)
            .multicast_groups(4096);
        let [a, b] = [0, 1].map(|index| options.open_simulated(&card(&fabric, index)).unwrap());
        let cards = Cards::activate(a, b);
        Self { a: Side::new(&cards.a), b: Side::new(&cards.b), cards, fabric }
    }

    /// Lets both cards handle the management packets that are under way.
    fn settle(&self) {
        self.cards.a.block_on(std::future::pending::<()>(), Duration::from_micros(20)).unwrap();
    }
}

impl Side {
    fn new(device: &Device) -> Self {
        let cq = device.completion_queue(100_000).unwrap();
        Self { pd: device.protection_domain().unwrap(), cq, port: port(device) }
    }

    fn queue_pair(&self) -> QueuePair<Rc> {
        self.pd.rc_queue_pair(&self.port, &self.cq).send_depth(1).receive_depth(1).build().unwrap()
    }
}

/// Runs `call`, and adds the time that it takes to `total`.
fn timed<T>(total: &mut Duration, call: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = black_box(call());
    *total += start.elapsed();
    result
}

/// Repeats `round`, which makes each of `calls` once and adds its time to that call's total.
fn measure<const N: usize>(
    calls: [&'static str; N],
    mut round: impl FnMut(&mut [Duration; N]),
) -> Costs {
    let mut batches = [[Duration::ZERO; N]; BATCHES];
    for totals in &mut batches {
        (0..BATCH_LEN).for_each(|_| round(totals));
    }
    let cost = |(index, call)| {
        batches.sort_by_key(|totals| totals[index]);
        (call, batches[BATCHES / 2][index] / BATCH_LEN as u32)
    };
    calls.into_iter().enumerate().map(cost).collect()
}

fn churn<T>(count: usize, make: impl FnMut() -> T) -> Costs {
    churn_with(["make", "drop"], count, make, drop)
}

/// Times making an object and ending a random one, among `count` others. These are the random
/// survivors of twice as many, so every allocator is full of holes.
fn churn_with<T>(
    calls: [&'static str; 2],
    count: usize,
    mut make: impl FnMut() -> T,
    mut end: impl FnMut(T),
) -> Costs {
    let mut random = fastrand::Rng::with_seed(1);
    let mut live: Vec<T> = (0..2 * count).map(|_| make()).collect();
    random.shuffle(&mut live);
    live.drain(count..).for_each(&mut end);
    measure(calls, |[making, ending]| {
        let made = timed(making, &mut make);
        let old = std::mem::replace(&mut live[random.usize(..count)], made);
        timed(ending, || end(old));
    })
}

fn direct_connections(rig: &Rig, count: usize) -> Costs {
    let connect = || {
        let (a, b) = (rig.a.queue_pair(), rig.b.queue_pair());
        let (to_a, to_b) = (a.endpoint().unwrap(), b.endpoint().unwrap());
        (a.connect(to_b).unwrap(), b.connect(to_a).unwrap())
    };
    churn_with(["make and connect both ends", "drop both ends"], count, connect, drop)
}

fn connections(rig: &Rig, count: usize) -> Costs {
    let ((mut listener, address), options) = (listen(&rig.cards.b), ConnectOptions::new());
    let connect = || {
        let client = rig.a.queue_pair().start_connecting(address, &options).unwrap();
        let request = listener.wait(TIMEOUT).unwrap().unwrap();
        let server = request.start_accepting(rig.b.queue_pair(), &options).unwrap();
        (client.wait().unwrap(), server.wait().unwrap())
    };
    churn_with(["connect and accept", "disconnect"], count, connect, |ends| {
        drop(ends);
        rig.settle();
    })
}

/// The requests wait in a listener's backlog, so each has a running timer at both ends.
fn unanswered_requests(rig: &Rig, count: usize) -> Costs {
    let service = mthca::Service::Id(SERVICE_ID);
    let _listener = rig.b.port.listen_with_backlog::<Rc>(service, 2 * count).unwrap();
    let (address, options) = (address_of(&rig.cards.b, service), ConnectOptions::new());
    let request = || {
        let client = rig.a.queue_pair().start_connecting(address, &options).unwrap();
        rig.settle();
        client
    };
    churn_with(["request", "withdraw"], count, request, |client| {
        drop(client);
        rig.settle();
    })
}

/// Gives a different multicast GID at each call.
fn new_groups() -> impl FnMut() -> Ipv6Addr {
    let mut last = 0xff12_u128 << 112;
    move || {
        last += 1;
        last.into()
    }
}

fn attachments(rig: &Rig, count: usize) -> Costs {
    let (end, mut new_group) = (datagram_end(&rig.cards.a), new_groups());
    let attach = || {
        let group = new_group();
        end.rx.attach(group).unwrap();
        group
    };
    churn_with(["attach", "detach"], count, attach, |group| end.rx.detach(group).unwrap())
}

fn joins(rig: &Rig, count: usize) -> Costs {
    let (end, mut new_group) = (datagram_end(&rig.cards.a), new_groups());
    let join = || end.rx.join(new_group(), TIMEOUT).unwrap();
    churn_with(["join", "leave"], count, join, |group| {
        drop(group);
        rig.settle();
    })
}

/// Adjacent pages, and a registration cache whose budget holds `count` of them.
struct CachedMemory {
    cache: RegistrationCache,
    memory: MmapMut,
    /// The first page that has never been cached.
    next_new: usize,
}

impl CachedMemory {
    fn new(rig: &Rig, count: usize) -> Self {
        let memory = MmapMut::map_anon((count + 2 * BATCHES * BATCH_LEN) * PAGE).unwrap();
        Self { cache: rig.a.pd.registration_cache(count * PAGE), memory, next_new: 0 }
    }

    fn page(&self, index: usize) -> *const [u8] {
        &self.memory[index * PAGE..][..PAGE]
    }

    fn try_source(&mut self, index: usize) -> mthca::Result<Buffer> {
        // SAFETY: nothing writes the memory, and it outlives the cache and every buffer.
        unsafe { self.cache.source(self.page(index)) }
    }

    fn source(&mut self, index: usize) -> Buffer {
        self.try_source(index).unwrap()
    }

    fn miss(&mut self) -> Buffer {
        self.next_new += 1;
        self.source(self.next_new - 1)
    }
}

fn cached_pages(rig: &Rig, count: usize) -> Costs {
    let (mut pages, mut random) = (CachedMemory::new(rig, count), fastrand::Rng::with_seed(1));
    (0..count).for_each(|_| drop(pages.miss()));
    let mut costs = measure(["miss and evict"], |[miss]| drop(timed(miss, || pages.miss())));
    let cached = pages.next_new - count..pages.next_new;
    costs.extend(measure(
        ["hit", "invalidate", "miss", "info"],
        |[hit, invalidate, miss, info]| {
            let [used, replaced] = [(); 2].map(|()| random.usize(cached.clone()));
            timed(hit, || pages.source(used));
            timed(invalidate, || pages.cache.invalidate(pages.page(replaced)));
            timed(miss, || pages.source(replaced));
            timed(info, || pages.cache.info());
        },
    ));
    // The hits above are each the first use of an entry in a long while. These are of a working set
    // that is in steady use.
    (0..4 * count).for_each(|_| drop(pages.source(random.usize(cached.clone()))));
    costs.extend(measure(["hit among hits"], |[hit]| {
        let used = random.usize(cached.clone());
        timed(hit, || pages.source(used));
    }));
    costs
}

/// The least that any hit could cost: reading a page's key from an array. As between the hits of
/// `cached_pages`, a page is invalidated and registered again between two reads.
fn plain_array(rig: &Rig, count: usize) -> Costs {
    let (mut pages, mut random) = (CachedMemory::new(rig, count), fastrand::Rng::with_seed(1));
    let mut keys: Vec<u32> = (0..count).map(|_| pages.miss().local_key()).collect();
    measure(["read"], |[read]| {
        let [used, replaced] = [(); 2].map(|()| random.usize(..count));
        timed(read, || keys[used]);
        pages.cache.invalidate(pages.page(replaced));
        keys[replaced] = pages.source(replaced).local_key();
    })
}

/// The least recently used registrations cannot be evicted, and half of them have been invalidated.
fn cached_pages_in_use(rig: &Rig, count: usize) -> Costs {
    let mut pages = CachedMemory::new(rig, count + 1);
    let _held: Vec<Buffer> = (0..count).map(|_| pages.miss()).collect();
    (0..count / 2).for_each(|index| pages.cache.invalidate(pages.page(2 * index)));
    measure(["miss and evict", "info"], |[miss, info]| {
        drop(timed(miss, || pages.miss()));
        timed(info, || pages.cache.info());
    })
}

/// Each miss can evict only one registration: a random one, whose buffer has just been dropped.
fn cached_pages_filling_the_budget(rig: &Rig, count: usize) -> Costs {
    let (mut pages, mut random) = (CachedMemory::new(rig, count), fastrand::Rng::with_seed(1));
    let mut held: Vec<Buffer> = (0..count).map(|_| pages.miss()).collect();
    measure(["miss and evict", "miss and fail"], |[miss, fail]| {
        held.swap_remove(random.usize(..count));
        held.push(timed(miss, || pages.miss()));
        timed(fail, || pages.try_source(pages.next_new)).unwrap_err();
    })
}

/// Neighbouring mappings differ in their protection, so the kernel cannot merge them.
fn cached_pages_among_mappings(rig: &Rig, count: usize) -> Costs {
    let mut pages = CachedMemory::new(rig, count);
    let map = || MmapMut::map_anon(16 * PAGE).unwrap();
    let _mappings: Vec<_> =
        (0..count / 2).map(|_| (map(), map().make_read_only().unwrap())).collect();
    (0..count).for_each(|_| drop(pages.miss()));
    measure(["miss and evict"], |[miss]| drop(timed(miss, || pages.miss())))
}

/// The card fails under queue pairs that have 32 receives each, all on one CQ.
fn failed_card(rig: &Rig, count: usize) -> Costs {
    const RECEIVES: usize = 32;
    let Side { pd, port, .. } = &rig.a;
    let mut cq = rig.cards.a.completion_queue((count * (RECEIVES + 1)) as u32).unwrap();
    let mut pool = pd.buffer_pool(count * RECEIVES, 64).unwrap();
    let post = |_| {
        let builder = pd.ud_queue_pair(port, &cq).send_depth(1).receive_depth(RECEIVES as u32);
        let (tx, mut rx) = builder.build().unwrap().activate().unwrap();
        (0..RECEIVES).for_each(|_| rx.post(pool.take().unwrap(), 0).unwrap());
        (tx, rx)
    };
    let _queue_pairs: Vec<_> = (0..count).map(post).collect();
    card(&rig.fabric, 0).raise_fatal_error();
    rig.fabric.advance(Duration::from_secs(10));
    let mut total = Duration::ZERO;
    timed(&mut total, || (0..count * RECEIVES).for_each(|_| drop(cq.poll().unwrap().unwrap())));
    vec![("poll one receive back", total / (count * RECEIVES) as u32)]
}

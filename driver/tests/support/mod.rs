//! Two cabled cards, and connections between them.

#![allow(dead_code, reason = "each test program uses a different part")]

pub mod channels;
pub mod dialing;
pub mod played;
pub mod process;
pub mod system_calls;

use std::os::fd::AsFd;
use std::time::Duration;

use mthca::sim::{self, Fabric, FabricBuilder, Usage};
use mthca::{
    AddressHandle, Buffer, Completion, CompletionQueue, ConnectOptions, Connected, Device, Event,
    EventStream, OpenOptions, Path, Port, ProtectionDomain, QueuePair, QueuePairBuilder, Rc,
    ReceiveQueue, SendQueue, SharedReceiveQueue, Transport, Uc, Ud, WorkError,
};
use rustix::event::{PollFd, PollFlags, poll};

pub const TIMEOUT: Duration = Duration::from_secs(60);
/// Long enough for anything that is going to happen.
pub const A_WHILE: Duration = Duration::from_millis(300);

const DEVICES: &str = "MTHCA_TEST_DEVICES";
pub const QKEY: u32 = 0x1234_5678;

pub struct Cards {
    pub a: Device,
    pub b: Device,
}

/// One end of a connection.
pub struct End<T = Rc> {
    pub tx: SendQueue<T>,
    pub rx: ReceiveQueue<T>,
    pub cq: CompletionQueue,
    pub pd: ProtectionDomain,
    pub port: Port,
}

pub type Shape = fn(QueuePairBuilder<Rc>) -> QueuePairBuilder<Rc>;

pub fn with_manager() -> OpenOptions {
    OpenOptions::new().subnet_manager(true)
}

/// Runs `test` on the two cards whose PCI addresses are in MTHCA_TEST_DEVICES, or else on every
/// simulated model, once in virtual time and once on the wall clock.
pub fn on_cards(test: impl Fn(&Cards)) {
    if std::env::var_os(DEVICES).is_none() {
        stepped(|fabric| test(&Cards::open(fabric)));
    }
    on_running_cards(test);
}

/// Like `on_cards`, without the run in virtual time.
pub fn on_running_cards(test: impl Fn(&Cards)) {
    if let Ok(addresses) = std::env::var(DEVICES) {
        let (a, b) = addresses.split_once(',').expect("two PCI addresses and a comma");
        let open = |address| with_manager().open(address).unwrap();
        let (a, b) = std::thread::scope(|scope| {
            let a = scope.spawn(|| open(a));
            let b = open(b);
            (a.join().unwrap(), b)
        });
        return test(&Cards::activate(a, b));
    }
    simulate(|builder| builder, |fabric| test(&Cards::open(fabric)));
}

/// Runs `test` on a cabled pair of each model, in virtual time.
pub fn stepped(test: impl Fn(&Fabric)) {
    simulate(FabricBuilder::stepped, test);
}

/// Any violation fails the test, as does anything that is left pinned.
pub fn simulate(shape: impl Fn(FabricBuilder) -> FabricBuilder, test: impl Fn(&Fabric)) {
    for &model in sim::Model::ALL {
        println!("on {model}");
        let fabric = shape(Fabric::builder().card(model).card(model).seed(7)).build().unwrap();
        let _report = ViolationReport(&fabric);
        test(&fabric);
        assert!(fabric.violations().is_empty());
        for card in (0..).map_while(|index| fabric.card(index)) {
            assert_eq!(card.usage(), Usage::default());
        }
    }
}

/// A violation is the likeliest cause of any failure, so it is printed even if the test panics.
struct ViolationReport<'a>(&'a Fabric);

impl Drop for ViolationReport<'_> {
    fn drop(&mut self) {
        self.0.violations().iter().for_each(|violation| println!("{violation}"));
    }
}

pub fn is_tavor(model: sim::Model) -> bool {
    matches!(model, sim::Model::Tavor | sim::Model::ArbelCompat)
}

pub fn card(fabric: &Fabric, index: usize) -> sim::Card {
    fabric.card(index).unwrap()
}

impl Cards {
    pub fn open(fabric: &Fabric) -> Self {
        let open = |index| with_manager().open_simulated(&card(fabric, index)).unwrap();
        Self::activate(open(0), open(1))
    }

    fn activate(a: Device, b: Device) -> Self {
        for device in [&a, &b] {
            port(device).wait_active(TIMEOUT).unwrap();
            // A second cable that came up later would add to the events that a test counts.
            if let Ok(second) = device.port(2)
                && second.info().unwrap().state != mthca::PortState::Down
            {
                second.wait_active(TIMEOUT).unwrap();
            }
        }
        Self { a, b }
    }

    pub fn connect(&self) -> (End, End) {
        self.connect_with(|builder| builder, &ConnectOptions::new())
    }

    pub fn connect_with(&self, shape: Shape, options: &ConnectOptions) -> (End, End) {
        connect([&self.a, &self.b], shape, options)
    }

    pub fn connect_unreliably(&self) -> (End<Uc>, End<Uc>) {
        let parts = [&self.a, &self.b]
            .map(|device| Parts::new(device, |pd, port, cq| pd.uc_queue_pair(port, cq)));
        join(parts, &ConnectOptions::new())
    }
}

pub fn port(device: &Device) -> Port {
    device.port(1).unwrap()
}

/// An end whose queue pair cannot send yet.
pub struct Parts<T> {
    pub qp: QueuePair<T>,
    pub cq: CompletionQueue,
    pub pd: ProtectionDomain,
    pub port: Port,
}

impl<T: Transport> Parts<T> {
    pub fn new(
        device: &Device,
        begin: impl FnOnce(&ProtectionDomain, &Port, &CompletionQueue) -> QueuePairBuilder<T>,
    ) -> Self {
        let (pd, cq) =
            (device.protection_domain().unwrap(), device.completion_queue(2048).unwrap());
        let port = port(device);
        Self { qp: begin(&pd, &port, &cq).build().unwrap(), cq, pd, port }
    }
}

pub fn connect(devices: [&Device; 2], shape: Shape, options: &ConnectOptions) -> (End, End) {
    join(
        devices.map(|device| Parts::new(device, |pd, port, cq| shape(pd.rc_queue_pair(port, cq)))),
        options,
    )
}

pub fn join<T: Connected>(parts: [Parts<T>; 2], options: &ConnectOptions) -> (End<T>, End<T>) {
    let mut peers = vec![parts[0].qp.endpoint().unwrap(), parts[1].qp.endpoint().unwrap()];
    let ends = parts.map(|Parts { qp, cq, pd, port }| {
        let (tx, rx) = qp.connect_with(peers.pop().unwrap(), options).unwrap();
        End { tx, rx, cq, pd, port }
    });
    ends.into()
}

/// A connection whose second end, with a completion queue of its own, receives from `srq`.
pub fn sharing(cards: &Cards, pd: &ProtectionDomain, srq: &SharedReceiveQueue<Rc>) -> (End, End) {
    let (port, cq) = (port(&cards.b), cards.b.completion_queue(1024).unwrap());
    let qp = pd.rc_queue_pair(&port, &cq).shared_receive_queue(srq).build().unwrap();
    let sender = Parts::new(&cards.a, |pd, port, cq| pd.rc_queue_pair(port, cq));
    join([sender, Parts { qp, cq, pd: pd.clone(), port }], &ConnectOptions::new())
}

pub fn datagram_end(device: &Device) -> End<Ud> {
    let Parts { qp, cq, pd, port } = Parts::new(device, |pd, port, cq| {
        pd.ud_queue_pair(port, cq).qkey(QKEY).receive_segments(2)
    });
    let (tx, rx) = qp.activate().unwrap();
    End { tx, rx, cq, pd, port }
}

/// Skips the events before it.
#[track_caller]
pub fn expect_event(events: &mut EventStream, wanted: Event) {
    assert!(
        std::iter::from_fn(|| events.wait(TIMEOUT)).any(|event| event == wanted),
        "no {wanted:?}"
    );
}

pub fn pass_a_message<T: Connected>(from: &mut End<T>, to: &mut End<T>) {
    to.post_receive(8, 100);
    from.tx.send_inline(b"hello", 101).unwrap();
    assert_eq!(bytes(&to.succeeds(100)), b"hello");
    from.succeeds(101);
}

impl<T: Transport> End<T> {
    pub fn lid(&self) -> u16 {
        self.port.info().unwrap().lid
    }

    pub fn handle(&self, path: Path) -> AddressHandle {
        self.pd.address_handle(&self.port, &path).unwrap()
    }

    pub fn buffer(&self, contents: &[u8]) -> Buffer {
        let mut buffer = self.pd.buffer(contents.len()).unwrap();
        buffer.copy_from_slice(contents);
        buffer
    }

    pub fn post_receive(&mut self, capacity: usize, tag: u64) {
        self.offer(self.pd.buffer(capacity).unwrap(), tag);
    }

    pub fn offer(&mut self, destination: impl mthca::Destination, tag: u64) {
        self.rx.post(destination, tag).unwrap();
        // Tavor's doorbell is a posted write, which the other card's packet could overtake.
        if std::env::var_os(DEVICES).is_some() {
            self.rx.state().unwrap();
        }
    }

    pub fn next(&mut self) -> Completion {
        self.cq.wait(TIMEOUT).unwrap().expect("a completion")
    }

    #[track_caller]
    pub fn succeeds(&mut self, tag: u64) -> Completion {
        let done = self.next();
        assert_eq!((done.tag, done.result), (tag, Ok(())));
        done
    }

    #[track_caller]
    pub fn fails(&mut self, tag: u64, error: WorkError) -> Completion {
        let done = self.next();
        assert_eq!((done.tag, done.result, done.len), (tag, Err(error), 0));
        done
    }

    #[track_caller]
    pub fn stays_quiet(&mut self) {
        let done = self.cq.wait(A_WHILE).unwrap();
        assert!(done.is_none(), "{done:?}");
    }
}

pub fn is_readable(source: &impl AsFd, timeout: Duration) -> bool {
    poll(&mut [PollFd::new(source, PollFlags::IN)], Some(&timeout.try_into().unwrap())).unwrap()
        == 1
}

/// The bytes in a completion's buffers.
pub fn bytes(done: &Completion) -> Vec<u8> {
    done.buffers.iter().map(|buffer| &buffer[..]).collect::<Vec<_>>().concat()
}

/// In order. Each request must have been cancelled, and have its buffer.
pub fn cancelled_tags(ended: Vec<Completion>) -> Vec<u64> {
    let tag = |done: Completion| {
        assert_eq!((done.result, done.buffers.len()), (Err(WorkError::Cancelled), 1));
        done.tag
    };
    let mut tags: Vec<u64> = ended.into_iter().map(tag).collect();
    tags.sort_unstable();
    tags
}

pub fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut data = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut data);
    data
}

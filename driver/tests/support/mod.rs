//! Two cabled cards, and connections between them.

#![allow(dead_code, reason = "each test program uses a different part")]

pub mod played;

use std::time::Duration;

use mthca::sim::{self, Fabric, FabricBuilder, Usage};
use mthca::{
    Buffer, Completion, CompletionQueue, ConnectOptions, Device, OpenOptions, Port,
    ProtectionDomain, QueuePairBuilder, Rc, ReceiveQueue, SendQueue, WorkError,
};

pub const TIMEOUT: Duration = Duration::from_secs(60);
/// Long enough for anything that is going to happen.
pub const A_WHILE: Duration = Duration::from_millis(300);

pub struct Cards {
    pub a: Device,
    pub b: Device,
}

/// One end of a connection.
pub struct End {
    pub tx: SendQueue<Rc>,
    pub rx: ReceiveQueue,
    pub cq: CompletionQueue,
    pub pd: ProtectionDomain,
}

pub type Shape = fn(QueuePairBuilder<Rc>) -> QueuePairBuilder<Rc>;

pub fn with_manager() -> OpenOptions {
    OpenOptions::new().subnet_manager(true)
}

/// Runs `test` on the two cards whose PCI addresses are in MTHCA_TEST_DEVICES, or else on every
/// simulated model, once in virtual time and once on the wall clock.
pub fn on_cards(test: impl Fn(&Cards)) {
    if let Ok(addresses) = std::env::var("MTHCA_TEST_DEVICES") {
        let (a, b) = addresses.split_once(',').expect("two PCI addresses and a comma");
        let open = |address| with_manager().open(address).unwrap();
        let (a, b) = std::thread::scope(|scope| {
            let a = scope.spawn(|| open(a));
            let b = open(b);
            (a.join().unwrap(), b)
        });
        return test(&Cards::activate(a, b));
    }
    simulate(FabricBuilder::stepped, |fabric| test(&Cards::open(fabric)));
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
        for index in 0..2 {
            assert_eq!(card(&fabric, index).usage(), Usage::default());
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
        }
        Self { a, b }
    }

    pub fn connect(&self) -> (End, End) {
        self.connect_with(|builder| builder, &ConnectOptions::new())
    }

    pub fn connect_with(&self, shape: Shape, options: &ConnectOptions) -> (End, End) {
        connect([&self.a, &self.b], shape, options)
    }
}

pub fn port(device: &Device) -> Port {
    device.port(1).unwrap()
}

pub fn connect(devices: [&Device; 2], shape: Shape, options: &ConnectOptions) -> (End, End) {
    let parts = devices.map(|device| {
        let (pd, cq) =
            (device.protection_domain().unwrap(), device.completion_queue(2048).unwrap());
        (shape(pd.rc_queue_pair(&port(device), &cq)).build().unwrap(), cq, pd)
    });
    let mut peers = vec![parts[0].0.endpoint().unwrap(), parts[1].0.endpoint().unwrap()];
    let ends = parts.map(|(qp, cq, pd)| {
        let (tx, rx) = qp.connect_with(peers.pop().unwrap(), options).unwrap();
        End { tx, rx, cq, pd }
    });
    ends.into()
}

impl End {
    pub fn buffer(&self, contents: &[u8]) -> Buffer {
        let mut buffer = self.pd.buffer(contents.len()).unwrap();
        buffer.copy_from_slice(contents);
        buffer
    }

    pub fn post_receive(&mut self, capacity: usize, tag: u64) {
        self.rx.post(self.pd.buffer(capacity).unwrap(), tag).unwrap();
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

/// The bytes in a completion's buffers.
pub fn bytes(done: &Completion) -> Vec<u8> {
    done.buffers.iter().map(|buffer| &buffer[..]).collect::<Vec<_>>().concat()
}

pub fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut data = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut data);
    data
}

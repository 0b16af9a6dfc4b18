//! What every fault test runs in: a seeded fabric, and a check that nothing is left behind.

use std::fs;
use std::io::{self, Write};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use mthca::sim::{Fabric, FabricBuilder, Model, Usage};

use crate::support::card;
use crate::support::process::Held;

/// One of each, both with two ports.
pub const GENERATIONS: [Model; 2] = [Model::Tavor, Model::Arbel];

const SEED: &str = "MTHCA_SEED";

/// Descriptors, threads and the log are the whole process's, so trials take turns.
static TURN: Mutex<()> = Mutex::new(());
static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

pub struct Trial {
    /// What a failure prints.
    name: String,
    builder: FabricBuilder,
    card_lies: bool,
    leaks: bool,
}

pub fn setting(variable: &str, default: u64) -> u64 {
    std::env::var(variable).map_or(default, |text| text.parse().expect("a number"))
}

pub fn seed() -> u64 {
    setting(SEED, 1)
}

impl Trial {
    /// Two cabled cards in virtual time.
    pub fn new(model: Model, seed: u64) -> Self {
        let trial = Self::on_threads(model, seed);
        Self { builder: trial.builder.stepped(), ..trial }
    }

    pub fn on_threads(model: Model, seed: u64) -> Self {
        let builder = Fabric::builder().card(model).card(model).seed(seed);
        Self {
            name: format!("{model} with {SEED}={seed}"),
            builder,
            card_lies: false,
            leaks: false,
        }
    }

    pub fn named(self, detail: impl std::fmt::Debug) -> Self {
        Self { name: format!("{detail:?} on {}", self.name), ..self }
    }

    /// A driver that has been lied to may break the card's rules.
    pub fn with_lies(self) -> Self {
        Self { card_lies: true, ..self }
    }

    /// The driver is to leak, and to log that.
    pub fn with_leak(self) -> Self {
        Self { leaks: true, ..self }
    }

    /// Runs `test`, and checks that mappings, the cards' resources, descriptors and threads are
    /// back where they began.
    pub fn run<T>(self, test: impl FnOnce(&Fabric) -> T) -> T {
        let _turn = lock(&TURN);
        start_log();
        let before = Held::now();
        let mut report = Report { name: &self.name, fabric: self.builder.build().ok() };
        let fabric = report.fabric.as_ref().unwrap();
        let result = test(fabric);

        assert!(self.card_lies || fabric.violations().is_empty());
        assert!(!log().contains("panicked"));
        assert_eq!(log().contains("leaking"), self.leaks);
        if self.leaks {
            return result;
        }
        assert_eq!([0, 1].map(|index| card(fabric, index).usage()), [Usage::default(); 2]);
        report.fabric = None;
        before.assert_again();
        result
    }
}

/// What the driver has warned of in this trial.
pub fn log() -> String {
    String::from_utf8_lossy(&lock(&LOG)).into_owned()
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn start_log() {
    static START: Once = Once::new();
    START.call_once(|| {
        tracing_subscriber::fmt()
            .with_max_level(tracing::Level::WARN)
            .with_ansi(false)
            .with_writer(|| Log)
            .init();
    });
    lock(&LOG).clear();
}

struct Log;

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        lock(&LOG).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct Report<'a> {
    name: &'a str,
    fabric: Option<Fabric>,
}

impl Drop for Report<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            log().lines().take(20).for_each(|line| println!("{line}"));
            let violations = self.fabric.iter().flat_map(Fabric::violations);
            violations.take(20).for_each(|violation| println!("{violation}"));
            println!("failed: {}", self.name);
        }
    }
}

#[test]
#[should_panic = "descriptors and threads"]
fn a_descriptor_that_stays_open_fails_its_trial() {
    Trial::new(Model::Sinai, seed()).run(|_| fs::File::open("/dev/null").unwrap());
}

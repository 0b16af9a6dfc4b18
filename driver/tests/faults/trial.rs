//! What every fault test runs in: a seeded fabric, and a check that nothing is left behind.

use std::fs;
use std::io::{self, Write};
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, Once, PoisonError, RwLock, RwLockWriteGuard};

use mthca::sim::{Fabric, Model, Usage};
use mthca_test_support::card;
use mthca_test_support::process::{ProcessUsage, is_alone, leaving_nothing};
use mthca_test_support::seed::{SEED_VARIABLE, seeds_or};

/// One model of each generation, both with two ports.
pub const GENERATIONS: [Model; 2] = [Model::Tavor, Model::Arbel];

/// File descriptors, threads and the log belong to the whole process, so trials take turns.
static TURN: RwLock<()> = RwLock::new(());
static LOG: Mutex<Vec<u8>> = Mutex::new(Vec::new());

/// The settings of a run on two cabled cards of one model.
pub struct Trial {
    model: Model,
    /// Whether the fabric runs in virtual time, and not on threads of its own.
    is_stepped: bool,
    /// What a failure prints, before the seed.
    name: String,
    card_lies: bool,
    leaks: bool,
}

/// The seeds of every fault test but those in `garbage`, which by default have more.
pub fn seeds() -> Range<u64> {
    seeds_or(1..2)
}

impl Trial {
    /// Two cabled cards in virtual time.
    pub fn new(model: Model) -> Self {
        Self { model, is_stepped: true, name: model.to_string(), card_lies: false, leaks: false }
    }

    /// Two cabled cards on the wall clock, each with its service thread.
    pub fn on_threads(model: Model) -> Self {
        Self { is_stepped: false, ..Self::new(model) }
    }

    /// Adds `detail` to what a failure prints.
    pub fn named(self, detail: impl std::fmt::Debug) -> Self {
        Self { name: format!("{detail:?} on {}", self.name), ..self }
    }

    /// Allows violations, as a driver that the card has lied to may break the card's rules.
    pub fn with_lies(self) -> Self {
        Self { card_lies: true, ..self }
    }

    /// Expects the driver to leak memory, and to log that it does.
    pub fn with_leak(self) -> Self {
        Self { leaks: true, ..self }
    }

    /// Calls [`Self::run_seed`] with each of [`seeds`].
    pub fn run<T>(&self, test: impl Fn(&Fabric) -> T) {
        seeds().for_each(|seed| drop(self.run_seed(seed, &test)));
    }

    /// Runs `test`, and checks that mappings, the cards' resources, descriptors and threads are
    /// back where they began.
    pub fn run_seed<T>(&self, seed: u64, test: impl FnOnce(&Fabric) -> T) -> T {
        let _turn = take_turn();
        start_log();
        let before = ProcessUsage::now();
        let builder = Fabric::builder().card(self.model).card(self.model).seed(seed);
        let builder = if self.is_stepped { builder.stepped() } else { builder };
        let mut report = Report { name: &self.name, seed, fabric: builder.build().ok() };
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
        before.assert_restored();
        result
    }
}

/// Keeps every trial from running while the result lives.
pub fn take_turn() -> RwLockWriteGuard<'static, ()> {
    TURN.write().unwrap_or_else(PoisonError::into_inner)
}

/// Runs a long test in a process of its own, so that such tests need not take turns with each other.
/// `test` must be all that the calling test does.
pub fn in_own_process(test: impl FnOnce()) {
    // The pipes to that process would spoil the count of descriptors in a trial here.
    let _shared_turn = (!is_alone()).then(|| TURN.read());
    leaving_nothing(test);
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

/// Prints the log, the violations and the seed if the trial panics.
struct Report<'a> {
    name: &'a str,
    seed: u64,
    fabric: Option<Fabric>,
}

impl Drop for Report<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            log().lines().take(20).for_each(|line| println!("{line}"));
            let violations = self.fabric.iter().flat_map(Fabric::violations);
            violations.take(20).for_each(|violation| println!("{violation}"));
            println!("failed: {} with {SEED_VARIABLE}={}", self.name, self.seed);
        }
    }
}

#[test]
#[should_panic = "descriptors and threads"]
fn a_descriptor_that_stays_open_fails_its_trial() {
    Trial::new(Model::Sinai).run(|_| fs::File::open("/dev/null").unwrap());
}

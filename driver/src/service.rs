//! A device's service loop: events, management packets and the health check.
//!
//! It shares no lock with the data path.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::thread::{CpuSet, sched_setaffinity};

use crate::error::{Error, Result, within};
use crate::fabric::Agents;
use crate::hca::{EventQueue, Hca};
use crate::platform::sync::lock;

const HEALTH_INTERVAL: Duration = Duration::from_secs(1);
/// How often queues that may have lost an event are looked at.
const SUSPECT_INTERVAL: Duration = Duration::from_millis(10);

thread_local! {
    /// A step wakes the application's tasks, and one of those may drop the card's last handle.
    static IS_STEPPING: Cell<bool> = const { Cell::new(false) };
}

struct Service {
    // The agents' queues go before the event queue that they name.
    agents: Agents,
    _events: EventQueue,
    next_health_check: Duration,
    next_step: Duration,
    next_look_at_suspects: Duration,
    hca: Arc<Hca>,
}

/// The loop runs until this is dropped.
pub struct ServiceGuard {
    /// `None` if the platform runs the loop.
    thread: Option<JoinHandle<()>>,
    stop: Arc<AtomicBool>,
    service: Arc<Mutex<Option<Service>>>,
    hca: Arc<Hca>,
}

impl Service {
    /// Does what is due, and returns how long to wait for an interrupt.
    fn step(&mut self) -> Duration {
        let now = self.hca.platform().now();
        let interrupted = self.hca.firmware.interrupt.clear();
        if now >= self.next_health_check && self.hca.firmware.stopped().is_none() {
            self.hca.firmware.check_error_buffer();
            self.next_health_check = now + HEALTH_INTERVAL;
        }
        if self.hca.announce_failure() {
            self.agents.abandon();
            return Duration::MAX;
        }
        if interrupted {
            self.hca.dispatch_events();
        }
        let has_suspects = self.hca.watches.has_suspects();
        let suspects_are_due = has_suspects && now >= self.next_look_at_suspects;
        if suspects_are_due {
            self.hca.watches.wake_suspects();
            self.next_look_at_suspects = now + SUSPECT_INTERVAL;
        }
        // The agents' own queues may be among them.
        if interrupted || suspects_are_due || now >= self.next_step {
            self.next_step = self.agents.step(now);
        }
        let next_look = if has_suspects { self.next_look_at_suspects } else { Duration::MAX };
        self.next_step.min(self.next_health_check).min(next_look).saturating_sub(now)
    }
}

impl ServiceGuard {
    pub fn start(
        hca: &Arc<Hca>,
        events: EventQueue,
        agents: Agents,
        cpu: Option<usize>,
    ) -> Result<Self> {
        let (next_health_check, next_step, next_look_at_suspects) = Default::default();
        let service = Service {
            agents,
            _events: events,
            next_health_check,
            next_step,
            next_look_at_suspects,
            hca: hca.clone(),
        };
        let service = Arc::new(Mutex::new(Some(service)));
        let mut guard = Self { thread: None, stop: Arc::default(), service, hca: hca.clone() };

        let (service, tasks) = (Arc::clone(&guard.service), Arc::clone(&hca.tasks));
        let step = move || {
            IS_STEPPING.set(true);
            let timeout =
                tasks.wake_after(|| lock(&service).as_mut().map_or(Duration::ZERO, Service::step));
            IS_STEPPING.set(false);
            timeout
        };
        let hook = step.clone();
        if !hca.platform().adopt_service(Some(Arc::new(move || _ = hook()))) {
            guard.spawn(step, cpu)?;
        }
        Ok(guard)
    }

    fn spawn(
        &mut self,
        step: impl Fn() -> Duration + Send + 'static,
        cpu: Option<usize>,
    ) -> Result<()> {
        let (hca, stop) = (Arc::clone(&self.hca), Arc::clone(&self.stop));
        let (report, pinned) = mpsc::channel();
        let run = move || {
            let _ = report.send(cpu.map_or(Ok(()), pin_to));
            loop {
                // The step clears the signal, so the flag is read after it.
                let timeout = step();
                if stop.load(Acquire) {
                    break;
                }
                hca.platform().wait(&[&hca.firmware.interrupt], timeout);
            }
        };
        let spawned = thread::Builder::new().name("mthca-service".into()).spawn(run);
        self.thread = Some(spawned.map_err(Error::system("start the service thread"))?);
        pinned.recv().unwrap_or(Ok(()))
    }
}

impl Drop for ServiceGuard {
    fn drop(&mut self) {
        self.hca.platform().adopt_service(None);
        self.stop.store(true, Release);
        self.hca.firmware.interrupt.raise();
        if IS_STEPPING.get() {
            // The loop cannot wait for itself. It holds the service, and drops that as it ends.
            return;
        }
        if self.thread.take().is_some_and(|thread| thread.join().is_err()) {
            tracing::error!("the service thread had panicked");
        }
        drop(lock(&self.service).take());
    }
}

fn pin_to(cpu: usize) -> Result<()> {
    let mut cpus = CpuSet::new();
    cpus.set(within("a CPU number", cpu, CpuSet::MAX_CPU - 1)?);
    sched_setaffinity(None, &cpus).map_err(Error::system("pin the service thread to its CPU"))
}

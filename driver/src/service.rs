//! A device's service loop: events, management packets and the health check.
//!
//! The loop shares no lock with the fast paths of posting and polling.

use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::thread::{CpuSet, sched_setaffinity};

use crate::error::{Error, Result, within};
use crate::fabric::Agents;
use crate::hca::{CRASH_PATIENCE, Event, EventQueue, Hca};
use crate::platform::sync::lock;
use crate::platform::{Signal, background};

/// How often the error buffer is read. A firmware crash is noticed within a second, even if a
/// command has to time out to confirm it. The port counters are harvested at the same time.
const HEALTH_INTERVAL: Duration = Duration::from_secs(1).saturating_sub(CRASH_PATIENCE);
/// How often the loop looks at the CQs that may have lost an event, and at the receive queues of
/// failed queue pairs.
const SUSPECT_INTERVAL: Duration = Duration::from_millis(10);
/// How often a card that is closing on a stepped simulator checks whether its peers have answered.
const STEPPED_LINGER_INTERVAL: Duration = Duration::from_millis(1);

thread_local! {
    /// Whether this thread is inside a step of the loop. A step calls the application's wakers, and
    /// a waker may drop the card's last handle, and so the `ServiceGuard`.
    static IS_STEPPING: Cell<bool> = const { Cell::new(false) };
}

struct ServiceLoop {
    // Fields are dropped in order, and the agents' CQs must be destroyed before the EQ that they
    // report to.
    agents: Agents,
    _events: EventQueue,
    next_health_check: Duration,
    next_step: Duration,
    next_look_at_suspects: Duration,
    hca: Arc<Hca>,
}

/// Keeps the service loop running until it is dropped, and then until the card's peers have heard
/// that their connections have ended.
pub struct ServiceGuard {
    /// The service thread, or `None` on a stepped simulator, which runs the loop itself.
    thread: Option<JoinHandle<()>>,
    stop: Arc<AtomicBool>,
    service: Arc<Mutex<Option<ServiceLoop>>>,
    hca: Arc<Hca>,
}

impl ServiceLoop {
    /// Does the work that is due, and returns how long to wait for an interrupt before the next
    /// step.
    fn step(&mut self) -> Duration {
        let now = self.hca.platform().now();
        let interrupted = self.hca.interrupt().clear();
        if self.hca.platform().removal_request().is_some_and(Signal::clear) {
            self.hca.subscribers.publish(Event::RemovalRequested);
        }
        if now >= self.next_health_check && self.hca.stopped().is_none() {
            self.hca.check_error_buffer();
            // The first check comes during the open, when the ports have counted nothing yet.
            if !self.next_health_check.is_zero() {
                self.hca.harvest_counters();
            }
            self.next_health_check = now + HEALTH_INTERVAL;
        }
        if self.hca.announce_failure() {
            self.agents.handle_device_failure();
            return Duration::MAX;
        }
        if interrupted {
            self.hca.dispatch_events();
        }
        let has_suspects =
            self.hca.watches.has_suspects() || self.hca.late_receives.has_failed_qps();
        let suspects_are_due = has_suspects && now >= self.next_look_at_suspects;
        if suspects_are_due {
            self.hca.watches.wake_suspects();
            self.hca.flush_late_receives();
            self.next_look_at_suspects = now + SUSPECT_INTERVAL;
        }
        // The agents' own CQs may be among those that lost an event, so the agents step then too.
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
        hca.end_bring_up();
        let service = ServiceLoop {
            agents,
            _events: events,
            next_health_check: Duration::ZERO,
            next_step: Duration::ZERO,
            next_look_at_suspects: Duration::ZERO,
            hca: hca.clone(),
        };
        let service = Arc::new(Mutex::new(Some(service)));
        let mut guard = Self { thread: None, stop: Arc::default(), service, hca: hca.clone() };

        let (service, wake_queue) = (Arc::clone(&guard.service), Arc::clone(&hca.wake_queue));
        let step = move || {
            IS_STEPPING.set(true);
            let timeout = wake_queue
                .wake_after(|| lock(&service).as_mut().map_or(Duration::ZERO, ServiceLoop::step));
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
        let service = Arc::clone(&self.service);
        let (report, pinned) = mpsc::channel();
        let run = move || {
            let _ = report.send(cpu.map_or(Ok(()), pin_to));
            let mut signals = vec![hca.interrupt()];
            signals.extend(hca.platform().removal_request());
            loop {
                // `drop` sets the flag and then raises the signal, which the step clears. Reading
                // the flag before the step could miss both.
                let mut timeout = step();
                if stop.load(Acquire) {
                    let Some(left) = linger(&service) else { break };
                    timeout = timeout.min(left);
                }
                hca.platform().wait(&signals, timeout);
            }
        };
        let spawned = background::spawn("mthca-service", run);
        self.thread = Some(spawned.map_err(Error::system("start the service thread"))?);
        pinned.recv().unwrap_or(Ok(()))
    }
}

impl Drop for ServiceGuard {
    fn drop(&mut self) {
        // A stepped simulator runs the loop only inside a wait, which a step must not start.
        if self.thread.is_none() && !IS_STEPPING.get() {
            while let Some(left) = linger(&self.service) {
                self.hca.platform().wait(&[], left.min(STEPPED_LINGER_INTERVAL));
            }
        }
        self.hca.platform().adopt_service(None);
        self.stop.store(true, Release);
        self.hca.interrupt().raise();
        if IS_STEPPING.get() {
            // This is the service thread, which cannot join itself. It holds the `ServiceLoop`, and
            // drops it when the loop ends.
            return;
        }
        if self.thread.take().is_some_and(|thread| thread.join().is_err()) {
            log!(ERROR, "the service thread had panicked");
        }
        drop(lock(&self.service).take());
    }
}

/// How much longer the loop of a closing card must run, or `None` if it can stop.
fn linger(service: &Mutex<Option<ServiceLoop>>) -> Option<Duration> {
    let mut service = lock(service);
    let ServiceLoop { agents, hca, .. } = service.as_mut()?;
    agents.linger(hca.platform().now())
}

fn pin_to(cpu: usize) -> Result<()> {
    let mut cpus = CpuSet::new();
    cpus.set(within("a CPU number", cpu, CpuSet::MAX_CPU - 1)?);
    sched_setaffinity(None, &cpus).map_err(Error::system("pin the service thread to its CPU"))
}

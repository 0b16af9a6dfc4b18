//! Drives the simulation's time. In a stepped fabric the caller does that; in a threaded fabric a
//! thread does.
//!
//! In a threaded fabric, a card's clock is the wall clock plus all that its driver has slept. The
//! network's time follows the wall clock only while no card has work waiting, and otherwise counts
//! rounds, so a slow host cannot make a transport timer run out.

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::world::{ServiceHook, World};
use crate::background;
use crate::chip::CommandFilter;

/// The most rounds that run without a break, either on the thread whose access caused them or on
/// the fabric's thread.
const ROUNDS_PER_STRETCH: usize = 16;
/// The longest that a stepped fabric goes without calling the service hooks.
const HOOK_INTERVAL: Duration = Duration::from_millis(10);
/// The virtual time from an interrupt to its service hook. Without this delay, a card that never
/// stops interrupting would stop a stepped fabric's time.
const INTERRUPT_LATENCY: Duration = Duration::from_micros(1);

/// When a stepped fabric stops running.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum StopAt {
    /// When all of the requested time has passed.
    End,
    /// At the end of the requested time, or earlier if a card raises an interrupt.
    EndOrInterrupt,
}

/// In a threaded fabric, how long each card's driver has slept. It has a lock of its own, so that
/// reading a clock does not wait for a stretch of rounds, as it would not on a card.
type SleepTimes = Arc<Mutex<Vec<Duration>>>;

fn lock_times(slept: &SleepTimes) -> MutexGuard<'_, Vec<Duration>> {
    slept.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The world, and the bookkeeping that drives it, under the fabric's one lock.
pub(super) struct RunState {
    world: World,
    slept: SleepTimes,
    /// In a threaded fabric, the wall time at which the clocks were last set. `None` if work has
    /// been waiting since then.
    idle_since: Option<Duration>,
    /// In a threaded fabric, the wall time at which the thread next runs if nobody wakes it.
    thread_wakes: Duration,
    stopping: bool,
    /// In a stepped fabric, when the work that is waiting gets its round.
    next_round: Option<Duration>,
    /// In a stepped fabric, when every service hook is next called, interrupt or not.
    next_hooks: Duration,
}

impl Deref for RunState {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl DerefMut for RunState {
    fn deref_mut(&mut self) -> &mut World {
        &mut self.world
    }
}

impl RunState {
    /// Brings the cards' clocks, and the network's time if the fabric was idle, up to the wall
    /// time.
    fn follow_wall(&mut self, wall: Duration) {
        if let Some(since) = self.idle_since.replace(wall) {
            let now = self.now + wall.saturating_sub(since);
            self.set_now(now);
        }
        for (slot, slept) in self.world.slots.iter_mut().zip(&*lock_times(&self.slept)) {
            slot.clock = wall.saturating_add(*slept);
        }
    }

    /// Runs up to [`ROUNDS_PER_STRETCH`] rounds, and returns the wall time at which the next round
    /// will be needed.
    fn run_stretch(&mut self, wall: Duration) -> Duration {
        for _ in 0..ROUNDS_PER_STRETCH {
            if !self.is_busy() && self.next_wake(CommandFilter::All) != Some(Duration::ZERO) {
                break;
            }
            let now = self.now + self.draw_round_time();
            self.set_now(now);
            self.run_round();
        }
        self.sockets.flush();
        if self.is_busy() {
            self.idle_since = None;
            return wall;
        }
        self.idle_since = Some(wall);
        // The thread need not wake for a polled command, which runs when the driver reads the HCR.
        self.next_wake(CommandFilter::EventMode)
            .map_or(Duration::MAX, |wait| wall.saturating_add(wait))
    }

    fn any_interrupted(&self) -> bool {
        self.slots.iter().any(|slot| slot.interrupted)
    }

    fn jump_to(&mut self, now: Duration) {
        self.set_now(now);
        self.slots.iter_mut().for_each(|slot| slot.clock = now);
    }

    /// Runs virtual time up to `end`, or to the first interrupt if `stop` says so.
    fn run_until(&mut self, end: Duration, stop: StopAt) {
        while !(stop == StopAt::EndOrInterrupt && self.any_interrupted()) {
            if self.next_round.is_none() && self.is_busy() {
                self.next_round = Some(self.now + self.draw_round_time());
            }
            let due =
                self.next_round.or_else(|| Some(self.now + self.next_wake(CommandFilter::All)?));
            let Some(due) = due.filter(|&due| due <= end) else {
                let end = end.max(self.now);
                return self.jump_to(end);
            };
            self.next_round = None;
            self.jump_to(due);
            self.run_round();
        }
    }

    /// Returns the service hooks that are due, and marks their interrupts as handled.
    fn take_due_hooks(&mut self) -> Vec<ServiceHook> {
        let periodic = self.now >= self.next_hooks;
        if periodic {
            self.next_hooks = self.now + HOOK_INTERVAL;
        }

        let due = self.slots.iter_mut().filter_map(|slot| {
            let due = std::mem::take(&mut slot.interrupted) || periodic;
            slot.hook.clone().filter(|_| due)
        });
        due.collect()
    }
}

struct RunnerShared {
    state: Mutex<RunState>,
    wake: Condvar,
    /// The number of threads that are waiting for the lock. The fabric's thread pauses between
    /// stretches of rounds to let them in.
    waiters: AtomicUsize,
    started: Instant,
    slept: SleepTimes,
}

impl RunnerShared {
    /// Ignores poisoning, so that a panic in a packet interceptor does not spread to the fabric's
    /// other users.
    fn lock(&self) -> MutexGuard<'_, RunState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The body of the fabric's thread.
    fn run(&self) {
        const LONGEST_NAP: Duration = Duration::from_secs(3600);
        const COURTESY: Duration = Duration::from_micros(20);
        let mut state = self.lock();
        while !state.stopping {
            let wall = self.started.elapsed();
            state.follow_wall(wall);
            state.thread_wakes = state.run_stretch(wall);
            let mut nap = (state.thread_wakes - wall).min(LONGEST_NAP);
            if self.waiters.load(Ordering::Relaxed) > 0 {
                nap = nap.max(COURTESY);
            }
            if !nap.is_zero() {
                state =
                    self.wake.wait_timeout(state, nap).unwrap_or_else(PoisonError::into_inner).0;
            }
        }
    }
}

pub(super) struct Runner {
    shared: Arc<RunnerShared>,
    /// `None` if the fabric is stepped.
    thread: Option<JoinHandle<()>>,
    /// Service hooks are running. A wait inside a hook must not call the hooks again.
    in_hook: AtomicBool,
}

impl Runner {
    pub fn start(world: World, stepped: bool) -> io::Result<Self> {
        let slept = Arc::new(Mutex::new(vec![Duration::ZERO; world.slots.len()]));
        let state = RunState {
            slept: Arc::clone(&slept),
            world,
            idle_since: Some(Duration::ZERO),
            thread_wakes: Duration::ZERO,
            stopping: false,
            next_round: None,
            next_hooks: HOOK_INTERVAL,
        };
        let shared = Arc::new(RunnerShared {
            state: Mutex::new(state),
            wake: Condvar::new(),
            waiters: AtomicUsize::new(0),
            started: Instant::now(),
            slept,
        });
        let spawn = || {
            let shared = Arc::clone(&shared);
            background::spawn("mthca-sim", move || shared.run())
        };
        let thread = (!stepped).then(spawn).transpose()?;
        Ok(Self { shared, thread, in_hook: AtomicBool::new(false) })
    }

    pub fn is_stepped(&self) -> bool {
        self.thread.is_none()
    }

    /// Locks the world for inspection. To change a card, use [`operate`](Self::operate).
    pub fn lock(&self) -> MutexGuard<'_, RunState> {
        if let Ok(state) = self.shared.state.try_lock() {
            return state;
        }
        self.shared.waiters.fetch_add(1, Ordering::Relaxed);
        let state = self.shared.lock();
        self.shared.waiters.fetch_sub(1, Ordering::Relaxed);
        state
    }

    /// Runs `action` on the world, and then settles links, interrupts and violations. In a threaded
    /// fabric, the work that `action` causes starts at once.
    pub fn operate<T>(&self, action: impl FnOnce(&mut RunState) -> T) -> T {
        self.operate_keeping_links(|state| {
            state.links_may_change = true;
            action(state)
        })
    }

    /// Like [`operate`](Self::operate), but trains the links again only if `action` sets
    /// `links_may_change`.
    pub fn operate_keeping_links<T>(&self, action: impl FnOnce(&mut RunState) -> T) -> T {
        let mut state = self.lock();
        let wall = self.thread.as_ref().map(|_| self.shared.started.elapsed());
        if let Some(wall) = wall {
            state.follow_wall(wall);
        }
        let result = action(&mut state);
        state.settle();
        if let Some(wall) = wall {
            let needed = state.run_stretch(wall);
            // Each round brings every timer nearer, and waking the thread costs more than
            // simulating a message. So the thread is woken only if it would otherwise be late by
            // more than a quarter of the wait.
            let slack = needed.saturating_sub(wall) / 4;
            if needed.saturating_add(slack) < state.thread_wakes {
                state.thread_wakes = needed;
                self.shared.wake.notify_one();
            }
        }
        result
    }

    pub fn now(&self) -> Duration {
        if self.is_stepped() { self.lock().now } else { self.shared.started.elapsed() }
    }

    /// The clock of the card with this index, which its driver shares.
    pub fn clock(&self, card: usize) -> Duration {
        match self.thread {
            Some(_) => {
                self.shared.started.elapsed().saturating_add(lock_times(&self.shared.slept)[card])
            }
            None => self.lock().now,
        }
    }

    /// Moves a card's clock on, without calling the service hooks. It costs no wall time, unless the
    /// driver may be waiting for another process, whose time cannot be skipped.
    pub fn sleep(&self, card: usize, duration: Duration) {
        let is_skipped = self.operate(|state| {
            if self.is_stepped() {
                state.run_until(state.now + duration, StopAt::End);
            } else if state.sockets.link_the_card()
                && state.slots[card].chip.next_command_due(CommandFilter::All).is_none()
            {
                return false;
            } else {
                lock_times(&state.slept)[card] += duration;
                state.slots[card].clock += duration;
            }
            true
        });
        if !is_skipped {
            thread::sleep(duration);
        }
    }

    /// Lets time pass. A stepped fabric runs its cards and calls their service hooks meanwhile.
    pub fn advance(&self, duration: Duration, stop: StopAt) {
        if !self.is_stepped() {
            return thread::sleep(duration);
        }
        if self.in_hook.load(Ordering::Relaxed) {
            return self.sleep(0, duration);
        }
        let end = self.lock().now.saturating_add(duration);
        loop {
            let mut state = self.lock();
            let pause = end.min(state.next_hooks);
            state.run_until(pause, StopAt::EndOrInterrupt);
            if state.any_interrupted() {
                let handled = state.now + INTERRUPT_LATENCY;
                state.run_until(handled, StopAt::End);
            }
            let interrupted = state.any_interrupted();
            let hooks = state.take_due_hooks();
            let done = state.now >= end || interrupted && stop == StopAt::EndOrInterrupt;
            drop(state);

            self.in_hook.store(true, Ordering::Relaxed);
            hooks.iter().for_each(|hook| hook());
            self.in_hook.store(false, Ordering::Relaxed);
            if done {
                return;
            }
        }
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        if let Some(thread) = self.thread.take() {
            self.lock().stopping = true;
            self.shared.wake.notify_one();
            // If the thread panicked, its message has been printed already.
            let _ = thread.join();
        }
    }
}

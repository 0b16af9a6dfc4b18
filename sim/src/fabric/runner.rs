//! What makes time pass: the caller, in a stepped fabric, or else a thread.
//!
//! With a thread, a card's clock is the wall clock plus all that its driver has slept. The
//! network's time follows the wall clock only while no card has work waiting, and otherwise counts
//! rounds, so a slow host cannot make a transport timer run out.

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::world::{Hook, World};

/// Rounds that are run at a stretch, on the thread that caused them or on the fabric's.
const ROUNDS_PER_STRETCH: usize = 16;
/// The longest that a stepped fabric goes without calling the service hooks.
const HOOK_INTERVAL: Duration = Duration::from_millis(10);
/// Without it, a card that never stops interrupting would stop a stepped fabric's time.
const INTERRUPT_LATENCY: Duration = Duration::from_micros(1);

pub(super) struct State {
    world: World,
    /// Threaded: what each card's driver has slept.
    slept: Vec<Duration>,
    /// Threaded: the wall time at which the clocks were last set, if no work was waiting since.
    idle_since: Option<Duration>,
    /// Threaded: the wall time at which the thread looks again without being woken.
    thread_wakes: Duration,
    stopping: bool,
    /// Stepped: when the waiting work gets its round.
    next_round: Option<Duration>,
    /// Stepped: when all hooks are due.
    next_hooks: Duration,
}

impl Deref for State {
    type Target = World;

    fn deref(&self) -> &World {
        &self.world
    }
}

impl DerefMut for State {
    fn deref_mut(&mut self) -> &mut World {
        &mut self.world
    }
}

impl State {
    fn follow_wall(&mut self, wall: Duration) {
        if let Some(since) = self.idle_since.replace(wall) {
            let now = self.now + wall.saturating_sub(since);
            self.set_now(now);
        }
        for (slot, slept) in self.world.slots.iter_mut().zip(&self.slept) {
            slot.clock = wall.saturating_add(*slept);
        }
    }

    /// Runs a stretch of rounds, and returns the wall time at which more will be needed.
    fn run_stretch(&mut self, wall: Duration) -> Duration {
        for _ in 0..ROUNDS_PER_STRETCH {
            if !self.is_busy() && self.next_wake(true) != Some(Duration::ZERO) {
                break;
            }
            let now = self.now + self.round_time();
            self.set_now(now);
            self.round();
        }
        if self.is_busy() {
            self.idle_since = None;
            return wall;
        }
        self.idle_since = Some(wall);
        // A polled command is run when the driver looks for its end.
        self.next_wake(false).map_or(Duration::MAX, |wait| wall.saturating_add(wait))
    }

    fn jump_to(&mut self, now: Duration) {
        self.set_now(now);
        self.slots.iter_mut().for_each(|slot| slot.clock = now);
    }

    /// Runs virtual time up to `end`, or to the first interrupt if `interruptible`.
    fn run_until(&mut self, end: Duration, interruptible: bool) {
        while !(interruptible && self.slots.iter().any(|slot| slot.interrupted)) {
            if self.next_round.is_none() && self.is_busy() {
                self.next_round = Some(self.now + self.round_time());
            }
            let due = self.next_round.or_else(|| Some(self.now + self.next_wake(true)?));
            let Some(due) = due.filter(|&due| due <= end) else {
                let end = end.max(self.now);
                return self.jump_to(end);
            };
            self.next_round = None;
            self.jump_to(due);
            self.round();
        }
    }

    /// The hooks that are due, and whether an interrupt is among the reasons.
    fn due_hooks(&mut self) -> (Vec<Hook>, bool) {
        let periodic = self.now >= self.next_hooks;
        if periodic {
            self.next_hooks = self.now + HOOK_INTERVAL;
        }
        let interrupted = self.slots.iter().any(|slot| slot.interrupted);
        let due = self.slots.iter_mut().filter_map(|slot| {
            let due = std::mem::take(&mut slot.interrupted) || periodic;
            slot.hook.clone().filter(|_| due)
        });
        (due.collect(), interrupted)
    }
}

struct Shared {
    state: Mutex<State>,
    wake: Condvar,
    /// Threads that want the lock. The fabric's thread lets them in between stretches.
    waiters: AtomicUsize,
    started: Instant,
}

impl Shared {
    /// A panic in a packet interceptor must not take the other users of the fabric with it.
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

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
    shared: Arc<Shared>,
    /// None if the fabric is stepped.
    thread: Option<JoinHandle<()>>,
    in_hook: AtomicBool,
}

impl Runner {
    pub fn start(world: World, stepped: bool) -> io::Result<Self> {
        let state = State {
            slept: vec![Duration::ZERO; world.slots.len()],
            world,
            idle_since: Some(Duration::ZERO),
            thread_wakes: Duration::ZERO,
            stopping: false,
            next_round: None,
            next_hooks: HOOK_INTERVAL,
        };
        let shared = Arc::new(Shared {
            state: Mutex::new(state),
            wake: Condvar::new(),
            waiters: AtomicUsize::new(0),
            started: Instant::now(),
        });
        let spawn = || {
            let shared = Arc::clone(&shared);
            thread::Builder::new().name("mthca-sim".into()).spawn(move || shared.run())
        };
        let thread = (!stepped).then(spawn).transpose()?;
        Ok(Self { shared, thread, in_hook: AtomicBool::new(false) })
    }

    pub fn is_stepped(&self) -> bool {
        self.thread.is_none()
    }

    /// For looking. To change a card, [`operate`](Self::operate).
    pub fn lock(&self) -> MutexGuard<'_, State> {
        if let Ok(state) = self.shared.state.try_lock() {
            return state;
        }
        self.shared.waiters.fetch_add(1, Ordering::Relaxed);
        let state = self.shared.lock();
        self.shared.waiters.fetch_sub(1, Ordering::Relaxed);
        state
    }

    /// Does something to the cards. With a thread, the work that this causes starts at once.
    pub fn operate<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        self.run_after(|state| {
            state.links_may_change = true;
            action(state)
        })
    }

    /// Like [`operate`](Self::operate), for an action that cannot change a link.
    pub fn run_after<T>(&self, action: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let wall = self.thread.as_ref().map(|_| self.shared.started.elapsed());
        if let Some(wall) = wall {
            state.follow_wall(wall);
        }
        let result = action(&mut state);
        state.settle();
        if let Some(wall) = wall {
            let needed = state.run_stretch(wall);
            // Each round brings every timer nearer, and waking the thread costs more than a message.
            // So a timer may run out a quarter late.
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

    pub fn clock(&self, card: usize) -> Duration {
        let state = self.lock();
        match self.thread {
            Some(_) => self.shared.started.elapsed().saturating_add(state.slept[card]),
            None => state.now,
        }
    }

    pub fn sleep(&self, card: usize, duration: Duration) {
        self.operate(|state| {
            if self.is_stepped() {
                state.run_until(state.now + duration, false);
            } else {
                state.slept[card] += duration;
                state.slots[card].clock += duration;
            }
        });
    }

    pub fn advance(&self, duration: Duration, until_interrupt: bool) {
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
            state.run_until(pause, true);
            if state.slots.iter().any(|slot| slot.interrupted) {
                let handled = state.now + INTERRUPT_LATENCY;
                state.run_until(handled, false);
            }
            let (hooks, interrupted) = state.due_hooks();
            let done = state.now >= end || interrupted && until_interrupt;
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
            // A panic there has been printed already.
            let _ = thread.join();
        }
    }
}

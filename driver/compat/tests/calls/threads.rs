//! Calls from many threads, and threads that sleep in the library.

use std::ffi::{c_int, c_void};
use std::ptr::{self, null_mut};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32};
use std::sync::mpsc;
use std::{fs, mem, thread};

use mthca_compat::abi::*;
use mthca_compat::async_events::*;
use mthca_compat::channel::*;
use mthca_compat::context::ibv_close_device;
use mthca_compat::cq::*;
use mthca_compat::memory::*;
use mthca_compat::qp::*;

use crate::process::{on_cards, wait_until_asleep};
use crate::rig::*;

/// Waits for an event on a live rig's channel. The error is the errno.
unsafe fn cq_event(rig: &Rig) -> Result<(), i32> {
    let (mut cq, mut cq_context) = (null_mut(), null_mut());
    // SAFETY: the caller's promise.
    if unsafe { ibv_get_cq_event(rig.channel, &mut cq, &mut cq_context) } != 0 {
        return Err(errno());
    }
    assert_eq!(cq, rig.cq);
    Ok(())
}

/// Runs `body` on a new thread, and returns once that sleeps or has ended.
fn spawn_sleeper<R: Send + 'static>(
    body: impl FnOnce() -> R + Send + 'static,
) -> (thread::JoinHandle<R>, libc::pid_t) {
    let (sender, receiver) = mpsc::channel();
    let handle = thread::spawn(move || {
        // SAFETY: the call takes no arguments.
        sender.send(unsafe { libc::gettid() }).unwrap();
        body()
    });
    let thread_id = receiver.recv().unwrap();
    wait_until_asleep(thread_id);
    (handle, thread_id)
}

/// Checks that `destroy` succeeds, but not before `acknowledge` has been called.
fn waits_for(destroy: impl FnOnce() -> c_int + Send + 'static, acknowledge: impl FnOnce()) {
    static IS_ACKNOWLEDGED: AtomicBool = AtomicBool::new(false);
    let (destroyer, _) = spawn_sleeper(|| (destroy(), IS_ACKNOWLEDGED.load(SeqCst)));
    IS_ACKNOWLEDGED.store(true, SeqCst);
    acknowledge();
    assert_eq!(destroyer.join().unwrap(), (0, true));
}

static SIGNALS: AtomicU32 = AtomicU32::new(0);

/// Sends a thread of this process a signal whose handler has these flags, and waits for the handler.
fn interrupt(thread_id: libc::pid_t, flags: c_int) {
    extern "C" fn count(_: c_int) {
        SIGNALS.fetch_add(1, SeqCst);
    }
    let before = SIGNALS.load(SeqCst);
    // SAFETY: a zeroed action is valid, and the handler touches only an atomic.
    unsafe {
        let sa_sigaction = count as *const () as usize;
        let action = libc::sigaction { sa_sigaction, sa_flags: flags, ..mem::zeroed() };
        assert_eq!(libc::sigaction(libc::SIGUSR1, &action, null_mut()), 0);
        libc::syscall(libc::SYS_tgkill, libc::getpid(), thread_id, libc::SIGUSR1);
    }
    while SIGNALS.load(SeqCst) == before {
        thread::yield_now();
    }
}

type ThreadMain = unsafe extern "C-unwind" fn(*mut c_void) -> *mut c_void;
static SLEEPER: AtomicI32 = AtomicI32::new(0);

/// Starts a C thread, runs `meanwhile`, and checks that the thread ends by being cancelled. `main`
/// must be safe to call with `argument`.
unsafe fn run_until_cancelled(
    main: ThreadMain,
    argument: *mut c_void,
    meanwhile: impl FnOnce(libc::pthread_t),
) {
    unsafe extern "C" {
        // The libc crate's declaration takes a function that may not unwind.
        fn pthread_create(
            thread: *mut libc::pthread_t,
            attr: *const c_void,
            main: ThreadMain,
            argument: *mut c_void,
        ) -> c_int;
    }
    let (mut handle, mut result) = (0, null_mut());
    // SAFETY: the caller's promise, and the thread is joined before anything goes.
    unsafe {
        assert_eq!(pthread_create(&mut handle, ptr::null(), main, argument), 0);
        meanwhile(handle);
        assert_eq!(libc::pthread_join(handle, &mut result), 0);
    }
    assert_eq!(result as isize, -1, "that is not PTHREAD_CANCELED");
}

/// Like [`run_until_cancelled`], and cancels the thread once it sleeps.
unsafe fn cancel(main: ThreadMain, argument: *mut c_void) {
    SLEEPER.store(0, SeqCst);
    // SAFETY: the caller's promise, and the thread has not been joined when it is cancelled.
    unsafe {
        run_until_cancelled(main, argument, |handle| {
            while SLEEPER.load(SeqCst) == 0 {
                thread::yield_now();
            }
            wait_until_asleep(SLEEPER.load(SeqCst));
            assert_eq!(libc::pthread_cancel(handle), 0);
        });
    }
}

unsafe extern "C-unwind" fn sleep_on_channel(channel: *mut c_void) -> *mut c_void {
    // SAFETY: the call looks the channel up.
    unsafe {
        SLEEPER.store(libc::gettid(), SeqCst);
        ibv_get_cq_event(channel.cast(), &mut null_mut(), &mut null_mut());
    }
    null_mut()
}

unsafe extern "C-unwind" fn sleep_on_context(context: *mut c_void) -> *mut c_void {
    // SAFETY: the call looks the context up.
    unsafe {
        SLEEPER.store(libc::gettid(), SeqCst);
        while ibv_get_async_event(context.cast(), &mut ibv_async_event::default()) == 0 {}
    }
    null_mut()
}

static HAS_DESTROYED: AtomicBool = AtomicBool::new(false);

/// Destroys a channel, which closes descriptors, while the thread's cancellation is pending.
unsafe extern "C-unwind" fn destroy_while_cancelled(channel: *mut c_void) -> *mut c_void {
    unsafe extern "C-unwind" {
        safe fn pthread_testcancel();
    }
    // SAFETY: the call looks the channel up, and nothing here needs dropping.
    unsafe {
        libc::pthread_cancel(libc::pthread_self());
        HAS_DESTROYED.store(ibv_destroy_comp_channel(channel.cast()) == 0, SeqCst);
    }
    pthread_testcancel();
    null_mut()
}

on_cards! {
    /// Four threads share one queue pair and its CQ, while two more come and go on that CQ.
    unsafe fn every_request_of_many_threads_completes_once() {
        const EACH: usize = 500;
        let rig = &Rig::new();
        let qp = rig.looped_qp().expose_provenance();
        let counts = &Vec::from_iter((0..4 * EACH).map(|_| AtomicU32::new(0)));
        let (total, stray) = (&AtomicU32::new(0), u64::MAX);
        let poll = move || match rig.poll() {
            Some(wc) if wc.wr_id != stray => {
                assert_eq!(wc.status, IBV_WC_SUCCESS);
                counts[wc.wr_id as usize].fetch_add(1, SeqCst);
                total.fetch_add(1, SeqCst);
            }
            _ => thread::yield_now(),
        };
        thread::scope(|scope| {
            for first in (0..4 * EACH).step_by(EACH) {
                scope.spawn(move || {
                    let qp = ptr::with_exposed_provenance_mut(qp);
                    for id in first..first + EACH {
                        while let error @ 1.. = rig.post(qp, id as u64, IBV_WR_RDMA_WRITE, rig.at(8)) {
                            assert_eq!(error, libc::ENOMEM);
                            poll();
                        }
                    }
                    while total.load(SeqCst) < 4 * EACH as u32 {
                        poll();
                    }
                });
            }
            for _ in 0..2 {
                scope.spawn(move || {
                    for round in 0..20 {
                        let (qp, mr) = (rig.looped_qp(), made(ibv_reg_mr(rig.pd, rig.memory.cast(), 8, 0)));
                        assert_eq!(Rig { mr, ..*rig }.post(qp, stray, IBV_WR_RDMA_WRITE, rig.at(16)), 0);
                        assert_eq!(ibv_resize_cq(rig.cq, 200 << (round % 3)), 0);
                        assert_eq!((ibv_destroy_qp(qp), ibv_dereg_mr(mr)), (0, 0));
                    }
                });
            }
        });
        assert!(counts.iter().all(|count| count.load(SeqCst) == 1));
        assert!(rig.poll().is_none());
    }

    unsafe fn destroying_a_cq_waits_for_its_events_to_be_acknowledged() {
        let rig = Rig::new();
        rig.raise_cq_event();
        assert_eq!(cq_event(&rig), Ok(()));
        waits_for(move || ibv_destroy_cq({ rig }.cq), || ibv_ack_cq_events(rig.cq, 1));
    }

    unsafe fn destroying_a_queue_pair_waits_for_its_events_to_be_acknowledged() {
        let rig = Rig::new();
        let (qp_state, mask) = (IBV_QPS_SQD, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY);
        let mut attr = ibv_qp_attr { qp_state, en_sqd_async_notify: 1, ..Default::default() };
        let qp = rig.looped_qp();
        assert_eq!(ibv_modify_qp(qp, &mut attr, mask.cast_signed()), 0);
        let mut event = next_event(rig.context);
        assert_eq!((event.event_type, event.element.qp), (IBV_EVENT_SQ_DRAINED, qp));
        let qp = qp.expose_provenance();
        let destroy = move || ibv_destroy_qp(ptr::with_exposed_provenance_mut(qp));
        waits_for(destroy, || ibv_ack_async_event(&mut event));
    }

    /// An event's handler may query the queue pair while another thread destroys it.
    unsafe fn a_call_that_is_under_way_does_not_make_an_object_busy() {
        let rig = Rig::new();
        let (qp, queries) = (rig.looped_qp(), &AtomicU32::new(0));
        let address = qp.expose_provenance();
        thread::scope(|scope| {
            scope.spawn(move || {
                let qp = ptr::with_exposed_provenance_mut(address);
                while ibv_query_qp(qp, &mut Default::default(), 0, &mut Default::default()) == 0 {
                    queries.fetch_add(1, SeqCst);
                }
                assert_eq!(errno(), libc::ENOENT);
            });
            while queries.load(SeqCst) == 0 {
                thread::yield_now();
            }
            assert_eq!(ibv_destroy_qp(qp), 0);
        });
        assert_eq!(ibv_destroy_cq(rig.cq), 0);
    }

    unsafe fn a_signal_ends_a_wait_unless_its_handler_asks_for_a_restart() {
        let rig = Rig::new();
        let (waiter, thread_id) = spawn_sleeper(move || cq_event(&rig));
        interrupt(thread_id, 0);
        assert_eq!(waiter.join().unwrap(), Err(libc::EINTR));

        let (waiter, thread_id) = spawn_sleeper(move || cq_event(&rig));
        interrupt(thread_id, libc::SA_RESTART);
        rig.raise_cq_event();
        assert_eq!(waiter.join().unwrap(), Ok(()));
    }

    unsafe fn a_thread_goes_on_waiting_when_its_channel_is_destroyed() {
        let rig = Rig::new();
        let (waiter, thread_id) = spawn_sleeper(move || cq_event(&rig));
        assert_eq!((ibv_destroy_cq(rig.cq), ibv_destroy_comp_channel(rig.channel)), (0, 0));
        wait_until_asleep(thread_id);
        assert!(!waiter.is_finished());
        interrupt(thread_id, 0);
        assert_eq!(waiter.join().unwrap(), Err(libc::EINTR));
    }

    unsafe fn a_waiting_thread_can_be_cancelled() {
        let rig = Rig::new();
        cancel(sleep_on_channel, rig.channel.cast());
        cancel(sleep_on_context, rig.context.cast());
        rig.raise_cq_event();
        assert_eq!(cq_event(&rig), Ok(()));
        ibv_ack_cq_events(rig.cq, 1);
        assert_eq!((ibv_destroy_cq(rig.cq), ibv_destroy_comp_channel(rig.channel)), (0, 0));
    }

    unsafe fn a_cancellation_waits_for_the_end_of_a_call() {
        let channel = made(ibv_create_comp_channel(open()));
        run_until_cancelled(destroy_while_cancelled, channel.cast(), |_| {});
        assert!(HAS_DESTROYED.load(SeqCst));
    }

    /// A program that blocks a signal in its own threads expects to collect it with `sigwait`.
    unsafe fn the_librarys_threads_take_no_signal() {
        assert_eq!(ibv_close_device(open()), 0);
        let mut ours = 0;
        for task in fs::read_dir("/proc/self/task").unwrap() {
            let status = fs::read_to_string(task.unwrap().path().join("status")).unwrap_or_default();
            if status.starts_with("Name:\tmthca") {
                let mask = status.lines().find_map(|line| line.strip_prefix("SigBlk:\t")).unwrap();
                let mask = u64::from_str_radix(mask, 16).unwrap();
                for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGALRM, libc::SIGUSR1] {
                    assert_eq!(mask >> (signal - 1) & 1, 1, "signal {signal} in {status}");
                }
                ours += 1;
            }
        }
        assert!(ours > 0);
    }
}

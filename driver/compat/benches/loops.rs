//! The CPU cost of whole messages through the C ABI.
//!
//! The timed code, the clock and the card's part are the C that libmthca is measured with, which
//! `loops.c` includes. This program compiles and loads that, and gives it queues on a simulated card
//! whose doorbells go into plain memory. It needs `cc` and libibverbs-dev.
//!
//!     loops [--passes N]   prints generation, case and median ns per message, with tabs

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::process::{self, Command};
use std::{env, mem, ptr};

use mthca::sim::{Card, Model};
use mthca_abi::card::cq::Cqe;
use mthca_abi::card::wqe::MIN_STRIDE;
use mthca_compat::abi::*;
use mthca_compat::context::open_for_benchmark;
use mthca_compat::cq::{ibv_create_cq, ibv_destroy_cq};
use mthca_compat::memory::ibv_alloc_pd;
use mthca_compat::qp::{ibv_create_qp, ibv_destroy_qp, ibv_modify_qp};
use mthca_test_support::played::{CQ_CAPACITY, CQ_ENTRIES, PlayedCard, RC_INLINE_OVERHEAD};

/// `struct description` of `loops.c`.
#[repr(C)]
struct Description {
    name: *const c_char,
    depth: u32,
    inline_len: u32,
    rounds: u32,
    /// The messages in one round.
    messages: u32,
}

/// `struct queues` of `loops.c`.
#[repr(C)]
struct Queues {
    qp: *mut ibv_qp,
    cqes: *const u8,
    cq_slots: u32,
    receive_stride: u32,
    send_stride: u32,
}

type DescribeLoop = extern "C" fn(u32) -> Description;
type RunLoop = unsafe extern "C" fn(u32, &Queues, *mut f64);

/// A simulated card, which the library has opened.
struct Bench {
    model: Model,
    card: Card,
    pd: *mut ibv_pd,
}

fn main() {
    // `cargo bench` adds the argument `--bench`.
    let arguments: Vec<String> = env::args().skip(1).filter(|word| word != "--bench").collect();
    let passes: u32 = match &arguments[..] {
        [] => 200,
        [flag, count]
            if flag == "--passes"
                && let Ok(passes @ 1..) = count.parse() =>
        {
            passes
        }
        _ => {
            eprintln!("usage: loops [--passes N]");
            process::exit(2);
        }
    };
    let (describe, run) = load_loops();
    let loops: Vec<_> = (0..)
        .map(|index| (index, describe(index)))
        .take_while(|(_, one)| !one.name.is_null())
        .collect();
    let benches = [Model::Tavor, Model::Sinai].map(Bench::new);
    let mut rows: Vec<_> = benches
        .iter()
        .flat_map(|bench| loops.iter().map(move |one| (bench, one, Vec::new())))
        .collect();
    // Each pass runs every case, so that all see the same drift in the machine's speed.
    for _ in 0..passes {
        for (bench, (index, description), samples) in &mut rows {
            let (queues, mut times) =
                (bench.queues(description), vec![0.0; description.rounds as usize]);
            // SAFETY: the queues are fresh and as described, and there is room for each round's
            // time. Nothing uses the queues afterwards.
            unsafe {
                run(*index, &queues, times.as_mut_ptr());
                let cq = (*queues.qp).send_cq;
                assert_eq!((ibv_destroy_qp(queues.qp), ibv_destroy_cq(cq)), (0, 0));
            }
            samples.extend(times);
        }
    }
    for (bench, (_, description), mut samples) in rows {
        samples.sort_by(f64::total_cmp);
        let median = samples[samples.len() / 2] / f64::from(description.messages);
        // SAFETY: the name is a string constant of an object that is never unloaded.
        let name = unsafe { CStr::from_ptr(description.name) }.to_string_lossy();
        println!("{}\t{name}\t{median:.2}", bench.model);
    }
}

/// Compiles `loops.c` with the optimisation that `driver/benches/peer/run` uses, and loads it.
fn load_loops() -> (DescribeLoop, RunLoop) {
    let folder = tempfile::tempdir().unwrap();
    let object = folder.path().join("loops.so");
    // Without the last flag, the compiler would treat `measure_loop` differently than in a program.
    let status = Command::new(env::var_os("CC").unwrap_or("cc".into()))
        .args(["-O2", "-pthread", "-shared", "-fPIC", "-fno-semantic-interposition", "-o"])
        .arg(&object)
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/loops.c"))
        .status();
    assert!(status.is_ok_and(|status| status.success()), "this needs cc and libibverbs-dev");
    let path = CString::new(object.as_os_str().as_bytes()).unwrap();
    // SAFETY: the object has no constructors, and its two functions have these types.
    unsafe {
        let library = libc::dlopen(path.as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null(), "{:?}", CStr::from_ptr(libc::dlerror()));
        let find = |name: &CStr| non_null(libc::dlsym(library, name.as_ptr()));
        (
            mem::transmute::<*mut c_void, DescribeLoop>(find(c"describe_loop")),
            mem::transmute::<*mut c_void, RunLoop>(find(c"run_loop")),
        )
    }
}

#[track_caller]
fn non_null<T>(pointer: *mut T) -> *mut T {
    assert!(!pointer.is_null(), "{}", errno::errno());
    pointer
}

impl Bench {
    fn new(model: Model) -> Self {
        let PlayedCard { device, card, .. } = PlayedCard::new(model);
        let context = open_for_benchmark(device).unwrap();
        // SAFETY: the context is open.
        Self { model, card, pd: non_null(unsafe { ibv_alloc_pd(context) }) }
    }

    /// Makes a CQ and an RC queue pair in RTS, with the sizes that libmthca's have.
    fn queues(&self, &Description { depth, inline_len, .. }: &Description) -> Queues {
        let mut init = ibv_qp_init_attr {
            cap: ibv_qp_cap {
                max_send_wr: depth,
                max_recv_wr: depth,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: inline_len,
            },
            qp_type: IBV_QPT_RC,
            ..Default::default()
        };
        // SAFETY: the domain is alive, and each call gets what the call before it has made.
        let (qp, qpn) = unsafe {
            let (context, capacity) = ((*self.pd).context, CQ_CAPACITY.cast_signed());
            let cq =
                non_null(ibv_create_cq(context, capacity, ptr::null_mut(), ptr::null_mut(), 0));
            (init.send_cq, init.recv_cq) = (cq, cq);
            let qp = non_null(ibv_create_qp(self.pd, &mut init));
            connect(qp);
            (qp, (*qp).qp_num)
        };
        let cqn = self.card.qp_context(qpn).unwrap().cqn_snd.value();
        let lkey = self.card.cq_context(cqn).unwrap().lkey.get();
        let entry = |index: usize| self.card.host_address(lkey, (index * size_of::<Cqe>()) as u64);
        let cqes = entry(0).unwrap();
        // The C code writes the ring through one pointer.
        let is_in_place = |index| entry(index) == Some(cqes.wrapping_add(index * size_of::<Cqe>()));
        assert!((0..CQ_ENTRIES as usize).all(is_in_place));
        Queues {
            qp,
            cqes,
            cq_slots: CQ_ENTRIES,
            receive_stride: MIN_STRIDE as u32,
            send_stride: init.cap.max_inline_data + RC_INLINE_OVERHEAD,
        }
    }
}

/// Takes a new RC queue pair to RTS. No packet is ever sent, so its peer need not exist.
///
/// # Safety
/// `qp` must be alive.
unsafe fn connect(qp: *mut ibv_qp) {
    let init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    let rtr = IBV_QP_AV
        | IBV_QP_PATH_MTU
        | IBV_QP_DEST_QPN
        | IBV_QP_RQ_PSN
        | IBV_QP_MAX_DEST_RD_ATOMIC
        | IBV_QP_MIN_RNR_TIMER;
    let rts = IBV_QP_SQ_PSN
        | IBV_QP_TIMEOUT
        | IBV_QP_RETRY_CNT
        | IBV_QP_RNR_RETRY
        | IBV_QP_MAX_QP_RD_ATOMIC;
    for (qp_state, mask) in [(IBV_QPS_INIT, init), (IBV_QPS_RTR, rtr), (IBV_QPS_RTS, rts)] {
        let mut attr = ibv_qp_attr {
            qp_state,
            port_num: 1,
            path_mtu: IBV_MTU_2048,
            dest_qp_num: 0x405,
            ah_attr: ibv_ah_attr { dlid: 0x12, port_num: 1, ..Default::default() },
            ..Default::default()
        };
        // SAFETY: the caller's promise.
        assert_eq!(unsafe { ibv_modify_qp(qp, &mut attr, (IBV_QP_STATE | mask).cast_signed()) }, 0);
    }
}

//! Lists of sends. The commonest kinds of request have loops of their own, so these tests change the
//! kind, and put a bad request, after runs of each.

use std::ptr::null_mut;

use mthca_compat::abi::*;

use crate::process::on_cards;
use crate::rig::*;

const INLINE: u32 = IBV_SEND_INLINE;
/// The opcodes and flags that have loops of their own.
const COMMON: [(u32, u32); 4] =
    [(IBV_WR_SEND, 0), (IBV_WR_SEND, INLINE), (IBV_WR_RDMA_WRITE, 0), (IBV_WR_RDMA_WRITE, INLINE)];
/// Where the words that arrive begin in the page. Those that are sent begin at 0.
const ARRIVALS: usize = PAGE / 2;

/// Makes a request or its first segment wrong.
type Spoil = fn(&mut ibv_send_wr, &mut ibv_sge);

/// A queue pair that is connected to itself, and a list of requests for it. The request at index `i`
/// has the ID `i`, and moves the page's word `i` to word `i` of the arrivals.
struct List {
    rig: Rig,
    qp: *mut ibv_qp,
    capacity: usize,
    requests: Vec<ibv_send_wr>,
    segments: Vec<[ibv_sge; 2]>,
}

/// Every method needs the rig to be alive.
impl List {
    unsafe fn new(rig: Rig) -> Self {
        let mut init = rc(rig.cq);
        (init.cap.max_send_sge, init.cap.max_inline_data) = (2, 8);
        // SAFETY: the caller's promise.
        unsafe {
            let qp = made(mthca_compat::qp::ibv_create_qp(rig.pd, &mut init));
            connect(qp, (rig.lid, (*qp).qp_num), PATIENT);
            rig.memory.write_bytes(0, PAGE);
            let capacity = init.cap.max_send_wr as usize;
            Self { rig, qp, capacity, requests: Vec::new(), segments: Vec::new() }
        }
    }

    /// Adds a request whose word is in one segment or two, and posts the receive that it needs.
    unsafe fn add(&mut self, (opcode, send_flags): (u32, u32), num_sge: i32) {
        let (rig, index) = (self.rig, self.requests.len());
        // SAFETY: the caller's promise.
        unsafe {
            let sge = |offset: usize, length| ibv_sge {
                addr: rig.word(8 * index + offset) as u64,
                length,
                lkey: (*rig.mr).lkey,
            };
            *rig.word(8 * index) = !(index as u64);
            if matches!(opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM) {
                let mut sink = sge(ARRIVALS, 8);
                let mut receive =
                    ibv_recv_wr { sg_list: &mut sink, num_sge: 1, ..Default::default() };
                assert_eq!(rig.ops.post_recv.unwrap()(self.qp, &mut receive, &mut null_mut()), 0);
            }
            let (remote_addr, rkey) = rig.at((ARRIVALS + 8 * index) as u64);
            self.segments.push([sge(0, 8 / num_sge as u32), sge(4, 4)]);
            self.requests.push(ibv_send_wr {
                wr_id: index as u64,
                num_sge,
                opcode,
                send_flags,
                wr: ibv_send_wr_remote { rdma: ibv_send_wr_rdma { remote_addr, rkey } },
                ..Default::default()
            });
        }
    }

    /// Posts the list. A failure is the errno and the index of `bad_wr`.
    unsafe fn post(&mut self) -> Result<(), (i32, u64)> {
        let (mut next, mut bad) = (null_mut(), null_mut());
        for (request, segments) in self.requests.iter_mut().zip(&mut self.segments).rev() {
            (request.next, request.sg_list) = (next, segments.as_mut_ptr());
            next = request;
        }
        // SAFETY: the caller's promise.
        unsafe {
            match self.rig.ops.post_send.unwrap()(self.qp, next, &mut bad) {
                0 => Ok(()),
                errno => Err((errno, (*bad).wr_id)),
            }
        }
    }

    /// Checks that the first `count` requests have been carried out as they say, and no others.
    unsafe fn has_run(&self, count: usize) {
        const LAST: u64 = u64::MAX;
        let (rig, posted) = (self.rig, &self.requests[..count]);
        let is_send = |wr: &&ibv_send_wr| matches!(wr.opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM);
        let signalled = posted.iter().filter(|wr| wr.send_flags & IBV_SEND_SIGNALED != 0);
        let expected: Vec<_> = signalled.map(|wr| wr.wr_id).collect();
        let immediates = posted.iter().filter(is_send).map(|wr| wr.opcode == IBV_WR_SEND_WITH_IMM);
        let (immediates, mut sent, mut received): (Vec<_>, _, _) =
            (immediates.collect(), vec![], vec![]);
        // SAFETY: the caller's promise.
        unsafe {
            while sent.len() < expected.len() || received.len() < immediates.len() {
                let wc = rig.completion();
                assert_eq!(wc.status, IBV_WC_SUCCESS);
                match wc.opcode {
                    IBV_WC_RECV => received.push(wc.wc_flags & IBV_WC_WITH_IMM != 0),
                    _ => sent.push(wc.wr_id),
                }
            }
            assert_eq!((sent, received), (expected, immediates));
            // Requests end in order, so any that was wrongly posted has run before this one ends.
            assert_eq!(rig.post(self.qp, LAST, IBV_WR_RDMA_WRITE, rig.at(0)), 0);
            assert_eq!(rig.completion().wr_id, LAST);
            for index in 0..self.requests.len() {
                let expected = if index < count { !(index as u64) } else { 0 };
                assert_eq!(*rig.word(ARRIVALS + 8 * index), expected, "request {index}");
            }
        }
    }
}

on_cards! {
    unsafe fn each_request_of_a_mixed_list_keeps_its_kind() {
        let rig = Rig::new();
        for run in COMMON {
            let (opcode, flags) = run;
            let mut list = List::new(rig);
            let variants = [IBV_SEND_SIGNALED, IBV_SEND_FENCE, IBV_SEND_SOLICITED].map(|flag| (opcode, flags | flag));
            let others = COMMON.into_iter().chain(variants).chain([(IBV_WR_SEND_WITH_IMM, flags)]);
            for (kind, segments) in others.map(|kind| (kind, 1)).chain([(run, 2)]) {
                (0..3).for_each(|_| list.add(run, 1));
                list.add(kind, segments);
            }
            // A wrong lkey fails any inline request that is not posted as inline.
            let requests = list.requests.iter().zip(&mut list.segments);
            requests.filter(|(wr, _)| wr.send_flags & INLINE != 0).for_each(|(_, sge)| sge[0].lkey = !0);
            assert_eq!(list.post(), Ok(()));
            list.has_run(list.requests.len());
        }
    }

    unsafe fn a_list_stops_at_its_bad_request() {
        let rig = Rig::new();
        let faults: [(Spoil, _); 4] = [
            (|wr, _| wr.opcode = 99, libc::EINVAL),
            (|wr, _| wr.opcode = IBV_WR_LOCAL_INV, libc::EOPNOTSUPP),
            (|wr, _| wr.num_sge = -1, libc::EINVAL),
            (|wr, sge| (wr.send_flags, sge.length) = (INLINE, 1024), libc::EINVAL),
        ];
        for run in COMMON {
            for (spoil, errno) in faults {
                for bad in [0, 1, 4] {
                    let mut list = List::new(rig);
                    (0..6).for_each(|_| list.add(run, 1));
                    spoil(&mut list.requests[bad], &mut list.segments[bad][0]);
                    assert_eq!(list.post(), Err((errno, bad as u64)));
                    list.has_run(bad);
                }
            }
        }
    }

    unsafe fn a_list_stops_where_the_queue_is_full() {
        let mut list = List::new(Rig::new());
        let capacity = list.capacity;
        (0..capacity + 2).for_each(|_| list.add((IBV_WR_RDMA_WRITE, IBV_SEND_SIGNALED), 1));
        assert_eq!(list.post(), Err((libc::ENOMEM, capacity as u64)));
        list.has_run(capacity);
    }
}

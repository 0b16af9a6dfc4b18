//! What the Linux guest of `sim/lab` cannot exercise: memory windows, memory that has been unmapped,
//! and packet loss under atomics, UC and path migration.

use mthca_abi::card::Number;
use mthca_abi::card::command::{Opcode, Status};
use mthca_abi::card::cq::Syndrome;
use mthca_abi::card::eq::EventType;
use mthca_abi::card::memory::{MptEntry, hw_index_to_key};
use mthca_abi::card::qp::{OptParamMask, PmState, QpContext, QpParam, QpState, ServiceType};
use mthca_abi::card::wqe::{AtomicSegment, BindAccess, BindSegment, WqeOpcode};
use mthca_sim::{Fabric, Fate, Model};
use mthca_sim_test_support::host::*;
use mthca_sim_test_support::queues::*;
use zerocopy::transmute;

const SPARE_REGION: u32 = 17;
const WINDOW: u32 = 18;

fn reconnect(nodes: [&Node; 2], change: impl Fn(&mut QpContext)) {
    for (node, peer) in nodes.into_iter().zip([2, 1]) {
        let mut context = qp_context(QPN, peer);
        change(&mut context);
        node.reset_qp();
        node.connect(&context);
    }
}

fn add_spare_region(node: &Node) {
    let mut entry = mpt_entry(SPARE_REGION);
    entry.flags = entry.flags.with_bind_enable(true).with_atomic(true).with_remote_write(false);
    assert_eq!(node.run_inbox(Opcode::SW2HW_MPT, SPARE_REGION, &entry), Status::Ok);
}

fn with_window() -> Node {
    let node = Node::loopback();
    add_spare_region(&node);
    let window = MptEntry { mem_key: WINDOW.into(), pd: Number::of(PD), ..MptEntry::default() };
    assert_eq!(node.run_inbox(Opcode::SW2HW_MPT, WINDOW, &window), Status::Ok);
    node
}

/// Binds the window to `length` bytes at 1 MiB, and returns its rkey.
fn bind(node: &Node, tag: u32, region: u32, length: u64) -> u32 {
    let key = hw_index_to_key(tag << 24 | WINDOW);
    let segment = BindSegment {
        access: BindAccess::new().with_remote_write(true),
        new_rkey: key.into(),
        lkey: hw_index_to_key(region).into(),
        address: MIB.into(),
        length: length.into(),
        ..BindSegment::default()
    };
    let units: [[u8; 16]; 2] = transmute!(segment);
    node.post_send(WqeOpcode::BindMw, &units);
    key
}

#[test]
fn registered_memory_that_the_process_has_lost_reads_as_zeros_and_swallows_writes() {
    let node = Node::loopback();
    node.withdraw(REGION + MIB, 4096);
    let data = node.fill(DATA, 200);
    // Half of each message lies in the page that has gone.
    for (from, to) in [(DATA, MIB - 100), (MIB - 100, DATA)] {
        node.post_send(
            WqeOpcode::RdmaWrite,
            &[raddr_segment(to, REGION_KEY), data_segment(from, 200)],
        );
        assert!(matches!(node.poll_results()[..], [Ok(_)]));
    }
    assert!(node.holds(DATA, &[&data[..100], &[0; 100]].concat()));
    node.assert_clean();
}

/// The simulator copies such memory in runs of packets, which must not show.
#[test]
fn long_messages_between_regions_at_chosen_addresses_see_each_others_data() {
    const LEN: u32 = 100_001;
    let node = Node::loopback();
    let data = node.fill(DATA, LEN as usize);
    node.post_send(
        WqeOpcode::RdmaWrite,
        &[raddr_segment(MIB + 3, REGION_KEY), data_segment(DATA, LEN)],
    );
    node.post_send(
        WqeOpcode::RdmaRead,
        &[raddr_segment(MIB + 3, REGION_KEY), data_segment(2 * MIB - 77, LEN)],
    );
    assert!(matches!(node.poll_results()[..], [Ok(_), Ok(LEN)]));
    assert!(node.holds(2 * MIB - 77, &[&data[..], &[0; 100]].concat()));
    node.assert_clean();
}

#[test]
fn a_window_opens_only_its_range_and_only_under_its_latest_key() {
    for (stale, len, allowed) in [(false, 100, true), (false, 101, false), (true, 100, false)] {
        let node = with_window();
        let data = node.fill(DATA, 100);
        let [old, new] = [1, 2].map(|tag| bind(&node, tag, SPARE_REGION, 100));
        node.post_send(
            WqeOpcode::RdmaWrite,
            &[raddr_segment(MIB, if stale { old } else { new }), data_segment(DATA, len)],
        );
        // The queue pair is connected to itself, and fails as the responder before the requester
        // hears of it.
        assert_eq!(node.poll_eq(), Vec::from_iter((!allowed).then_some(EventType::WqAccessError)));
        assert_eq!(node.holds(MIB, &data), allowed);
        node.assert_clean();
    }
}

#[test]
fn a_region_cannot_go_while_a_window_is_bound_to_it() {
    let node = with_window();
    bind(&node, 1, SPARE_REGION, 100);
    node.wait();
    assert_eq!(node.run(Opcode::HW2SW_MPT, 0, SPARE_REGION), Status::RegionHasWindows);
    bind(&node, 2, SPARE_REGION, 0);
    node.wait();
    assert_eq!(node.run(Opcode::HW2SW_MPT, 0, SPARE_REGION), Status::Ok);

    bind(&node, 3, REGION_INDEX, 100);
    assert_eq!(node.poll_results(), [Ok(0), Ok(0), Err(Syndrome::MwBind)], "it is not bindable");
    node.assert_clean();
}

#[test]
fn an_atomic_whose_answer_is_lost_is_not_executed_again() {
    let [a, b] = Node::stepped_pair(0);
    add_spare_region(&b);
    reconnect([&a, &b], |context| {
        context.requester.set_sae(true);
        context.responder.set_rae(true);
    });
    let mut loss = fastrand::Rng::with_seed(1);
    a.fabric.intercept_packets(move |packet| Fate::lose_if(packet[8] == 0x12 && loss.u8(..3) == 0));
    let add = transmute!(AtomicSegment { swap_add: 5.into(), compare: 0.into() });
    for slot in 0..12 {
        let target = raddr_segment(DATA, hw_index_to_key(SPARE_REGION));
        a.post_send(WqeOpcode::AtomicFa, &[target, add, data_segment(DATA + slot * 8, 8)]);
    }
    assert_eq!(a.poll_results(), [Ok(8); 12]);
    assert_eq!(a.get::<[u64; 12]>(REGION + DATA), std::array::from_fn(|slot| slot as u64 * 5));
    assert_eq!(b.get::<u64>(REGION + DATA), 60);
}

#[test]
fn a_uc_message_with_a_gap_is_lost_and_its_receive_is_used_again() {
    let [a, b] = Node::stepped_pair(0);
    reconnect([&a, &b], |context| context.flags.set_service_type(ServiceType::Uc));
    let mut seen = 0;
    a.fabric.intercept_packets(move |_| {
        seen += 1;
        Fate::lose_if(seen == 2)
    });
    let data = a.fill(MIB, 3000);
    b.post_receive(DATA, 6000);
    a.post_send(WqeOpcode::Send, &[data_segment(DATA, 5000)]);
    a.post_send(WqeOpcode::Send, &[data_segment(MIB, 3000)]);
    assert_eq!((a.poll_results(), b.poll_results()), (vec![Ok(5000), Ok(3000)], vec![Ok(3000)]));
    assert!(b.holds(DATA, &data));
}

#[test]
fn a_uc_send_error_stops_only_the_send_queue_until_it_is_recovered() {
    let [a, b] = Node::stepped_pair(0);
    reconnect([&a, &b], |context| context.flags.set_service_type(ServiceType::Uc));
    a.post_receive(DATA, 1);
    a.post_send(WqeOpcode::Send, &[data_segment(REGION_SIZE, 1)]);
    a.post_send(WqeOpcode::Send, &[]);
    assert_eq!(a.poll_results(), [Err(Syndrome::LocalProtection), Err(Syndrome::WrFlush)]);
    assert_eq!(a.card.qp_context(QPN).unwrap().flags.state(), QpState::Sqe);

    assert_eq!(a.transition(Opcode::SQERR2RTS_QP, &qp_context(QPN, 2)), Status::Ok);
    b.post_receive(DATA, 9);
    a.post_send(WqeOpcode::Send, &[data_segment(DATA, 9)]);
    assert_eq!((a.poll_results(), b.poll_results()), (vec![Ok(9)], vec![Ok(9)]));
    a.assert_clean();
}

#[test]
fn an_armed_connection_migrates_when_its_retries_run_out() {
    let [a, b] = Node::stepped_pair(0);
    for (node, peer) in [(&a, 2), (&b, 1)] {
        let mut context = qp_context(QPN, peer);
        context.alt_path = context.pri_path;
        context.alt_path.sl_tclass_flow.set_sl(5);
        context.flags.set_pm_state(PmState::Rearm);
        let optional = (OptParamMask::ALT_ADDR_PATH | OptParamMask::PM_STATE).bits().into();
        node.run_inbox(
            Opcode::RTS2RTS_QP,
            QPN,
            &QpParam { opt_param_mask: optional, context, ..Default::default() },
        );
    }
    a.post_send(WqeOpcode::RdmaWrite, &[raddr_segment(DATA, REGION_KEY)]);
    a.wait();
    a.fabric.intercept_packets(|packet| Fate::lose_if(packet[1] >> 4 != 5));
    a.post_send(WqeOpcode::RdmaWrite, &[raddr_segment(DATA, REGION_KEY)]);
    assert_eq!(a.poll_results(), [Ok(0); 2]);
    assert_eq!([a.poll_eq(), b.poll_eq()], [[EventType::PathMigrated]; 2]);
    a.assert_clean();
}

#[test]
fn old_firmware_misreports_a_failed_receive_in_the_last_slot() {
    let fabric =
        Fabric::builder().card(Model::Sinai).firmware(1, 0, 800).stepped().build().unwrap();
    let node = Node::new(BareHost::attach(&fabric, 0));
    node.connect(&qp_context(QPN, 1));
    (0..DEPTH).for_each(|_| node.post_receive(DATA, 1));
    node.run(Opcode::TO_ERR_QP, 0, QPN);
    let named: Vec<_> = node.poll_cq().iter().map(|cqe| cqe.wqe_addr.get()).collect();
    assert_eq!(named[DEPTH as usize - 2..], [RC_RINGS + (DEPTH - 2) * 64, RC_RINGS - 1]);
}

#[test]
fn an_unbind_needs_a_valid_region_key_too() {
    let node = with_window();
    bind(&node, 1, 99, 0);
    assert_eq!(node.poll_results(), [Err(Syndrome::MwBind)]);
}

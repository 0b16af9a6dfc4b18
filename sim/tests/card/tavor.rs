//! Where Tavor differs: card memory, doorbells, chained errors and its own rules.

use fastrand::Rng;
use mthca_abi::card::command::{Opcode, Status};
use mthca_abi::card::cq::{Cqe, Syndrome};
use mthca_abi::card::doorbell::{self, SendQueue};
use mthca_abi::card::eq::{EqContext, EventType};
use mthca_abi::card::init::{InitHca, TableBase};
use mthca_abi::card::memory::MptEntry;
use mthca_abi::card::qp::{QpContext, QpParameters};
use mthca_abi::card::query::CardMemory;
use mthca_abi::card::tavor::*;
use mthca_abi::card::wqe::{Control, Link, LinkNext, LinkSize, WqeOpcode};
use mthca_abi::card::{Number, OWNED_BY_CARD};
use mthca_sim::{Fabric, Model, Rule};
use zerocopy::IntoBytes;
use zerocopy::big_endian::U64;

use crate::host::*;
use crate::queues::*;

/// Tavor's keys are not rotated.
const OWN_KEY: u32 = REGION_INDEX;

fn card_profile(start: u64) -> InitHca {
    let mut init = InitHca { sinai_keys: 0.into(), log_uars: 0, ..profile() };
    for table in [&mut init.qps, &mut init.cqs, &mut init.srqs, &mut init.eqs] {
        *table = TableBase::new(start + table.address(), table.log_entries());
    }
    let InitHca { extended_qps, mpts, multicast, uar_scratch, mtts, reads, .. } = &mut init;
    for base in [extended_qps, mpts, multicast, uar_scratch, mtts, reads] {
        *base += start;
    }
    init
}

/// An open card with an EQ, a CQ and a queue pair connected to itself, and where its memory is.
fn open() -> (Node, u64) {
    let fabric = Fabric::builder().card(Model::Tavor).stepped().build().unwrap();
    let node = Node::around(Host::attach(&fabric, 0));
    node.enable();
    node.run(Opcode::SYS_EN, 0, 0);
    node.run(Opcode::QUERY_DDR, 0, 0);
    let start = node.get::<CardMemory>(OUTBOX).start.get();
    node.give(Opcode::INIT_HCA, 0, &card_profile(start));
    let mtts = start + MTTS + 1024;
    node.give(Opcode::WRITE_MTT, 2, &[mtts, 0, REGION | 1, (REGION + 2 * MIB) | 1].map(U64::new));
    let entry = MptEntry { mtt_address: mtts.into(), ..region(REGION_INDEX) };
    node.give(Opcode::SW2HW_MPT, REGION_INDEX, &entry);

    let mut eq = EqContext { key: OWN_KEY.into(), tavor_pd: Number::of(PD), ..eq_context() };
    eq.flags.set_state(1);
    eq.size.set_uar(UAR);
    node.give(Opcode::SW2HW_EQ, EQ, &eq);
    let mut cq = cq_context(CQ);
    cq.key.set(OWN_KEY);
    node.give(Opcode::SW2HW_CQ, CQ, &cq);

    let read_entries = ((start + READS) as u32).into();
    let context = QpContext { wqe_key: OWN_KEY.into(), read_entries, ..qp_context(QP, 0) };
    for opcode in [Opcode::RST2INIT_QP, Opcode::INIT2RTR_QP, Opcode::RTR2RTS_QP] {
        node.give(opcode, QP, &QpParameters { context, ..Default::default() });
    }
    node.assert_clean();
    (node, start)
}

/// Writes WQEs of no data to those slots, and rings once.
fn post(node: &Node, opcode: WqeOpcode, slots: std::ops::Range<u32>) {
    let units = if opcode == WqeOpcode::Send { 1 } else { 2 };
    let at = |slot: u32| REGION + u64::from(Node::send_address(QP, slot));
    for slot in slots.clone() {
        node.put(at(slot), &Link::default());
        node.put(at(slot) + 8, &Control { flags: SIGNALED, ..Control::default() });
        let size = LinkSize::new().with_units(units).with_doorbell(slot == slots.start);
        let next = LinkNext::to(Node::send_address(QP, slot), opcode);
        node.put(at(slot.wrapping_sub(1)), &Link { next, size });
    }
    let first = FirstSend::at(Node::send_address(QP, slots.start), opcode, false);
    let queue = SendQueue::new().with_units(units).with_qp(QP);
    node.doorbell(doorbell::SEND, SendDoorbell { first, queue }.as_bytes());
}

fn ring_cq(node: &Node, command: CqCommand, parameter: u32) {
    let request = CqRequest::new().with_cq(CQ).with_command(command);
    node.doorbell(doorbell::CQ, CqDoorbell { request, parameter: parameter.into() }.as_bytes());
}

fn ring_eq(node: &Node, command: EqCommand, parameter: u32) {
    let request = EqRequest::new().with_eq(EQ as u8).with_command(command);
    let bytes = EqDoorbell { request, parameter: parameter.into() };
    node.doorbell(doorbell::TAVOR_EQ, bytes.as_bytes());
}

fn completion_events(node: &Node) -> usize {
    node.wait();
    let entry = |slot: u64| node.get::<[u8; 32]>(REGION + EQ_RING + slot * 32);
    let written = (0..).map(entry).take_while(|entry| entry[31] != OWNED_BY_CARD);
    written.filter(|entry| entry[1] == EventType::Completion.0).count()
}

fn rules(node: &Node) -> Vec<Rule> {
    node.fabric.violations().iter().map(|violation| violation.rule()).collect()
}

#[test]
fn one_error_completion_stands_for_every_batch() {
    let (node, _) = open();
    for slots in [0..3, 3..4, 4..9] {
        post(&node, WqeOpcode::Send, slots);
    }
    let [cqe]: [Cqe; 1] = node.completions().try_into().unwrap();
    assert_eq!(
        (cqe.error().syndrome, cqe.error().doorbell_count.get()),
        (Syndrome::RnrRetryExceeded, 2)
    );
    assert_eq!(cqe.wqe, Node::send_address(QP, 0) | 1);
    node.assert_clean();
}

#[test]
fn a_cq_is_silent_until_disarmed_and_then_owes_what_it_has_not_announced() {
    let (node, _) = open();
    for slot in 0..2 {
        ring_cq(&node, CqCommand::ArmAny, ARM_WITHOUT_INDEX);
        post(&node, WqeOpcode::Write, slot..slot + 1);
        assert_eq!(completion_events(&node), 1);
    }
    ring_eq(&node, EqCommand::DisarmCq, CQ);
    ring_cq(&node, CqCommand::ArmAny, ARM_WITHOUT_INDEX);
    assert_eq!(completion_events(&node), 2);
    node.assert_clean();

    ring_eq(&node, EqCommand::SetConsumer, 2);
    ring_eq(&node, EqCommand::Arm, 0);
    assert_eq!(rules(&node), [Rule::CqNotDisarmed]);
}

#[test]
fn the_consumer_doorbell_counts_one_less() {
    let (node, _) = open();
    post(&node, WqeOpcode::Write, 0..3);
    node.wait();
    ring_cq(&node, CqCommand::Consume, 3);
    ring_cq(&node, CqCommand::Consume, 2);
    assert_eq!(rules(&node), [Rule::ConsumerIndex]);
    assert_eq!(node.card.cq_context(CQ).unwrap().consumer_index, 3);
}

#[test]
fn a_receive_needs_bit_0() {
    let (node, _) = open();
    let size = LinkSize::new().with_doorbell(true);
    node.put(REGION + u64::from(RC_RINGS), &Link { size, ..Link::default() });
    let queue = ReceiveQueue::new().with_count(1).with_number(QP);
    let bytes = ReceiveDoorbell { first: FirstReceive::at(RC_RINGS, 1), queue };
    node.doorbell(doorbell::TAVOR_RECEIVE, bytes.as_bytes());
    assert_eq!(rules(&node), [Rule::WqeLink]);
}

#[test]
fn card_memory_shows_in_bar_4_and_must_not_be_mapped_over() {
    let (node, start) = open();
    let mut mtt = [0; 8];
    node.function.bar_read(4, MTTS + 1024, &mut mtt);
    assert_eq!(u64::from_be_bytes(mtt), REGION | 1);
    node.map(start + MIB, 4096).unwrap();
    assert_eq!(rules(&node), [Rule::MappedOverCardMemory]);
}

#[test]
fn noise_in_doorbells_and_chains_does_no_harm() {
    for seed in 0..100 {
        let (rng, (node, _)) = (&mut Rng::with_seed(seed), open());
        for _ in 0..100 {
            let address = RC_RINGS + rng.u32(..32) * 64;
            let link =
                [RC_RINGS + rng.u32(..32) * 64 + rng.u32(..32), rng.u32(..256), rng.u32(..16)];
            node.put(REGION + u64::from(address), &link.map(u32::to_be_bytes));
            let first = [address + rng.u32(..64), rng.u32(..6) << 24 | CQ, rng.u32(..6) << 24 | EQ];
            let second = [QP << 8 | rng.u32(..256), rng.u32(..40), rng.u32(..)];
            let words = [first[rng.usize(..3)], second[rng.usize(..3)]].map(u32::to_be_bytes);
            node.doorbell(rng.usize(2..6) * 8, words.as_flattened());
            node.outcome();
        }
        assert_eq!(node.run(Opcode::QUERY_FW, 0, 0), Status::Ok);
    }
}

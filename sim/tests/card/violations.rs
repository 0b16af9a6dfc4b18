//! Each rule, broken once, by a host that does everything else right. Tavor's are in `tavor`.

use std::time::Duration;

use mthca_abi::card::Number;
use mthca_abi::card::command::{HcrControl, Opcode};
use mthca_abi::card::cq::CqContext;
use mthca_abi::card::doorbell::{ArmCommand, RecordKind, SEND};
use mthca_abi::card::init::{InitHca, InitPort, PageMapping, TableBase};
use mthca_abi::card::memory::MptEntry;
use mthca_abi::card::qp::{QpContext, Service};
use mthca_abi::card::registers::HCR;
use mthca_abi::card::wqe::{Control, WqeOpcode};
use mthca_sim::Rule;

use crate::host::*;
use crate::queues::*;
use crate::ram::{BASE, SIZE};

const EVENT: HcrControl = HcrControl::new().with_event(true);

fn attached() -> Host {
    Host::alone()
}

fn after(step: fn(&Host)) -> Host {
    let host = Host::alone();
    step(&host);
    host
}

fn open() -> Node {
    Node::new(Host::alone())
}

fn rc() -> QpContext {
    qp_context(QP, 1)
}

/// Declares tests that set a host up cleanly, do one thing, and expect that rule and no other.
macro_rules! provoke {
    ($($name:ident: $rule:ident, $host:ident = $setup:expr => $action:expr;)*) => {$(
        #[test]
        fn $name() {
            let $host = $setup;
            $host.assert_clean();
            $action;
            $host.function.sleep(Duration::from_millis(50));
            let violations = $host.fabric.violations();
            let right = violations.iter().all(|violation| violation.rule() == Rule::$rule);
            assert!(right && !violations.is_empty(), "{violations:#?}");
        }
    )*};
}

provoke! {
    register_read_during_reset: AccessDuringReset, h = after(Host::start_reset) =>
        h.read_register(HCR);
    early_config_read: AccessDuringReset, h = after(Host::start_reset) => h.read_config(8);
    chip_window: ChipWindow, h = attached() => h.read_config(0x5c);
    command_not_restored: DecodingOff, h = after(Host::start_reset) => {
        h.function.sleep(Duration::from_secs(2));
        h.read_register(HCR)
    };
    wide_register_write: AccessWidth, h = attached() =>
        h.function.bar_write(0, HCR as u64, &[0; 8]);
    split_doorbell: AccessWidth, n = Node::looped() => n.doorbell(SEND, &[0; 4]);
    unknown_register: UnknownRegister, h = attached() => h.write_register(0x1000, 0);
    no_bus_master: BusMasterOff, h = attached() => h.run(Opcode::QUERY_FW, 0, 0);
    unmapped_mailbox: DmaFault, h = after(Host::enable) => h.run(Opcode::MAP_FA, 0x1000, 1);
    firmware_unmapped: UnmappedWhileOwned, h = after(Host::run_firmware) =>
        h.function.dma_unmap(BASE, SIZE).unwrap();

    second_command: CommandWhileBusy, h = attached() =>
        (0..2).for_each(|_| h.post(Opcode::NOP, HcrControl::new(), 0, 0));
    seventeen_commands: TooManyCommands, n = open() =>
        (0..17).for_each(|_| n.post(Opcode::NOP, EVENT, 0, 0));
    polled_among_events: MixedCommandModes, n = open() => {
        n.post(Opcode::NOP, EVENT, 0, 0);
        n.run(Opcode::NOP, 0, 0)
    };
    event_command_too_soon: NoCommandEventQueue, h = attached() =>
        h.post(Opcode::NOP, EVENT, 0, 0);
    misaligned_mailbox: MailboxAlignment, h = after(Host::enable) =>
        h.run(Opcode::MAP_FA, INBOX + 64, 1);
    limits_before_firmware: CommandOrder, h = after(Host::enable) =>
        h.run(Opcode::QUERY_DEV_LIM, 0, 0);
    port_before_qp0: CommandOrder, n = open() => n.give(Opcode::INIT_IB, 1, &InitPort::default());
    second_port_of_one: BadParameter, n = open() => n.run(Opcode::CLOSE_IB, 0, 2);
    other_generations_command: NotModelled, h = attached() => h.run(Opcode::SYS_EN, 0, 0);

    block_misaligned_on_bus: BlockAlignment, h = after(Host::enable) =>
        h.give(Opcode::MAP_FA, 1, &PageMapping::new(0, FIRMWARE + 0x1000, 1));
    block_misaligned_in_icm: BlockAlignment, h = after(Host::map_icm) =>
        h.give(Opcode::MAP_ICM, 1, &PageMapping::new(2 * MIB + 0x1000, REGION, 1));
    firmware_pages_recycled: MemoryNotZeroed, h = after(Host::run_firmware) => {
        h.run(Opcode::UNMAP_FA, 0, 0);
        h.give(Opcode::MAP_FA, 1, &PageMapping::new(0, FIRMWARE, 11))
    };
    dirty_icm_at_start: MemoryNotZeroed, h = attached() => {
        h.put(ICM + 0x1234, &1u8);
        h.map_icm();
        h.give(Opcode::INIT_HCA, 0, &profile())
    };
    dirty_icm_later: MemoryNotZeroed, n = open() =>
        n.give(Opcode::MAP_ICM, 1, &PageMapping::new(2 * MIB, REGION, 0));
    firmware_without_memory: TooLittleMemory, h = after(Host::enable) =>
        h.run(Opcode::RUN_FW, 0, 0);
    icm_mapped_twice: IcmRange, h = after(Host::map_icm) =>
        h.give(Opcode::MAP_ICM, 1, &PageMapping::new(0, REGION, 0));
    reserved_entries_unmapped: IcmNotMapped, h = after(Host::map_icm) => {
        h.run(Opcode::UNMAP_ICM, 0, 1);
        h.give(Opcode::INIT_HCA, 0, &profile())
    };
    context_unmapped: IcmNotMapped, n = open() => {
        n.run(Opcode::UNMAP_ICM, 1024 * 256, 1);
        n.create(&rc())
    };
    extended_context_unmapped: IcmNotMapped, n = open() => {
        n.run(Opcode::UNMAP_ICM, profile().extended_qps.get() + 1024 * 64, 1);
        n.create(&rc())
    };
    read_entries_unmapped: IcmNotMapped, n = open() => {
        n.run(Opcode::UNMAP_ICM, READS, 1);
        n.create(&rc());
        n.transition(Opcode::INIT2RTR_QP, &rc())
    };
    records_unmapped_in_use: IcmInUse, n = open() => n.run(Opcode::UNMAP_ICM, UAR_CONTEXTS, 2);
    overlapping_tables: TableLayout, h = after(Host::map_icm) =>
        h.give(Opcode::INIT_HCA, 0, &InitHca { cqs: TableBase::new(0, 8), ..profile() });
    relative_mtt_address: TableLayout, n = open() =>
        n.give(Opcode::SW2HW_MPT, 17, &MptEntry { mtt_address: 128.into(), ..region(17) });
    context_overwritten: ContextOverwritten, n = Node::looped() => {
        n.put(ICM + 0x404 * 256 + 100, &0xffu8);
        n.run(Opcode::QUERY_QP, 0, QP)
    };
    reserved_mpt: ReservedResource, n = open() => n.give(Opcode::SW2HW_MPT, 7, &region(7));
    reserved_pd: ReservedResource, n = open() =>
        n.create(&QpContext { pd: Number::of(3), ..rc() });
    reserved_uar: ReservedResource, n = open() =>
        n.create(&QpContext { uar: Number::of(0), ..rc() });
    region_freed_twice: ResourceState, n = open() => n.run(Opcode::HW2SW_MPT, 0, 17);
    cq_freed_under_its_qp: ResourceInUse, n = Node::looped() => n.run(Opcode::HW2SW_CQ, 0, CQ);
    closed_with_queues: ResourceInUse, n = open() => n.run(Opcode::CLOSE_HCA, 0, 0);

    rotated_key_in_mpt: MptFormat, n = open() => n.give(Opcode::SW2HW_MPT, 17, &region(17 << 8));
    bit_23_not_repeated: SinaiKey, n = open() => n.give(Opcode::SW2HW_MPT, 24, &region(24));
    mtt_not_present: MttFormat, n = open() => n.give(
        Opcode::SW2HW_MPT, 17, &MptEntry { mtt_address: (MTTS + 256).into(), ..region(17) });
    ring_in_another_domain: QueueKey, n = open() =>
        n.give(Opcode::SW2HW_CQ, 129, &CqContext { pd: Number::of(5), ..cq_context(129) });

    record_of_another_kind: RecordOwner, n = Node::looped() => {
        let doorbell = n.prepare(WqeOpcode::Send, &[]);
        n.set_record(1, RecordKind::Receive, QP, 1);
        n.ring(doorbell)
    };
    record_groups_swapped: RecordPlacement, n = open() =>
        n.create(&QpContext { send_record: 510.into(), receive_record: 1.into(), ..rc() });
    record_not_zeroed: StaleRecord, n = open() => {
        n.set_record(1, RecordKind::Send, QP, 9);
        n.transition(Opcode::RST2INIT_QP, &rc())
    };
    send_record_late: RecordBehindDoorbell, n = Node::looped() => {
        let doorbell = n.prepare(WqeOpcode::Send, &[]);
        n.set_record(1, RecordKind::Send, QP, 0);
        n.ring(doorbell)
    };
    arm_record_late: RecordBehindDoorbell, n = open() => n.arm_doorbell(ArmCommand::Any, 1);
    doorbell_for_no_qp: DoorbellTarget, n = open() => n.send(WqeOpcode::Send, &[]);
    doorbell_skipped: DoorbellSequence, n = Node::looped() => {
        n.prepare(WqeOpcode::Send, &[]);
        n.send(WqeOpcode::Send, &[])
    };
    fence_only_in_doorbell: DoorbellMismatch, n = Node::looped() => {
        let mut doorbell = n.prepare(WqeOpcode::Send, &[]);
        doorbell.batch.set_fence(true);
        n.ring(doorbell)
    };
    send_in_init: SendBeforeReady, n = open() => {
        n.create(&rc());
        n.send(WqeOpcode::Send, &[])
    };
    too_many_sends: WorkQueueOverflow, n = Node::looped() =>
        (0..=DEPTH).for_each(|_| n.send(WqeOpcode::Send, &[]));
    too_many_receives: WorkQueueOverflow, n = Node::looped() => {
        (0..=DEPTH).for_each(|_| n.receive(DATA, 1));
        n.send(WqeOpcode::Send, &[])
    };
    send_longer_than_stride: WqeLink, n = Node::looped() =>
        n.send(WqeOpcode::Send, &[local(DATA, 1); 4]);
    receive_not_linked: WqeLink, n = Node::looped() => {
        n.receive(DATA, 1);
        n.put(REGION + u64::from(RC_RINGS), &0u32);
        n.send(WqeOpcode::Send, &[])
    };
    send_without_bit_0: WqeFormat, n = Node::looped() =>
        n.ring(n.write_send(QP, (WqeOpcode::Send, false), Control::default(), &[]));
    write_without_target: WqeFormat, n = Node::looped() => n.send(WqeOpcode::Write, &[]);
    no_terminator: UnterminatedScatterList, n = Node::looped() => {
        n.receive(DATA, 1);
        n.put(REGION + u64::from(RC_RINGS) + 32, &0u64);
        n.send(WqeOpcode::Send, &[])
    };
    mad_without_crc_room: MlxFormat, n = open() => {
        n.open_port();
        n.ring(n.write_send(QP0, (WqeOpcode::Send, false), Control::default(), &[local(DATA, 284)]))
    };
    empty_address_vector: AddressVector, n = open() => {
        let mut context = rc();
        context.flags.set_service(Service::Ud);
        context.sizes.set_log_max_message(11);
        n.connect(&context);
        n.send(WqeOpcode::Send, &[[0; 16]; 3])
    };
    group_chained_to_itself: MulticastChain, n = open() =>
        n.give(Opcode::WRITE_MGM, 9, &(9u32 << 6).to_be_bytes());
    mtu_4096: QpContext, n = open() => {
        n.create(&rc());
        n.transition(Opcode::INIT2RTR_QP, &QpContext { sizes: rc().sizes.with_mtu(5), ..rc() })
    };
    state_skipped: QpTransition, n = open() => {
        n.create(&rc());
        n.transition(Opcode::RTR2RTS_QP, &rc())
    };

    cqe_not_handed_over: EntryNotReturned, n = Node::looped() => {
        n.put(REGION + CQ_RING + 31, &0u8);
        n.send(WqeOpcode::Write, &[remote(DATA, KEY)])
    };
    eq_consumer_ahead: ConsumerIndex, n = open() => n.write_register(EQ_CONSUMER, 1);
    first_arm_with_0: ArmSequence, n = open() => n.arm(ArmCommand::Any, 0);
    sequence_advanced_by_arming: ArmSequence, n = open() =>
        (1..=2).for_each(|sequence| n.arm(ArmCommand::Any, sequence));
    events_never_read: EventQueueOverflow, n = open() => for _ in 0..ENTRIES {
        n.post(Opcode::NOP, EVENT, 0, 0);
        n.wait();
    };
}

//! The test host's one EQ, one CQ, QP0 and one RC queue pair.

use std::cell::Cell;
use std::ops::Deref;
use std::time::Duration;

use mthca_abi::card::command::{Opcode, Status};
use mthca_abi::card::cq::{CqContext, CqFlags, Cqe, RingSize, Syndrome};
use mthca_abi::card::doorbell::*;
use mthca_abi::card::eq::{EqContext, EqFlags, Eqe, EventType};
use mthca_abi::card::init::{InitPort, InitPortFlags};
use mthca_abi::card::qp::*;
use mthca_abi::card::wqe::*;
use mthca_abi::card::{Number, OWNED_BY_CARD};
use mthca_abi::wire::mad::{Attribute, Class, Method, PhysicalState, PortInfo, PortState, Smp};
use mthca_sim::{Fabric, FabricBuilder, Model};
use zerocopy::{IntoBytes, transmute};

use crate::host::*;

pub const EQ: u32 = 1;
pub const CQ: u32 = 128;
pub const QP0: u32 = 1024;
/// With a tag above the table's size.
pub const QP: u32 = 0x5a_0404;
pub const UAR: u32 = 1;
pub const ENTRIES: u32 = 32;
pub const DEPTH: u32 = 16;
const STRIDE: u32 = 64;

/// Addresses in the region. A QP's rings are its receives and then its sends.
pub const EQ_RING: u64 = 0;
pub const CQ_RING: u64 = 0x1000;
pub const RC_RINGS: u32 = 0x2000;
pub const QP0_RINGS: u32 = 0x3000;
pub const DATA: u64 = 0x1_0000;

/// Indices of doorbell records. Those of the other group count down from the end.
pub const ARM_RECORD: u32 = 0;
pub const CONSUMER_RECORD: u32 = 511;

pub const EQ_ARM: usize = 0x6_174c;
pub const EQ_CONSUMER: usize = 0x7_2000 + 8 * EQ as usize;

pub fn eq_context() -> EqContext {
    EqContext {
        flags: EqFlags::new().with_state(9).with_owner(1).with_translate(true),
        start: EQ_RING.into(),
        size: RingSize::new().with_log_entries(ENTRIES.ilog2() as u8),
        interrupt: 128,
        mem_free_pd: Number::of(PD),
        key: KEY.into(),
        ..EqContext::default()
    }
}

pub fn cq_context(number: u32) -> CqContext {
    CqContext {
        flags: CqFlags::new().with_translate(true),
        start: CQ_RING.into(),
        size: RingSize::new().with_log_entries(ENTRIES.ilog2() as u8).with_uar(UAR),
        error_eq: EQ.into(),
        completion_eq: EQ.into(),
        pd: Number::of(PD),
        key: KEY.into(),
        number: Number::of(number),
        consumer_record: CONSUMER_RECORD.into(),
        arm_record: ARM_RECORD.into(),
        ..CqContext::default()
    }
}

/// What serves for every transition of [`QP`] or [`QP0`]. Sequence numbers soon wrap.
pub fn qp_context(number: u32, peer_lid: u16) -> QpContext {
    let special = number == QP0;
    let (rings, record) = if special { (QP0_RINGS, 2) } else { (RC_RINGS, 1) };
    let mut context = QpContext {
        uar: Number::of(UAR),
        number: Number::of(number),
        remote_qp: Number::of(QP),
        pd: Number::of(PD),
        wqe_key: KEY.into(),
        requester: Requester::new().with_writes(true).with_reads(true).with_retries(7),
        send_psn: Number::of(0xff_fffa),
        send_cq: Number::of(CQ),
        send_base: (rings + DEPTH * STRIDE).into(),
        send_record: record.into(),
        responder: Responder::new().with_signal_all(true).with_writes(true).with_reads(true),
        receive: ReceiveState::new().with_psn(0xff_fffa).with_rnr_timer(12),
        read_entries: (READS as u32).into(),
        receive_cq: Number::of(CQ),
        receive_base: rings.into(),
        receive_record: (CONSUMER_RECORD - record).into(),
        ..QpContext::default()
    };
    context.flags.set_migration(Migration::Migrated);
    context.flags.set_service(if special { Service::Mlx } else { Service::Rc });
    let sizes = QpSizes::new().with_mtu(4).with_log_max_message(if special { 11 } else { 31 });
    let sizes = sizes.with_send_stride(2).with_log_send_depth(DEPTH.ilog2() as u8);
    context.sizes = sizes.with_receive_stride(2).with_log_receive_depth(DEPTH.ilog2() as u8);
    context.requester.set_log_read_depth(1);
    context.requester.set_log_ack_interval(10);
    context.responder.set_log_read_depth(1);
    context.path.port.set_number(1);
    context.path.destination.set_lid(peer_lid);
    context.path.destination.set_rnr_retries(2);
    context.path.timing.set_ack_timeout(10);
    context
}

pub fn local(address: u64, len: u32) -> [u8; 16] {
    transmute!(DataSegment::new(address, len, KEY))
}

pub fn remote(address: u64, key: u32) -> [u8; 16] {
    transmute!(RemoteSegment { address: address.into(), key: key.into(), ..Default::default() })
}

pub const SIGNALED: ControlFlags = ControlFlags::new().with_always_one(true).with_signaled(true);

/// A host whose card is open and has an EQ and a CQ.
pub struct Node {
    host: Host,
    sends: Cell<u32>,
    receives: Cell<u32>,
    completions: Cell<u32>,
    events: Cell<u32>,
}

impl Deref for Node {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

impl Node {
    /// Touches only the memory of the rings.
    pub fn around(host: Host) -> Self {
        let [sends, receives, completions, events] = [0; 4].map(Cell::new);
        let node = Self { host, sends, receives, completions, events };
        for ring in [EQ_RING, CQ_RING] {
            (0..ENTRIES).for_each(|slot| node.return_entry(ring, slot));
        }
        node
    }

    pub fn new(host: Host) -> Self {
        host.open();
        let node = Self::around(host);
        node.give(Opcode::SW2HW_EQ, EQ, &eq_context());
        node.run(Opcode::MAP_EQ, !1, EQ);
        node.set_record(ARM_RECORD, RecordKind::CqArm, CQ, 0);
        node.set_record(CONSUMER_RECORD, RecordKind::CqConsumer, CQ, 0);
        node.give(Opcode::SW2HW_CQ, CQ, &cq_context(CQ));
        node
    }

    /// A single card whose queue pair is connected to itself.
    pub fn looped() -> Self {
        let node = Self::new(Host::alone());
        node.set_port(1, PortState::NoChange);
        node.connect(&qp_context(QP, 1));
        node
    }

    /// Two cards with active ports, LIDs 1 and 2, and connected queue pairs.
    pub fn pair(builder: FabricBuilder) -> [Self; 2] {
        let nodes = Self::linked(builder);
        for (node, lid) in nodes.iter().zip(1..) {
            node.set_port(lid, PortState::Armed);
            node.set_port(lid, PortState::Active);
            node.connect(&qp_context(QP, 3 - lid));
            assert_eq!(node.events(), [EventType::PortChange]);
        }
        nodes
    }

    pub fn stepped_pair(seed: u64) -> [Self; 2] {
        Self::pair(Fabric::builder().stepped().seed(seed))
    }

    /// Two cards with their link up.
    pub fn linked(builder: FabricBuilder) -> [Self; 2] {
        let fabric = builder.card(Model::Sinai).card(Model::Arbel).build().unwrap();
        [0, 1].map(|index| {
            let node = Self::new(Host::attach(&fabric, index));
            node.open_port();
            node
        })
    }

    pub fn open_port(&self) {
        self.run(Opcode::CONF_SPECIAL_QP, 0, QP0);
        self.connect(&qp_context(QP0, 0));
        let flags = InitPortFlags::new().with_vl_cap(4).with_mtu_cap(4).with_width_cap(3);
        let port = InitPort { flags, gids: 32.into(), pkeys: 64.into(), ..Default::default() };
        self.give(Opcode::INIT_IB, 1, &port);
    }

    fn port_mad(&self, method: Method, info: PortInfo) -> Smp {
        let request = Smp::request(Class::LidRouted, method, Attribute::PortInfo, 1);
        self.give(Opcode::MAD_IFC, 1, &Smp { data: transmute!(info), ..request });
        self.get(OUTBOX)
    }

    pub fn port_info(&self) -> PortInfo {
        transmute!(self.port_mad(Method::Get, PortInfo::default()).data)
    }

    /// Returns the MAD's status.
    pub fn set_port(&self, lid: u16, state: PortState) -> u16 {
        let mut info = PortInfo { lid: lid.into(), ..self.port_info() };
        info.link.set_state(state);
        info.link.set_physical_state(PhysicalState::NoChange);
        info.lanes.set_neighbor_mtu(4);
        self.port_mad(Method::Set, info).header.status_code()
    }

    pub fn record_address(index: u32) -> u64 {
        ICM + UAR_CONTEXTS + u64::from(UAR * 4096 + index * 8)
    }

    pub fn set_record(&self, index: u32, kind: RecordKind, number: u32, counter: u32) {
        let owner = RecordOwner::new().with_kind(kind).with_number(number);
        self.put(Self::record_address(index), &Record { counter: counter.into(), owner });
    }

    pub fn transition(&self, opcode: Opcode, context: &QpContext) -> Status {
        let parameters = QpParameters { context: *context, ..Default::default() };
        self.give(opcode, context.number.value(), &parameters)
    }

    pub fn create(&self, context: &QpContext) -> Status {
        let number = context.number.value();
        self.set_record(context.send_record.get(), RecordKind::Send, number, 0);
        self.set_record(context.receive_record.get(), RecordKind::Receive, number, 0);
        self.transition(Opcode::RST2INIT_QP, context)
    }

    pub fn connect(&self, context: &QpContext) {
        self.create(context);
        self.transition(Opcode::INIT2RTR_QP, context);
        self.transition(Opcode::RTR2RTS_QP, context);
    }

    pub fn reset_qp(&self) {
        self.run_with(Opcode::ERR2RST_QP, 3, 0, QP);
        self.set_record(1, RecordKind::Send, QP, 0);
        self.set_record(CONSUMER_RECORD - 1, RecordKind::Receive, QP, 0);
        self.sends.set(0);
        self.receives.set(0);
    }

    /// Where the send that follows `count` others lies.
    pub fn send_address(qp: u32, count: u32) -> u32 {
        qp_context(qp, 0).send_base.get() + count % DEPTH * STRIDE
    }

    /// Writes a WQE, its link and the record. Returns the doorbell to ring.
    pub fn write_send(
        &self,
        qp: u32,
        (opcode, fence): (WqeOpcode, bool),
        control: Control,
        segments: &[[u8; 16]],
    ) -> SendDoorbell {
        let count = self.sends.replace(self.sends.get() + 1);
        let (address, units) = (Self::send_address(qp, count), segments.len() as u8 + 1);
        self.put(REGION + u64::from(address) + 8, &control);
        self.put(REGION + u64::from(address) + 16, segments);
        let size = LinkSize::new().with_units(units).with_fence(fence).with_doorbell(true);
        let link = Link { next: LinkNext::to(address, opcode), size };
        self.put(REGION + u64::from(Self::send_address(qp, count.wrapping_sub(1))), &link);
        self.set_record(qp_context(qp, 0).send_record.get(), RecordKind::Send, qp, count + 1);
        let batch = SendBatch::new().with_opcode(opcode).with_fence(fence).with_count(1);
        let queue = SendQueue::new().with_units(units).with_qp(qp);
        SendDoorbell { batch: batch.with_first(count as u16), queue }
    }

    pub fn prepare(&self, opcode: WqeOpcode, segments: &[[u8; 16]]) -> SendDoorbell {
        let control = Control { flags: SIGNALED, immediate: 0x1234.into() };
        self.write_send(QP, (opcode, false), control, segments)
    }

    pub fn doorbell(&self, offset: usize, bytes: &[u8]) {
        self.function.bar_write(2, u64::from(UAR) * 4096 + offset as u64, bytes);
    }

    pub fn ring(&self, doorbell: SendDoorbell) {
        self.doorbell(SEND, doorbell.as_bytes());
    }

    pub fn send(&self, opcode: WqeOpcode, segments: &[[u8; 16]]) {
        self.ring(self.prepare(opcode, segments));
    }

    pub fn receive(&self, address: u64, len: u32) {
        let count = self.receives.replace(self.receives.get() + 1);
        let slot = |count: u32| RC_RINGS + count % DEPTH * STRIDE;
        let next = LinkNext::to(slot(count + 1), WqeOpcode::Nop);
        let at = REGION + u64::from(slot(count));
        self.put(at, &Link { next, size: LinkSize::new().with_units(4) });
        self.put(at + 16, &[DataSegment::new(address, len, KEY), DataSegment::END_OF_LIST]);
        self.set_record(CONSUMER_RECORD - 1, RecordKind::Receive, QP, count + 1);
    }

    pub fn arm_doorbell(&self, command: ArmCommand, sequence: u8) {
        let request = ArmRequest::new().with_cq(CQ).with_command(command).with_sequence(sequence);
        let doorbell = ArmDoorbell { request, consumer_index: self.completions.get().into() };
        self.doorbell(mthca_abi::card::doorbell::CQ, doorbell.as_bytes());
    }

    pub fn arm(&self, command: ArmCommand, sequence: u8) {
        let owner = RecordOwner::new().with_kind(RecordKind::CqArm).with_number(CQ);
        let owner = owner.with_command(command).with_sequence(sequence);
        let record = Record { counter: self.completions.get().into(), owner };
        self.put(Self::record_address(ARM_RECORD), &record);
        self.arm_doorbell(command, sequence);
    }

    /// Lets a stepped fabric do all that it can in a second.
    pub fn wait(&self) {
        self.function.sleep(Duration::from_secs(1));
    }

    fn return_entry(&self, ring: u64, index: u32) {
        self.put(REGION + ring + u64::from(index % ENTRIES) * 32 + 31, &OWNED_BY_CARD);
    }

    fn drain(&self, ring: u64, consumer: &Cell<u32>) -> Vec<[u8; 32]> {
        let next = || {
            let entry: [u8; 32] =
                self.get(REGION + ring + u64::from(consumer.get() % ENTRIES) * 32);
            (entry[31] & OWNED_BY_CARD == 0).then(|| {
                self.return_entry(ring, consumer.replace(consumer.get() + 1));
                entry
            })
        };
        std::iter::from_fn(next).collect()
    }

    pub fn completions(&self) -> Vec<Cqe> {
        self.wait();
        let entries = self.drain(CQ_RING, &self.completions);
        self.set_record(CONSUMER_RECORD, RecordKind::CqConsumer, CQ, self.completions.get());
        entries.into_iter().map(|entry| transmute!(entry)).collect()
    }

    /// The byte count or the syndrome of each new completion.
    pub fn results(&self) -> Vec<Result<u32, Syndrome>> {
        let result = |cqe: &Cqe| {
            if cqe.failed() { Err(cqe.error().syndrome) } else { Ok(cqe.byte_count.get()) }
        };
        self.completions().iter().map(result).collect()
    }

    pub fn events(&self) -> Vec<EventType> {
        self.wait();
        let entries = self.drain(EQ_RING, &self.events);
        self.write_register(EQ_CONSUMER, self.events.get());
        entries.into_iter().map(|entry| transmute!(entry)).map(|event: Eqe| event.kind).collect()
    }

    /// Fills part of the region with noise, and returns it.
    pub fn fill(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        fastrand::Rng::with_seed(self.function.seed() ^ address).fill(&mut bytes);
        self.put(REGION + address, &bytes[..]);
        bytes
    }

    pub fn holds(&self, address: u64, bytes: &[u8]) -> bool {
        self.bytes(REGION + address, bytes.len()) == bytes
    }
}

//! What firmware reports about itself.
//!
//! The figures are from the logs of an MT25204 and of an MT25208 in Tavor mode.

use mthca_abi::card::query::{AdapterInfo, Capabilities, DeviceLimits, FirmwareInfo, WqeLimits};
use mthca_abi::card::wqe::{MAX_SIZE, UNIT};
use zerocopy::IntoBytes;

use crate::management::{MTU_CAP, WIDTH_CAP};
use crate::model::Spec;
use crate::violation::Checked;

pub const FIRMWARE_PAGES: u64 = 1284;
pub const MAX_ICM_SIZE: u64 = 523_264 << 20;
/// Tavor's own memory, and the part at its top that firmware takes.
pub const CARD_MEMORY_SIZE: u64 = 128 << 20;
pub const CARD_FIRMWARE_SIZE: u64 = 6 << 20;

/// Offsets in BAR 0.
pub const EQ_ARM: usize = 0x6_1748;
pub const EQ_CONSUMERS: usize = 0x7_2000;
pub const ERROR_BUFFER: usize = 0x8_2a50;
pub const ERROR_BUFFER_SIZE: usize = 64;
pub const INTERRUPT_CLEAR: usize = 0xf_00d8;
/// Where firmware believes BAR 0 to be, which is not where the host put it.
const REGISTERS_ON_BUS: u64 = 0x80e0_0000;

pub const DOORBELLS_SIZE: usize = 8 << 20;
pub const MSIX_VECTORS: usize = 32;

/// The size and the reserved entries of a context table.
pub struct TableLimits {
    pub log_max: u8,
    pub log_reserved: u8,
    pub entry_size: u16,
}

pub const QPS: TableLimits = TableLimits { log_max: 24, log_reserved: 10, entry_size: 256 };

pub const CQS: TableLimits = TableLimits { log_max: 24, log_reserved: 7, entry_size: 64 };
pub const SRQS: TableLimits = TableLimits { log_max: 10, log_reserved: 6, entry_size: 32 };
pub const EQS: TableLimits = TableLimits { log_max: 6, log_reserved: 0, entry_size: 64 };
pub const MPTS: TableLimits = TableLimits { log_max: 24, log_reserved: 4, entry_size: 64 };
pub const LOG_RESERVED_MTTS: u8 = 4;

pub const RESERVED_UARS: u8 = 1;
pub const UAR_SCRATCH_ENTRY_SIZE: u16 = 32;

pub const LOG_MAX_RING_ENTRIES: u8 = 17;
pub const LOG_MAX_READS: u8 = 7;

pub const GIDS: usize = 32;
pub const PKEYS: usize = 64;

/// The limits in which the generations differ.
pub struct Limits {
    pub commands: usize,
    pub extended_qps: TableLimits,
    pub log_max_pds: u8,
    pub reserved_pds: u8,
    pub log_max_depth: u8,
    pub max_wqe_size: usize,
    pub intx_pin: u8,
}

const MEM_FREE: Limits = Limits {
    commands: 16,
    extended_qps: TableLimits { entry_size: 64, ..QPS },
    log_max_pds: 23,
    reserved_pds: 4,
    log_max_depth: 14,
    max_wqe_size: 496,
    intx_pin: 63,
};

/// No real pin value is known. This one lies in the other dword of the interrupt-clear register.
const TAVOR: Limits = Limits {
    commands: 64,
    extended_qps: TableLimits { entry_size: 32, ..QPS },
    log_max_pds: 24,
    reserved_pds: 0,
    log_max_depth: 16,
    max_wqe_size: MAX_SIZE,
    intx_pin: 16,
};

impl Spec {
    pub fn limits(&self) -> &'static Limits {
        if self.is_tavor() { &TAVOR } else { &MEM_FREE }
    }

    /// There is no upper limit: Linux uses all 24 bits, whatever QUERY_DEV_LIM says.
    pub fn require_usable_pd(&self, pd: u32) -> Checked {
        require!(
            pd >= self.limits().reserved_pds.into(),
            ReservedResource,
            "PD {pd} is firmware's"
        );
        Ok(())
    }
}

/// `card_memory` is where Tavor's own memory starts.
pub fn firmware_info(spec: Spec, card_memory: u64) -> FirmwareInfo {
    let [major, minor, subminor] = spec.firmware.map(Into::into);
    let on_bus = |offset: usize| (REGISTERS_ON_BUS + offset as u64).into();
    let mut info = FirmwareInfo {
        major,
        minor,
        subminor,
        log_max_commands: spec.limits().commands.ilog2() as u8,
        error_buffer: on_bus(ERROR_BUFFER),
        error_buffer_dwords: (ERROR_BUFFER_SIZE as u32 / 4).into(),
        ..FirmwareInfo::default()
    };
    if spec.is_tavor() {
        let end = card_memory + CARD_MEMORY_SIZE;
        info.interrupt_clear_or_start = (end - CARD_FIRMWARE_SIZE).into();
        info.end = (end - 1).into();
    } else {
        info.pages = (FIRMWARE_PAGES as u16).into();
        info.interrupt_clear_or_start = on_bus(INTERRUPT_CLEAR);
        info.eq_arm = on_bus(EQ_ARM);
        info.eq_consumer = on_bus(EQ_CONSUMERS);
    }
    info
}

pub fn adapter_info(spec: Spec) -> AdapterInfo {
    let mut info = AdapterInfo { intx_pin: spec.limits().intx_pin, ..AdapterInfo::default() };
    if spec.is_tavor() {
        info.vendor_id = u32::from(mthca_abi::card::pci::VENDOR_MELLANOX).into();
        info.device_id = u32::from(spec.figures().device_id).into();
        info.revision = u32::from(spec.figures().revision).into();
    }
    let text = spec.figures().board_id.as_bytes();
    let board_id = info.board_id.as_mut_bytes();
    board_id[..text.len()].copy_from_slice(text);
    board_id.chunks_exact_mut(4).for_each(<[u8]>::reverse);
    info
}

pub fn device_limits(spec: Spec) -> DeviceLimits {
    let own = spec.limits();
    let mut flags = Capabilities::all();
    flags.set(Capabilities::SRQ, spec.has_srqs());
    let wqe = WqeLimits::new()
        .with_max_size(own.max_wqe_size as u16)
        .with_max_segments((own.max_wqe_size / UNIT - 1) as u8);
    let mut limits = DeviceLimits {
        flags: flags.bits().into(),
        send_wqe: wqe,

        log_max_reads_in_all: 27,
        qp_entry_size: QPS.entry_size.into(),
        extended_qp_entry_size: own.extended_qps.entry_size.into(),
        ee_entry_size: QPS.entry_size.into(),
        extended_ee_entry_size: own.extended_qps.entry_size.into(),
        eq_entry_size: EQS.entry_size.into(),
        cq_entry_size: CQS.entry_size.into(),
        srq_entry_size: SRQS.entry_size.into(),
        uar_scratch_entry_size: UAR_SCRATCH_ENTRY_SIZE.into(),

        ..DeviceLimits::default()
    };
    if spec.is_tavor() {
        limits.log_max_address_vectors = 24;
    } else {
        limits.receive_wqe = wqe;
        limits.mtt_entry_size = 8.into();
        limits.mpt_entry_size = MPTS.entry_size.into();
        limits.max_icm_size = MAX_ICM_SIZE.into();
    }
    limits.qps.set_log_max(QPS.log_max);
    limits.qps.set_log_reserved(QPS.log_reserved);
    limits.qps.set_log_max_depth(own.log_max_depth);
    limits.qps.set_log_max_srq_depth(own.log_max_depth);
    limits.srqs.set_log_max(SRQS.log_max);
    limits.srqs.set_log_reserved(SRQS.log_reserved);
    limits.srqs.set_log_reserved_ees(4);
    limits.cqs.set_log_max(CQS.log_max);
    limits.cqs.set_log_reserved(CQS.log_reserved);
    limits.cqs.set_log_max_entries(LOG_MAX_RING_ENTRIES);
    limits.eqs.set_log_max(EQS.log_max);
    limits.eqs.set_log_reserved(EQS.log_reserved);
    limits.eqs.set_log_max_mpts(MPTS.log_max);
    limits.translation.set_log_max_mtt_segments(26);
    limits.translation.set_log_reserved_mpts(MPTS.log_reserved);
    limits.translation.set_log_max_region_size(64);
    limits.translation.set_log_reserved_mtts(LOG_RESERVED_MTTS);
    limits.reads.set_log_max_as_requester(LOG_MAX_READS);
    limits.reads.set_log_max_as_responder(LOG_MAX_READS);
    limits.ports.set_count(spec.figures().ports);
    limits.ports.set_vl_cap(spec.figures().data_lanes);
    limits.ports.set_width_cap(WIDTH_CAP);
    limits.ports.set_mtu_cap(MTU_CAP);
    limits.ports.set_ack_delay(15);
    limits.gids.set_log_max(GIDS.ilog2() as u8);
    limits.pkeys.set_log_max(PKEYS.ilog2() as u8);
    limits.pkeys.set_static_rates(0xf);
    limits.uars.set_log_min_page_size(12);
    limits.uars.set_log_total_mib((DOORBELLS_SIZE >> 20).ilog2() as u8);
    limits.uars.set_reserved(RESERVED_UARS);
    limits.multicast.set_log_max_groups(16);
    limits.multicast.set_log_max_members(8);
    limits.pds.set_log_max(own.log_max_pds);
    limits.pds.set_reserved(own.reserved_pds);
    limits
}

//! What firmware reports about itself. The figures are those of an MT25204 with firmware 1.2.0.

use mthca_abi::card::query::{AdapterInfo, Capabilities, DeviceLimits, FirmwareInfo, WqeLimits};
use mthca_abi::card::wqe::UNIT;
use zerocopy::IntoBytes;

use crate::Model;

pub const FIRMWARE_PAGES: u64 = 1284;
pub const MAX_ICM_SIZE: u64 = 523_264 << 20;
pub const MAX_COMMANDS: usize = 16;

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
pub const EXTENDED_QPS: TableLimits = TableLimits { entry_size: 64, ..QPS };
pub const CQS: TableLimits = TableLimits { log_max: 24, log_reserved: 7, entry_size: 64 };
pub const SRQS: TableLimits = TableLimits { log_max: 10, log_reserved: 6, entry_size: 32 };
pub const EQS: TableLimits = TableLimits { log_max: 6, log_reserved: 0, entry_size: 64 };
pub const MPTS: TableLimits = TableLimits { log_max: 24, log_reserved: 4, entry_size: 64 };
pub const LOG_RESERVED_MTTS: u8 = 4;
pub const LOG_MAX_PDS: u8 = 23;
pub const RESERVED_PDS: u8 = 4;
pub const RESERVED_UARS: u8 = 1;
pub const UAR_SCRATCH_ENTRY_SIZE: u16 = 32;

pub const LOG_MAX_QUEUE_DEPTH: u8 = 14;
pub const LOG_MAX_RING_ENTRIES: u8 = 17;
pub const LOG_MAX_READS: u8 = 7;
pub const MAX_WQE_SIZE: usize = 496;

pub const MTU_CAP: u8 = 4;
/// 1X and 4X.
pub const WIDTH_CAP: u8 = 3;
pub const GIDS: usize = 32;
pub const PKEYS: usize = 64;

pub fn firmware_info(model: Model) -> FirmwareInfo {
    let [major, minor, subminor] = model.figures().firmware.map(Into::into);
    let on_bus = |offset: usize| (REGISTERS_ON_BUS + offset as u64).into();
    FirmwareInfo {
        pages: (FIRMWARE_PAGES as u16).into(),
        major,
        minor,
        subminor,
        log_max_commands: MAX_COMMANDS.ilog2() as u8,
        interrupt_clear_or_start: on_bus(INTERRUPT_CLEAR),
        error_buffer: on_bus(ERROR_BUFFER),
        error_buffer_dwords: (ERROR_BUFFER_SIZE as u32 / 4).into(),
        eq_arm: on_bus(EQ_ARM),
        eq_consumer: on_bus(EQ_CONSUMERS),
        ..FirmwareInfo::default()
    }
}

pub fn adapter_info(model: Model) -> AdapterInfo {
    let mut info = AdapterInfo { intx_pin: 63, ..AdapterInfo::default() };
    let text = model.figures().board_id.as_bytes();
    let board_id = info.board_id.as_mut_bytes();
    board_id[..text.len()].copy_from_slice(text);
    board_id.chunks_exact_mut(4).for_each(<[u8]>::reverse);
    info
}

pub fn device_limits(model: Model) -> DeviceLimits {
    let wqe = WqeLimits::new()
        .with_max_size(MAX_WQE_SIZE as u16)
        .with_max_segments((MAX_WQE_SIZE / UNIT - 1) as u8);
    let mut limits = DeviceLimits {
        flags: Capabilities::all().bits().into(),
        send_wqe: wqe,
        receive_wqe: wqe,
        log_max_reads_in_all: 27,
        qp_entry_size: QPS.entry_size.into(),
        extended_qp_entry_size: EXTENDED_QPS.entry_size.into(),
        ee_entry_size: QPS.entry_size.into(),
        extended_ee_entry_size: EXTENDED_QPS.entry_size.into(),
        eq_entry_size: EQS.entry_size.into(),
        cq_entry_size: CQS.entry_size.into(),
        srq_entry_size: SRQS.entry_size.into(),
        uar_scratch_entry_size: UAR_SCRATCH_ENTRY_SIZE.into(),
        mtt_entry_size: 8.into(),
        mpt_entry_size: MPTS.entry_size.into(),
        max_icm_size: MAX_ICM_SIZE.into(),
        ..DeviceLimits::default()
    };
    limits.qps.set_log_max(QPS.log_max);
    limits.qps.set_log_reserved(QPS.log_reserved);
    limits.qps.set_log_max_depth(LOG_MAX_QUEUE_DEPTH);
    limits.qps.set_log_max_srq_depth(LOG_MAX_QUEUE_DEPTH);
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
    limits.ports.set_count(model.figures().ports);
    limits.ports.set_vl_cap(model.figures().data_lanes);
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
    limits.pds.set_log_max(LOG_MAX_PDS);
    limits.pds.set_reserved(RESERVED_PDS);
    limits
}

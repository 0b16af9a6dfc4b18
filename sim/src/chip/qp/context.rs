//! What a transition takes from its mailbox, and which values the card can work with.
//!
//! Each transition takes only its own fields, and those that the optional mask names. Linux leaves
//! the rest zero.

use std::ops::Range;

use mthca_abi::card::qp::{Migration, Optional, Path, QpContext, QpState, Service};
use mthca_abi::card::wqe::MIN_STRIDE;

use super::send_queue::WorkRing;
use crate::chip::Core;
use crate::chip::limits::{GIDS, PKEYS};
use crate::chip::memory::Memory;
use crate::management::MTU_CAP;
use crate::violation::Checked;

const LOG_DATAGRAM_SIZE: u8 = 11;

pub(super) fn work_ring(
    memory: &Memory,
    base: u32,
    stride_code: u8,
    log_depth: u8,
) -> Checked<WorkRing> {
    let ring = WorkRing::new(base, stride_code, log_depth);
    let WorkRing { stride, depth, .. } = ring;
    require!(
        stride >= MIN_STRIDE
            && (base as usize).is_multiple_of(stride)
            && log_depth <= memory.spec.limits().log_max_depth,
        QpContext,
        "a ring of {depth} WQEs of {stride} bytes at {base:#x}"
    );
    Ok(ring)
}

/// The part of a path that says where packets go.
fn take_address(path: &mut Path, new: &Path) {
    let (port, rnr_retries, timeout) =
        (path.port, path.destination.rnr_retries(), path.timing.ack_timeout());
    *path = Path { port, ..*new };
    path.destination.set_rnr_retries(rnr_retries);
    path.timing.set_ack_timeout(timeout);
}

pub(super) fn take_fields(context: &mut QpContext, new: &QpContext, fields: Optional) {
    let (requester, responder) = (&mut context.requester, &mut context.responder);
    let path = &mut context.path;
    for field in fields {
        match field {
            Optional::ALTERNATE_PATH => context.alternate_path = new.alternate_path,
            Optional::REMOTE_READS => responder.set_reads(new.responder.reads()),
            Optional::REMOTE_ATOMICS => responder.set_atomics(new.responder.atomics()),
            Optional::REMOTE_WRITES => responder.set_writes(new.responder.writes()),
            Optional::PKEY_INDEX => path.port.set_pkey_index(new.path.port.pkey_index()),
            Optional::QKEY => context.qkey = new.qkey,
            Optional::RNR_TIMER => context.receive.set_rnr_timer(new.receive.rnr_timer()),
            Optional::PATH => take_address(path, &new.path),
            Optional::REQUESTER_READ_DEPTH => {
                requester.set_log_read_depth(new.requester.log_read_depth());
            }
            Optional::RESPONDER_READ_DEPTH => {
                responder.set_log_read_depth(new.responder.log_read_depth());
            }
            Optional::MIGRATION => context.flags.set_migration(new.flags.migration()),
            Optional::PORT => path.port.set_number(new.path.port.number()),
            Optional::RETRIES => requester.set_retries(new.requester.retries()),
            Optional::ACK_TIMEOUT => path.timing.set_ack_timeout(new.path.timing.ack_timeout()),
            Optional::RNR_RETRIES => {
                path.destination.set_rnr_retries(new.path.destination.rnr_retries());
            }
            Optional::SCHEDULE_QUEUE => {
                context.sizes.set_schedule_queue(new.sizes.schedule_queue())
            }
            _ => {}
        }
    }
}

/// Checks the fields that the context's state has brought into use.
pub(super) fn check_context(core: &Core, context: &QpContext) -> Checked {
    let (path, sizes, state) = (&context.path, context.sizes, context.flags.state());
    let exists = |path: &Path| {
        (1..=core.ports.len()).contains(&path.port.number().into())
            && usize::from(path.port.pkey_index()) < PKEYS
    };
    require!(exists(path), QpContext, "{:?}", path.port);
    let migration = context.flags.migration();
    let ready = migration == Migration::Migrated || exists(&context.alternate_path);
    require!(ready, QpContext, "{migration:?} with no alternate path");
    require!(context.responder.signal_all(), QpContext, "receives must all be signalled");
    if state == QpState::Init {
        return Ok(());
    }
    if matches!(context.flags.service(), Service::Ud | Service::Mlx) {
        let usual = (sizes.mtu(), sizes.log_max_message()) == (MTU_CAP, LOG_DATAGRAM_SIZE);
        require!(usual, QpContext, "datagrams need MTU 2048 and size 2^11: {sizes:?}");
        return Ok(());
    }
    require!((1..=MTU_CAP).contains(&sizes.mtu()), QpContext, "MTU code {}", sizes.mtu());
    let gid_exists = usize::from(path.timing.gid_index()) < GIDS;
    require!(gid_exists && path.timing.static_rate() <= 3, QpContext, "{:?}", path.timing);
    let enabled = state != QpState::ReadyToSend || context.requester.writes();
    require!(enabled, QpContext, "the requester's write enable is clear");
    Ok(())
}

pub(super) fn read_entries(memory: &Memory, context: &QpContext) -> Checked<Range<u64>> {
    let table = &memory.tables.reads;
    let count = 1 << context.responder.log_read_depth();
    let entries = table.require_range(table.widen(context.read_entries.get()), count)?;
    memory.icm.require_mapped("the QP's read entries", &entries)?;
    Ok(entries)
}

//! The WQE sizes that queue pairs and SRQs have in common.
//!
//! Linux sizes its WQEs in `mthca_alloc_wqe_buf` and `mthca_alloc_srq`.

use mthca_abi::card::wqe::MIN_STRIDE;

use crate::error::{Result, within};
use crate::hca::QueueShape;

/// The size of a scatter/gather entry, and the unit in which WQE sizes are counted: 16 bytes.
pub const UNIT: u32 = mthca_abi::card::wqe::DS_UNIT as u32;

/// The shape of a receive queue or an SRQ whose WQEs hold `segments` buffers, of at most `limit`. A
/// WQE also has one unit for its header and, if the GRH goes to a side table, one for that.
pub fn receive_shape(
    has_grh_table: bool,
    capacity: u32,
    segments: u32,
    limit: u32,
) -> Result<QueueShape> {
    let grh_segments = u32::from(has_grh_table);
    let segments = within("a receive segment count", segments, limit - grh_segments)?.max(1);
    Ok(QueueShape { capacity, stride: stride((1 + grh_segments + segments) * UNIT), segments })
}

/// The distance between WQEs of `bytes` bytes each. The card takes only powers of two.
pub fn stride(bytes: u32) -> u32 {
    bytes.next_power_of_two().max(MIN_STRIDE as u32)
}

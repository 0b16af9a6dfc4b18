//! The sizes of work queues: what is asked for, and what the card gives.
//!
//! Linux sizes its WQEs in `mthca_alloc_wqe_buf`.

use mthca_abi::card::qp::ServiceType;
use mthca_abi::card::wqe::{INLINE_HEADER_SIZE, RaddrSegment, UdSegment};

use crate::error::{Result, within};
use crate::hca::{Limits, QueueShape};
use crate::verbs::wqe_size::{UNIT, receive_shape, stride};

/// The sizes of a queue pair's send queue and receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias = "ibv_qp_cap")]
pub struct Capacity {
    /// How many requests can be posted to the send queue and not yet polled.
    #[doc(alias = "max_send_wr")]
    pub send_depth: u32,
    /// How many receives can be posted and not yet polled. It is 0 with a shared receive queue.
    #[doc(alias = "max_recv_wr")]
    pub receive_depth: u32,
    /// The most buffers (scatter/gather entries) in one send, RDMA write or RDMA read.
    #[doc(alias = "max_send_sge")]
    pub send_segments: u32,
    /// The most buffers in one receive.
    #[doc(alias = "max_recv_sge")]
    pub receive_segments: u32,
    /// The most bytes in an [`Inline`](crate::Inline) payload.
    #[doc(alias = "max_inline_data")]
    pub inline_len: u32,
}

/// What a QP gets for the [`Capacity`] that was asked for.
pub(super) struct Granted {
    pub capacity: Capacity,
    pub send: QueueShape,
    pub receive: QueueShape,
}

impl Capacity {
    /// Checks the wanted sizes against `limits`, and rounds them up to what the rings will really
    /// hold.
    pub(super) fn grant(
        self,
        service: ServiceType,
        has_grh_table: bool,
        limits: &Limits,
    ) -> Result<Granted> {
        let depth = |what, wanted: u32| match within(what, wanted, limits.queue_depth)? {
            0 => Ok(0),
            depth => Result::<u32>::Ok(depth.next_power_of_two().min(limits.queue_depth)),
        };
        let send_depth = depth("a send queue depth", self.send_depth)?;
        let receive_depth = depth("a receive queue depth", self.receive_depth)?;

        // Before its data, a send WQE has one 16-byte unit for its `NextSegment` and control
        // segment, and then a UD segment or a remote address segment.
        let address_segment = if service == ServiceType::Ud {
            size_of::<UdSegment>()
        } else {
            size_of::<RaddrSegment>()
        };
        let (preamble, inline_header) = (UNIT + address_segment as u32, INLINE_HEADER_SIZE as u32);
        within("a send segment count", self.send_segments, limits.segments)?;
        within("an inline length", self.inline_len, limits.wqe_size - preamble - inline_header)?;
        let stride =
            stride(preamble + (self.send_segments * UNIT).max(self.inline_len + inline_header));
        let data_len = stride.min(limits.wqe_size) - preamble;
        let send = QueueShape {
            capacity: send_depth,
            stride,
            segments: limits.segments.min(data_len / UNIT),
        };

        let receive =
            receive_shape(has_grh_table, receive_depth, self.receive_segments, limits.segments)?;
        let (send_segments, receive_segments) = (send.segments, receive.segments);
        let capacity = Self {
            send_depth,
            receive_depth,
            send_segments,
            receive_segments,
            inline_len: data_len - inline_header,
        };
        Ok(Granted { capacity, send, receive })
    }
}

//! The sizes of work queues: what is asked for, and what the card gives.

use mthca_abi::card::wqe::{DatagramSegment, INLINE_HEADER_SIZE, MIN_STRIDE, RemoteSegment};

use crate::error::{Result, within};
use crate::hca::{Limits, QueueShape};
use crate::verbs::Transport;

const UNIT: u32 = mthca_abi::card::wqe::UNIT as u32;

/// The sizes of a queue pair's two queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capacity {
    /// Requests of the send queue that can be posted and not yet polled.
    pub send_depth: u32,
    /// Likewise for receives. It is 0 with a shared receive queue.
    pub receive_depth: u32,
    /// Buffers in one send, write or read.
    pub send_segments: u32,
    /// Buffers in one receive.
    pub receive_segments: u32,
    /// Bytes in an [`Inline`](crate::Inline) payload.
    pub inline_len: u32,
}

impl Capacity {
    /// What the card gives for this much, and the shapes of the send and the receive queue.
    pub(super) fn grant<T: Transport>(self, limits: &Limits) -> Result<(Self, [QueueShape; 2])> {
        let depth = |what, wanted: u32| match within(what, wanted, limits.queue_depth)? {
            0 => Ok(0),
            depth => Result::<u32>::Ok(depth.next_power_of_two().min(limits.queue_depth)),
        };
        let send_depth = depth("a send queue depth", self.send_depth)?;
        let receive_depth = depth("a receive queue depth", self.receive_depth)?;

        // The link and control segments, and where the data is to go.
        let place =
            if T::DATAGRAM { size_of::<DatagramSegment>() } else { size_of::<RemoteSegment>() };
        let (preamble, header) = (UNIT + place as u32, INLINE_HEADER_SIZE as u32);
        within("a send segment count", self.send_segments, limits.segments)?;
        within("an inline length", self.inline_len, limits.wqe_size - preamble - header)?;
        let stride = stride(preamble + (self.send_segments * UNIT).max(self.inline_len + header));
        let data = stride.min(limits.wqe_size) - preamble;
        let send =
            QueueShape { capacity: send_depth, stride, segments: limits.segments.min(data / UNIT) };

        let receive = receive_shape::<T>(receive_depth, self.receive_segments, limits.segments)?;
        let (send_segments, receive_segments) = (send.segments, receive.segments);
        let granted = Self {
            send_depth,
            receive_depth,
            send_segments,
            receive_segments,
            inline_len: data - header,
        };
        Ok((granted, [send, receive]))
    }
}

pub fn receive_shape<T: Transport>(capacity: u32, segments: u32, limit: u32) -> Result<QueueShape> {
    let for_grh = u32::from(T::DATAGRAM);
    let segments = within("a receive segment count", segments, limit - for_grh)?.max(1);
    Ok(QueueShape { capacity, stride: stride((1 + for_grh + segments) * UNIT), segments })
}

fn stride(bytes: u32) -> u32 {
    bytes.next_power_of_two().max(MIN_STRIDE as u32)
}

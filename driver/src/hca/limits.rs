//! What a card can do, as it is set up.

use mthca_abi::card::query::{Capabilities, DeviceLimits, PortLimits};
use mthca_abi::card::wqe::{self, DatagramSegment, INLINE_HEADER_SIZE, UNIT};

use super::Model;
use super::multicast::MEMBERS_PER_GROUP;
use super::profile::Profile;
use crate::error::{Error, Result};

/// The limits of an open card. The counts follow from its [`OpenOptions`](crate::OpenOptions).
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Ports, which are numbered from 1.
    pub ports: u8,
    /// Queue pairs that can exist at once.
    pub queue_pairs: u32,
    /// Completion queues that can exist at once.
    pub completion_queues: u32,
    /// Shared receive queues that can exist at once. Old firmware has none.
    pub shared_receive_queues: u32,
    /// Protection domains that can exist at once.
    pub protection_domains: u32,
    /// Memory keys. Each region, window, pool, lone buffer and queue takes one, and a UD queue two.
    pub memory_keys: u32,
    /// Requests that a send or a receive queue can hold.
    pub queue_depth: u32,
    /// Receives that a shared receive queue can hold.
    pub shared_receive_depth: u32,
    /// Completions that a completion queue can hold.
    pub completion_depth: u32,
    /// Buffers in one request. A receive for datagrams can have one less.
    pub segments: u32,
    /// Buffers in one receive of a shared receive queue, or for datagrams one less.
    pub shared_receive_segments: u32,
    /// Bytes that a send or write can carry inline. A datagram can carry 32 fewer.
    pub inline_len: u32,
    /// Bytes in one message.
    pub message_len: u32,
    /// Reads that a queue pair can have under way as the requester.
    pub read_depth: u32,
    /// Reads that a queue pair can serve at once.
    pub responder_depth: u32,
    /// Multicast groups that are sure to fit at once.
    pub multicast_groups: u32,
    /// Queue pairs that one multicast group can have.
    pub multicast_members: u32,
    /// Entries in each port's GID table.
    pub gids: u16,
    /// Entries in each port's P_Key table.
    pub pkeys: u16,
    pub(crate) capabilities: Capabilities,
    pub(crate) port_abilities: PortLimits,
    /// Bit `n` is set if static-rate code `n` works.
    pub(crate) static_rates: u16,
    /// The most bytes in a WQE.
    pub(crate) wqe_size: u32,
}

impl Limits {
    pub(crate) const MESSAGE_LEN: u32 = 1 << 31;

    pub(crate) fn require(&self, capability: Capabilities, what: &'static str) -> Result<()> {
        if self.capabilities.contains(capability) { Ok(()) } else { Err(Error::Unsupported(what)) }
    }

    pub(super) fn new(model: Model, card: &DeviceLimits, profile: &Profile) -> Result<Self> {
        let ports = card.ports.count();
        if !(1..=2).contains(&ports) {
            return Err(Error::BadFirmwareReply("number of ports"));
        }
        let is_tavor = model.is_tavor();
        let (send, receive) =
            (card.send_wqe, if is_tavor { card.send_wqe } else { card.receive_wqe });
        let wqe_size =
            usize::from(send.max_size().min(receive.max_size())).min(wqe::MAX_SIZE) / UNIT * UNIT;
        let segments = send.max_segments().min(receive.max_segments());
        if wqe_size < 2 * wqe::MIN_STRIDE || segments < 3 {
            return Err(Error::BadFirmwareReply("request size"));
        }
        // A datagram has the longest preamble.
        let segments = u32::from(segments)
            .min(((wqe_size - UNIT - size_of::<DatagramSegment>()) / UNIT) as u32);
        // Tavor reads the whole of a shared queue's WQE, whose size is a power of two.
        let whole_wqe_segments = (1 << wqe_size.ilog2()) / UNIT as u32 - 1;
        // A mem-free context has four bits for a ring's logarithm, and Tavor counts to one less.
        let depth =
            |log: u8, most: u8| if is_tavor { (1 << log.min(16)) - 1 } else { 1 << log.min(most) };
        Ok(Self {
            ports,
            queue_pairs: profile.ordinary_qps().len() as u32,
            completion_queues: profile.application_cqs(),
            // Two are the driver's.
            protection_domains: profile.pds.len() as u32 - 2,
            memory_keys: profile.application_keys(),
            queue_depth: depth(card.qps.log_max_depth(), 15),
            shared_receive_queues: profile.srqs.usable().len() as u32,
            shared_receive_depth: depth(card.qps.log_max_srq_depth(), 14),
            // One entry always stays empty.
            completion_depth: (1 << card.cqs.log_max_entries().min(24)) - 1,
            segments,
            shared_receive_segments: if is_tavor {
                segments.min(whole_wqe_segments)
            } else {
                segments
            },
            inline_len: (wqe_size - 2 * UNIT - INLINE_HEADER_SIZE) as u32,
            message_len: Self::MESSAGE_LEN,
            read_depth: 1 << card.reads.log_max_as_requester().min(7),
            responder_depth: profile.responder_depth,
            multicast_groups: profile.multicast.entries / 2,
            multicast_members: MEMBERS_PER_GROUP as u32,
            capabilities: Capabilities::from_bits_retain(card.flags.get()),
            gids: 1 << card.gids.log_max().min(6),
            pkeys: 1 << card.pkeys.log_max().min(7),
            port_abilities: card.ports,
            static_rates: match card.pkeys.static_rates() {
                // Old firmware does not say.
                0 if model == Model::Sinai => 0b1111,
                0 => 0b11,
                stated => stated,
            },
            wqe_size: wqe_size as u32,
        })
    }
}

//! What a card can do, as it is set up.

use mthca_abi::card::query::{DeviceLimits, PortLimits};
use mthca_abi::card::wqe::{self, DatagramSegment, INLINE_HEADER_SIZE, UNIT};

use super::Model;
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
    /// Protection domains that can exist at once.
    pub protection_domains: u32,
    /// Memory keys. Each region, pool, lone buffer, queue pair and completion queue takes one.
    pub memory_keys: u32,
    /// Requests that a send or a receive queue can hold.
    pub queue_depth: u32,
    /// Completions that a completion queue can hold.
    pub completion_depth: u32,
    /// Buffers in one request.
    pub segments: u32,
    /// Bytes that a send or write can carry inline.
    pub inline_len: u32,
    /// Bytes in one message.
    pub message_len: u32,
    /// Reads that a queue pair can have under way as the requester.
    pub read_depth: u32,
    /// Reads that a queue pair can serve at once.
    pub responder_depth: u32,
    /// Entries in each port's GID table.
    pub gids: u16,
    /// Entries in each port's P_Key table.
    pub pkeys: u16,
    pub(crate) port_abilities: PortLimits,
    /// Bit `n` is set if static-rate code `n` works.
    pub(crate) static_rates: u16,
    /// The most bytes in a WQE.
    pub(crate) wqe_size: u32,
}

impl Limits {
    pub(crate) const MESSAGE_LEN: u32 = 1 << 31;

    pub(super) fn new(model: Model, card: &DeviceLimits, profile: &Profile) -> Result<Self> {
        let ports = card.ports.count();
        if !(1..=2).contains(&ports) {
            return Err(Error::BadFirmwareReply("number of ports"));
        }
        let wqe_size = usize::from(card.send_wqe.max_size().min(card.receive_wqe.max_size()));
        let wqe_size = wqe_size.min(wqe::MAX_SIZE) / UNIT * UNIT;
        let segments = card.send_wqe.max_segments().min(card.receive_wqe.max_segments());
        if wqe_size < 2 * wqe::MIN_STRIDE || segments < 3 {
            return Err(Error::BadFirmwareReply("request size"));
        }
        Ok(Self {
            ports,
            queue_pairs: profile.ordinary_qps().len() as u32,
            completion_queues: profile.application_cqs(),
            // Two are the driver's.
            protection_domains: profile.pds.len() as u32 - 2,
            memory_keys: profile.application_keys(),
            // A context has four bits for the logarithm.
            queue_depth: 1 << card.qps.log_max_depth().min(15),
            // One entry always stays empty.
            completion_depth: (1 << card.cqs.log_max_entries().min(24)) - 1,
            // A datagram has the longest preamble.
            segments: u32::from(segments)
                .min(((wqe_size - UNIT - size_of::<DatagramSegment>()) / UNIT) as u32),
            inline_len: (wqe_size - 2 * UNIT - INLINE_HEADER_SIZE) as u32,
            message_len: Self::MESSAGE_LEN,
            read_depth: 1 << card.reads.log_max_as_requester().min(7),
            responder_depth: profile.responder_depth,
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

//! The small messages, and the private data of all.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddrV4};

use mthca_abi::wire::cm::{
    Confirmation, Ids, IpHeader, LOAD_PATH_UNSUPPORTED, LoadPathReply, Receipt, ReceiptDelay,
    Reject, RejectCause, Subject, reason,
};
use mthca_abi::wire::mad::{Mad, MadHeader};
use zerocopy::{IntoBytes, transmute};

use super::services::FREE_PORTS;
use crate::error::{Error, Result, within};
use crate::fabric::address::{self, Address, Service};
use crate::fabric::local::LocalPort;

/// About 4 s, after which the peer asks again and so shows that it is still there.
const RECEIPT_TIMEOUT_CODE: u8 = 20;

/// Why a peer would not have a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RejectReason {
    /// Its application said no, and the private data may say why.
    Application,
    /// Its backlog is full, or it lacks something else.
    NoResources,
    /// It had given up waiting.
    TimedOut,
    /// The service has another transport.
    WrongTransport,
    /// It still had a connection to a queue pair of this number.
    Stale,
    /// Any other of InfiniBand's reason codes, or after a lookup the reply's status. A later release
    /// may give one a variant of its own.
    Other(u16),
}

impl RejectReason {
    pub(super) fn of(code: u16) -> Self {
        match code {
            reason::CONSUMER => Self::Application,
            reason::NO_QP | reason::NO_RESOURCES => Self::NoResources,
            reason::TIMEOUT => Self::TimedOut,
            reason::INVALID_TRANSPORT => Self::WrongTransport,
            reason::STALE => Self::Stale,
            code => Self::Other(code),
        }
    }
}

/// A message in the same transaction as `earlier`.
pub fn answer(earlier: &Mad, attribute: u16, data: [u8; 232]) -> Mad {
    let (attribute_id, status, modifier) = (attribute.into(), 0.into(), 0.into());
    Mad { header: MadHeader { attribute_id, status, modifier, ..earlier.header }, data }
}

pub fn mirror(ids: Ids) -> Ids {
    Ids { local: ids.remote, remote: ids.local }
}

pub fn confirmation(ids: Ids) -> [u8; 232] {
    transmute!(Confirmation { ids, ..Confirmation::default() })
}

pub fn receipt(ids: Ids) -> [u8; 232] {
    let delay =
        ReceiptDelay::new().with_subject(Subject::Request).with_timeout(RECEIPT_TIMEOUT_CODE);
    transmute!(Receipt { ids, delay, ..Receipt::default() })
}

pub fn no_alternate_path(ids: Ids) -> [u8; 232] {
    transmute!(LoadPathReply { ids, status: LOAD_PATH_UNSUPPORTED, ..LoadPathReply::default() })
}

pub fn reject(ids: Ids, subject: Subject, code: u16, data: &[u8], local: &LocalPort) -> [u8; 232] {
    let cause = RejectCause::new().with_subject(subject).with_reason(code);
    let mut reject = Reject { ids, cause, ..Reject::default() };
    reject.private_data[..data.len()].copy_from_slice(data);
    if code == reason::TIMEOUT {
        reject.detail[..8].copy_from_slice(&local.node_guid.to_be_bytes());
        reject.cause.set_detail_len(8);
    }
    transmute!(reject)
}

pub fn padded<const N: usize>(data: &[u8]) -> Result<[u8; N]> {
    let mut field = [0; N];
    field[..within("a private data length", data.len(), N)?].copy_from_slice(data);
    Ok(field)
}

/// The private data of a request or a lookup, in which an IP address takes the first bytes.
pub fn request_data<const N: usize>(
    to: Address,
    data: &[u8],
    own_ip: Option<Ipv4Addr>,
    local: &LocalPort,
) -> Result<[u8; N]> {
    let Address::Ip(to) = to else { return padded(data) };
    within("a private data length", data.len(), N - size_of::<IpHeader>())?;
    let own_ip = own_ip.ok_or(Error::NoIpAddress { port: local.port.number() })?;
    // Only the peer's application ever looks at it.
    let port = FREE_PORTS.start() | local.hca.random() as u16;
    let header = address::ip_header(SocketAddrV4::new(own_ip, port), *to.ip());
    padded(&[header.as_bytes(), data].concat())
}

/// Undoes that. `None` if it is for another IP address.
pub fn open_data(
    service: Service,
    data: &[u8],
    own_ip: Option<Ipv4Addr>,
) -> Option<(Option<SocketAddrV4>, &[u8])> {
    match service {
        Service::Id(_) => Some((None, data)),
        Service::Port(_) => {
            address::strip_ip_header(data, own_ip?).map(|(from, rest)| (Some(from), rest))
        }
    }
}

impl fmt::Display for RejectReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Application => f.write_str("its application refused"),
            Self::NoResources => f.write_str("its backlog is full, or it lacks resources"),
            Self::TimedOut => f.write_str("it had given up waiting"),
            Self::WrongTransport => f.write_str("the service has another transport"),
            Self::Stale => f.write_str("it still had a connection to this queue pair"),
            Self::Other(code) => write!(f, "reason {code}"),
        }
    }
}

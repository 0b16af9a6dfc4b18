//! Builds the CM's short messages (RTU, DREP, MRA, REJ and APR), and the private data of every CM
//! message.
//!
//! Linux's counterparts are the `cm_format_*` functions of `core/cm.c`, such as `cm_format_rej`.

use std::net::{Ipv4Addr, SocketAddrV4};

use mthca_abi::wire::cm::{
    APR_UNSUPPORTED, AprMsg, CLASS_VERSION, CmaHeader, CommIds, MraDelay, MraMsg, MsgResponse,
    RejCause, RejMsg, RtuOrDrepMsg, reason,
};
use mthca_abi::wire::mad::{Mad, MadHeader, Method, MgmtClass};
use zerocopy::{IntoBytes, transmute};

use super::rdma_cm;
use super::services::EPHEMERAL_PORTS;
use crate::error::{Address, Error, Result, Service, within};
use crate::fabric::qp1::mad_agent::MadAgent;
use crate::fabric::qp1::port_cache::PortCache;
use crate::verbs::Mtu;

/// The service timeout in our MRAs: 4.096 µs × 2²⁰, or about 4 s. After it the peer repeats its
/// REQ, which shows that it is still there.
const MRA_SERVICE_TIMEOUT: u8 = 20;

/// The private data of a received REQ or SIDR_REQ.
pub struct ReqPrivateData<'a> {
    /// The sender's address, if the data starts with rdma_cm's header.
    pub source: Option<SocketAddrV4>,
    /// The bytes that the peer's application gave.
    pub user_data: &'a [u8],
}

/// A message with a new TID.
pub fn new_transaction(attr_id: u16, data: [u8; 232], mads: &mut MadAgent) -> Mad {
    let header = mads.new_request_header(MgmtClass::Cm, CLASS_VERSION, Method::Send, attr_id);
    Mad { header, data }
}

/// A message with the TID of `earlier`.
pub fn in_transaction(earlier: &Mad, attr_id: u16, data: [u8; 232]) -> Mad {
    let (attribute_id, status, modifier) = (attr_id.into(), 0.into(), 0.into());
    Mad {
        header: MadHeader { attr_id: attribute_id, status, attr_mod: modifier, ..earlier.header },
        data,
    }
}

/// Turns the IDs of a received message into those for the answer to it.
pub fn swap_ids(ids: CommIds) -> CommIds {
    CommIds { local: ids.remote, remote: ids.local }
}

/// The data of an RTU or a DREP, which have the same layout.
pub fn rtu_or_drep(ids: CommIds) -> [u8; 232] {
    transmute!(RtuOrDrepMsg { comm_ids: ids, ..RtuOrDrepMsg::default() })
}

/// The data of an MRA that acknowledges a REQ or a REP.
pub fn mra(ids: CommIds, of: MsgResponse) -> [u8; 232] {
    let delay = MraDelay::new().with_message_mraed(of).with_service_timeout(MRA_SERVICE_TIMEOUT);
    transmute!(MraMsg { comm_ids: ids, delay, ..MraMsg::default() })
}

/// The data of an APR that refuses a LAP.
pub fn apr_unsupported(ids: CommIds) -> [u8; 232] {
    transmute!(AprMsg { comm_ids: ids, status: APR_UNSUPPORTED, ..AprMsg::default() })
}

/// The data of a REJ. A REJ for a timeout carries our `node_guid` as its additional reject
/// information (ARI), because Linux finds the connection by that (`cm_acquire_rejected_id`).
pub fn rej(
    ids: CommIds,
    rejected: MsgResponse,
    reason: u16,
    private_data: &[u8],
    node_guid: u64,
) -> [u8; 232] {
    let cause = RejCause::new().with_message_rejected(rejected).with_reason(reason);
    let mut rej = RejMsg { comm_ids: ids, cause, ..RejMsg::default() };
    rej.private_data[..private_data.len()].copy_from_slice(private_data);
    if reason == reason::TIMEOUT {
        rej.ari[..8].copy_from_slice(&node_guid.to_be_bytes());
        rej.cause.set_ari_length(8);
    }
    transmute!(rej)
}

/// The data of a REJ for a REQ's MTU, with the `largest` that we accept as its additional reject
/// information. A peer that runs this driver then repeats its REQ with that MTU. Linux never does.
pub fn rej_invalid_mtu(ids: CommIds, largest: Mtu) -> [u8; 232] {
    let cause =
        RejCause::new().with_message_rejected(MsgResponse::Req).with_reason(reason::INVALID_MTU);
    let mut rej = RejMsg { comm_ids: ids, cause: cause.with_ari_length(1), ..RejMsg::default() };
    rej.ari[0] = largest as u8;
    transmute!(rej)
}

/// The MTU that `rej` names, if it has the form that [`rej_invalid_mtu`] builds.
pub fn mtu_in_rej(rej: &RejMsg) -> Option<Mtu> {
    let (cause, code) = (rej.cause, rej.ari[0]);
    let has_mtu = cause.reason() == reason::INVALID_MTU && cause.ari_length() > 0 && code > 0;
    has_mtu.then(|| Mtu::from_code(code))
}

/// Pads `data` with zeros to the `N` bytes of a message's private data. Fails if it is longer.
pub fn pad_private_data<const N: usize>(data: &[u8]) -> Result<[u8; N]> {
    let mut field = [0; N];
    field[..within("a private data length", data.len(), N)?].copy_from_slice(data);
    Ok(field)
}

/// The private data of a REQ or SIDR_REQ. If `to` is an IP address, rdma_cm's header precedes
/// `data`, with a random source port unless one is given.
pub fn req_private_data<const N: usize>(
    to: Address,
    data: &[u8],
    (own_ip, source_port): (Option<Ipv4Addr>, Option<u16>),
    port: &PortCache,
) -> Result<[u8; N]> {
    let Address::Ip(to) = to else { return pad_private_data(data) };
    within("a private data length", data.len(), N - size_of::<CmaHeader>())?;
    let own_ip = own_ip.ok_or(Error::NoIpAddress { port: port.number() })?;
    // The source port need not be unique, as only the peer's application ever looks at it.
    let source_port =
        source_port.unwrap_or_else(|| EPHEMERAL_PORTS.start() | port.hca().random() as u16);
    let header = rdma_cm::cma_header(SocketAddrV4::new(own_ip, source_port), *to.ip());
    pad_private_data(&[header.as_bytes(), data].concat())
}

/// Parses the private data of a REQ or SIDR_REQ for `service`. Returns `None` if the service is a
/// port number and the data does not start with an rdma_cm header for `own_ip`.
pub fn parse_req_private_data(
    service: Service,
    data: &[u8],
    own_ip: Option<Ipv4Addr>,
) -> Option<ReqPrivateData<'_>> {
    match service {
        Service::Id(_) => Some(ReqPrivateData { source: None, user_data: data }),
        Service::Port(_) => {
            let (source, user_data) = rdma_cm::strip_cma_header(data, own_ip?)?;
            Some(ReqPrivateData { source: Some(source), user_data })
        }
    }
}

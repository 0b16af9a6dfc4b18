//! Addresses as Linux's rdma_cm puts them on the wire: the service ID of a port number, and the
//! header with both IP addresses at the start of a REQ's or SIDR_REQ's private data.
//!
//! The sources are `rdma_get_service_id`, `struct cma_hdr` and `cma_format_hdr` in `core/cma.c`.

use std::net::{Ipv4Addr, SocketAddrV4};

use mthca_abi::card::qp;
use mthca_abi::wire::cm::{CmaHeader, IP_VERSION_4, port_space};
use zerocopy::FromBytes;

use crate::error::{Address, Service};

impl Address {
    pub(in crate::fabric) fn service(self) -> Service {
        match self {
            Self::Ip(address) => Service::Port(address.port()),
            Self::Gid { service_id, .. } => Service::Id(service_id),
        }
    }
}

impl Service {
    /// The service ID. Each transport has its port numbers in one of rdma_cm's port spaces.
    pub(in crate::fabric) fn id(self, transport: qp::ServiceType) -> u64 {
        let space = match transport {
            qp::ServiceType::Rc => port_space::TCP,
            qp::ServiceType::Ud => port_space::UDP,
            _ => port_space::IB,
        };
        match self {
            Self::Port(port) => u64::from(space) << 16 | u64::from(port),
            Self::Id(id) => id,
        }
    }

    /// The reverse of [`id`](Self::id).
    pub(in crate::fabric) fn from_id(id: u64) -> Self {
        let spaces = [port_space::TCP, port_space::UDP, port_space::IB].map(u64::from);
        if spaces.contains(&(id >> 16)) { Self::Port(id as u16) } else { Self::Id(id) }
    }
}

pub(in crate::fabric) fn cma_header(from: SocketAddrV4, to: Ipv4Addr) -> CmaHeader {
    CmaHeader {
        cma_version: 0,
        ip_version: IP_VERSION_4,
        source_port: from.port().into(),
        source: from.ip().to_ipv6_compatible().octets(),
        destination: to.to_ipv6_compatible().octets(),
    }
}

/// Returns the sender's address and the bytes after the header, if `private_data` starts with an
/// rdma_cm header for IPv4 whose destination is `own_ip`.
pub(in crate::fabric) fn strip_cma_header(
    private_data: &[u8],
    own_ip: Ipv4Addr,
) -> Option<(SocketAddrV4, &[u8])> {
    let (header, rest) = CmaHeader::read_from_prefix(private_data).ok()?;
    let ip = |bytes: [u8; 16]| Ipv4Addr::from_bits(u128::from_be_bytes(bytes) as u32);
    let is_ipv4 = header.cma_version == 0 && header.ip_version & 0xf0 == IP_VERSION_4;
    let from = SocketAddrV4::new(ip(header.source), header.source_port.get());
    (is_ipv4 && ip(header.destination) == own_ip).then_some((from, rest))
}

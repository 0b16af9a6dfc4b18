//! Where a service is found.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4};
use std::str::FromStr;

use mthca_abi::card::qp;
use mthca_abi::wire::cm::{IP_VERSION_4, IpHeader, port_space};
use zerocopy::FromBytes;

use crate::error::{Error, Result};

/// What to connect to, or to look up.
///
/// As text it is `192.0.2.1:7471` or `[fe80::2:c902:0:101]:0x1234`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Address {
    /// As Linux's rdma_cm has it. Our own port needs [an address](crate::Port::set_ip_address) too.
    Ip(SocketAddrV4),
    /// Needs no IP address at either end.
    Gid {
        /// The other port's.
        gid: Ipv6Addr,
        /// As in [`Service::Id`].
        service_id: u64,
    },
}

/// An [`Address`], its text, or a socket address.
#[expect(private_bounds, reason = "it seals the trait")]
pub trait ToAddress: Addressing {}

pub(crate) trait Addressing {
    fn to_address(&self) -> Result<Address>;
}

/// What a listener answers to. A `u16` converts to [`Service::Port`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Service {
    /// A port number at our IP address, or with 0 any free one. Each transport has its own numbers:
    /// RC those of rdma_cm's TCP port space, UC those of its IB space, and UD those of its UDP space.
    Port(u16),
    /// An InfiniBand service ID, at our GID.
    Id(u64),
}

impl Address {
    pub(super) fn service(self) -> Service {
        match self {
            Self::Ip(address) => Service::Port(address.port()),
            Self::Gid { service_id, .. } => Service::Id(service_id),
        }
    }
}

impl Service {
    pub(super) fn id(self, transport: qp::Service) -> u64 {
        let space = match transport {
            qp::Service::Rc => port_space::TCP,
            qp::Service::Ud => port_space::UDP,
            _ => port_space::IB,
        };
        match self {
            Self::Port(port) => u64::from(space) << 16 | u64::from(port),
            Self::Id(id) => id,
        }
    }
}

pub(super) fn ip_header(from: SocketAddrV4, to: Ipv4Addr) -> IpHeader {
    IpHeader {
        version: 0,
        ip_version: IP_VERSION_4,
        source_port: from.port().into(),
        source: from.ip().to_ipv6_compatible().octets(),
        destination: to.to_ipv6_compatible().octets(),
    }
}

/// The sender and its own bytes, if `private_data` starts with a header that is for `own`.
pub(super) fn strip_ip_header(private_data: &[u8], own: Ipv4Addr) -> Option<(SocketAddrV4, &[u8])> {
    let (header, rest) = IpHeader::read_from_prefix(private_data).ok()?;
    let ip = |bytes: [u8; 16]| Ipv4Addr::from_bits(u128::from_be_bytes(bytes) as u32);
    let is_ipv4 = header.version == 0 && header.ip_version & 0xf0 == IP_VERSION_4;
    let from = SocketAddrV4::new(ip(header.source), header.source_port.get());
    (is_ipv4 && ip(header.destination) == own).then_some((from, rest))
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let by_gid = || {
            // Without the `0x` it would be an IPv6 socket address.
            let (gid, id) = text.strip_prefix('[')?.split_once("]:0x")?;
            Some(Self::Gid {
                gid: gid.parse().ok()?,
                service_id: u64::from_str_radix(id, 16).ok()?,
            })
        };
        text.parse().ok().map(Self::Ip).or_else(by_gid).ok_or(Error::BadAddress(text.to_owned()))
    }
}

impl ToAddress for Address {}

impl Addressing for Address {
    fn to_address(&self) -> Result<Address> {
        Ok(*self)
    }
}

impl ToAddress for SocketAddrV4 {}

impl Addressing for SocketAddrV4 {
    fn to_address(&self) -> Result<Address> {
        Ok(Address::Ip(*self))
    }
}

impl ToAddress for str {}

impl Addressing for str {
    fn to_address(&self) -> Result<Address> {
        self.parse()
    }
}

impl ToAddress for String {}

impl Addressing for String {
    fn to_address(&self) -> Result<Address> {
        self.parse()
    }
}

impl ToAddress for SocketAddr {}

impl Addressing for SocketAddr {
    fn to_address(&self) -> Result<Address> {
        match self {
            Self::V4(address) => address.to_address(),
            Self::V6(_) => Err(Error::BadAddress(self.to_string())),
        }
    }
}

impl<A: ToAddress + ?Sized> ToAddress for &A {}

impl<A: ToAddress + ?Sized> Addressing for &A {
    fn to_address(&self) -> Result<Address> {
        A::to_address(self)
    }
}

impl From<u16> for Service {
    fn from(port: u16) -> Self {
        Self::Port(port)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Gid { gid, service_id } => write!(f, "[{gid}]:{service_id:#x}"),
        }
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Port(port) => write!(f, "port number {port}"),
            Self::Id(id) => write!(f, "service ID {id:#x}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_reads_back_from_its_text_and_anything_else_is_refused() {
        for text in ["192.0.2.1:7471", "[fe80::2:c902:0:101]:0xffffffffffffffff"] {
            assert_eq!(text.to_address().unwrap().to_string(), text);
        }
        let socket = |text: &str| text.parse::<SocketAddr>().unwrap().to_address();
        assert_eq!(socket("192.0.2.1:7").unwrap(), "192.0.2.1:7".to_address().unwrap());
        assert!(socket("[fe80::1]:16").is_err() && "[fe80::1]:16".to_address().is_err());
        for text in ["", "192.0.2.1", "192.0.2.1:65536", "host:1", "[fe80::1]", "[fe80::1]:0x"] {
            assert!(matches!(text.to_address(), Err(Error::BadAddress(bad)) if bad == text));
        }
    }
}

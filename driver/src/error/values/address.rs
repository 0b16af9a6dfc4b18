//! The address of a service: an IP address and port number, or a GID and service ID.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr, SocketAddrV4};
use std::str::FromStr;

use crate::error::{Error, Result};

/// What to connect to, or to look up.
///
/// As text it is `192.0.2.1:7471` or `[fe80::2:c902:0:101]:0x1234`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Address {
    /// An IPv4 address and port number, as Linux's rdma_cm uses. Our own port needs [an IP
    /// address](crate::Port::set_ip_address) too.
    Ip(SocketAddrV4),
    /// A GID and service ID, which need no IP address at either end.
    Gid {
        /// The GID of the peer's port.
        gid: Ipv6Addr,
        /// The service ID that the peer listens at, its [`Service::Id`].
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
#[cfg_attr(feature = "status-socket", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "status-socket", serde(rename_all = "snake_case"))]
#[non_exhaustive]
pub enum Service {
    /// A port number at our IP address, or 0 for any free number. Each transport has its own
    /// numbers: RC uses rdma_cm's TCP port space, UC its IB port space, and UD its UDP port space.
    Port(u16),
    /// An InfiniBand service ID, at our GID.
    Id(u64),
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

//! Converts socket addresses.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4};

use libc::{sockaddr, sockaddr_in, sockaddr_in6};

use crate::export::Errno;

/// The space of a `struct sockaddr_storage`.
pub(super) type Storage = [u64; 16];

/// Reads an address. IPv6's wildcard, its loopback address and its forms of IPv4 addresses become
/// IPv4's, as a program that serves both families binds to those.
///
/// # Safety
/// `address` must be null, or as long as its family requires.
pub(super) unsafe fn read(address: *const sockaddr) -> Result<SocketAddr, Errno> {
    crate::errors::require(!address.is_null())?;
    // SAFETY: the caller's promise.
    let (ip, port): (IpAddr, _) = unsafe {
        match address.cast::<libc::sa_family_t>().read_unaligned().into() {
            libc::AF_INET => {
                let v4 = address.cast::<sockaddr_in>().read_unaligned();
                (v4.sin_addr.s_addr.to_ne_bytes().into(), v4.sin_port)
            }
            libc::AF_INET6 => {
                let v6 = address.cast::<sockaddr_in6>().read_unaligned();
                (v6.sin6_addr.s6_addr.into(), v6.sin6_port)
            }
            libc::AF_IB => return Err(Errno::AFNOSUPPORT),
            _ => return Err(Errno::INVAL),
        }
    };
    let ip = match ip {
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(Ipv6Addr::LOCALHOST) => Ipv4Addr::LOCALHOST.into(),
        other => other.to_canonical(),
    };
    Ok(SocketAddr::new(ip, u16::from_be(port)))
}

pub(super) fn ipv4(address: SocketAddr) -> Result<SocketAddrV4, Errno> {
    match address {
        SocketAddr::V4(address) => Ok(address),
        SocketAddr::V6(_) => Err(Errno::AFNOSUPPORT),
    }
}

pub(super) fn store(address: impl Into<SocketAddr>) -> Storage {
    let mut storage = Storage::default();
    let place = storage.as_mut_ptr();
    // SAFETY: the storage is large enough and aligned for every family.
    unsafe {
        match address.into() {
            SocketAddr::V4(address) => place.cast::<sockaddr_in>().write(sockaddr_in {
                sin_family: libc::AF_INET as _,
                sin_port: address.port().to_be(),
                sin_addr: libc::in_addr { s_addr: address.ip().to_bits().to_be() },
                sin_zero: [0; 8],
            }),
            SocketAddr::V6(address) => place.cast::<sockaddr_in6>().write(sockaddr_in6 {
                sin6_family: libc::AF_INET6 as _,
                sin6_port: address.port().to_be(),
                sin6_flowinfo: 0,
                sin6_addr: libc::in6_addr { s6_addr: address.ip().octets() },
                sin6_scope_id: 0,
            }),
        }
    }
    storage
}

/// The port of a stored address, in network byte order. Both families have it in the same place.
pub(super) fn port_of(storage: &Storage) -> u16 {
    (storage[0] >> 16) as u16
}

//! `rdma_getaddrinfo`. The stock function fails without a device, so it cannot be the judge here.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::ptr;

use mthca_compat::abi::*;
use mthca_compat::addrinfo::{rdma_freeaddrinfo, rdma_getaddrinfo};

/// A result, which dropping frees.
#[derive(Debug)]
struct Found(*mut rdma_addrinfo);

impl Found {
    fn entry(&self) -> rdma_addrinfo {
        // SAFETY: The result has not been freed.
        unsafe { *self.0 }
    }

    /// The source and the destination, each as text that is empty if there is none.
    fn ends(&self) -> [String; 2] {
        let entry = self.entry();
        [(entry.ai_src_addr, entry.ai_src_len), (entry.ai_dst_addr, entry.ai_dst_len)].map(
            |(address, length)| {
                if address.is_null() {
                    assert_eq!(length, 0);
                    return String::new();
                }
                assert_eq!((entry.ai_family, length), (libc::AF_INET, 16));
                // SAFETY: The address has the length of a `sockaddr_in`.
                let address = unsafe { *address.cast::<libc::sockaddr_in>() };
                let ip = Ipv4Addr::from_bits(u32::from_be(address.sin_addr.s_addr));
                SocketAddrV4::new(ip, u16::from_be(address.sin_port)).to_string()
            },
        )
    }
}

impl Drop for Found {
    fn drop(&mut self) {
        // SAFETY: `rdma_getaddrinfo` made the result, and nothing else frees it.
        unsafe { rdma_freeaddrinfo(self.0) }
    }
}

/// An empty name is passed as null. The error is the function's result.
fn find(node: &CStr, service: &CStr, hints: Option<rdma_addrinfo>) -> Result<Found, c_int> {
    let pointer = |name: &CStr| if name.is_empty() { ptr::null() } else { name.as_ptr() };
    let hints = hints.as_ref().map_or(ptr::null(), ptr::from_ref);
    let mut result = ptr::null_mut();
    // SAFETY: Each pointer is null or valid for the call.
    match unsafe { rdma_getaddrinfo(pointer(node), pointer(service), hints, &mut result) } {
        0 => Ok(Found(result)),
        code => Err(code),
    }
}

fn flags(ai_flags: c_int) -> Option<rdma_addrinfo> {
    Some(rdma_addrinfo { ai_flags, ..Default::default() })
}

fn transport(qp_type: u32, port_space: u32) -> Option<rdma_addrinfo> {
    let (ai_qp_type, ai_port_space) = (qp_type as c_int, port_space as c_int);
    Some(rdma_addrinfo { ai_qp_type, ai_port_space, ..Default::default() })
}

#[test]
fn a_name_is_the_destination_unless_the_caller_is_passive() {
    assert_eq!(find(c"127.0.0.2", c"7471", None).unwrap().ends(), ["", "127.0.0.2:7471"]);
    assert_eq!(find(c"", c"7471", flags(RAI_PASSIVE)).unwrap().ends(), ["0.0.0.0:7471", ""]);
}

#[test]
fn ipv4_is_preferred() {
    // Without a host, libc gives the loopback address of each family.
    assert_eq!(find(c"", c"1", None).unwrap().ends(), ["", "127.0.0.1:1"]);
    assert_eq!(find(c"::1", c"1", None).unwrap().entry().ai_family, libc::AF_INET6);
}

#[test]
fn the_addresses_in_the_hints_are_copied() {
    let source = find(c"127.0.0.3", c"", flags(RAI_PASSIVE)).unwrap();
    let both = find(c"127.0.0.4", c"9", Some(rdma_addrinfo { ai_flags: 0, ..source.entry() }));
    drop(source);
    let again = find(c"", c"", Some(both.as_ref().unwrap().entry())).unwrap();
    drop(both);
    assert_eq!(again.ends(), ["127.0.0.3:0", "127.0.0.4:9"]);
}

#[test]
fn the_transport_and_the_port_space_imply_each_other() {
    for (given, expected) in [
        ((0, 0), (IBV_QPT_RC, RDMA_PS_TCP)),
        ((IBV_QPT_UD, 0), (IBV_QPT_UD, RDMA_PS_UDP)),
        ((0, RDMA_PS_UDP), (IBV_QPT_UD, RDMA_PS_UDP)),
        ((IBV_QPT_UD, RDMA_PS_IB), (IBV_QPT_UD, RDMA_PS_IB)),
    ] {
        let entry = find(c"127.0.0.1", c"1", transport(given.0, given.1)).unwrap().entry();
        assert_eq!((entry.ai_qp_type as u32, entry.ai_port_space as u32), expected);
    }
    let contradiction = transport(IBV_QPT_UD, RDMA_PS_TCP);
    assert_eq!(find(c"127.0.0.1", c"1", contradiction).unwrap_err(), libc::EAI_SOCKTYPE);
}

#[test]
fn bad_questions_are_refused() {
    let failure = |result: Result<Found, c_int>| (result.unwrap_err(), errno::errno().0);
    assert_eq!(find(c"localhost", c"1", flags(RAI_NUMERICHOST)).unwrap_err(), libc::EAI_NONAME);
    assert_eq!(failure(find(c"", c"", None)), (-1, libc::EINVAL));
    let native = rdma_addrinfo { ai_family: libc::AF_IB, ..Default::default() };
    assert_eq!(failure(find(c"fe80::1", c"1", Some(native))), (-1, libc::EAFNOSUPPORT));
    let source = find(c"", c"1", flags(RAI_PASSIVE)).unwrap();
    let short = rdma_addrinfo { ai_src_len: 1, ..source.entry() };
    assert_eq!(failure(find(c"", c"", Some(short))), (-1, libc::EINVAL));
}

//! Turning names into the addresses that librdmacm's functions take. This needs no card.

use std::ffi::{c_char, c_int};
use std::{iter, ptr};

use libc::{addrinfo, sockaddr, socklen_t};

use crate::abi::*;
use crate::errors::{remark, require};
use crate::export::{Errno, OrMinusOne, export};

/// A socket address in the caller's memory or in libc's, with its length. Null stands for none.
type Address = (*mut sockaddr, socklen_t);

/// The list that `getaddrinfo` has made. It has at least one entry.
struct Answers(*mut addrinfo);

impl Answers {
    /// The error is one of `getaddrinfo`'s codes.
    ///
    /// # Safety
    ///
    /// `node` and `service` must each be null or a C string.
    unsafe fn look_up(
        node: *const c_char,
        service: *const c_char,
        hints: &rdma_addrinfo,
    ) -> Result<Self, c_int> {
        let flag = |ours, libcs| if hints.ai_flags & ours != 0 { libcs } else { 0 };
        let question = addrinfo {
            ai_flags: flag(RAI_PASSIVE, libc::AI_PASSIVE)
                | flag(RAI_NUMERICHOST, libc::AI_NUMERICHOST),
            ai_family: hints.ai_family,
            ai_socktype: match hints.ai_qp_type as u32 {
                IBV_QPT_UD => libc::SOCK_DGRAM,
                _ => libc::SOCK_STREAM,
            },
            // libc refuses a protocol that contradicts the socket's type, with `EAI_SOCKTYPE`.
            ai_protocol: match hints.ai_port_space as u32 {
                RDMA_PS_TCP => libc::IPPROTO_TCP,
                RDMA_PS_UDP | RDMA_PS_IPOIB => libc::IPPROTO_UDP,
                _ => 0,
            },
            ai_addrlen: 0,
            ai_addr: ptr::null_mut(),
            ai_canonname: ptr::null_mut(),
            ai_next: ptr::null_mut(),
        };
        let mut list = ptr::null_mut();
        // SAFETY: The caller vouches for the strings, and the other two arguments are locals.
        match unsafe { libc::getaddrinfo(node, service, &question, &mut list) } {
            0 => Ok(Self(list)),
            code => Err(code),
        }
    }

    /// Prefers IPv4, because a port has no other address, and libc lists `::1` first for `localhost`.
    fn best(&self) -> Address {
        // SAFETY: Each link is null or an entry of the list, which lives as long as `self`.
        let follow = |link: *mut addrinfo| unsafe { link.as_ref() };
        let entries = iter::successors(follow(self.0), |entry| follow(entry.ai_next));
        let best = entries.min_by_key(|entry| entry.ai_family != libc::AF_INET);
        best.map(|entry| (entry.ai_addr, entry.ai_addrlen)).expect("the list is not empty")
    }
}

impl Drop for Answers {
    fn drop(&mut self) {
        // SAFETY: `getaddrinfo` made the list, and nothing else frees it.
        unsafe { libc::freeaddrinfo(self.0) }
    }
}

/// Gives the hints a transport and a port space. One implies the other, and the default is RC.
fn with_defaults(mut hints: rdma_addrinfo) -> rdma_addrinfo {
    if hints.ai_qp_type == 0 {
        let has_datagrams = matches!(hints.ai_port_space as u32, RDMA_PS_UDP | RDMA_PS_IPOIB);
        hints.ai_qp_type = if has_datagrams { IBV_QPT_UD } else { IBV_QPT_RC } as c_int;
    }
    if hints.ai_port_space == 0 {
        let has_datagrams = hints.ai_qp_type as u32 == IBV_QPT_UD;
        hints.ai_port_space = if has_datagrams { RDMA_PS_UDP } else { RDMA_PS_TCP } as c_int;
    }
    hints
}

fn require_ip(family: c_int) -> Result<(), Errno> {
    if family == libc::AF_IB {
        remark("AF_IB addresses are not supported; use the port's IP address");
    }
    match family {
        libc::AF_UNSPEC | libc::AF_INET | libc::AF_INET6 => Ok(()),
        _ => Err(Errno::AFNOSUPPORT),
    }
}

/// Copies `length` bytes to C's heap. Some programs replace a part of a result and `free` the old
/// one, so each part is a block of its own.
///
/// # Safety
///
/// The bytes must be readable.
unsafe fn copy_for_c<T>(from: *const T, length: usize) -> Result<*mut T, Errno> {
    // SAFETY: `malloc` accepts any size.
    let block = ptr::NonNull::new(unsafe { libc::malloc(length) }).ok_or(Errno::NOMEM)?;
    // SAFETY: The caller vouches for the source, and the new block has room for it.
    Ok(unsafe { libc::memcpy(block.as_ptr(), from.cast(), length) }.cast())
}

/// Copies the two addresses into `entry`, and sets its family from them.
///
/// # Safety
///
/// Each address must be null or readable for its length.
unsafe fn fill(entry: &mut rdma_addrinfo, ends: [Address; 2]) -> Result<(), Errno> {
    let fields = [
        (&mut entry.ai_src_addr, &mut entry.ai_src_len),
        (&mut entry.ai_dst_addr, &mut entry.ai_dst_len),
    ];
    for ((address, length), (to_address, to_length)) in iter::zip(ends, fields) {
        if address.is_null() || length == 0 {
            continue;
        }
        require(length as usize >= size_of::<sockaddr>())?;
        // SAFETY: The caller vouches for `length` bytes, which hold at least a `sockaddr`.
        entry.ai_family = unsafe { (*address).sa_family }.into();
        require_ip(entry.ai_family)?;
        // SAFETY: The caller vouches for `length` bytes.
        (*to_address, *to_length) = (unsafe { copy_for_c(address, length as usize) }?, length);
    }
    Ok(())
}

export! {
    /// Resolves a host and a service to one IP address, which is the source with `RAI_PASSIVE` and
    /// the destination without. The other address, or both if there is no name, comes from the hints.
    ///
    /// A name that cannot be resolved gives `getaddrinfo`'s code. `AF_IB` fails with `EAFNOSUPPORT`.
    "RDMACM_1.0" unsafe fn rdma_getaddrinfo(
        node: *const c_char,
        service: *const c_char,
        hints: *const rdma_addrinfo,
        result: *mut *mut rdma_addrinfo,
    ) -> OrMinusOne {
        let has_name = !node.is_null() || !service.is_null();
        require(!result.is_null() && (has_name || !hints.is_null()))?;
        // SAFETY: The caller passes null or a valid structure.
        let hints = with_defaults(unsafe { hints.as_ref() }.copied().unwrap_or_default());
        require_ip(hints.ai_family)?;

        // SAFETY: The caller passes null or a C string for each name.
        let answers = has_name.then(|| unsafe { Answers::look_up(node, service, &hints) });
        let answers = match answers.transpose() {
            Ok(answers) => answers,
            Err(code) => return Ok(code),
        };
        let mut source = (hints.ai_src_addr, hints.ai_src_len);
        let mut destination = (hints.ai_dst_addr, hints.ai_dst_len);
        if let Some(answers) = &answers {
            let is_passive = hints.ai_flags & RAI_PASSIVE != 0;
            *if is_passive { &mut source } else { &mut destination } = answers.best();
        }

        let entry = rdma_addrinfo {
            ai_flags: hints.ai_flags,
            ai_family: hints.ai_family,
            ai_qp_type: hints.ai_qp_type,
            ai_port_space: hints.ai_port_space,
            ..rdma_addrinfo::default()
        };
        // SAFETY: Each address is the caller's, or is in `answers`, which is still alive. The copy of
        // the entry is ours alone until it is written to `result`, which is not null.
        unsafe {
            let entry = copy_for_c(&entry, size_of_val(&entry))?;
            fill(&mut *entry, [source, destination]).inspect_err(|_| rdma_freeaddrinfo(entry))?;
            result.write(entry);
        }
        Ok(0)
    }

    /// Frees a list of results of `rdma_getaddrinfo`.
    "RDMACM_1.0" unsafe fn rdma_freeaddrinfo(list: *mut rdma_addrinfo) {
        let mut next = list;
        // SAFETY: Each entry, and each of its parts, is null or a block of C's heap that the caller
        // gives up. An entry is copied before it is freed.
        unsafe {
            while let Some(&entry) = next.as_ref() {
                libc::free(entry.ai_src_addr.cast());
                libc::free(entry.ai_dst_addr.cast());
                libc::free(entry.ai_src_canonname.cast());
                libc::free(entry.ai_dst_canonname.cast());
                libc::free(entry.ai_route);
                libc::free(entry.ai_connect);
                libc::free(next.cast());
                next = entry.ai_next;
            }
        }
    }
}

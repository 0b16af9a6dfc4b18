//! librdmacm's sockets. This library makes none, so only the two functions that also wait on ordinary
//! descriptors work.

use std::ffi::{c_int, c_void};

use libc::{fd_set, iovec, msghdr, nfds_t, off_t, pollfd, sockaddr, socklen_t, timeval};

use crate::export::{LongOrMinusOne, OrMinusOne, version};
use crate::unsupported::unsupported;

// rping ends a thread that waits in `rpoll` with `pthread_cancel`, which unwinds the stack from inside
// libc. So these calls are declared to unwind, and lie outside the guard that `export!` would add.
unsafe extern "C-unwind" {
    fn poll(descriptors: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int;
    fn select(
        count: c_int,
        read: *mut fd_set,
        write: *mut fd_set,
        except: *mut fd_set,
        timeout: *mut timeval,
    ) -> c_int;
}

/// Waits as `poll` does.
///
/// # Safety
///
/// The arguments must be as `poll` requires.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rpoll(
    descriptors: *mut pollfd,
    count: nfds_t,
    timeout: c_int,
) -> c_int {
    // SAFETY: The caller vouches for the arguments.
    unsafe { poll(descriptors, count, timeout) }
}
version!("RDMACM_1.0", rpoll);

/// Waits as `select` does.
///
/// # Safety
///
/// The arguments must be as `select` requires.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn rselect(
    count: c_int,
    read: *mut fd_set,
    write: *mut fd_set,
    except: *mut fd_set,
    timeout: *mut timeval,
) -> c_int {
    // SAFETY: The caller vouches for the arguments.
    unsafe { select(count, read, write, except, timeout) }
}
version!("RDMACM_1.0", rselect);

unsupported! {
    "RDMACM_1.0" rsocket(c_int, c_int, c_int) -> OrMinusOne;
    "RDMACM_1.0" rbind(c_int, *const sockaddr, socklen_t) -> OrMinusOne;
    "RDMACM_1.0" rlisten(c_int, c_int) -> OrMinusOne;
    "RDMACM_1.0" raccept(c_int, *mut sockaddr, *mut socklen_t) -> OrMinusOne;
    "RDMACM_1.0" rconnect(c_int, *const sockaddr, socklen_t) -> OrMinusOne;
    "RDMACM_1.0" rshutdown(c_int, c_int) -> OrMinusOne;
    "RDMACM_1.0" rclose(c_int) -> OrMinusOne;
    "RDMACM_1.0" rgetpeername(c_int, *mut sockaddr, *mut socklen_t) -> OrMinusOne;
    "RDMACM_1.0" rgetsockname(c_int, *mut sockaddr, *mut socklen_t) -> OrMinusOne;
    "RDMACM_1.0" rsetsockopt(c_int, c_int, c_int, *const c_void, socklen_t) -> OrMinusOne;
    "RDMACM_1.0" rgetsockopt(c_int, c_int, c_int, *mut c_void, *mut socklen_t) -> OrMinusOne;
    "RDMACM_1.0" rfcntl(c_int, c_int) -> OrMinusOne;
    "RDMACM_1.0" rrecv(c_int, *mut c_void, usize, c_int) -> LongOrMinusOne;
    "RDMACM_1.0" rrecvfrom(c_int, *mut c_void, usize, c_int, *mut sockaddr, *mut socklen_t) -> LongOrMinusOne;
    "RDMACM_1.0" rrecvmsg(c_int, *mut msghdr, c_int) -> LongOrMinusOne;
    "RDMACM_1.0" rsend(c_int, *const c_void, usize, c_int) -> LongOrMinusOne;
    "RDMACM_1.0" rsendto(c_int, *const c_void, usize, c_int, *const sockaddr, socklen_t) -> LongOrMinusOne;
    "RDMACM_1.0" rsendmsg(c_int, *const msghdr, c_int) -> LongOrMinusOne;
    "RDMACM_1.0" rread(c_int, *mut c_void, usize) -> LongOrMinusOne;
    "RDMACM_1.0" rreadv(c_int, *const iovec, c_int) -> LongOrMinusOne;
    "RDMACM_1.0" rwrite(c_int, *const c_void, usize) -> LongOrMinusOne;
    "RDMACM_1.0" rwritev(c_int, *const iovec, c_int) -> LongOrMinusOne;
    "RDMACM_1.0" riomap(c_int, *mut c_void, usize, c_int, c_int, off_t) -> LongOrMinusOne;
    "RDMACM_1.0" riounmap(c_int, *mut c_void, usize) -> OrMinusOne;
    "RDMACM_1.0" riowrite(c_int, *const c_void, usize, off_t, c_int) -> LongOrMinusOne;
}

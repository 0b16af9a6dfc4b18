//! Protection domains and memory regions.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Arc, Mutex};

use mthca::ProtectionDomain;
use mthca::raw::{MptAccess, Region};

use crate::abi::*;
use crate::card::lock;
use crate::context::Context;
use crate::errors::{ErrnoResult, require};
use crate::export::{Errno, OrErrno, OrNull, export};
use crate::objects::{Dependency, Object, kind};

/// The flags that change nothing here.
const IGNORED_ACCESS: u32 = IBV_ACCESS_HUGETLB | IBV_ACCESS_OPTIONAL_RANGE;
/// The flags of later cards. Bits 8 and 9 allow RDMA flushes, which Debian 12's header does not know.
const UNSUPPORTED_ACCESS: u32 = IBV_ACCESS_ON_DEMAND | IBV_ACCESS_ZERO_BASED | 1 << 8 | 1 << 9;
pub(crate) const REMOTE_ACCESS: u32 =
    IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

pub(crate) struct Pd {
    pub domain: ProtectionDomain,
}
kind!(Pd, ibv_pd);

impl Object<Pd> {
    pub fn allocate(context: &Arc<Context>) -> Result<Arc<Self>, Errno> {
        let domain = context.card.device.protection_domain().errno()?;
        Ok(Self::create(context, ibv_pd { context: context.as_ptr(), handle: 0 }, Pd { domain }))
    }
}

pub(crate) struct Mr {
    region: Mutex<Region>,
    pub lkey: u32,
    pub pd: Dependency<Pd>,
}
kind!(Mr, ibv_mr);

/// Checks a region's access flags, as Linux's `ib_check_mr_access` does.
fn region_access(flags: u32) -> Result<MptAccess, Errno> {
    let known = IBV_ACCESS_LOCAL_WRITE | REMOTE_ACCESS | IBV_ACCESS_MW_BIND | IGNORED_ACCESS;
    let access = MptAccess {
        local_write: flags & IBV_ACCESS_LOCAL_WRITE != 0,
        remote_read: flags & IBV_ACCESS_REMOTE_READ != 0,
        remote_write: flags & IBV_ACCESS_REMOTE_WRITE != 0,
        atomic: flags & IBV_ACCESS_REMOTE_ATOMIC != 0,
        bindable: flags & IBV_ACCESS_MW_BIND != 0,
    };
    require(
        flags & !(known | UNSUPPORTED_ACCESS) == 0
            && (access.local_write || !(access.remote_write || access.atomic)),
    )?;
    if flags & UNSUPPORTED_ACCESS == 0 { Ok(access) } else { Err(Errno::OPNOTSUPP) }
}

/// # Safety
/// The program must mean the card to use the memory as `flags` allow.
unsafe fn register(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    flags: u32,
) -> OrNull<ibv_mr> {
    let (access, pd) = (region_access(flags)?, Object::<Pd>::find(pd)?);
    let memory = ptr::slice_from_raw_parts_mut(addr.cast(), length);
    // SAFETY: the caller's promise.
    let region = unsafe { Region::register(&pd.domain, memory, iova, access) }.errno()?;
    let (context, lkey) = (Arc::clone(&pd.context), region.key());
    let c = ibv_mr {
        context: context.as_ptr(),
        pd: pd.as_ptr(),
        addr,
        length,
        handle: 0,
        lkey,
        rkey: lkey,
    };
    Ok(Object::create(&context, c, Mr { region: Mutex::new(region), lkey, pd: pd.into() }).as_ptr())
}

export! {
    /// Allocates a protection domain.
    "IBVERBS_1.1" unsafe fn ibv_alloc_pd(pointer: *mut ibv_context) -> OrNull<ibv_pd> {
        Ok(Object::<Pd>::allocate(&Context::find(pointer)?)?.as_ptr())
    }

    /// Frees a protection domain, unless something is still in it.
    "IBVERBS_1.1" unsafe fn ibv_dealloc_pd(pd: *mut ibv_pd) -> OrErrno {
        Object::<Pd>::take(pd, |_| Ok(())).map(drop)
    }

    /// Registers memory at its virtual addresses.
    "IBVERBS_1.1" unsafe fn ibv_reg_mr(pd: *mut ibv_pd, addr: *mut c_void, length: usize, access: u32) -> OrNull<ibv_mr> {
        // SAFETY: that is what the caller asks for.
        unsafe { register(pd, addr, length, addr.addr() as u64, access) }
    }

    /// Registers memory at the addresses from `iova` on.
    "IBVERBS_1.7" unsafe fn ibv_reg_mr_iova(
        pd: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        iova: u64,
        access: u32,
    ) -> OrNull<ibv_mr> {
        // SAFETY: that is what the caller asks for.
        unsafe { register(pd, addr, length, iova, access) }
    }

    /// The same as [`ibv_reg_mr_iova`].
    "IBVERBS_1.8" unsafe fn ibv_reg_mr_iova2(
        pd: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        iova: u64,
        access: u32,
    ) -> OrNull<ibv_mr> {
        // SAFETY: that is what the caller asks for.
        unsafe { register(pd, addr, length, iova, access) }
    }

    /// Fails with `EOPNOTSUPP`, as on Linux's driver. The region stays as it was.
    "IBVERBS_1.1" unsafe fn ibv_rereg_mr(
        _: *mut ibv_mr,
        _: c_int,
        _: *mut ibv_pd,
        _: *mut c_void,
        _: usize,
        _: c_int,
    ) -> c_int {
        errno::set_errno(errno::Errno(libc::EOPNOTSUPP));
        IBV_REREG_MR_ERR_INPUT
    }

    /// Deregisters a region, unless a window is bound to it.
    "IBVERBS_1.1" unsafe fn ibv_dereg_mr(mr: *mut ibv_mr) -> OrErrno {
        let deregister = |mr: &Mr| match lock(&mr.region).deregister() {
            // A program must be able to clean up after a failed card.
            Err(error) if error.is_device_failure() => Ok(()),
            result => result.errno(),
        };
        Object::take(mr, deregister).map(drop)
    }

    /// Succeeds. Since Linux 5.12 a child gets its own copy of each pinned page.
    "IBVERBS_1.1" unsafe fn ibv_fork_init() -> OrErrno {
        Ok(())
    }

    /// Says that `ibv_fork_init` is not needed.
    "IBVERBS_1.13" unsafe fn ibv_is_fork_initialized() -> u32 {
        IBV_FORK_UNNEEDED
    }

    /// Does nothing, as in libibverbs when forks need no care.
    "IBVERBS_1.1" unsafe fn ibv_dontfork_range(_: *mut c_void, _: usize) -> c_int {
        0
    }

    /// Does nothing, as in libibverbs when forks need no care.
    "IBVERBS_1.1" unsafe fn ibv_dofork_range(_: *mut c_void, _: usize) -> c_int {
        0
    }
}

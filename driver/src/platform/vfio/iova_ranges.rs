//! Asks a container which bus addresses it can map, which vfio-ioctls has no call for.

#![allow(unsafe_code)]

use std::io;
use std::mem::offset_of;
use std::ops::RangeInclusive;
use std::os::fd::AsRawFd;

use vfio_bindings::bindings::vfio::{
    VFIO_BASE, VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE, VFIO_TYPE, vfio_iommu_type1_info,
};
use vfio_ioctls::VfioContainer;
use zerocopy::FromBytes;

const VFIO_IOMMU_GET_INFO: libc::Ioctl =
    ((VFIO_TYPE as u32) << 8 | (VFIO_BASE + 12)) as libc::Ioctl;
/// Room for a thousand ranges.
const REPLY_SIZE: usize = 16 * 1024;

/// The start of the IOVA capability, whose first three fields every capability has.
#[derive(FromBytes)]
#[repr(C)]
struct Capability {
    id: u16,
    _version: u16,
    next: u32,
    ranges: u32,
    _reserved: u32,
}

pub fn query(container: &VfioContainer) -> io::Result<Vec<RangeInclusive<u64>>> {
    let mut reply = vec![0; REPLY_SIZE];
    reply[..4].copy_from_slice(&(REPLY_SIZE as u32).to_ne_bytes());
    // SAFETY: the kernel writes no more than the size in the first dword, which is the buffer's.
    if unsafe { libc::ioctl(container.as_raw_fd(), VFIO_IOMMU_GET_INFO, reply.as_mut_ptr()) } < 0 {
        return Err(io::Error::last_os_error());
    }
    parse(&reply).ok_or_else(|| io::Error::other("the kernel lists none; Linux 5.4 and later do"))
}

fn parse(reply: &[u8]) -> Option<Vec<RangeInclusive<u64>>> {
    let first = reply.get(offset_of!(vfio_iommu_type1_info, cap_offset)..)?;
    let (mut offset, _) = u32::read_from_prefix(first).ok()?;
    while offset != 0 {
        let (capability, rest) =
            Capability::read_from_prefix(reply.get(offset as usize..)?).ok()?;
        if u32::from(capability.id) == VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE {
            let pairs = rest.as_chunks::<16>().0.get(..capability.ranges as usize)?;
            let range = |&pair: &[u8; 16]| {
                let [first, last]: [u64; 2] = zerocopy::transmute!(pair);
                first..=last
            };
            return Some(pairs.iter().map(range).collect());
        }
        offset = Some(capability.next).filter(|&next| next > offset)?;
    }
    None
}

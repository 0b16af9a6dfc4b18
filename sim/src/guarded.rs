//! Copies to and from memory that the application may have unmapped.
//!
//! A real card has such pages pinned, so it goes on using them and nothing fails. The simulator
//! cannot pin a page, and a plain access would crash the process. So the kernel makes these copies,
//! and a page that has gone reads as zeros and swallows writes.

#![allow(unsafe_code, reason = "the kernel copies to and from a raw address")]

use std::io;

use libc::iovec;
use mthca_abi::card::PAGE_SIZE;

use crate::violation::Checked;

/// `process_vm_readv` or `process_vm_writev`.
type Copy = unsafe extern "C" fn(i32, *const iovec, u64, *const iovec, u64, u64) -> isize;

/// Fills `out` from `source`.
pub(crate) fn read(source: *mut u8, out: &mut [u8]) -> Checked {
    // A page that has gone is skipped, and must not leave an earlier packet's bytes in `out`.
    out.fill(0);
    // SAFETY: the kernel writes only `out`, and checks `source` itself.
    unsafe { copy(libc::process_vm_readv, out.as_mut_ptr(), source, out.len()) }
}

/// Writes `data` to `target`. Its last word is written last, as programs poll a message's end.
///
/// # Safety
///
/// Whatever is mapped at `target` must be memory that the card may write.
pub(crate) unsafe fn write(target: *mut u8, data: &[u8]) -> Checked {
    // SAFETY: the kernel only reads `data`, and the caller answers for `target`.
    unsafe { copy(libc::process_vm_writev, data.as_ptr().cast_mut(), target, data.len()) }
}

/// Copies `len` bytes between `own` and `guarded`, and skips the pages of `guarded` that have gone.
///
/// # Safety
///
/// Whichever of the two `call` writes must be free to be written.
unsafe fn copy(call: Copy, own: *mut u8, guarded: *mut u8, len: usize) -> Checked {
    const WORD: usize = 8;
    // Unlike the process's ID, a thread's still names this memory after the main thread has exited.
    let thread = rustix::thread::gettid().as_raw_pid();
    let part = |base: *mut u8, start: usize, end: usize| iovec {
        iov_base: base.wrapping_add(start).cast(),
        iov_len: end - start,
    };
    let mut done = 0;
    while done < len {
        // The kernel copies the parts in order, but the bytes of one part in any order.
        let last_word = len.saturating_sub(WORD).max(done);
        let own = [part(own, done, last_word), part(own, last_word, len)];
        // SAFETY: the pointers are to two parts and to one, and the caller answers for the memory
        // that is written.
        let copied = unsafe { call(thread, own.as_ptr(), 2, &part(guarded, done, len), 1, 0) };
        if copied > 0 {
            done += copied.cast_unsigned();
            continue;
        }
        let error = io::Error::last_os_error();
        let has_gone = error.raw_os_error() == Some(libc::EFAULT);
        require!(has_gone, NotModelled, "DMA on a host that refuses process_vm_readv: {error}");
        done += PAGE_SIZE - (guarded.addr() + done) % PAGE_SIZE;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_that_has_gone_reads_as_zeros_and_its_neighbours_are_still_copied() {
        let pages = memmap2::MmapRaw::from(memmap2::MmapMut::map_anon(3 * PAGE_SIZE).unwrap());
        let middle = pages.as_mut_ptr().wrapping_add(PAGE_SIZE);
        // SAFETY: the page is ours, and nothing refers to it. Unmapping it instead would let another
        // test's memory take its place.
        assert_eq!(unsafe { libc::mprotect(middle.cast(), PAGE_SIZE, libc::PROT_NONE) }, 0);
        for (before, after) in [(100, 100), (1, 3), (0, 9), (9, 0)] {
            let (start, len) = (middle.wrapping_sub(before), before + PAGE_SIZE + after);
            let mut data: Vec<u8> = (0..len).map(|at| (at + before) as u8 | 1).collect();
            // SAFETY: the range lies in the pages, which are ours.
            unsafe { write(start, &data) }.unwrap();
            let mut back = vec![0xff; len];
            read(start, &mut back).unwrap();
            data[before..][..PAGE_SIZE].fill(0);
            assert_eq!(back, data);
        }
    }
}

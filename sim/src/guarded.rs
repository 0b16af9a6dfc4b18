//! Copies to and from memory that the application may have unmapped.
//!
//! A real card has such pages pinned, so it goes on using them and nothing fails. The simulator
//! cannot pin a page, and a plain access would crash the process. So the kernel makes these copies,
//! and a page that has gone reads as zeros and swallows writes.
//!
//! A system call costs as much as simulating a packet, so one call serves a run of packets.

#![allow(unsafe_code, reason = "the kernel copies to and from a raw address")]

use std::{io, ptr};

use libc::iovec;
use mthca_abi::card::PAGE_SIZE;

use crate::violation::Checked;

/// The most bytes that are read ahead or held back, which is what a QP sends in one turn.
const RUN_SIZE: usize = 32 << 10;
/// The most writes that are held back.
const RUN_WRITES: usize = 128;
/// Programs poll this many bytes at the end of a message, to learn that all of it has come.
const LAST_WORD: usize = 8;

/// What a read knows of the reads that will follow it.
#[derive(Clone, Copy)]
pub(crate) struct ReadHint {
    /// How many bytes of the same message lie right after these.
    pub following: usize,
    /// Whether the message answers an RDMA read. A QP sends its responses and requests by turns.
    pub is_response: bool,
}

/// Bytes of a message that have been read before their packets needed them.
#[derive(Default)]
struct ReadAhead {
    /// The address from which `bytes` came.
    source: usize,
    bytes: Vec<u8>,
}

/// The guarded copies of one card. Addresses are those of this process.
#[derive(Default)]
pub(crate) struct GuardedCopies {
    /// One for requests, and one for responses.
    ahead: [ReadAhead; 2],
    /// The address at which `held` belongs.
    target: usize,
    /// The data of adjoining writes that have yet to be made.
    held: Vec<u8>,
    /// The offsets in `held` at which each write's last word starts, and at which it ends.
    cuts: Vec<usize>,
}

impl GuardedCopies {
    /// Fills `out` from `source`.
    pub fn read(&mut self, source: usize, out: &mut [u8], hint: ReadHint) -> Checked {
        self.flush()?;
        let ahead = &mut self.ahead[usize::from(hint.is_response)];
        let known = ahead.bytes.get(source.wrapping_sub(ahead.source)..);
        if let Some(known) = known.and_then(|rest| rest.get(..out.len())) {
            out.copy_from_slice(known);
        } else {
            let len = out.len() + hint.following.min(RUN_SIZE.saturating_sub(out.len()));
            ahead.source = source;
            ahead.bytes.clear();
            ahead.bytes.resize(len, 0);
            // SAFETY: the kernel writes only the vector's bytes, and checks `source` itself.
            unsafe { copy(libc::process_vm_readv, ahead.bytes.as_mut_ptr(), source, &[len]) }?;
            out.copy_from_slice(&ahead.bytes[..out.len()]);
        }
        // The application may have changed these bytes by the time that it posts the next message.
        if hint.following == 0 {
            ahead.bytes.clear();
        }
        Ok(())
    }

    /// Writes `data` to `target`, at the latest in the next [`flush`](Self::flush).
    ///
    /// # Safety
    ///
    /// Until then, whatever is mapped at `target` must be memory that the card may write.
    pub unsafe fn write(&mut self, target: usize, data: &[u8]) -> Checked {
        let is_full = self.held.len() >= RUN_SIZE || self.cuts.len() >= 2 * RUN_WRITES;
        if is_full || target != self.target + self.held.len() {
            self.flush()?;
            self.target = target;
        }
        let end = self.held.len() + data.len();
        self.cuts.extend([end - data.len().min(LAST_WORD), end]);
        self.held.extend_from_slice(data);
        Ok(())
    }

    /// Makes the writes that have been held back, in their order.
    #[inline(always)]
    pub fn flush(&mut self) -> Checked {
        if self.cuts.is_empty() {
            return Ok(());
        }
        let held = self.held.as_mut_ptr();
        // SAFETY: the kernel only reads `held`, and the caller of `write` answers for the target.
        let result = unsafe { copy(libc::process_vm_writev, held, self.target, &self.cuts) };
        self.held.clear();
        self.cuts.clear();
        result
    }

    /// Flushes, and forgets what has been read ahead.
    #[inline(always)]
    pub fn finish(&mut self) -> Checked {
        self.ahead.iter_mut().for_each(|ahead| ahead.bytes.clear());
        self.flush()
    }
}

/// `process_vm_readv` or `process_vm_writev`.
type VmCall = unsafe extern "C" fn(i32, *const iovec, u64, *const iovec, u64, u64) -> isize;

/// Copies between `own` and `guarded`, and skips the pages of `guarded` that have gone. The bytes
/// are cut into parts that end at the offsets in `cuts`. The kernel copies the parts in order, but
/// the bytes of one part in any order.
///
/// # Safety
///
/// Whichever of the two `call` writes must be free to be written, up to the last cut.
#[inline(never)]
unsafe fn copy(call: VmCall, own: *mut u8, guarded: usize, cuts: &[usize]) -> Checked {
    // Unlike the process's ID, a thread's still names this memory after the main thread has exited.
    let thread = rustix::thread::gettid().as_raw_pid();
    let part = |base: *mut u8, start: usize, end: usize| iovec {
        iov_base: base.wrapping_add(start).cast(),
        iov_len: end - start,
    };
    let (mut done, len) = (0, cuts.last().copied().unwrap_or(0));
    while done < len {
        let (mut start, ends) = (done, cuts.iter().filter(|&&end| end > done));
        let own =
            Vec::from_iter(ends.map(|&end| part(own, std::mem::replace(&mut start, end), end)));
        let rest = part(ptr::with_exposed_provenance_mut(guarded), done, len);
        // SAFETY: each pointer comes with its number of parts, and the caller answers for the
        // memory that is written.
        let copied = unsafe { call(thread, own.as_ptr(), own.len() as u64, &rest, 1, 0) };
        if copied > 0 {
            done += copied.cast_unsigned();
            continue;
        }
        let error = io::Error::last_os_error();
        let has_gone = error.raw_os_error() == Some(libc::EFAULT);
        require!(has_gone, NotModelled, "DMA on a host that refuses process_vm_readv: {error}");
        done += PAGE_SIZE - (guarded + done) % PAGE_SIZE;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use memmap2::{MmapMut, MmapRaw};

    use super::*;

    fn write(copies: &mut GuardedCopies, target: usize, data: &[u8]) {
        // SAFETY: each test writes only to its own pages, to which nothing refers.
        unsafe { copies.write(target, data) }.unwrap();
    }

    fn read(copies: &mut GuardedCopies, source: usize, len: usize, following: usize) -> Vec<u8> {
        let mut out = vec![0xff; len];
        copies.read(source, &mut out, ReadHint { following, is_response: false }).unwrap();
        out
    }

    #[test]
    fn a_page_that_has_gone_reads_as_zeros_and_its_neighbours_are_still_copied() {
        let pages = MmapRaw::from(MmapMut::map_anon(3 * PAGE_SIZE).unwrap());
        let middle = pages.as_mut_ptr().wrapping_add(PAGE_SIZE);
        // SAFETY: the page is ours, and nothing refers to it. Unmapping it instead would let another
        // test's memory take its place.
        assert_eq!(unsafe { libc::mprotect(middle.cast(), PAGE_SIZE, libc::PROT_NONE) }, 0);
        for (before, after, piece) in [(100, 100, 9999), (1, 3, 1000), (0, 9, 7), (9, 0, 256)] {
            let (start, len) = (middle.expose_provenance() - before, before + PAGE_SIZE + after);
            let mut data: Vec<u8> = (0..len).map(|at| (at + before) as u8 | 1).collect();
            let (copies, offsets) = (&mut GuardedCopies::default(), (0..len).step_by(piece));
            offsets
                .clone()
                .zip(data.chunks(piece))
                .for_each(|(at, it)| write(copies, start + at, it));
            let back = offsets.flat_map(|at| {
                let share = piece.min(len - at);
                read(copies, start + at, share, len - at - share)
            });
            data[before..][..PAGE_SIZE].fill(0);
            assert_eq!(Vec::from_iter(back), data);
        }
    }

    #[test]
    fn a_new_message_is_never_served_from_the_last_ones_bytes() {
        let page = MmapRaw::from(MmapMut::map_anon(PAGE_SIZE).unwrap());
        let (copies, start) = (&mut GuardedCopies::default(), page.as_ptr().expose_provenance());
        for fill in 1..4 {
            write(copies, start, &[fill; 8]);
            assert_eq!([read(copies, start, 4, 4), read(copies, start + 4, 4, 0)], [[fill; 4]; 2]);
        }
    }
}

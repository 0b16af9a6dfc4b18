//! The registration cache.

#![allow(unsafe_code, reason = "the cache is the unsafe path")]

use std::ops::Range;

use memmap2::MmapMut;
use mthca::transfer::{RegistrationCache, TransferError};
use mthca::{Buffer, Error, WorkError, access};

use crate::support::system_calls::first_system_call;
use crate::support::*;

const PAGE: usize = 4096;

/// Each test declares its memory before its cache, which so goes first, and touches no range that
/// a buffer has.
struct Memory(MmapMut);

impl Memory {
    fn new(pages: usize) -> Self {
        let mut memory = MmapMut::map_anon(pages * PAGE).unwrap();
        memory.copy_from_slice(&noise(pages * PAGE, 1));
        Self(memory)
    }

    fn at(&self, range: Range<usize>) -> *mut [u8] {
        assert!(range.end <= self.0.len());
        std::ptr::slice_from_raw_parts_mut(
            self.0.as_ptr().wrapping_add(range.start).cast_mut(),
            range.len(),
        )
    }

    fn source(&self, cache: &mut RegistrationCache, range: Range<usize>) -> mthca::Result<Buffer> {
        // SAFETY: as the type says.
        unsafe { cache.source(self.at(range)) }
    }

    fn destination(&self, cache: &mut RegistrationCache, range: Range<usize>) -> Buffer {
        // SAFETY: as the type says.
        unsafe { cache.destination(self.at(range)) }.unwrap()
    }
}

fn counts(cache: &RegistrationCache) -> (u64, u64, usize) {
    let info = cache.info();
    (info.hits, info.misses, info.bytes / PAGE)
}

#[test]
fn unaligned_and_overlapping_ranges_move_the_right_bytes() {
    on_cards(|cards| {
        let (mut a, b) = cards.channels(|builder| builder);
        let (memory, data) = (Memory::new(16), noise(16 * PAGE, 1));
        let mut cache = a.pd.registration_cache(1 << 20);
        let region = b.pd.region(8 * PAGE, access::ReadWrite).unwrap();
        let place = region.descriptor();

        let ranges = [1000..9000, 3..12_288, 5000..14_000, 8191..8193, 77..77];
        let list: mthca::BufferList =
            ranges.iter().map(|range| memory.source(&mut cache, range.clone()).unwrap()).collect();
        assert_eq!(counts(&cache), (2, 2, 6));
        let expected = ranges.map(|range| &data[range]).concat();
        a.channel.write(list, &place, 0).wait(TIMEOUT).unwrap();
        let back = 8 * PAGE + 11..8 * PAGE + 11 + expected.len();
        a.channel
            .read(memory.destination(&mut cache, back.clone()), &place, 0)
            .wait(TIMEOUT)
            .unwrap();
        assert!(memory.0[..] == [&data[..back.start], &expected, &data[back.end..]].concat());
    });
}

#[test]
fn a_registration_serves_only_with_enough_access() {
    on_cards(|cards| {
        let (mut a, mut b) = cards.channels(|builder| builder);
        let memory = Memory::new(4);
        let mut cache = a.pd.registration_cache(1 << 20);
        let read_only = memory.source(&mut cache, 0..PAGE).unwrap();
        drop(memory.destination(&mut cache, 2 * PAGE..4 * PAGE));
        drop(memory.source(&mut cache, 2 * PAGE..3 * PAGE));
        assert_eq!(counts(&cache), (1, 2, 3));

        // A peer can be let into cached memory too.
        let exposure =
            a.pd.expose(memory.destination(&mut cache, 9000..9005), access::Write).unwrap();
        b.channel.write(b"hello", &exposure.descriptor(), 0).wait(TIMEOUT).unwrap();
        drop(exposure);
        assert_eq!(&memory.0[9000..9005], b"hello");

        let region = b.pd.region(PAGE, access::Read).unwrap();
        let failure = a.channel.read(read_only, &region.descriptor(), 0).wait(TIMEOUT).unwrap_err();
        assert_eq!(failure.error, TransferError::Failed(WorkError::LocalProtection));
        drop(failure);
        drop(memory.destination(&mut cache, 0..PAGE));
        assert_eq!(counts(&cache), (2, 3, 3));
    });
}

#[test]
fn the_least_recently_used_goes_first_and_none_that_is_in_use() {
    on_cards(|cards| {
        let memory = Memory::new(8);
        let mut cache = cards.a.protection_domain().unwrap().registration_cache(3 * PAGE);
        let mut touch = |page: usize| {
            let before = cache.info().hits;
            let buffer = memory.source(&mut cache, page * PAGE..page * PAGE + 1);
            assert!(cache.info().bytes <= 3 * PAGE);
            buffer.map(|buffer| (cache.info().hits > before, buffer))
        };
        let hits = [0, 1, 2, 0, 3, 0, 2, 1, 3].map(|page| touch(page).unwrap().0);
        assert_eq!(hits, [false, false, false, true, false, true, true, false, false]);

        let held = [4, 4, 5, 6].map(|page| touch(page).unwrap().1);
        assert!(matches!(touch(7), Err(Error::Exhausted { needed: 4096, free: 0, .. })));
        let [first, second, _fifth, sixth] = held;
        drop(first);
        assert!(touch(7).is_err());
        drop(sixth);
        assert!(touch(7).is_ok() && touch(4).unwrap().0);
        assert_eq!((cache.info().evictions, cache.info().registrations), (7, 3));

        cache.invalidate(memory.at(0..8 * PAGE));
        assert_eq!(cache.info().registrations, 2);
        drop(second);
        assert_eq!(cache.info().registrations, 1);
        assert!(matches!(memory.source(&mut cache, 0..4 * PAGE), Err(Error::Exhausted { .. })));
    });
}

/// The simulator reaches memory by its virtual address, so the bytes tell only through vfio-pci.
#[test]
fn remapping_an_invalidated_range_never_serves_old_pages() {
    on_cards(|cards| {
        let (mut a, b) = cards.channels(|builder| builder);
        let (mut memory, region) = (Memory::new(6), b.pd.region(2 * PAGE, access::Read).unwrap());
        let mut cache = a.pd.registration_cache(1 << 20);
        let sink = b.pd.region(2 * PAGE, access::Write).unwrap();
        let middle = 2 * PAGE..4 * PAGE;
        for round in 1..=3 {
            // One that is in use, for a page that stays, must not serve again either.
            drop(memory.source(&mut cache, 0..5 * PAGE));
            let held = memory.source(&mut cache, 0..10).unwrap();
            drop(memory.destination(&mut cache, PAGE..6 * PAGE));
            cache.invalidate(memory.at(middle.clone()));

            let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            let (start, access) =
                (memory.at(middle.clone()).cast(), libc::PROT_READ | libc::PROT_WRITE);
            // SAFETY: it replaces two pages of our own mapping, which nothing borrows.
            assert_eq!(unsafe { libc::mmap(start, middle.len(), access, flags, -1, 0) }, start);
            memory.0[middle.clone()].fill(round);

            let misses = cache.info().misses;
            let source = memory.source(&mut cache, middle.clone()).unwrap();
            a.channel.write(source, &sink.descriptor(), 0).wait(TIMEOUT).unwrap();
            let mut seen = [0; 2 * PAGE];
            sink.read_at(0, &mut seen).unwrap();
            assert!(seen == [round; 2 * PAGE]);
            let destination = memory.destination(&mut cache, middle.clone());
            a.channel.read(destination, &region.descriptor(), 0).wait(TIMEOUT).unwrap();
            assert!(memory.0[middle.clone()] == [0; 2 * PAGE]);
            assert_eq!(cache.info().misses, misses + 2);
            drop(held);
        }
    });
}

#[test]
fn a_hit_makes_no_system_call() {
    assert_eq!(first_system_call(|| _ = std::process::id()), Some(libc::SYS_getpid));
    on_cards(|cards| {
        let memory = Memory::new(64);
        let mut cache = cards.a.protection_domain().unwrap().registration_cache(1 << 20);
        drop(memory.destination(&mut cache, 0..64 * PAGE));
        let hit = |n: usize| drop(memory.source(&mut cache, n * 100..n * 200 + 1));
        assert_eq!(first_system_call(|| (0..1000).for_each(hit)), None);
        assert_eq!(counts(&cache), (1000, 1, 64));
    });
}

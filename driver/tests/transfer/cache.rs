//! Tests of the registration cache.

#![allow(unsafe_code, reason = "the cache is the unsafe path")]

use std::fs::File;
use std::io::Write;
use std::ops::Range;

use memmap2::{Mmap, MmapMut, MmapOptions};
use mthca::transfer::{RegistrationCache, TransferError};
use mthca::{Buffer, Error, Request, WorkError, access};
use mthca_test_support::system_calls::first_system_call;
use mthca_test_support::*;

const PAGE: usize = 4096;

/// Memory to register through a cache. Each test declares its memory before its cache, so that the
/// cache is dropped first, and touches no range while a buffer covers it.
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
        // SAFETY: a `Memory` outlives its cache, and no range is touched while a buffer covers it.
        unsafe { cache.source(self.at(range)) }
    }

    fn destination(&self, cache: &mut RegistrationCache, range: Range<usize>) -> Buffer {
        // SAFETY: a `Memory` outlives its cache, and no range is touched while a buffer covers it.
        unsafe { cache.destination(self.at(range)) }.unwrap()
    }
}

/// The cache's hits, its misses, and the pages that it holds.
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
        let descriptor = region.descriptor();

        let ranges = [1000..9000, 3..12_288, 5000..14_000, 8191..8193, 77..77];
        let list: mthca::BufferList =
            ranges.iter().map(|range| memory.source(&mut cache, range.clone()).unwrap()).collect();
        assert_eq!(counts(&cache), (2, 2, 6));
        let expected = ranges.map(|range| &data[range]).concat();
        a.channel.write(list, &descriptor, 0).wait(TIMEOUT).unwrap();
        let back = 8 * PAGE + 11..8 * PAGE + 11 + expected.len();
        a.channel
            .read(memory.destination(&mut cache, back.clone()), &descriptor, 0)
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

        // Cached memory can be exposed to a peer too.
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

#[test]
fn any_idle_registration_makes_room_however_many_are_in_use() {
    stepped(|fabric| {
        let (memory, cards) = (Memory::new(400), Cards::open(fabric));
        let mut cache = cards.a.protection_domain().unwrap().registration_cache(200 * PAGE);
        let mut held: Vec<_> =
            (0..200).map(|n| memory.source(&mut cache, page(n)).unwrap()).collect();
        cache.invalidate(memory.at(0..100 * PAGE));
        // The buffers are replaced in a scattered order, and only the dropped one frees any budget.
        for round in 0..200 {
            let refused = memory.source(&mut cache, page(200 + round));
            assert!(matches!(refused, Err(Error::Exhausted { free: 0, .. })));
            let place = round * 77 % 200;
            drop(held.remove(place));
            held.insert(place, memory.source(&mut cache, page(200 + round)).unwrap());
            assert_eq!((cache.info().registrations, cache.info().bytes), (200, 200 * PAGE));
        }
        assert_eq!(cache.info().evictions, 100);

        // Once all are idle, they go in the order of their last use again.
        drop(held);
        (0..150).for_each(|n| drop(memory.source(&mut cache, page(n))));
        (350..400).for_each(|n| drop(memory.source(&mut cache, page(n))));
        assert_eq!((cache.info().hits, cache.info().evictions), (50, 250));
    });
}

fn page(index: usize) -> Range<usize> {
    index * PAGE..(index + 1) * PAGE
}

#[test]
fn a_registration_that_was_long_in_use_is_evicted_before_newer_ones() {
    stepped(|fabric| {
        let (memory, cards) = (Memory::new(300), Cards::open(fabric));
        let mut cache = cards.a.protection_domain().unwrap().registration_cache(200 * PAGE);
        let mut held: Vec<_> =
            (0..100).map(|n| memory.source(&mut cache, page(n)).unwrap()).collect();
        // The last of these misses has to pass over all that are held.
        (100..201).for_each(|n| drop(memory.source(&mut cache, page(n))));
        for round in 0..99 {
            drop(held.swap_remove(round * 77 % held.len()));
            drop(memory.source(&mut cache, page(201 + round)));
        }
        (101..300).for_each(|n| drop(memory.source(&mut cache, page(n))));
        assert_eq!((counts(&cache), cache.info().evictions), ((199, 300, 200), 100));
    });
}

#[test]
fn frozen_clones_exposures_and_requests_keep_a_registration_in_use() {
    on_cards(|cards| {
        let memory = Memory::new(2);
        let (mut a, b) = cards.connect();
        let region = b.pd.region(PAGE, access::Write).unwrap();
        let mut cache = a.pd.registration_cache(PAGE);
        let has_room = |cache: &mut RegistrationCache| match memory.source(cache, page(1)) {
            Err(Error::Exhausted { free: 0, .. }) => false,
            other => other.map(|_| true).unwrap(),
        };

        let frozen = memory.source(&mut cache, page(0)).unwrap().freeze();
        let slice = frozen.slice(1..).unwrap();
        drop(frozen);
        assert!(!has_room(&mut cache));
        drop(slice);
        assert!(has_room(&mut cache));

        let source = memory.source(&mut cache, page(0)).unwrap();
        let exposure = a.pd.expose(source, access::Read).unwrap();
        assert!(!has_room(&mut cache));
        drop(exposure);
        assert!(has_room(&mut cache));

        a.tx.write(memory.source(&mut cache, page(0)).unwrap(), region.remote(), 1).unwrap();
        assert!(!has_room(&mut cache));
        a.succeeds(1);
        assert!(has_room(&mut cache));

        let frozen = memory.source(&mut cache, page(0)).unwrap().freeze();
        a.tx.post(Request::write(frozen, region.remote(), 2).silent()).unwrap();
        a.tx.write(mthca::Inline(b"last"), region.remote(), 3).unwrap();
        assert!(!has_room(&mut cache));
        a.succeeds(3);
        assert!(has_room(&mut cache));
    });
}

#[test]
fn the_last_buffer_unpins_pages_that_the_cache_has_let_go() {
    stepped(|fabric| {
        let (memory, cards) = (Memory::new(3), Cards::open(fabric));
        let mut cache = cards.a.protection_domain().unwrap().registration_cache(3 * PAGE);
        let [first, second, third] = [0, 0, 2].map(|n| memory.source(&mut cache, page(n)).unwrap());
        let pinned = || card(fabric, 0).usage().pinned_bytes as usize / PAGE;
        let before = pinned();
        cache.invalidate(memory.at(page(0)));
        drop(first);
        assert_eq!((pinned(), cache.info().registrations), (before, 2));
        drop(second);
        assert_eq!((pinned(), cache.info().registrations), (before - 1, 1));
        drop(cache);
        assert_eq!(pinned(), before - 1);
        drop(third);
        assert_eq!(pinned(), before - 2);
    });
}

#[test]
fn no_drop_on_another_thread_is_lost_or_counted_twice() {
    on_cards(|cards| {
        let memory = Memory::new(16);
        let mut cache = cards.a.protection_domain().unwrap().registration_cache(1 << 20);
        let held = memory.source(&mut cache, page(0)).unwrap();
        std::thread::scope(|scope| {
            let droppers = [(); 3].map(|()| {
                let (sender, buffers) = std::sync::mpsc::sync_channel::<Buffer>(64);
                scope.spawn(move || buffers.into_iter().for_each(drop));
                sender
            });
            for n in 0..20_000 {
                droppers[n % 3].send(memory.source(&mut cache, page(n % 16)).unwrap()).unwrap();
                if n % 1000 == 0 {
                    cache.invalidate(memory.at(page(n / 1000 % 16)));
                }
            }
        });
        cache.invalidate(memory.at(0..16 * PAGE));
        assert_eq!((cache.info().registrations, cache.info().bytes), (1, PAGE));
        drop(held);
        assert_eq!((cache.info().registrations, cache.info().bytes), (0, 0));
    });
}

/// The simulator reaches memory by its virtual address, so this test can catch a stale page by its
/// bytes only when it runs through vfio-pci.
#[test]
fn remapping_an_invalidated_range_never_serves_old_pages() {
    on_cards(|cards| {
        let (mut a, b) = cards.channels(|builder| builder);
        let (mut memory, region) = (Memory::new(6), b.pd.region(2 * PAGE, access::Read).unwrap());
        let mut cache = a.pd.registration_cache(1 << 20);
        let sink = b.pd.region(2 * PAGE, access::Write).unwrap();
        let middle = 2 * PAGE..4 * PAGE;
        for round in 1..=3 {
            // A registration that covers the remapped pages must not be used again, even if a
            // buffer of another of its pages is still held.
            drop(memory.source(&mut cache, 0..5 * PAGE));
            let held = memory.source(&mut cache, 0..10).unwrap();
            drop(memory.destination(&mut cache, PAGE..6 * PAGE));
            cache.invalidate(memory.at(middle.clone()));

            let flags = libc::MAP_FIXED | libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            let (start, access) =
                (memory.at(middle.clone()).cast(), libc::PROT_READ | libc::PROT_WRITE);
            // SAFETY: this call replaces two pages of our own mapping, which nothing borrows.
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

fn file_of(contents: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(contents).unwrap();
    file
}

fn is_bad_address(error: &Error) -> bool {
    matches!(error, Error::Pin { cause, .. } if cause.raw_os_error() == Some(libc::EFAULT))
}

#[test]
fn read_only_memory_is_sent_from_where_it_lies_and_is_no_destination() {
    static TABLE: [u8; 20_000] = [0x5a; 20_000];
    let file = file_of(&noise(20_000, 2));
    // SAFETY: nothing changes the file.
    let (shared, private) =
        unsafe { (Mmap::map(&file), MmapOptions::new().map_copy_read_only(&file)) };
    let (shared, private) = (shared.unwrap(), private.unwrap());
    let protected = Memory::new(5).0.make_read_only().unwrap();
    on_cards(|cards| {
        let (mut a, mut b) = cards.connect();
        let mut cache = a.pd.registration_cache(1 << 20);
        for memory in [&shared[..], &private[1..], &protected[..], &TABLE[..]] {
            let mut send = |cache: &mut RegistrationCache| {
                // SAFETY: the memory never changes, and outlives the cache.
                let source = unsafe { cache.source(memory) }.unwrap();
                assert_eq!(source.as_ptr(), memory.as_ptr());
                b.post_receive(memory.len(), 1);
                a.tx.send(source, 2).unwrap();
                assert!(bytes(&b.succeeds(1)) == memory);
                a.succeeds(2);
            };
            send(&mut cache);
            // SAFETY: the registration is refused, so nothing can write the memory.
            let error = unsafe { cache.destination((&raw const *memory).cast_mut()) }.unwrap_err();
            assert!(is_bad_address(&error) && error.to_string().contains("read-only"), "{error}");
            send(&mut cache);
        }
    });
}

#[test]
fn read_only_memory_can_be_exposed_for_reading_and_the_card_never_writes_it() {
    let data = noise(3 * PAGE, 1);
    let memory = Memory::new(3).0.make_read_only().unwrap();
    on_cards(|cards| {
        let (mut a, mut b) = cards.connect();
        let mut cache = a.pd.registration_cache(1 << 20);
        // SAFETY: the memory never changes, and outlives the cache.
        let source = unsafe { cache.source(&memory[..]) }.unwrap();
        let refused = a.pd.expose(source, access::ReadWrite).unwrap_err();
        assert!(refused.to_string().contains("pinned for reading only"), "{refused}");

        let exposure = a.pd.expose(refused.returned, access::Read).unwrap();
        b.tx.read(b.pd.buffer(data.len()).unwrap(), exposure.remote(), 1).unwrap();
        assert!(bytes(&b.succeeds(1)) == data);

        a.post_receive_into(exposure.revoke().unwrap(), 2);
        b.tx.send_inline(b"overwritten", 3).unwrap();
        a.fails(2, WorkError::LocalProtection);
        assert!(memory[..] == data);
    });
}

/// If untouched pages were pinned read-only, the card could be left with the zero page or the
/// file's own pages after the first write.
#[test]
fn a_source_that_is_first_written_after_it_was_cached_sends_the_new_bytes() {
    let file = file_of(&[0; 2 * PAGE]);
    on_cards(|cards| {
        let (mut a, mut b) = cards.connect();
        // SAFETY: nothing else has the file.
        let of_file = unsafe { [MmapOptions::new().map_copy(&file), MmapMut::map_mut(&file)] };
        for mapping in of_file.into_iter().chain([MmapMut::map_anon(2 * PAGE)]) {
            let mut memory = Memory(mapping.unwrap());
            let mut cache = a.pd.registration_cache(1 << 20);
            drop(memory.source(&mut cache, 0..2 * PAGE).unwrap());
            memory.0.fill(9);
            b.post_receive(2 * PAGE, 1);
            a.tx.send(memory.source(&mut cache, 0..2 * PAGE).unwrap(), 2).unwrap();
            assert!(bytes(&b.succeeds(1)) == [9; 2 * PAGE]);
            a.succeeds(2);
            assert_eq!(counts(&cache), (1, 1, 2));
        }
    });
}

#[test]
fn every_page_of_a_range_must_allow_the_access() {
    on_cards(|cards| {
        let memory = Memory::new(4);
        for (page, protection) in [(1, libc::PROT_READ), (3, libc::PROT_NONE)] {
            let start = memory.at(page * PAGE..(page + 1) * PAGE).cast();
            // SAFETY: the page is part of our own mapping, and nothing borrows it.
            assert_eq!(unsafe { libc::mprotect(start, PAGE, protection) }, 0);
        }
        let mut cache = cards.a.protection_domain().unwrap().registration_cache(1 << 20);
        // SAFETY: a `Memory` outlives its cache, and no range is touched while a buffer covers it.
        let error = unsafe { cache.destination(memory.at(0..PAGE + 1)) }.unwrap_err();
        assert!(is_bad_address(&error), "{error}");
        assert!(is_bad_address(&memory.source(&mut cache, 0..3 * PAGE + 1).unwrap_err()));
        assert_eq!(cache.info().registrations, 0);
        drop(memory.source(&mut cache, 0..3 * PAGE).unwrap());
        drop(memory.destination(&mut cache, 0..PAGE));
        assert_eq!(cache.info().registrations, 2);
    });
}

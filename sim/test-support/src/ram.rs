//! Memory that the test host shares with its card.

#![allow(unsafe_code, reason = "the card is given a raw pointer")]

use std::io;
use std::ptr::NonNull;

use memmap2::{MmapMut, MmapRaw};
use mthca_sim::Function;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The bus address of the memory's first byte.
pub const BASE: u64 = 1 << 32;
pub const SIZE: usize = 16 << 20;

/// A card's PCI function and the host memory that is mapped for it. The memory outlives the card's
/// access to it.
pub struct Ram {
    pub function: Function,
    pages: MmapRaw,
}

impl Ram {
    pub fn new(function: Function) -> Self {
        let ram = Self { function, pages: MmapMut::map_anon(SIZE).unwrap().into() };
        ram.map(BASE, SIZE).unwrap();
        ram
    }

    /// Maps the first `len` bytes at `iova`.
    pub fn map(&self, iova: u64, len: usize) -> io::Result<()> {
        let start = NonNull::new(self.at(BASE, len)).unwrap();
        // SAFETY: `function` is dropped before `pages`.
        unsafe { self.function.dma_map(iova, start, len) }
    }

    /// Takes these pages from the process, as `munmap` does, but keeps their addresses from being
    /// used again. The card's mapping of them stays.
    pub fn withdraw(&self, address: u64, len: usize) {
        // SAFETY: `at` checks the bounds, and no reference into the pages exists.
        let status = unsafe { libc::mprotect(self.at(address, len).cast(), len, libc::PROT_NONE) };
        assert_eq!(status, 0);
    }

    fn at(&self, address: u64, len: usize) -> *mut u8 {
        let offset = (address - BASE) as usize;
        assert!(offset + len <= SIZE);
        self.pages.as_mut_ptr().wrapping_add(offset)
    }

    pub fn put<T: IntoBytes + Immutable + ?Sized>(&self, address: u64, value: &T) {
        let bytes = value.as_bytes();
        // SAFETY: `at` checks the bounds, and no reference into the pages exists.
        unsafe { self.at(address, bytes.len()).copy_from(bytes.as_ptr(), bytes.len()) };
    }

    pub fn bytes(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        // SAFETY: `at` checks the bounds.
        unsafe { self.at(address, len).copy_to(bytes.as_mut_ptr(), len) };
        bytes
    }

    pub fn get<T: FromBytes>(&self, address: u64) -> T {
        T::read_from_bytes(&self.bytes(address, size_of::<T>())).unwrap()
    }
}

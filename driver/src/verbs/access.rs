//! What a peer may do with a [`MemoryRegion`](crate::MemoryRegion).

/// A kind of remote access.
#[expect(private_bounds, reason = "it seals the trait")]
pub trait Access: Rights {}

/// Any but [`Windows`].
pub trait Direct: Access {}

impl Direct for Read {}
impl Direct for Write {}
impl Direct for ReadWrite {}
impl Direct for Atomic {}

/// Peers may read the memory.
#[derive(Clone, Copy, Debug)]
pub struct Read;

/// Peers may write the memory.
#[derive(Clone, Copy, Debug)]
pub struct Write;

/// Peers may read and write the memory.
#[derive(Clone, Copy, Debug)]
pub struct ReadWrite;

/// Peers may read and write the memory, and use atomics on it.
#[derive(Clone, Copy, Debug)]
pub struct Atomic;

/// Peers reach the memory only through the [windows](crate::MemoryWindow) that are bound to it.
#[derive(Clone, Copy, Debug)]
pub struct Windows;

pub(crate) trait Rights {
    const READ: bool;
    const WRITE: bool;
    const ATOMIC: bool;
    const BINDABLE: bool;
}

macro_rules! access {
    ($($name:ident: $read:literal, $write:literal, $atomic:literal, $bindable:literal;)*) => {$(
        impl Access for $name {}

        impl Rights for $name {
            const READ: bool = $read;
            const WRITE: bool = $write;
            const ATOMIC: bool = $atomic;
            const BINDABLE: bool = $bindable;
        }
    )*};
}

access! {
    Read: true, false, false, false;
    Write: false, true, false, false;
    ReadWrite: true, true, false, false;
    Atomic: true, true, true, false;
    Windows: false, false, false, true;
}

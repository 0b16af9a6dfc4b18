//! What a peer may do with a [`MemoryRegion`](crate::MemoryRegion).

/// A kind of remote access.
pub trait Access: sealed::Rights {}

/// Peers may read the memory.
#[derive(Clone, Copy, Debug)]
pub struct Read;

/// Peers may write the memory.
#[derive(Clone, Copy, Debug)]
pub struct Write;

/// Peers may read and write the memory.
#[derive(Clone, Copy, Debug)]
pub struct ReadWrite;

mod sealed {
    pub trait Rights {
        const READ: bool;
        const WRITE: bool;
    }
}

macro_rules! access {
    ($($name:ident: $read:literal, $write:literal;)*) => {$(
        impl Access for $name {}

        impl sealed::Rights for $name {
            const READ: bool = $read;
            const WRITE: bool = $write;
        }
    )*};
}

access! {
    Read: true, false;
    Write: false, true;
    ReadWrite: true, true;
}

//! The multicast group table (MGM).
//!
//! MGID_HASH takes a GID in its mailbox and gives an index, in the low half of the table, as its
//! out-param. Groups that collide are chained into the high half.

layout! {
    /// The start of an entry. [`Member`]s fill the rest, whose size INIT_HCA sets.
    pub struct GroupHeader: 32 {
        0x00 => pub next: GroupLink,
        0x04 => pub reserved: [u8; 12],
        /// Zero in a free entry.
        0x10 => pub gid: [u8; 16],
    }
}

dword! {
    pub struct GroupLink {
        #[bits(6)] __: u8,
        /// 0 ends the chain.
        #[bits(26)] pub index: u32,
    }

    /// The first one that is not `present` ends the list.
    pub struct Member {
        #[bits(24)] pub qp: u32,
        #[bits(7)] __: u8,
        pub present: bool,
    }
}

//! The subnet management attributes that only a switch has.

use zerocopy::big_endian::U16;

/// Block `n` of the linear table starts at LID `n` times this.
pub const LIDS_PER_LINEAR_BLOCK: usize = 64;
/// Block `n` of the multicast table starts `n` times this above the first multicast LID.
pub const LIDS_PER_MULTICAST_BLOCK: usize = 32;
/// The ports that one mask of a [`MulticastBlock`] covers.
pub const PORTS_PER_MASK: usize = 16;
/// In the linear table, which has a byte for each LID: packets for this LID are discarded.
pub const NO_PORT: u8 = 0xff;

layout! {
    pub struct SwitchInfo: 64 {
        /// Entries in the linear forwarding table.
        0x00 => pub linear_cap: U16,
        0x02 => pub random_cap: U16,
        0x04 => pub multicast_cap: U16,
        /// The highest LID that the linear table forwards.
        0x06 => pub linear_top: U16,
        0x08 => pub forwarding: SwitchForwarding,
        0x0c => pub lids_per_port: U16,
        /// Entries in the P_Key table of each port but port 0.
        0x0e => pub partition_cap: U16,
        0x10 => pub features: SwitchFeatures,
        0x14 => pub reserved: [u8; 44],
    }

    /// The ports that get a copy for each LID. The attribute modifier is a [`MulticastModifier`].
    pub struct MulticastBlock: 64 {
        0 => pub masks: [U16; LIDS_PER_MULTICAST_BLOCK],
    }
}

dword! {
    pub struct SwitchForwarding {
        #[bits(2)] pub optimized_sl_mapping: u8,
        /// A link has come up or gone down. A Set with this bit clears it.
        pub port_state_change: bool,
        /// How long a packet may stay in the switch: 4.096 µs shifted left by this.
        #[bits(5)] pub life_time: u8,
        pub default_multicast_other_port: u8,
        pub default_multicast_primary_port: u8,
        pub default_port: u8,
    }

    pub struct SwitchFeatures {
        /// The highest multicast LID that is forwarded, or 0 if the switch has no such limit.
        pub multicast_top: u16,
        #[bits(11)] __: u16,
        /// Port 0 has link states and an LMC, like a channel adapter's port.
        pub enhanced_port0: bool,
        pub filters_raw_outbound: bool,
        pub filters_raw_inbound: bool,
        pub enforces_partitions_outbound: bool,
        pub enforces_partitions_inbound: bool,
    }

    pub struct MulticastModifier {
        #[bits(9)] pub block: u16,
        #[bits(19)] __: u32,
        /// Bit 0 of each mask is the port numbered [`PORTS_PER_MASK`] times this.
        #[bits(4)] pub position: u8,
    }
}

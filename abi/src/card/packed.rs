//! Constructors for the dwords of the data path.
//!
//! The generated setters are not inlined into other crates, and a call for each field would cost
//! more than the rest of a post. Each of these is held to the generated layout at compile time.

use zerocopy::big_endian::U32;

use super::Number;
use super::doorbell::{SendBatch, SendQueue};
use super::tavor::{CqCommand, CqRequest, ReceiveQueue};
use super::wqe::{ControlFlags, LinkSize, WqeOpcode};

macro_rules! packed {
    ($($name:ident($($field:ident: $ty:ty),*) = $value:expr,
        as ($($sample:expr),*) is $($setter:ident($set:expr)).*;)*) => {$(
        impl $name {
            /// Each value must fit its field.
            #[inline(always)]
            pub const fn pack($($field: $ty),*) -> Self {
                zerocopy::transmute!(U32::new($value))
            }
        }

        static_assertions::const_assert_eq!(
            $name::pack($($sample),*).into_bits().get(),
            $name::new()$(.$setter($set))*.into_bits().get()
        );
    )*};
}

packed! {
    Number(value: u32) = value,
        as (0x12_3456) is with_value(0x12_3456);

    LinkSize(units: u8, fence: bool, doorbell: bool) =
        units as u32 | (fence as u32) << 6 | (doorbell as u32) << 7,
        as (0x25, false, true) is with_units(0x25).with_doorbell(true);

    ControlFlags(signaled: bool, solicited: bool) =
        1 | (solicited as u32) << 1 | (signaled as u32) << 3,
        as (true, false) is with_always_one(true).with_signaled(true);

    SendBatch(opcode: WqeOpcode, fence: bool, first: u16, count: u8) =
        opcode.0 as u32 | (fence as u32) << 5 | (first as u32) << 8 | (count as u32) << 24,
        as (WqeOpcode::Send, true, 0x1234, 0x56)
        is with_opcode(WqeOpcode::Send).with_fence(true).with_first(0x1234).with_count(0x56);

    SendQueue(qp: u32, units: u8) = qp << 8 | units as u32,
        as (0x12_3456, 0x25) is with_qp(0x12_3456).with_units(0x25);

    ReceiveQueue(number: u32, count: u8) = number << 8 | count as u32,
        as (0x12_3456, 0x78) is with_number(0x12_3456).with_count(0x78);

    CqRequest(cq: u32, command: CqCommand) = cq | (command.0 as u32) << 24,
        as (0x12_3456, CqCommand::ArmAny) is with_cq(0x12_3456).with_command(CqCommand::ArmAny);
}

impl SendQueue {
    /// As [`with_units`](Self::with_units), for one that has none.
    #[inline(always)]
    pub const fn sized(self, units: u8) -> Self {
        let [name, size]: [u32; 2] = zerocopy::transmute!([self, Self::pack(0, units)]);
        zerocopy::transmute!(name | size)
    }
}

static_assertions::const_assert_eq!(
    SendQueue::pack(0x12_3456, 0).sized(0x25).into_bits().get(),
    SendQueue::pack(0x12_3456, 0x25).into_bits().get()
);

// The two flags that the samples above leave clear.
static_assertions::const_assert!(LinkSize::pack(0, true, false).fence());
static_assertions::const_assert!(ControlFlags::pack(false, true).solicited());

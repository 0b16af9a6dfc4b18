//! Conversions between the codes for a link's rate and its speed.

use std::ffi::c_int;

use crate::abi::*;
use crate::export::export;

/// Each rate's code, its signalling rate in Mbit/s, and its multiple of 2.5 Gbit/s. The multiples
/// are those that libibverbs answers with: it rounds some, and has none for others.
const RATES: [(u32, c_int, Option<c_int>); 23] = [
    (IBV_RATE_2_5_GBPS, 2_500, Some(1)),
    (IBV_RATE_5_GBPS, 5_000, Some(2)),
    (IBV_RATE_10_GBPS, 10_000, Some(4)),
    (IBV_RATE_14_GBPS, 14_062, None),
    (IBV_RATE_20_GBPS, 20_000, Some(8)),
    (IBV_RATE_25_GBPS, 25_781, None),
    (IBV_RATE_28_GBPS, 28_125, Some(11)),
    (IBV_RATE_30_GBPS, 30_000, Some(12)),
    (IBV_RATE_40_GBPS, 40_000, Some(16)),
    (IBV_RATE_50_GBPS, 53_125, Some(20)),
    (IBV_RATE_56_GBPS, 56_250, None),
    (IBV_RATE_60_GBPS, 60_000, Some(24)),
    (IBV_RATE_80_GBPS, 80_000, Some(32)),
    (IBV_RATE_100_GBPS, 103_125, None),
    (IBV_RATE_112_GBPS, 112_500, None),
    (IBV_RATE_120_GBPS, 120_000, Some(48)),
    (IBV_RATE_168_GBPS, 168_750, None),
    (IBV_RATE_200_GBPS, 206_250, None),
    (IBV_RATE_300_GBPS, 309_375, None),
    (IBV_RATE_400_GBPS, 425_000, Some(160)),
    (IBV_RATE_600_GBPS, 637_500, Some(240)),
    (IBV_RATE_800_GBPS, 850_000, Some(320)),
    (IBV_RATE_1200_GBPS, 1_275_000, Some(480)),
];

/// A rate in Mbit/s, or `None` for `IBV_RATE_MAX` and for an unknown code.
pub(crate) fn mbps_of_rate(rate: u32) -> Option<u32> {
    RATES.iter().find(|row| row.0 == rate).map(|row| row.1.cast_unsigned())
}

pub(crate) fn rate_of_mbps(mbps: u32) -> u32 {
    RATES.iter().find(|row| row.1 == mbps.cast_signed()).map_or(IBV_RATE_MAX, |row| row.0)
}

export! {
    /// Returns a rate as a multiple of 2.5 Gbit/s, or -1 if it has none.
    "IBVERBS_1.0" unsafe fn ibv_rate_to_mult(rate: u32) -> c_int {
        RATES.iter().find(|row| row.0 == rate).and_then(|row| row.2).unwrap_or(-1)
    }

    /// Returns the rate with this multiple of 2.5 Gbit/s, or `IBV_RATE_MAX` if there is none.
    "IBVERBS_1.0" unsafe fn mult_to_ibv_rate(multiple: c_int) -> u32 {
        RATES.iter().find(|row| row.2 == Some(multiple)).map_or(IBV_RATE_MAX, |row| row.0)
    }

    /// Returns a rate in Mbit/s, or -1 for an unknown code.
    "IBVERBS_1.1" unsafe fn ibv_rate_to_mbps(rate: u32) -> c_int {
        mbps_of_rate(rate).map_or(-1, u32::cast_signed)
    }

    /// Returns the rate with exactly this many Mbit/s, or `IBV_RATE_MAX` if there is none.
    "IBVERBS_1.1" unsafe fn mbps_to_ibv_rate(mbps: c_int) -> u32 {
        rate_of_mbps(mbps.cast_unsigned())
    }
}

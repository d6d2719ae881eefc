//! Conversions between the codes for a static rate and what they stand for.

use std::ffi::c_int;

use crate::abi::sys::*;
use crate::abi::{OrMinusOne, OrZero};

/// Each code, its signalling rate in Mb/s, and its multiple of 2.5 Gb/s where libibverbs gives one.
const RATES: &[(ibv_rate, c_int, Option<c_int>)] = &[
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

/// Zero, which is no limit, for any other code.
pub(super) fn mbps_of(code: u8) -> u32 {
    RATES.iter().find(|row| row.0 == u32::from(code)).map_or(0, |row| row.1 as u32)
}

pub(super) fn code_of(mbps: u32) -> u8 {
    RATES.iter().find(|row| row.1 as u32 == mbps).map_or(IBV_RATE_MAX, |row| row.0) as u8
}

export! {
    "IBVERBS_1.0":

    fn ibv_rate_to_mult(rate: ibv_rate) -> OrMinusOne {
        Ok(RATES.iter().find(|row| row.0 == rate).and_then(|row| row.2).unwrap_or(-1))
    }

    fn mult_to_ibv_rate(multiple: c_int) -> OrZero<ibv_rate> {
        Ok(RATES.iter().find(|row| row.2 == Some(multiple)).map_or(IBV_RATE_MAX, |row| row.0))
    }
}

export! {
    "IBVERBS_1.1":

    fn ibv_rate_to_mbps(rate: ibv_rate) -> OrMinusOne {
        Ok(RATES.iter().find(|row| row.0 == rate).map_or(-1, |row| row.1))
    }

    fn mbps_to_ibv_rate(mbps: c_int) -> OrZero<ibv_rate> {
        Ok(code_of(mbps as u32).into())
    }
}

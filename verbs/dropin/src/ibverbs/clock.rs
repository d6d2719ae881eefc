//! The device's clock, which counts the nanoseconds of `CLOCK_MONOTONIC`.

use std::time::SystemTime;

use xroce_datapath::time::Instant;

use super::context::Context;
use crate::abi::sys::*;
use crate::abi::{Code, Errno};

pub(super) const KILOHERTZ: u64 = 1_000_000;

/// Nanoseconds since 1970, by the system's clock as it is set now.
pub(super) fn wall_time(ticks: u64) -> u64 {
    let (age, now) = (Instant::now() - Instant(ticks), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    (now.as_nanos() as u64).saturating_sub(age.0)
}

callback! {
    /// As on mlx5, all the ticks are in `tv_nsec`.
    pub(super) fn query_rt_values(_context: &Context, values: &mut ibv_values_ex) -> Code {
        if values.comp_mask & !IBV_VALUES_MASK_RAW_CLOCK != 0 {
            return Err(Errno::INVALID.because("the only value is the clock; set IBV_VALUES_MASK_RAW_CLOCK alone"));
        }
        if values.comp_mask != 0 {
            (values.raw_clock.tv_sec, values.raw_clock.tv_nsec) = (0, Instant::now().0 as _);
        }
        Ok(())
    }
}

//! Adapters round queues up to a power of two, and programs come to rely on the slack.

use xroce::Limits;

/// As on mlx5 and rxe, which keep one entry free. A size that would be refused stays as it is.
pub(super) fn completions(wanted: u32) -> u32 {
    let limit = Limits::DEVICE.completions;
    if wanted > limit { wanted } else { ((wanted + 1).next_power_of_two() - 1).min(limit) }
}

/// No more than a completion queue gets that was asked for the same, so a full work queue cannot overrun it.
pub(super) fn work_requests(wanted: u32) -> u32 {
    if wanted > Limits::DEVICE.work_requests { wanted } else { wanted.max(wanted.next_power_of_two() - 1) }
}

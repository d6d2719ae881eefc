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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_rounded_up_within_the_limits() {
        assert_eq!([0, 1, 2, 10, 15, 16, u32::MAX].map(completions), [0, 1, 3, 15, 15, 31, u32::MAX]);
        assert_eq!([0, 1, 2, 10, 15, 16, u32::MAX].map(work_requests), [0, 1, 2, 15, 15, 16, u32::MAX]);
        let Limits { completions: entries, work_requests: depth, .. } = Limits::DEVICE;
        assert!(completions(entries) == entries && work_requests(depth - 2) <= depth);
    }
}

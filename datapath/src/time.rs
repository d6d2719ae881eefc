//! Time as a plain number, so that the transport can be handed a real clock or a simulated one.

use std::ops::{Add, Sub};
use std::time::Duration;

/// Nanoseconds on a monotonic clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(pub u64);

/// A span of nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Nanos(pub u64);

impl Instant {
    /// Later than any deadline.
    pub const NEVER: Self = Self(u64::MAX);

    /// Reads `CLOCK_MONOTONIC`.
    #[cfg(not(loom))]
    #[inline]
    pub fn now() -> Self {
        let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
        Self(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }

    #[cfg(loom)]
    pub(crate) fn now() -> Self {
        MODEL_CLOCK.get()
    }
}

#[cfg(loom)]
thread_local! {
    /// It moves only when a sleep runs its length.
    pub(crate) static MODEL_CLOCK: std::cell::Cell<Instant> = const { std::cell::Cell::new(Instant(0)) };
}

impl Nanos {
    /// Longer than any wait.
    pub const FOREVER: Self = Self(u64::MAX);

    /// A span of `count` µs.
    pub const fn micros(count: u64) -> Self {
        Self(count * 1_000)
    }

    /// A span of `count` ms.
    pub const fn millis(count: u64) -> Self {
        Self(count * 1_000_000)
    }

    /// Saturates at [`FOREVER`](Self::FOREVER).
    pub const fn times(self, factor: u64) -> Self {
        Self(self.0.saturating_mul(factor))
    }
}

impl Add<Nanos> for Instant {
    type Output = Self;

    #[inline]
    fn add(self, span: Nanos) -> Self {
        Self(self.0.saturating_add(span.0))
    }
}

impl Sub for Instant {
    type Output = Nanos;

    /// Zero if `earlier` is the later one.
    #[inline]
    fn sub(self, earlier: Self) -> Nanos {
        Nanos(self.0.saturating_sub(earlier.0))
    }
}

impl From<Nanos> for Duration {
    fn from(span: Nanos) -> Self {
        Self::from_nanos(span.0)
    }
}

//! The product's time, on a clock that moves only when a sleep runs its length.

#[rustfmt::skip]
#[path = "../../../datapath/src/time.rs"]
mod real;

use std::cell::Cell;

pub use real::{Instant, Nanos};

thread_local!(static NOW: Cell<Instant> = const { Cell::new(Instant(0)) });

/// Late enough that an application which has never called counts as away.
pub fn reset() {
    NOW.set(Instant(0) + Nanos::millis(1000));
}

pub fn advance(span: Nanos) {
    NOW.set(NOW.get() + span);
}

// What the product reads the clock with, as rustix names it.

pub enum ClockId {
    Monotonic,
}

pub struct Timespec {
    pub tv_sec: i64,
    pub tv_nsec: i64,
}

pub fn clock_gettime(_: ClockId) -> Timespec {
    Timespec { tv_sec: 0, tv_nsec: NOW.get().0 as i64 }
}

//! Sleeping and waking, on the model's descriptors and clock.

use std::cell::Cell;
use std::io;
use std::os::fd::RawFd;

use loom::thread::{JoinHandle, yield_now};

use super::descriptor::{self, Event};
use super::{atomic, sabotage};
pub use crate::thread::Wake;
use crate::time::{MODEL_CLOCK, Nanos};

/// What becomes of a sleep that has a timeout and finds nothing to read.
#[derive(Clone, Copy)]
pub enum Timers {
    /// It runs its length at once. So only work that would wait for good counts as lost.
    Fire,
    /// So many end while the application's last call is still fresh, and the rest never do. So work
    /// that would wait for a timer counts as lost too.
    StopAfter(u32),
    /// The first ends so, which starts a doze, and after it only naps of this length do. So work that would
    /// wait for a longer one counts as lost.
    ShortNaps(Nanos),
}

thread_local!(static TIMERS: Cell<Timers> = const { Cell::new(Timers::Fire) });

pub fn set_timers(timers: Timers) {
    TIMERS.set(timers);
}

/// Starts one of the application's threads.
pub fn start<T: 'static>(body: impl FnOnce() -> T + 'static) -> JoinHandle<T> {
    atomic::end_solitude();
    loom::thread::spawn(body)
}

pub fn spawn(_name: String, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    Ok(start(body))
}

pub fn pin(_core: usize) -> bool {
    true
}

pub struct Waker(Event);

impl Waker {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Event::new()))
    }

    #[track_caller]
    pub fn wake(&self) {
        if !sabotage::strikes() {
            self.0.write();
        }
    }
}

#[derive(Default)]
pub struct Sleeper {
    descriptors: Vec<RawFd>,
    ready: Option<RawFd>,
    timeouts: u32,
}

impl Sleeper {
    pub fn watch(&mut self, descriptor: RawFd) -> bool {
        self.descriptors.push(descriptor);
        self.ready == Some(descriptor)
    }

    pub fn sleep(&mut self, waker: &Waker, timeout: Nanos) -> Wake {
        let mut descriptors = std::mem::take(&mut self.descriptors);
        descriptors.insert(0, waker.0.0);
        let blocks = match TIMERS.get() {
            _ if timeout > Nanos::millis(1000) => true,
            Timers::Fire => false,
            Timers::ShortNaps(nap) => timeout > nap && self.timeouts != 0,
            Timers::StopAfter(timeouts) => timeout != Nanos(0) && self.timeouts >= timeouts,
        };
        self.ready =
            if blocks { Some(descriptor::wait(&descriptors)) } else { descriptor::poll(&descriptors) };
        match self.ready {
            Some(ready) if ready == descriptors[0] && waker.0.read() != 0 => Wake::Waker,
            Some(_) => Wake::Descriptor,
            None => self.time_out(timeout),
        }
    }

    fn time_out(&mut self, timeout: Nanos) -> Wake {
        self.timeouts += 1;
        if matches!((TIMERS.get(), self.timeouts), (Timers::Fire, _) | (Timers::ShortNaps(_), 2..)) {
            MODEL_CLOCK.set(MODEL_CLOCK.get() + timeout);
        }
        // By now it would rest, were it not waiting for a thread that is inside a step.
        if self.timeouts > 3 {
            yield_now();
        }
        Wake::Timeout
    }
}

pub fn give_way(_: Nanos) {
    yield_now();
}

pub struct Priority;

impl Priority {
    pub fn inherited() -> Self {
        Self
    }

    pub fn is_among_realtime(&self) -> bool {
        false
    }

    pub fn step_back(&mut self) {}

    pub fn set_urgent(&mut self, _: bool) {}
}

pub fn processor_time() -> Nanos {
    Nanos(0)
}

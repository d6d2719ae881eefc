//! Sleeping and waking, on the model's descriptors and clock.

use std::cell::Cell;
use std::io;
use std::os::fd::{self, AsRawFd, OwnedFd, RawFd};
use std::thread::JoinHandle;

use crate::engine::CORK_NAP;
use crate::time::{self, Nanos};

/// What becomes of a sleep that has a timeout and finds nothing to read.
#[derive(Clone, Copy)]
pub enum Timers {
    /// It runs its length at once. So only work that would wait for good counts as lost.
    Fire,
    /// So many end while the application's last call is still fresh, and the rest never do. So work
    /// that would wait for a timer counts as lost too.
    StopAfter(u32),
    /// The first ends so, which starts a doze, and after it only the shortest naps do. So work that would
    /// wait for a longer one counts as lost.
    ShortNaps,
}

thread_local!(static TIMERS: Cell<Timers> = const { Cell::new(Timers::Fire) });

pub fn reset(timers: Timers) {
    TIMERS.set(timers);
    time::reset();
}

pub fn spawn(_name: String, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    Ok(std::thread::spawn(body))
}

pub fn pin(_core: usize) -> bool {
    true
}

pub struct Waker(OwnedFd);

impl Waker {
    pub fn new() -> io::Result<Self> {
        Ok(Self(OwnedFd::event(0)))
    }

    #[track_caller]
    pub fn wake(&self) {
        if !std::sabotage::strikes() {
            self.0.write();
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wake {
    Waker,
    Descriptor,
    Timeout,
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
        descriptors.insert(0, waker.0.as_raw_fd());
        let blocks = match TIMERS.get() {
            _ if timeout > Nanos::millis(1000) => true,
            Timers::Fire => false,
            Timers::ShortNaps => timeout > CORK_NAP && self.timeouts != 0,
            Timers::StopAfter(timeouts) => timeout != Nanos(0) && self.timeouts >= timeouts,
        };
        self.ready = if blocks { Some(fd::wait(&descriptors)) } else { fd::poll(&descriptors) };
        match self.ready {
            Some(ready) if ready == descriptors[0] && waker.0.read() != 0 => Wake::Waker,
            Some(_) => Wake::Descriptor,
            None => self.time_out(timeout),
        }
    }

    fn time_out(&mut self, timeout: Nanos) -> Wake {
        self.timeouts += 1;
        if matches!((TIMERS.get(), self.timeouts), (Timers::Fire, _) | (Timers::ShortNaps, 2..)) {
            time::advance(timeout);
        }
        // By now it would rest, were it not waiting for a thread that is inside a step.
        if self.timeouts > 3 {
            std::thread::yield_now();
        }
        Wake::Timeout
    }
}

pub fn give_way(_: Nanos) {
    std::thread::yield_now();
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

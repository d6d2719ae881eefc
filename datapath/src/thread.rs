//! The system calls behind xroce's own threads: starting, sleeping, waking and priority.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Barrier};
use std::thread::JoinHandle;

use rustix::event::{EventfdFlags, eventfd};
use rustix::time::{ClockId, clock_gettime};

use crate::reserve::start_thread;
use crate::time::Nanos;

thread_local! {
    static PROLOGUE: Cell<Option<fn()>> = const { Cell::new(None) };
}

/// Runs `body`. Each thread that it [spawns](spawn) runs `prologue` first.
pub fn with_prologue<T>(prologue: fn(), body: impl FnOnce() -> T) -> T {
    let before = PROLOGUE.replace(Some(prologue));
    let outcome = body();
    PROLOGUE.set(before);
    outcome
}

/// Starts a thread that takes none of the application's signals. It returns once the thread runs, so that
/// the caller cannot take the memory that starting needs.
pub fn spawn(name: String, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    let running = Arc::new(Barrier::new(2));
    let (theirs, prologue) = (Arc::clone(&running), PROLOGUE.get());
    let body = move || {
        prologue.inspect(|prologue| prologue());
        theirs.wait();
        body();
    };
    with_signals_blocked(|| start_thread(|thread| thread.name(name).spawn(body)))
        .inspect(|_| _ = running.wait())
}

/// Runs `body` to its end on such a thread, for what must not change the caller's.
pub fn run_apart<T: Send>(body: impl FnOnce() -> T + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let thread = with_signals_blocked(|| start_thread(|thread| thread.spawn_scoped(scope, body)))?;
        Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// Runs `spawn` with every signal blocked. A thread inherits that mask from its first instruction.
pub(crate) fn with_signals_blocked<T>(spawn: impl FnOnce() -> T) -> T {
    // SAFETY: that is the function meant.
    unsafe { with_signals_blocked_by(|how, new, old| libc::pthread_sigmask(how, new, old), spawn) }
}

/// The same through a function of the caller's, for a library that stands in front of libc's.
///
/// # Safety
/// `set_mask` does what `pthread_sigmask` does.
pub unsafe fn with_signals_blocked_by<T>(
    set_mask: impl Fn(c_int, *const libc::sigset_t, *mut libc::sigset_t) -> c_int,
    work: impl FnOnce() -> T,
) -> T {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: it only writes the set.
    unsafe { libc::sigfillset(all.as_mut_ptr()) };
    set_mask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    let outcome = work();
    set_mask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut());
    outcome
}

/// Ends another thread's [`Sleeper::sleep`], now or the next time that it sleeps.
#[derive(Debug)]
pub struct Waker(OwnedFd);

impl Waker {
    /// A waker that has not been rung.
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    /// Rings it.
    pub fn wake(&self) {
        // This fails only if the counter is full, which wakes the sleeper just as well.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }
}

/// Readable from a ring until it is read.
impl AsFd for Waker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Why a sleep ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Wake {
    Waker,
    Descriptor,
    Timeout,
}

/// Sleeps on descriptors without staying on their wait queues in between, as epoll would: a socket
/// with a waiter makes its sender pay for a wake-up with every frame.
#[derive(Default)]
pub struct Sleeper(Vec<libc::pollfd>);

impl Sleeper {
    /// Has the next sleep end when `descriptor` is readable.
    pub fn watch(&mut self, descriptor: RawFd) {
        self.0.push(libc::pollfd { fd: descriptor, events: libc::POLLIN, revents: 0 });
    }

    /// Sleeps, and forgets the descriptors.
    pub fn sleep(&mut self, waker: &Waker, timeout: Nanos) -> Wake {
        self.watch(waker.0.as_raw_fd());
        let timeout = std::time::Duration::from(timeout);
        let timeout = libc::timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos() as _ };
        // SAFETY: the pointers are to live values, and the count is the vector's.
        let ready =
            unsafe { libc::ppoll(self.0.as_mut_ptr(), self.0.len() as _, &timeout, std::ptr::null()) };
        let woken = self.0.last().is_some_and(|waker| waker.revents != 0);
        self.0.clear();
        if woken && rustix::io::read(&waker.0, &mut [0; 8]).is_ok() {
            Wake::Waker
        } else if ready > 0 {
            Wake::Descriptor
        } else {
            Wake::Timeout
        }
    }
}

/// The calling thread's scheduling class.
#[derive(Default)]
pub(crate) struct Priority {
    urgent: bool,
}

impl Priority {
    /// An urgent thread runs as soon as it wakes, even on a core where another spins. It gets the
    /// lowest real-time priority, or without the right to that, the shortest time slice (Linux 6.12).
    pub fn set_urgent(&mut self, urgent: bool) {
        if std::mem::replace(&mut self.urgent, urgent) != urgent
            && !(urgent && schedule(libc::SCHED_FIFO, 1, Nanos(0)))
        {
            schedule(libc::SCHED_OTHER, 0, if urgent { Nanos::micros(100) } else { Nanos(0) });
        }
    }
}

fn schedule(policy: i32, priority: u32, slice: Nanos) -> bool {
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: policy as u32,
        sched_flags: 0,
        sched_nice: rustix::process::getpriority_process(None).unwrap_or(0),
        sched_priority: priority,
        sched_runtime: slice.0,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the kernel reads `size` bytes of a live struct.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) == 0 }
}

/// The processor time that the calling thread has had.
pub(crate) fn processor_time() -> Nanos {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    Nanos(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

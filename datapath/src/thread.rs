//! The system calls behind xroce's own threads: starting, sleeping, waking and priority.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::thread::JoinHandle;

use rustix::event::{EventfdFlags, eventfd};
use rustix::time::{ClockId, Timespec, clock_gettime};

use crate::descriptors::Kept;
use crate::reserve::start_thread;
use crate::time::Nanos;

/// How long a real-time thread waits for another before it sleeps, and for how long it then does.
const REALTIME_PATIENCE: Nanos = Nanos::micros(100);
const REALTIME_NAP: Nanos = Nanos::micros(50);
/// How often a thread looks in whose descriptors were closed beneath it.
const ORPHAN_NAP: Nanos = Nanos::millis(100);

/// The number of threads that were [spawned](spawn) and still run, below the ID of their process.
static RUNNING: AtomicU64 = AtomicU64::new(0);

/// How many threads of this process were [spawned](spawn) and still run.
pub fn running() -> u32 {
    running_of(RUNNING.load(SeqCst))
}

/// Confines the calling thread to a core, and returns whether it could. A core may be offline, or outside the cpuset.
pub fn pin(core: usize) -> bool {
    core < libc::CPU_SETSIZE as usize && core_affinity::set_for_current(core_affinity::CoreId { id: core })
}

fn running_of(word: u64) -> u32 {
    if word >> u32::BITS == std::process::id().into() { word as u32 } else { 0 }
}

fn count_running(change: i32) {
    let process = u64::from(std::process::id()) << u32::BITS;
    let changed = |word| Some(process | u64::from(running_of(word).wrapping_add_signed(change)));
    let _ = RUNNING.fetch_update(SeqCst, SeqCst, changed);
}

/// Counts its thread as running, until it ends or panics.
struct Running;

impl Drop for Running {
    fn drop(&mut self) {
        count_running(-1);
    }
}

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
        count_running(1);
        let _running = Running;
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
pub fn with_signals_blocked<T>(spawn: impl FnOnce() -> T) -> T {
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
pub struct Waker(Kept<OwnedFd>);

impl Waker {
    /// A waker that has not been rung.
    pub fn new() -> io::Result<Self> {
        Ok(Self(Kept::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)))
    }

    /// Never waits. Any number of rings before a sleep end only that one.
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
pub struct Sleeper {
    watched: Vec<libc::pollfd>,
    /// Those that ended the last sleep.
    ready: Vec<RawFd>,
}

impl Sleeper {
    /// Has the next sleep end when `descriptor` is readable. Returns whether the last one ended so.
    pub fn watch(&mut self, descriptor: RawFd) -> bool {
        self.watched.push(libc::pollfd { fd: descriptor, events: libc::POLLIN, revents: 0 });
        self.ready.contains(&descriptor)
    }

    /// Sleeps, and forgets the descriptors.
    pub fn sleep(&mut self, waker: &Waker, timeout: Nanos) -> Wake {
        self.watch(waker.0.as_raw_fd());
        let timeout = std::time::Duration::from(timeout);
        let timeout = libc::timespec { tv_sec: timeout.as_secs() as _, tv_nsec: timeout.subsec_nanos() as _ };
        let Self { watched, ready } = self;
        // SAFETY: the pointers are to live values, and the count is the vector's.
        unsafe { libc::ppoll(watched.as_mut_ptr(), watched.len() as _, &timeout, std::ptr::null()) };
        let events = watched.last().map_or(0, |waker| waker.revents);
        ready.clear();
        ready.reserve(watched.len());
        ready.extend(watched.drain(..).filter(|it| it.revents != 0).map(|it| it.fd));
        nap_if_closed(events);
        if events != 0 && rustix::io::read(&waker.0, &mut [0; 8]).is_ok() {
            Wake::Waker
        } else if !ready.is_empty() {
            Wake::Descriptor
        } else {
            Wake::Timeout
        }
    }
}

/// Is given what `poll` said of a descriptor that lasts as long as the thread. If the program has closed
/// that, every `poll` returns at once, and this keeps the thread from spinning.
pub fn nap_if_closed(events: i16) {
    if events & libc::POLLNVAL != 0 {
        std::thread::sleep(ORPHAN_NAP.into());
    }
}

/// Offers the core to whoever this thread has `waited` for. A real-time thread yields only to its equals.
pub(crate) fn give_way(waited: Nanos) {
    if waited > REALTIME_PATIENCE && realtime_priority() != 0 {
        nap();
    } else {
        std::thread::yield_now();
    }
}

/// Not libc's sleep, which would act on a `pthread_cancel` in the middle of a poll.
fn nap() {
    let _ = rustix::thread::nanosleep(&Timespec { tv_sec: 0, tv_nsec: REALTIME_NAP.0 as _ });
}

/// The calling thread's, or zero.
fn realtime_priority() -> u32 {
    let mut parameters = libc::sched_param { sched_priority: 0 };
    // SAFETY: the kernel writes only the struct.
    unsafe { libc::sched_getparam(0, &raw mut parameters) };
    parameters.sched_priority as u32
}

/// The calling thread's scheduling class.
pub(crate) struct Priority {
    urgent: bool,
    /// The real-time priority of the thread that started it, or zero.
    inherited: u32,
}

impl Priority {
    /// For a thread that has just started.
    pub fn inherited() -> Self {
        let inherited = realtime_priority();
        Self { urgent: false, inherited }
    }

    /// Whether the application is real-time, so that a thread that is not may never run again.
    pub fn is_among_realtime(&self) -> bool {
        self.inherited != 0
    }

    /// Lets the application's threads run.
    pub fn step_back(&mut self) {
        if self.is_among_realtime() { nap() } else { self.set_urgent(false) }
    }

    /// An urgent thread runs as soon as it wakes, even on a core where another spins. It gets the real-time
    /// priority above the application's, or without the right to that, the shortest time slice (Linux 6.12).
    pub fn set_urgent(&mut self, urgent: bool) {
        let realtime = |priority| priority != 0 && schedule(libc::SCHED_FIFO, priority, Nanos(0));
        if std::mem::replace(&mut self.urgent, urgent) != urgent
            && !(urgent && (realtime(self.inherited + 1) || realtime(self.inherited)))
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

//! Keeps a child process from holding on to what its parent opened.
//!
//! A child shares every descriptor and shared mapping of its parent, so it would keep the XDP
//! program attached and the queues bound after the parent had died. What is wrapped in
//! [`NotInherited`] is close-on-exec, and is closed in the child of a `fork`.
//!
//! The registry is only touched while forks are [postponed](postpone), so a child always finds it
//! whole and unlocked.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Once, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use crate::descriptors::{forget_kept, set_kept};
use crate::sync::Mutex;

static GENERATION: AtomicU64 = AtomicU64::new(0);
static REGISTRY: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());
/// Read-locked to postpone forks, and write-locked across one.
static GATE: RwLock<()> = RwLock::new(());

thread_local! {
    // Neither has a destructor, so both work while a thread or the process exits.
    static POSTPONING: Cell<bool> = const { Cell::new(false) };
    static FORKING: Cell<Option<ManuallyDrop<RwLockWriteGuard<'static, ()>>>> = const { Cell::new(None) };
}

/// A number that is different in the child of a `fork`. An object that remembers it can tell that
/// it is a child's copy, whose threads, descriptors and rings do not exist.
#[inline]
pub fn generation() -> u64 {
    install_handlers();
    GENERATION.load(Ordering::Relaxed)
}

/// Whether this is a child of the process that had that [`generation`].
#[inline]
pub(crate) fn has_forked_since(generation: u64) -> bool {
    GENERATION.load(Ordering::Relaxed) != generation
}

/// Makes other threads' `fork` calls wait until the result is dropped, so that no child appears
/// between opening something and wrapping it. May be nested. Meanwhile the caller must not fork, nor
/// wait for a thread that makes or drops a [`NotInherited`].
pub fn postpone() -> Postponed {
    install_handlers();
    let outermost = !POSTPONING.replace(true);
    Postponed(outermost.then(|| GATE.read().unwrap_or_else(PoisonError::into_inner)))
}

/// Runs `work` while no other thread is between opening something and wrapping it, as a fork is run.
pub fn between_openings<R>(work: impl FnOnce() -> R) -> R {
    if POSTPONING.get() {
        return work();
    }
    close_gate();
    let result = work();
    open_gate();
    result
}

/// Keeps other threads from forking until it is dropped.
#[must_use]
pub struct Postponed(Option<RwLockReadGuard<'static, ()>>);

impl Drop for Postponed {
    fn drop(&mut self) {
        if self.0.is_some() {
            POSTPONING.set(false);
        }
    }
}

/// A value whose descriptors no child process keeps. In this one they are [kept](crate::descriptors::Kept).
///
/// In a forked child their numbers stay taken, by a descriptor on which all I/O fails, and the
/// value's destructor does not run.
#[derive(Debug)]
pub struct NotInherited<T> {
    value: ManuallyDrop<T>,
    descriptors: Vec<RawFd>,
    generation: u64,
}

impl<T: AsFd> NotInherited<T> {
    /// Wraps the owner of one descriptor.
    pub fn new(value: T) -> Self {
        let descriptor = value.as_fd().as_raw_fd();
        Self::with_descriptors(value, vec![descriptor])
    }
}

impl<T> NotInherited<T> {
    /// Wraps a value that keeps all of `descriptors` open until it is dropped.
    pub fn with_descriptors(value: T, descriptors: Vec<RawFd>) -> Self {
        let _forks = postpone();
        for &descriptor in &descriptors {
            // SAFETY: setting a descriptor's flag touches no memory, and cannot fail on an open one.
            unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
            set_kept(descriptor, true);
        }
        REGISTRY.lock().extend(&descriptors);
        Self { value: ManuallyDrop::new(value), descriptors, generation: generation() }
    }

    /// Whether this is a forked child's copy.
    pub fn is_in_child(&self) -> bool {
        self.generation != generation()
    }
}

impl<T> Deref for NotInherited<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for NotInherited<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T: AsFd> AsFd for NotInherited<T> {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.value.as_fd()
    }
}

impl<T> Drop for NotInherited<T> {
    fn drop(&mut self) {
        if self.is_in_child() {
            return;
        }
        let _forks = postpone();
        let mut registry = REGISTRY.lock();
        for descriptor in &self.descriptors {
            // Two values may share a descriptor, so only one mention goes.
            if let Some(at) = registry.iter().position(|registered| registered == descriptor) {
                registry.swap_remove(at);
            }
            set_kept(*descriptor, registry.contains(descriptor));
        }
        drop(registry);
        // SAFETY: the value is not used again.
        unsafe { ManuallyDrop::drop(&mut self.value) };
    }
}

/// Leaves the pages from `address` out of every forked child.
///
/// # Safety
///
/// The range is a mapping of the caller's, which a child neither touches nor unmaps.
pub unsafe fn exclude_mapping(address: usize, bytes: usize) -> io::Result<()> {
    let start = std::ptr::without_provenance_mut(address);
    // SAFETY: the advice changes nothing in this process, and the caller answers for the child.
    Ok(unsafe { rustix::mm::madvise(start, bytes, rustix::mm::Advice::LinuxDontFork) }?)
}

#[inline]
fn install_handlers() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        // SAFETY: the handlers do not unwind, and the child's neither allocates nor waits.
        let status = unsafe { libc::pthread_atfork(Some(close_gate), Some(open_gate), Some(start_child)) };
        assert_eq!(status, 0, "no memory to register fork handlers");
    });
}

extern "C" fn close_gate() {
    FORKING.set(Some(ManuallyDrop::new(GATE.write().unwrap_or_else(PoisonError::into_inner))));
    // Other fork handlers run on this thread meanwhile, and may call what postpones forks.
    POSTPONING.set(true);
}

extern "C" fn open_gate() {
    POSTPONING.set(false);
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

extern "C" fn start_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    forget_kept();
    let mut registry = REGISTRY.lock();
    // SAFETY: these calls are async-signal-safe, and the registered descriptors belong to values
    // that the child never drops.
    unsafe {
        let placeholder = libc::open(c"/".as_ptr(), libc::O_PATH | libc::O_CLOEXEC);
        for descriptor in registry.drain(..) {
            if libc::dup3(placeholder, descriptor, libc::O_CLOEXEC) < 0 {
                libc::close(descriptor);
            }
        }
        libc::close(placeholder);
    }
    drop(registry);
    open_gate();
}

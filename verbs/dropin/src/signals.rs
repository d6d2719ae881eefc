//! Surviving a fault in a copy, as when a region's memory is protected or another process cuts its file.
//!
//! From the first registration on, the handler of SIGSEGV and SIGBUS is the one here. The program goes on
//! seeing and setting its own, which gets every other fault with the mask and flags that it asked for.
//! No thread blocks the two, since a fault that is blocked kills the process whatever its handler.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::zeroed;
use std::ptr::{null, null_mut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU32, AtomicUsize};

use libc::{SA_ONSTACK, SA_RESETHAND, SA_SIGINFO, SIG_DFL, SIG_IGN, sighandler_t, siginfo_t, sigset_t};
use xroce_datapath::thread::with_signals_blocked_by;

next! {
    fn sigaction(signal: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int;
    fn signal(signal: c_int, handler: sighandler_t) -> sighandler_t;
    fn __sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t;
    fn sigprocmask(how: c_int, new: *const sigset_t, old: *mut sigset_t) -> c_int;
    fn pthread_sigmask(how: c_int, new: *const sigset_t, old: *mut sigset_t) -> c_int;
}

/// What the program has asked for one signal. The kernel has the rest of its action.
struct Chained {
    signal: c_int,
    handler: AtomicUsize,
    flags: AtomicI32,
}

static CHAINED: [Chained; 2] = [Chained::new(libc::SIGSEGV), Chained::new(libc::SIGBUS)];
/// The process that has regions. A child of `vfork` shares these statics, and must leave them alone.
static INSTALLED_BY: AtomicU32 = AtomicU32::new(0);

/// It must come before a region is registered.
pub(crate) fn survive_faults() {
    if INSTALLED_BY.swap(std::process::id(), Relaxed) != std::process::id() {
        CHAINED.iter().for_each(Chained::step_in_front);
    }
}

fn ours() -> sighandler_t {
    (handle as *const ()).addr()
}

impl Chained {
    const fn new(signal: c_int) -> Self {
        Self { signal, handler: AtomicUsize::new(SIG_DFL), flags: AtomicI32::new(0) }
    }

    fn of(signal: c_int) -> Option<&'static Self> {
        CHAINED.iter().find(|chained| chained.signal == signal)
    }

    fn step_in_front(&self) {
        if INSTALLED_BY.load(Relaxed) != std::process::id() {
            return;
        }
        // SAFETY: an action is plain data, and `handle` is a handler of the form that SA_SIGINFO asks for.
        unsafe {
            let mut action = zeroed();
            if next::sigaction(self.signal, null(), &mut action) == 0 && action.sa_sigaction != ours() {
                self.handler.store(action.sa_sigaction, Relaxed);
                self.flags.store(action.sa_flags, Relaxed);
                let stack = if matches!(action.sa_sigaction, SIG_DFL | SIG_IGN) { SA_ONSTACK } else { 0 };
                (action.sa_sigaction, action.sa_flags) =
                    (ours(), action.sa_flags & !SA_RESETHAND | SA_SIGINFO | stack);
                next::sigaction(self.signal, &action, null_mut());
            }
        }
    }
}

extern "C-unwind" fn handle(signal: c_int, info: *mut siginfo_t, context: *mut libc::ucontext_t) {
    let Some(chained) = Chained::of(signal) else { return };
    // SAFETY: the kernel passes both. A handler that takes only the signal ignores the other arguments.
    unsafe {
        let is_fault = (*info).si_code > 0;
        if is_fault && xroce_datapath::memory::recover(&mut *context) {
            return;
        }
        match chained.handler.load(Relaxed) {
            SIG_IGN if !is_fault => {}
            SIG_DFL | SIG_IGN => {
                // It comes again once this returns, just as it was, and ends the process.
                next::signal(signal, SIG_DFL);
                libc::syscall(libc::SYS_rt_tgsigqueueinfo, libc::getpid(), libc::gettid(), signal, info);
            }
            handler => {
                if chained.flags.load(Relaxed) & SA_RESETHAND != 0 {
                    chained.handler.store(SIG_DFL, Relaxed);
                }
                type Handler = extern "C-unwind" fn(c_int, *mut siginfo_t, *mut c_void);
                std::mem::transmute::<sighandler_t, Handler>(handler)(signal, info, context.cast());
            }
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sigaction(
    signal: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    // SAFETY: the arguments are the program's own.
    let (result, old) = unsafe { (next::sigaction(signal, new, old), old.as_mut()) };
    if let Some(chained) = Chained::of(signal).filter(|_| result == 0) {
        if let Some(old) = old.filter(|old| old.sa_sigaction == ours()) {
            (old.sa_sigaction, old.sa_flags) = (chained.handler.load(Relaxed), chained.flags.load(Relaxed));
        }
        chained.step_in_front();
    }
    result
}

/// Ends a call of `signal`, which has returned `old`.
fn replaced(signal: c_int, old: sighandler_t) -> sighandler_t {
    let Some(chained) = Chained::of(signal) else { return old };
    let old = if old == ours() { chained.handler.load(Relaxed) } else { old };
    chained.step_in_front();
    old
}

#[unsafe(no_mangle)]
unsafe extern "C" fn signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
    // SAFETY: the arguments are the program's own.
    replaced(signal, unsafe { next::signal(signal, handler) })
}

/// The name of `signal` in a program that is compiled as strict ISO C.
#[unsafe(no_mangle)]
unsafe extern "C" fn __sysv_signal(signal: c_int, handler: sighandler_t) -> sighandler_t {
    // SAFETY: the arguments are the program's own.
    replaced(signal, unsafe { next::__sysv_signal(signal, handler) })
}

/// Has `change` change the mask, but not so as to block a fault.
///
/// # Safety
/// `set` is null or a set.
unsafe fn sparing_faults(
    how: c_int,
    set: *const sigset_t,
    change: impl FnOnce(*const sigset_t) -> c_int,
) -> c_int {
    // SAFETY: as the caller promises.
    unsafe {
        let Some(mut set) = set.as_ref().copied().filter(|_| how != libc::SIG_UNBLOCK) else {
            return change(set);
        };
        CHAINED.iter().for_each(|chained| _ = libc::sigdelset(&mut set, chained.signal));
        change(&set)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sigprocmask(how: c_int, new: *const sigset_t, old: *mut sigset_t) -> c_int {
    // SAFETY: the arguments are the program's own.
    unsafe { sparing_faults(how, new, |new| next::sigprocmask(how, new, old)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_sigmask(how: c_int, new: *const sigset_t, old: *mut sigset_t) -> c_int {
    // SAFETY: the arguments are the program's own.
    unsafe { sparing_faults(how, new, |new| next::pthread_sigmask(how, new, old)) }
}

/// For a thread that is about to run a worker. It may have started with faults blocked, as those do that
/// glibc makes for timers.
#[inline(always)]
pub(crate) fn unblock_faults() {
    thread_local!(static IS_DONE: Cell<bool> = const { Cell::new(false) });

    #[cold]
    fn unblock() {
        // SAFETY: a set is plain data.
        unsafe {
            let mut faults = zeroed();
            CHAINED.iter().for_each(|chained| _ = libc::sigaddset(&mut faults, chained.signal));
            next::pthread_sigmask(libc::SIG_UNBLOCK, &faults, null_mut());
        }
    }
    if !IS_DONE.replace(true) {
        unblock();
    }
}

/// Runs `work` with no handler in between, which might call one of this library's functions again.
pub(crate) fn without_signals<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: it is libc's function. The one exported here would leave the two faults unblocked.
    unsafe { with_signals_blocked_by(|how, new, old| next::pthread_sigmask(how, new, old), work) }
}

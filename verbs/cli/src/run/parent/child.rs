//! The program as a child that passes for this process: it gets its signals, and stops and ends it.
//!
//! The two stay in one process group, so the terminal serves both, and the program reads it as it would alone.
#![allow(unsafe_code, reason = "no library has the sender of a signal without a handler")]

use std::ffi::c_int;
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};
use std::time::{Duration, Instant};

use libc::{SIG_DFL, SIGCHLD, sigset_t};
use rustix::process::{self, DumpableBehavior, Pid, Signal, WaitOptions};

const LINGER_STEP: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 2_000_000 };
const JOB_CONTROL: [c_int; 3] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU];
const IMPATIENCE: [c_int; 4] = [libc::SIGINT, libc::SIGTERM, libc::SIGQUIT, libc::SIGHUP];

/// Every signal is blocked, and taken when this waits for it. It remembers what the program is to inherit instead.
#[derive(Clone, Copy)]
pub struct Signals {
    mask: sigset_t,
    on_child: libc::sighandler_t,
}

impl Signals {
    pub fn take_over() -> Self {
        let mask = change_mask(libc::SIG_BLOCK, &all());
        // While it is ignored, no child leaves a status.
        // SAFETY: the default action runs none of our code.
        Self { mask, on_child: unsafe { libc::signal(SIGCHLD, SIG_DFL) } }
    }

    pub fn spawn(self, mut command: Command) -> io::Result<Pid> {
        let parent = process::getpid();
        let prepare = move || {
            // The one signal that cannot be passed on.
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            if process::getppid() != Some(parent) {
                return Err(rustix::io::Errno::SRCH.into());
            }
            // SAFETY: this process began with that action, so it is the default or to ignore.
            unsafe { libc::signal(SIGCHLD, self.on_child) };
            change_mask(libc::SIG_SETMASK, &self.mask);
            Ok(())
        };
        // SAFETY: it only makes system calls.
        unsafe { command.pre_exec(prepare) }.spawn().map(|child| Pid::from_child(&child))
    }

    pub fn relay_until_end(self, child: Pid) -> ExitStatus {
        // A program may catch Ctrl-Z, and then stop itself with SIGSTOP.
        let mut asked_to_stop = None;
        loop {
            // As a container's first process, this one inherits orphans too.
            while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
                match status.stopping_signal() {
                    _ if pid != child => {}
                    None => return ExitStatus::from_raw(status.as_raw()),
                    // Otherwise whoever sent SIGSTOP to the program will continue it, and not us.
                    Some(signal) => {
                        let own = JOB_CONTROL.contains(&signal).then_some(signal);
                        own.or(asked_to_stop.take()).into_iter().for_each(suffer);
                    }
                }
            }
            let taken = take(&all(), None);
            asked_to_stop =
                taken.map(|info| info.si_signo).filter(|it| JOB_CONTROL.contains(it)).or(asked_to_stop);
            if let Some(info) = taken.filter(|info| has_missed(child, info)) {
                // SAFETY: it touches no memory. The child is not yet reaped, so the number is still its own.
                unsafe { libc::kill(child.as_raw_pid(), info.si_signo) };
            }
        }
    }

    /// Waits until `is_over`, for at most `limit`, or until somebody wants this process gone.
    pub fn linger(self, limit: Duration, is_over: impl Fn() -> bool) {
        let (start, impatience) = (Instant::now(), set_of(&IMPATIENCE));
        while !is_over() && start.elapsed() < limit && take(&impatience, Some(&LINGER_STEP)).is_none() {}
    }

    /// Returns only in a container's first process, which no signal of its own can end.
    pub fn end_by(self, signal: c_int) -> ExitCode {
        // A core of this process would replace the program's.
        let _ = process::set_dumpable_behavior(DumpableBehavior::NotDumpable);
        suffer(signal);
        (128 + signal as u8).into()
    }
}

/// Whether the program would have had this signal in our place, and has not had it as well.
fn has_missed(child: Pid, info: &libc::siginfo_t) -> bool {
    let own = process::getpid();
    match info.si_signo {
        // SAFETY: a code of 0 or less means that a process sent it, and then this field is the sender.
        _ if info.si_code <= 0 => ![child, own].map(Pid::as_raw_pid).contains(&unsafe { info.si_pid() }),
        // A terminal signals the whole group, except that only the session's leader hears it hang up.
        libc::SIGHUP | libc::SIGCONT => process::getsid(None) == Ok(own),
        // Timers survive `exec`, but not `fork`.
        signal => signal == libc::SIGALRM,
    }
}

/// Takes the default action of a signal.
fn suffer(signal: c_int) {
    // SAFETY: the default action runs none of our code.
    unsafe {
        libc::signal(signal, SIG_DFL);
        libc::raise(signal);
    }
    let mask = change_mask(libc::SIG_UNBLOCK, &set_of(&[signal]));
    change_mask(libc::SIG_SETMASK, &mask);
}

fn take(signals: &sigset_t, limit: Option<&libc::timespec>) -> Option<libc::siginfo_t> {
    let (mut info, limit) = (MaybeUninit::zeroed(), limit.map_or(std::ptr::null(), std::ptr::from_ref));
    // SAFETY: each pointer is to its type or may be null, and zeros are a valid `siginfo_t`.
    unsafe { (libc::sigtimedwait(signals, info.as_mut_ptr(), limit) > 0).then(|| info.assume_init()) }
}

/// Returns the mask that this thread had.
fn change_mask(how: c_int, signals: &sigset_t) -> sigset_t {
    let mut before = set_of(&[]);
    // SAFETY: both are sets.
    unsafe { libc::pthread_sigmask(how, signals, &raw mut before) };
    before
}

fn all() -> sigset_t {
    let mut set = set_of(&[]);
    // SAFETY: it only writes the set.
    unsafe { libc::sigfillset(&raw mut set) };
    set
}

fn set_of(signals: &[c_int]) -> sigset_t {
    // SAFETY: zeros are the empty set, and the calls only write that.
    unsafe {
        let mut set = std::mem::zeroed();
        signals.iter().for_each(|&signal| _ = libc::sigaddset(&raw mut set, signal));
        set
    }
}

//! Ending the process with the program's last thread, which xroce's own would otherwise outlive.
//!
//! That can happen only once the main thread has left by `pthread_exit`. From then on a thread counts the others.

use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use procfs::FromRead;
use procfs::process::Stat;
use xroce_datapath::thread;

use crate::abi::Cancellation;
use crate::debuggers::tsan;
use crate::per_process::PerProcess;
use crate::thread_exit::AtThreadExit;

const INTERVAL: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Progress {
    main_has_left: AtomicBool,
    is_counting: AtomicBool,
}

static PROGRESS: PerProcess<Progress> = PerProcess::new();

static AT_END: AtThreadExit = AtThreadExit::new(note_end);

at_load!(watch_main_threads);

fn watch_main_threads() {
    extern "C" fn arm() {
        AT_END.arm_for_this_thread();
    }
    arm();
    // SAFETY: the library is never unloaded. The thread that forks is the child's main one.
    unsafe { libc::pthread_atfork(None, None, Some(arm)) };
}

extern "C" fn note_end(_: *mut c_void) {
    if rustix::thread::gettid() == rustix::process::getpid() {
        let (_postponed, _unseen) = (Cancellation::postpone(), tsan::Unseen::enter());
        PROGRESS.get().main_has_left.store(true, Ordering::SeqCst);
        note_threads();
    }
}

/// Says that xroce may have started threads.
pub(crate) fn note_threads() {
    let Progress { main_has_left, is_counting } = PROGRESS.get();
    if main_has_left.load(Ordering::SeqCst)
        && thread::running() != 0
        && !is_counting.swap(true, Ordering::SeqCst)
    {
        is_counting.store(thread::spawn("xroce-last".into(), count).is_ok(), Ordering::SeqCst);
    }
}

fn count() {
    loop {
        // Opening a device may start or end some of ours meanwhile.
        let ours = thread::running();
        // The main thread counts even once it has ended, which is after the program's destructors have run.
        let is_over = Stat::from_file("/proc/self/stat")
            .is_ok_and(|stat| stat.state == 'Z' && stat.num_threads == ours as i64 + 1);
        if is_over && thread::running() == ours {
            // As the last thread does in libc.
            tsan::exit_from_own_thread(0);
        }
        std::thread::sleep(INTERVAL);
    }
}

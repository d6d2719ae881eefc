//! Ending the process with the program's last thread, which xroce's own would otherwise outlive.
//!
//! That can happen only once the main thread has left by `pthread_exit`. From then on a thread counts the others.

use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use xroce_datapath::thread;

use crate::abi::Cancellation;
use crate::debuggers::tsan;
use crate::per_process::PerProcess;

const INTERVAL: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Progress {
    main_has_left: AtomicBool,
    is_counting: AtomicBool,
}

static PROGRESS: PerProcess<Progress> = PerProcess::new();

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn at_load() {
        mark();
        // SAFETY: the library is never unloaded. The thread that forks is the child's main one.
        unsafe { libc::pthread_atfork(None, None, Some(mark)) };
    }
    at_load
};

/// Has this thread's end noticed, unless that is the process's too.
extern "C" fn mark() {
    static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
    let mut key = 0;
    // SAFETY: the destructor ignores the value, which only has to be other than null.
    unsafe {
        let key =
            KEY.get_or_init(|| (libc::pthread_key_create(&raw mut key, Some(note_end)) == 0).then_some(key));
        key.inspect(|&key| _ = libc::pthread_setspecific(key, std::ptr::dangling()));
    }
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
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        // The main thread counts even once it has ended, which is after the program's destructors have run.
        let is_over =
            status.contains("\nState:\tZ") && status.contains(&format!("\nThreads:\t{}\n", ours + 1));
        if is_over && thread::running() == ours {
            // As the last thread does in libc.
            tsan::exit_from_own_thread(0);
        }
        std::thread::sleep(INTERVAL);
    }
}

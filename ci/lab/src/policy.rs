//! When a test may be skipped, and when it may have the processors.

use std::fs::File;
use std::io::Write;
use std::path::Path;

/// Returns from the test unless it runs as root and the named programs are installed.
/// See [`available`].
#[macro_export]
macro_rules! require {
    ($($program:expr),* $(,)?) => {
        if !$crate::available(&[$($program),*]) {
            return;
        }
    };
}

/// Whether this process is root and finds `ip` and all of `programs`. If not, it calls [`skip`].
#[track_caller]
pub fn available(programs: &[&str]) -> bool {
    if !rustix::process::geteuid().is_root() {
        skip("it needs root; run ci/test");
        return false;
    }
    let missing = ["ip"].iter().chain(programs).find(|program| !installed(program));
    if let Some(program) = missing {
        skip(&format!("{program} is not installed; run `ci/setup test`"));
    }
    missing.is_none()
}

/// Says that the running test is skipped. When `CI=true` a skip would hide a hole, so it panics.
#[track_caller]
pub fn skip(reason: &str) {
    assert!(std::env::var_os("CI").is_none_or(|ci| ci != "true"), "CI may not skip this test: {reason}");
    announce(reason);
}

/// Writes past the test harness, which swallows what a passing test prints.
pub(crate) fn announce(reason: &str) {
    let line = format!("skipped {}: {reason}\n", std::thread::current().name().unwrap_or("a test"));
    let _ = std::io::stderr().write_all(line.as_bytes());
}

fn installed(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    Path::new(program).is_absolute() && Path::new(program).exists()
        || std::env::split_paths(&path).any(|dir| dir.join(program).exists())
}

/// The machine's processors, held until drop. See [`exclusive`].
#[must_use = "the lock is released on drop"]
pub struct Exclusive {
    _lock: File,
}

/// Waits until no other test on this machine holds the lock, in this process or another.
///
/// Tests that busy-poll take it first, since two of them at once starve each other into timeouts.
/// It is not reentrant. The kernel releases it however the holder ends.
pub fn exclusive() -> Exclusive {
    // Opening an existing file read-only lets users share the lock, whoever made it.
    let path = "/tmp/xroce-lab.lock";
    let lock = File::open(path).or_else(|_| File::create(path)).expect("open the lab's lock file");
    lock.lock().expect("take the lab's lock");
    Exclusive { _lock: lock }
}

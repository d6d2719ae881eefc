//! Whether a process runs an older build of xroce than the one that is installed.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use procfs::process::{MMapPath, MemoryMap, Process};
use rustix::time::{ClockId, clock_gettime};

use crate::run;

/// How the kernel shows a file of xroce's that has been replaced since it was mapped.
const REPLACED: [&str; 3] = ["xroce (deleted)", "xroce-bench (deleted)", "libxroce_dropin.so (deleted)"];

/// Only a process's own user sees its mappings, and a library that was unpacked from the command is never replaced.
/// In those cases the times decide.
pub fn is_outdated(pid: u32) -> bool {
    let Ok(process) = Process::new(pid.cast_signed()) else { return false };
    let by_time =
        || installation_age().zip(age(&process)).is_some_and(|(installed, started)| started > installed);
    let is_old = |mapping: &MemoryMap| match &mapping.pathname {
        MMapPath::Path(file) if run::is_unpacked(file) => by_time(),
        MMapPath::Path(file) => REPLACED.iter().any(|name| file.ends_with(name)),
        _ => false,
    };
    process.maps().map_or_else(|_| by_time(), |maps| maps.iter().any(is_old))
}

/// A package keeps the time at which its files were modified, so this goes by their last change of any kind.
fn installation_age() -> Option<Duration> {
    let file = fs::metadata(std::env::current_exe().ok()?).ok()?;
    let changed = Duration::new(file.ctime().try_into().ok()?, file.ctime_nsec() as u32);
    (SystemTime::UNIX_EPOCH + changed).elapsed().ok()
}

/// The kernel rounds its start down to a tick, so this takes the tick's end.
fn age(process: &Process) -> Option<Duration> {
    let ticks = process.stat().ok()?.starttime;
    let start = Duration::from_millis((ticks + 1) * 1000 / procfs::ticks_per_second());
    Duration::try_from(clock_gettime(ClockId::Boottime)).ok()?.checked_sub(start)
}

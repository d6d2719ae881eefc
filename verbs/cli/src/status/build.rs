//! Whether a process runs an older build of xroce than the one that is installed.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};

/// The kernel marks a mapped file that has been replaced. Only a process's own user sees that, and a library that was
/// unpacked from the command never is replaced. Then the times decide.
pub fn is_outdated(pid: u32) -> bool {
    let by_time =
        || installation_age().zip(age(pid)).is_some_and(|(installation, process)| process > installation);
    let Ok(maps) = fs::read(format!("/proc/{pid}/maps")) else { return by_time() };
    String::from_utf8_lossy(&maps).lines().any(|mapping| {
        let path = mapping.strip_suffix(" (deleted)");
        let is_ours =
            ["/xroce", "/xroce-bench", "/libxroce_dropin.so"].map(|it| path.unwrap_or(mapping).ends_with(it));
        is_ours.contains(&true) && if mapping.contains("/xroce-links-") { by_time() } else { path.is_some() }
    })
}

/// A package keeps the time at which its files were modified, so this goes by their last change of any kind.
fn installation_age() -> Option<Duration> {
    let file = fs::metadata(std::env::current_exe().ok()?).ok()?;
    let changed = Duration::new(file.ctime().try_into().ok()?, file.ctime_nsec() as u32);
    (SystemTime::UNIX_EPOCH + changed).elapsed().ok()
}

/// The kernel rounds its start down to a tick, so this takes the tick's end.
fn age(pid: u32) -> Option<Duration> {
    const START_AFTER_NAME: usize = 19;
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let stat = String::from_utf8_lossy(&stat);
    let ticks: u64 = stat.rsplit_once(')')?.1.split_whitespace().nth(START_AFTER_NAME)?.parse().ok()?;
    let start = Duration::from_millis((ticks + 1) * 1000 / rustix::param::clock_ticks_per_second());
    Duration::try_from(clock_gettime(ClockId::Boottime)).ok()?.checked_sub(start)
}

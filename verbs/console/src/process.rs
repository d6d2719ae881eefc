//! What this process may use: cores, descriptors and other programs.

use std::path::Path;
use std::{env, io};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_getaffinity};

/// The cores that the calling thread may run on, in rising order.
pub fn allowed_cpus() -> io::Result<Vec<u32>> {
    let allowed = sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).map(|cpu| cpu as u32).collect())
}

/// Allows as many descriptors as the hard limit does. If that fails, whatever runs out of them will say so.
pub fn raise_file_limit() {
    let files = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files });
}

/// Whether some directory of `PATH` has a file of this name.
pub fn is_in_path(program: impl AsRef<Path>) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(&program).is_file())
}

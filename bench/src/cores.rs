//! The cores that threads run on.

use rustix::thread::{CpuSet, sched_setaffinity};
use xroce_console::allowed_cpus;

use crate::error::{Result, ensure};

/// The client's share and the server's. A single core serves both.
pub fn halves(cores: &[u32]) -> [&[u32]; 2] {
    if cores.len() < 2 { [cores; 2] } else { cores.split_at(cores.len().div_ceil(2)).into() }
}

/// Confines the calling thread, and those that it starts, to `cpus`.
pub fn pin(cpus: &[u32]) -> Result<()> {
    let mut set = CpuSet::new();
    cpus.iter().map(|&cpu| cpu as usize).filter(|&cpu| cpu < CpuSet::MAX_CPU).for_each(|cpu| set.set(cpu));
    // The kernel silently leaves out the cores that it cannot give, so look at what it made of them.
    let granted = sched_setaffinity(None, &set).map_or(Ok(Vec::new()), |()| allowed_cpus())?;
    for cpu in cpus {
        ensure!(
            granted.contains(cpu),
            "core {cpu} is not available; give --cpus cores that `lscpu` lists and the cpuset allows"
        );
    }
    Ok(())
}

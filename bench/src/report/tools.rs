//! Where the programs that the report runs are, and why a run cannot be made here.

use std::env;
use std::path::{Path, PathBuf};

use xroce_console::is_in_path;

use super::child::CommandLine;
use super::probe::Probe;
use crate::error::{Result, ensure};

pub struct Tools {
    pub bench: PathBuf,
    pub xroce: PathBuf,
    /// The folder of link-ceiling and memory-ceiling.
    ceilings: Option<PathBuf>,
}

impl Tools {
    pub fn find(named: Option<&Path>) -> Result<Self> {
        let bench = env::current_exe()?;
        let holds_ceilings = |folder: &Path| folder.join("link-ceiling").is_file();
        if let Some(folder) = named {
            let shown = folder.display();
            ensure!(
                holds_ceilings(folder),
                "{shown} has no link-ceiling; give --tools a checkout's ci/tools"
            );
        }
        let here = env::current_dir().unwrap_or_default();
        let mut checkouts = bench.ancestors().chain(here.ancestors()).map(|root| root.join("ci/tools"));
        let ceilings = named.map(Path::to_owned).or_else(|| checkouts.find(|folder| holds_ceilings(folder)));
        let xroce = Some(bench.with_file_name("xroce")).filter(|sibling| sibling.is_file());
        Ok(Self { xroce: xroce.unwrap_or_else(|| "xroce".into()), bench, ceilings })
    }

    pub fn ceiling(&self, name: &str) -> CommandLine {
        CommandLine::default().word(self.ceilings.clone().unwrap_or_default().join(name))
    }

    /// What this machine lacks for `probe`, if anything.
    pub fn obstacle(&self, probe: &Probe) -> Option<String> {
        let (needs_root, programs): (bool, &[&str]) = match probe {
            Probe::Memory(_) | Probe::TwoMemoryPairs | Probe::Remote(_) | Probe::RemoteBaseline { .. } => {
                (false, &[])
            }
            Probe::MemoryCeiling(_) => (false, &["cargo"]),
            Probe::RemoteTcp => (false, &["iperf3"]),
            Probe::Veth(_) | Probe::Clean => (true, &[]),
            Probe::LinkCeiling(_) => (true, &["ip", "taskset", "gcc", "clang"]),
            Probe::Loss { .. } | Probe::Resends { .. } | Probe::Marking => (true, &["ip", "nft"]),
            Probe::Queue { .. } => (true, &["ip", "tc"]),
            Probe::Idle => (true, &["ip"]),
            Probe::Tcp(_) => (true, &["ip", "taskset", "iperf3", "ethtool"]),
            Probe::Stock { program, .. } => (true, &["ip", "taskset", program]),
            Probe::Ucx { .. } => (true, &["ip", "taskset", "ucx_perftest"]),
        };
        if needs_root && !rustix::process::geteuid().is_root() {
            return Some("it needs root; use sudo".into());
        }
        if let Some(missing) = programs.iter().find(|program| !is_in_path(program)) {
            return Some(format!("{missing} is not on the PATH; install it"));
        }
        let has_xroce = || self.xroce.is_absolute() || is_in_path(&self.xroce);
        let reason = match probe {
            Probe::LinkCeiling(_) | Probe::MemoryCeiling(_) if self.ceilings.is_none() => {
                "the baselines were not found; run in a checkout of xroce, or give --tools its ci/tools"
            }
            Probe::Stock { .. } if !has_xroce() => {
                "xroce is not beside xroce-bench or on the PATH; install it"
            }
            _ => return None,
        };
        Some(reason.into())
    }
}

//! The four hosts, the routes between their nodes, and the record of when a host was cut off.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use xroce::Backend;

use crate::error::Result;

/// By host. It takes two of each for a backend to meet itself across the wire.
pub const BACKENDS: [Backend; 4] = [Backend::Xdp, Backend::Xdp, Backend::Udp, Backend::Udp];

/// For how long an outage can still make a call fail: neighbour discovery takes 3 s to give up.
const AFTERMATH: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Xdp,
    Udp,
    Mixed,
    OneHost,
}

impl Route {
    pub const ALL: [Self; 4] = [Self::Xdp, Self::Udp, Self::Mixed, Self::OneHost];

    pub fn between([ours, theirs]: [usize; 2]) -> Self {
        match (BACKENDS[ours], BACKENDS[theirs]) {
            _ if ours == theirs => Self::OneHost,
            (Backend::Xdp, Backend::Xdp) => Self::Xdp,
            (Backend::Udp, Backend::Udp) => Self::Udp,
            _ => Self::Mixed,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Xdp => "AF_XDP",
            Self::Udp => "UDP",
            Self::Mixed => "AF_XDP with UDP",
            Self::OneHost => "one host",
        }
    }
}

/// Flaps and takeovers, which the conductor records so that nodes can tell whether a failure has an excuse.
///
/// A host's file is empty except during an outage, so it was last modified when the latest one ended.
pub struct Outages(PathBuf);

impl Outages {
    pub fn new(directory: &Path) -> Self {
        Self(directory.join("outage"))
    }

    pub fn begin(&self, host: usize) -> Result {
        Ok(fs::write(self.file(host), "now")?)
    }

    pub fn end(&self, host: usize) -> Result {
        Ok(fs::write(self.file(host), "")?)
    }

    /// Whether either host has felt one within the last `period`.
    pub fn touched(&self, hosts: [usize; 2], period: Duration) -> bool {
        hosts.into_iter().filter_map(|host| fs::metadata(self.file(host)).ok()).any(|file| {
            let age = file.modified().ok().and_then(|time| time.elapsed().ok()).unwrap_or_default();
            file.len() != 0 || age < period + AFTERMATH
        })
    }

    fn file(&self, host: usize) -> PathBuf {
        self.0.with_extension(host.to_string())
    }
}

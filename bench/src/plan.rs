//! Everything that the command line decided.

use std::time::Duration;

use crate::workload::Workload;

pub struct Plan {
    pub place: Place,
    /// Empty when the user named none.
    pub cpus: Vec<u32>,
    pub workload: Workload,
    pub tuning: Tuning,
    /// The most memory that a client's workload may take on this server, if the user said.
    pub max_memory_bytes: Option<u64>,
    pub device: xroce::Config,
    pub style: Style,
}

pub enum Place {
    /// One end. Without a `server` to connect to, it is the server.
    Network { interface: String, server: Option<String>, port: u16 },
    /// Both ends, on the best link available unless one is named.
    Local(Option<Link>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Link {
    Veth,
    Memory,
}

/// The settings that each end chooses for itself.
#[derive(Clone, Copy)]
pub struct Tuning {
    pub send_depth: u64,
    pub receive_depth: u64,
    pub signal_interval: Option<u64>,
    pub batch: u64,
    pub inline_bytes: u64,
    pub outstanding_reads: u8,
    pub timeout_exponent: u8,
    pub mtu: Option<xroce::Mtu>,
    pub gid_index: Option<u8>,
    pub events: bool,
}

impl Tuning {
    pub const RETRIES: u8 = 7;

    /// How many requests share a completion. The defaults are perftest's.
    pub fn signal_interval(&self, message_bytes: usize) -> u64 {
        let usual = match self.batch {
            1 if message_bytes > 8192 => 1,
            1 => 100,
            batch => batch,
        };
        // Requests that await a signalled one must leave room to post the batch that holds it.
        self.signal_interval.unwrap_or(usual).min(self.send_depth - self.batch + 1)
    }

    /// How long a reliable queue pair goes on trying in silence.
    pub fn retry_budget(&self) -> Duration {
        Duration::from_nanos(4096 << self.timeout_exponent) * u32::from(Self::RETRIES + 1)
    }
}

#[derive(Clone, Copy)]
pub struct Style {
    pub json: bool,
    pub gigabits: bool,
}

impl Style {
    /// The bytes in the unit that bandwidth is printed in.
    pub fn unit_bytes(self) -> f64 {
        if self.gigabits { 1e9 / 8.0 } else { f64::from(1 << 20) }
    }
}

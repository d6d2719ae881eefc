//! What a node has done, as it tells the conductor.

use std::fmt;
use std::ops::AddAssign;

use serde::{Deserialize, Serialize};

/// A line of a node's standard output.
#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    pub owns_interface: bool,
    pub stopping: bool,
    pub queue_pairs: usize,
    pub tally: Tally,
    /// For a person who must find out why another node failed.
    pub condition: String,
}

/// Requests and bytes count once their round has completed and been checked.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Tally {
    pub sends: u64,
    pub writes: u64,
    pub reads: u64,
    pub atomics: u64,
    pub bytes: u64,
    pub flushed: u64,
    pub timed_out: u64,
    pub queue_pairs_made: u64,
    pub retransmitted_packets: u64,
}

impl Tally {
    pub fn operations(&self) -> u64 {
        self.sends + self.writes + self.reads + self.atomics
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.sends += other.sends;
        self.writes += other.writes;
        self.reads += other.reads;
        self.atomics += other.atomics;
        self.bytes += other.bytes;
        self.flushed += other.flushed;
        self.timed_out += other.timed_out;
        self.queue_pairs_made += other.queue_pairs_made;
        self.retransmitted_packets += other.retransmitted_packets;
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { sends, writes, reads, atomics, flushed, timed_out, .. } = self;
        let (operations, gigabytes) = (self.operations(), self.bytes as f64 / 1e9);
        writeln!(
            f,
            "{operations} operations: {sends} sends, {writes} writes, {reads} reads, {atomics} atomics"
        )?;
        writeln!(f, "{gigabytes:.2} GB checked; {} packets sent again", self.retransmitted_packets)?;
        let made = self.queue_pairs_made;
        write!(f, "{made} queue pairs and regions made; {flushed} requests flushed, {timed_out} timed out")
    }
}

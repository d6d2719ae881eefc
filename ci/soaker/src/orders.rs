//! What the conductor and a node tell each other. Their files lie in one directory, under the node's number.

use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::tally::Tally;

/// What a node is started with.
#[derive(Serialize, Deserialize)]
pub struct Orders {
    /// No two nodes of a run have the same.
    pub number: u32,
    pub directory: PathBuf,
    /// The numbers of the nodes that are running already.
    pub peers: Vec<u32>,
    pub host: usize,
    pub addresses: [IpAddr; 2],
    pub workers: u32,
    pub is_privileged: bool,
    pub table_seed: u64,
    pub seed: u64,
    pub rest_ms: u16,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Report {
    pub owns_interface: bool,
    pub stopping: bool,
    pub queue_pairs: usize,
    pub tally: Tally,
    /// For a person who must find out why another node failed.
    pub condition: String,
}

impl Report {
    /// Replaces the node's last report in one step, so that a reader never sees half of one.
    pub fn write(&self, directory: &Path, node: u32) -> Result {
        let draft = directory.join(format!("{node}.draft"));
        fs::write(&draft, serde_json::to_vec(self)?)?;
        Ok(fs::rename(draft, Self::file(directory, node))?)
    }

    /// There is none until the node has opened its device.
    pub fn read(directory: &Path, node: u32) -> Option<Self> {
        serde_json::from_slice(&fs::read(Self::file(directory, node)).ok()?).ok()
    }

    fn file(directory: &Path, node: u32) -> PathBuf {
        directory.join(format!("{node}.report"))
    }
}

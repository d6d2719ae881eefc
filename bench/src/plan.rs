//! Everything that the command line decided.

use crate::limits::Limits;
use crate::output::Style;
use crate::secret::Secret;
use crate::tuning::Tuning;
use crate::workload::Workload;

#[derive(Clone)]
pub struct Plan {
    pub place: Place,
    /// Empty when the user named none.
    pub cpus: Vec<u32>,
    /// None for a server that runs any test.
    pub workload: Option<Workload>,
    pub tuning: Tuning,
    /// The most memory that a client's workload may take on this server, if the user said.
    pub max_memory_bytes: Option<u64>,
    pub device: xroce::Config,
    pub style: Style,
    pub limits: Limits,
    pub secret: Option<Secret>,
    /// Under `-R` and `-z` a perftest meets its peer through the connection manager, and not over TCP.
    pub may_meet_over_rdma: bool,
}

#[derive(Clone)]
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

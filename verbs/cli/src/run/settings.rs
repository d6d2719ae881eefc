//! The device's settings as flags. Each only sets the variable that the library reads, once it is checked.

use xroce::parse;
use xroce_datapath::limits::MAX_WORKERS;

use crate::tool::checked;

/// Every variable that xroce reads, without its `XROCE_`.
const VARIABLES: &str = "BUSY_POLL COPY_MODE CPUS DCQCN DEVICES FRAME_POOL GROUP HUGE_PAGES LIBRARY LOCK_MEMORY \
                         MEMORY_BUDGET QUEUES QUIET UDP_PORT WORKERS";

#[derive(clap::Args)]
#[group(skip)]
pub struct Settings {
    /// Pin a spinning worker to each of these cores, such as 2-5,8 [env: XROCE_CPUS]
    #[arg(long, visible_alias = "cores", value_name = "LIST", value_parser = checked(parse::list))]
    cpus: Option<String>,

    /// The number of workers when none is pinned [default: 1] [env: XROCE_WORKERS]
    #[arg(long, value_name = "N", conflicts_with = "cpus")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=MAX_WORKERS as i64))]
    workers: Option<u32>,

    /// The receive queues to take [default: all] [env: XROCE_QUEUES]
    #[arg(long, value_name = "LIST", value_parser = checked(parse::queues))]
    queues: Option<String>,

    /// The UDP port of RoCEv2, the same on both ends [default: 4791] [env: XROCE_UDP_PORT]
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    udp_port: Option<u16>,

    /// Run the NIC's driver from the polling thread, for this long at a time [env: XROCE_BUSY_POLL]
    #[arg(long, value_name = "MICROSECONDS", value_parser = parse::busy_poll)]
    busy_poll: Option<u32>,

    /// The most memory to lock for frames [default: 64M] [env: XROCE_MEMORY_BUDGET]
    #[arg(long, value_name = "SIZE", value_parser = parse::size)]
    memory_budget: Option<u64>,

    /// Fault in and lock registered memory and the workers' own [env: XROCE_LOCK_MEMORY]
    #[arg(long)]
    lock_memory: bool,

    /// Use AF_XDP's copy mode even where the driver has zero-copy [env: XROCE_COPY_MODE]
    #[arg(long)]
    copy_mode: bool,

    /// Congestion control: on, off, or parameters such as min_mbps=100 [default: on] [env: XROCE_DCQCN]
    #[arg(long, value_name = "SETTINGS", value_parser = checked(parse::dcqcn))]
    dcqcn: Option<String>,

    /// Write no lines that explain failures [env: XROCE_QUIET]
    #[arg(short, long)]
    pub quiet: bool,
}

impl Settings {
    /// A variable for each flag that was given. Either way to count the workers empties the other.
    pub fn variables(&self) -> Vec<(&'static str, String)> {
        let switch = |on: bool| on.then(|| "1".to_owned());
        [
            ("XROCE_CPUS", self.cpus.clone().or(self.workers.map(|_| String::new()))),
            (
                "XROCE_WORKERS",
                self.workers.map(|count| count.to_string()).or(self.cpus.as_ref().map(|_| String::new())),
            ),
            ("XROCE_QUEUES", self.queues.clone()),
            ("XROCE_UDP_PORT", self.udp_port.map(|port| port.to_string())),
            ("XROCE_BUSY_POLL", self.busy_poll.map(|micros| micros.to_string())),
            ("XROCE_MEMORY_BUDGET", self.memory_budget.map(|bytes| bytes.to_string())),
            ("XROCE_LOCK_MEMORY", switch(self.lock_memory)),
            ("XROCE_COPY_MODE", switch(self.copy_mode)),
            ("XROCE_DCQCN", self.dcqcn.clone()),
            ("XROCE_QUIET", switch(self.quiet)),
        ]
        .into_iter()
        .filter_map(|(name, value)| Some((name, value?)))
        .collect()
    }
}

/// Points out a variable such as `XROCE_CPU`, whose name is one of ours cut short or carried on.
pub fn mention_misspelt_variables() {
    for (name, _) in std::env::vars_os() {
        let Some(name) = name.to_str().and_then(|name| name.strip_prefix("XROCE_")) else { continue };
        let is_near = |known: &&str| known.starts_with(name) || name.starts_with(known);
        if let Some(meant) = VARIABLES.split(' ').find(is_near).filter(|&meant| meant != name) {
            eprintln!("xroce: XROCE_{} has no effect; did you mean XROCE_{meant}?", name.escape_debug());
        }
    }
}

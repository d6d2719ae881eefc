//! The command line of a test, and the checked [`Plan`] that it becomes.

mod device;
mod output;
mod perftest;
mod tuning;
mod workload;

use std::path::PathBuf;

use clap::{Args, Parser, ValueEnum};
use xroce::parse;

pub use self::device::DeviceOptions;
use self::output::OutputOptions;
pub use self::output::microseconds;
use self::perftest::OtherOptions;
pub use self::tuning::{TuningOptions, positive, roce_mtu};
use self::workload::WorkloadOptions;
pub use self::workload::sizes;
use crate::error::{Error, Result, ensure};
use crate::exchange::tcp;
use crate::plan::{Link, Place, Plan};
use crate::secret::Secret;
use crate::workload::{Metric, Test, Verb};

/// Under another name clap takes it for one value, not for an option that repeats.
pub type List = Vec<u32>;

#[derive(Parser)]
pub enum Command {
    /// Bandwidth of RDMA WRITE
    #[command(alias = "write_bw")]
    WriteBw(Options),
    /// Latency of RDMA WRITE: half a round trip
    #[command(alias = "write_lat")]
    WriteLat(Options),
    /// Bandwidth of RDMA READ
    #[command(alias = "read_bw")]
    ReadBw(Options),
    /// Latency of RDMA READ: a whole round trip
    #[command(alias = "read_lat")]
    ReadLat(Options),
    /// Bandwidth of SEND
    #[command(alias = "send_bw")]
    SendBw(Options),
    /// Latency of SEND: half a round trip
    #[command(alias = "send_lat")]
    SendLat(Options),
    /// Rate of atomic operations
    #[command(alias = "atomic_bw")]
    AtomicBw(Options),
    /// Latency of atomic operations: a whole round trip
    #[command(alias = "atomic_lat")]
    AtomicLat(Options),
}

#[derive(Args)]
#[command(args_override_self = true, infer_long_args = true)]
pub struct Options {
    #[command(flatten)]
    place: PlaceOptions,
    #[command(flatten)]
    workload: WorkloadOptions,
    #[command(flatten)]
    tuning: TuningOptions,
    #[command(flatten)]
    device: DeviceOptions,
    #[command(flatten)]
    output: OutputOptions,
    #[command(flatten)]
    others: OtherOptions,
}

#[derive(Args)]
#[command(next_help_heading = "Where")]
struct PlaceOptions {
    /// The server's name or address; leave it out to be the server
    #[arg(value_parser = parse::host)]
    server: Option<String>,
    /// The network interface
    #[arg(short = 'd', long = "ib-dev", alias = "device", value_name = "IFACE", conflicts_with = "local")]
    interface: Option<String>,
    /// The TCP port on which the ends meet
    #[arg(short, long, default_value_t = tcp::USUAL_PORT, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// Run both ends on this machine
    #[arg(long)]
    local: bool,
    /// What joins the ends of --local [default: veth, or memory without privileges]
    #[arg(long, ignore_case = true)]
    link: Option<LinkName>,
    /// Cores to run on, such as 2-5,8; with --local, the client's and then the server's
    #[arg(long, alias = "pin_cores", value_name = "LIST", value_parser = parse::list)]
    cpus: Option<List>,
    /// As the server, refuse a workload that needs more memory [default: 1G, or what its own options need]
    #[arg(long, value_name = "SIZE", value_parser = parse::size)]
    max_memory: Option<u64>,
    /// The secret of `xroce-bench serve`, which it wants if the exchange does not come from this end's RoCE address
    #[arg(long, value_name = "FILE", requires = "server")]
    token_file: Option<PathBuf>,
}

#[derive(Clone, Copy, ValueEnum)]
enum LinkName {
    Veth,
    Memory,
}

impl Command {
    pub fn plan(self) -> Result<Plan> {
        let (verb, metric, options) = match self {
            Self::WriteBw(options) => (Verb::Write, Metric::Bandwidth, options),
            Self::WriteLat(options) => (Verb::Write, Metric::Latency, options),
            Self::ReadBw(options) => (Verb::Read, Metric::Bandwidth, options),
            Self::ReadLat(options) => (Verb::Read, Metric::Latency, options),
            Self::SendBw(options) => (Verb::Send, Metric::Bandwidth, options),
            Self::SendLat(options) => (Verb::Send, Metric::Latency, options),
            Self::AtomicBw(options) => (Verb::Atomic, Metric::Bandwidth, options),
            Self::AtomicLat(options) => (Verb::Atomic, Metric::Latency, options),
        };
        let test = Test { verb, metric };
        let Options { mut place, workload: wanted, tuning, mut device, output, others } = options;
        others.check()?;
        tuning.check_for(test)?;
        let (workload, tuning) = (wanted.check(test)?, tuning.check()?);
        tuning.for_test(test).check_with(&workload)?;
        if let Some(pool_bytes) = device.zero_copy {
            ensure!(pool_bytes != 0, "--zero-copy=0 has no frames to lend; give it a size such as 64M");
            ensure!(
                matches!(verb, Verb::Write | Verb::Send),
                "{test} sends no payload of its own; --zero-copy is for the write and send tests"
            );
            ensure!(tuning.inline_bytes == 0, "inline data is copied; leave out -I or --zero-copy");
        }
        device.give_workers_to(workload.threads, place.interface.as_deref());
        let (style, limits) = output.check(test, wanted.interval())?;
        Ok(Plan {
            workload: Some(workload),
            tuning,
            max_memory_bytes: place.max_memory,
            cpus: place.cpus.take().unwrap_or_default(),
            secret: place.token_file.as_deref().map(Secret::read).transpose()?,
            may_meet_over_rdma: wanted.may_meet_over_rdma(),
            place: place.check()?,
            device: device.config,
            style,
            limits,
        })
    }

    #[cfg(any(test, fuzzing))]
    pub fn parse_line(line: &str) -> Plan {
        Self::parse_from(["xroce-bench"].into_iter().chain(line.split(' '))).plan().unwrap()
    }
}

impl PlaceOptions {
    fn check(self) -> Result<Place> {
        if let Some(server) = &self.server {
            ensure!(
                parse::size(server).is_err() && parse::busy_poll(server).is_err(),
                "{server:?} is no server; --busy-poll and --zero-copy take their value after =, as in --zero-copy=8M"
            );
            ensure!(!self.local, "--local runs its own server; leave out {server:?}");
        }
        if self.local {
            return Ok(Place::Local(self.link.map(|link| match link {
                LinkName::Veth => Link::Veth,
                LinkName::Memory => Link::Memory,
            })));
        }
        ensure!(self.link.is_none(), "--link chooses what joins two ends on this machine; add --local");
        let interface = self.interface.ok_or_else(|| {
            Error::new("no interface was named; give one with -d IFACE, or run both ends here with --local")
        })?;
        Ok(Place::Network { interface, server: self.server, port: self.port })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::few::Few;
    use crate::workload::{Length, Sizes};

    #[test]
    fn options_take_units_up_to_their_limits() {
        let plan = Command::parse_line(
            "write-bw --local -s 2GiB -q 2 --verify -n 1000G --busy-poll=50us --queues all",
        );
        assert_eq!(
            plan.workload.map(|it| (it.sizes, it.length)),
            Some((Sizes::Listed(Few::one(1 << 31)), Length::Iterations(10_u64.pow(12))))
        );
        assert_eq!((plan.device.busy_poll_micros, plan.device.queues), (50, None));
        let plan = Command::parse_line("read-bw -d eth0 -D 30days [2001:db8::1]");
        assert_eq!(plan.workload.unwrap().length, Length::Timed(Duration::from_secs(30 * 86_400)));
        assert!(matches!(plan.place, Place::Network { server: Some(server), .. } if server == "2001:db8::1"));
    }
}

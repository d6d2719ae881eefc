//! The command line, and the checked [`Plan`] that it becomes.

use std::time::Duration;

use clap::{Args, Parser, ValueEnum};
use xroce::{Limits, Mtu, parse};

use crate::device_options::DeviceOptions;
use crate::error::{Error, Result, ensure};
use crate::plan::{Link, Place, Plan, Style, Tuning};
use crate::workload::{Atomic, Connection, Length, Metric, Sizes, Test, Verb, Workload};

/// Under another name clap takes it for one value, not for an option that repeats.
type List = Vec<u32>;

const EXAMPLES: &str = "\
Examples:
  xroce-bench write-bw --local              both ends on this machine
  xroce-bench write-bw -d eth0              the server
  xroce-bench write-bw -d eth0 SERVER       its client";

/// Bandwidth and latency tests for xroce, in the manner of perftest.
#[derive(Parser)]
#[command(name = "xroce-bench", version, propagate_version = true, after_help = EXAMPLES)]
#[command(subcommand_value_name = "TEST", subcommand_help_heading = "Tests")]
pub enum Program {
    #[command(flatten)]
    Test(Box<Command>),
    /// Measure every speed target beside its baseline, and write a table, JSON and plots
    Report(crate::report::Options),
    #[command(hide = true)]
    Manual(crate::manual::Options),
}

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
#[command(args_override_self = true)]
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
    #[arg(short, long, default_value_t = 18515, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// Run both ends on this machine
    #[arg(long)]
    local: bool,
    /// What joins the ends of --local [default: veth, or memory without privileges]
    #[arg(long, ignore_case = true)]
    link: Option<LinkName>,
    /// Cores to run on, such as 2-5,8; with --local, the client's and then the server's
    #[arg(long, value_name = "LIST", value_parser = parse::list)]
    cpus: Option<List>,
    /// As the server, refuse a workload that needs more memory [default: 1G, or what its own options need]
    #[arg(long, value_name = "SIZE", value_parser = parse::size)]
    max_memory: Option<u64>,
}

#[derive(Clone, Copy, ValueEnum)]
enum LinkName {
    Veth,
    Memory,
}

#[derive(Args)]
#[command(next_help_heading = "Workload (an xroce-bench server follows its client)")]
struct WorkloadOptions {
    /// Message size, such as 65536 or 64K [default: 64K for bandwidth, 2 for latency]
    #[arg(short, long, value_parser = parse::size, conflicts_with = "all")]
    size: Option<u64>,
    /// Run every power of two from 2 bytes to 8 MiB
    #[arg(short, long)]
    all: bool,
    /// Messages on each queue pair [default: 5000 for write-bw, else 1000]
    #[arg(short = 'n', long = "iters", value_name = "COUNT", value_parser = parse::count, conflicts_with = "duration")]
    iterations: Option<u64>,
    /// Run for this long instead, in seconds or as 500ms or 2min
    #[arg(short = 'D', long, value_name = "TIME", value_parser = parse::duration)]
    duration: Option<Duration>,
    /// Queue pairs
    #[arg(short = 'q', long = "qp", value_name = "COUNT", value_parser = parse::count, default_value = "1")]
    queue_pairs: u64,
    /// Send both ways at once, and report the sum
    #[arg(short, long)]
    bidirectional: bool,
    /// The transport service
    #[arg(short, long, value_name = "TYPE", ignore_case = true, default_value = "RC")]
    connection: Connection,
    /// The atomic operation
    #[arg(
        short = 'A',
        long = "atomic_type",
        alias = "atomic-type",
        value_name = "TYPE",
        ignore_case = true,
        default_value = "FETCH_AND_ADD"
    )]
    atomic: Atomic,
    /// Give each message its own pattern and check every byte; needs xroce-bench on both ends
    #[arg(long)]
    verify: bool,
    /// Connect the queue pairs through the connection manager; needs xroce-bench on both ends
    #[arg(short = 'R', long = "rdma_cm", alias = "rdma-cm", conflicts_with = "local")]
    managed: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Queues")]
struct TuningOptions {
    /// Requests in flight on each queue pair
    #[arg(short = 't', long, value_name = "COUNT", value_parser = parse::count, default_value = "128")]
    tx_depth: u64,
    /// Receives posted on each queue pair
    #[arg(short = 'r', long, value_name = "COUNT", value_parser = parse::count, default_value = "512")]
    rx_depth: u64,
    /// Requests for each completion [default: as -l if given, else 100, or 1 above 8 KiB]
    #[arg(short = 'Q', long, value_name = "COUNT", value_parser = parse::count)]
    cq_mod: Option<u64>,
    /// Requests for each doorbell
    #[arg(short = 'l', long = "post_list", alias = "post-list", value_name = "COUNT", value_parser = parse::count, default_value = "1")]
    post_list: u64,
    /// Post messages up to this size as inline data
    #[arg(short = 'I', long = "inline_size", alias = "inline-size", value_name = "SIZE", value_parser = parse::size, default_value = "0")]
    inline_size: u64,
    /// READs and atomics in flight on each queue pair [default: the device's limit]
    #[arg(short = 'o', long, value_name = "COUNT", value_parser = parse::count)]
    outs: Option<u64>,
    /// Retransmit after 4.096 µs times two to this power
    #[arg(short = 'u', long, value_name = "POWER", default_value_t = 14, value_parser = clap::value_parser!(u8).range(..32))]
    qp_timeout: u8,
    /// Path MTU: 256, 512, 1024, 2048 or 4096 [default: the largest that both links carry]
    #[arg(short, long, value_parser = parse::size)]
    mtu: Option<u64>,
    /// The source GID [default: that of the address that reaches the peer]
    #[arg(short = 'x', long, value_name = "INDEX")]
    gid_index: Option<u8>,
    /// Sleep on completion events instead of polling
    #[arg(short, long)]
    events: bool,
}

#[derive(Args)]
#[command(next_help_heading = "Output")]
struct OutputOptions {
    /// Print one JSON document instead of the table
    #[arg(long)]
    json: bool,
    /// Print bandwidth in Gb/s instead of MiB/s
    #[arg(long = "report_gbits", alias = "report-gbits")]
    report_gbits: bool,
    /// Accepted for perftest's sake; the clock used here does not depend on the processor's frequency
    #[arg(short = 'F', long = "CPU-freq")]
    _cpu_freq: bool,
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
        let Options { mut place, workload, tuning, device, output } = options;
        if let Some(pool_bytes) = device.zero_copy {
            ensure!(pool_bytes != 0, "--zero-copy=0 has no frames to lend; give it a size such as 64M");
            ensure!(
                matches!(verb, Verb::Write | Verb::Send),
                "{test} sends no payload of its own; --zero-copy is for the write and send tests"
            );
            ensure!(tuning.inline_size == 0, "inline data is copied; leave out -I or --zero-copy");
        }
        Ok(Plan {
            workload: workload.check(test)?,
            tuning: tuning.check(test)?,
            max_memory_bytes: place.max_memory,
            cpus: place.cpus.take().unwrap_or_default(),
            place: place.check()?,
            device: device.config,
            style: Style { json: output.json, gigabits: output.report_gbits },
        })
    }

    #[cfg(test)]
    pub fn parse_line(line: &str) -> Plan {
        Self::parse_from(["xroce-bench"].into_iter().chain(line.split(' '))).plan().unwrap()
    }
}

/// clap's complaint and its tip, without the usage text around them.
pub fn one_line(error: &clap::Error) -> Error {
    let text = error.render().to_string();
    let paragraphs = text.trim_start_matches("error: ").split("\n\n");
    let parts: Vec<_> = paragraphs
        .take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more information"))
        .map(|part| part.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    Error::new(format!("{}; see --help", parts.join("; ")))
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

impl WorkloadOptions {
    fn check(self, test: Test) -> Result<Workload> {
        let length = self.duration.map(Length::Timed).or(self.iterations.map(Length::Iterations));
        let workload = Workload {
            test,
            connection: self.connection,
            atomic: self.atomic,
            sizes: if self.all { Sizes::All } else { self.size.map_or(Sizes::Usual, Sizes::Bytes) },
            length: length.unwrap_or(Length::usual(test)),
            queue_pairs: self.queue_pairs.try_into().unwrap_or(usize::MAX),
            bidirectional: self.bidirectional,
            verify: self.verify,
            managed: self.managed,
        };
        workload.check().map(|()| workload)
    }
}

fn roce_mtu(bytes: u64) -> Result<Mtu> {
    let mtu = bytes.try_into().ok().and_then(Mtu::from_bytes);
    mtu.ok_or_else(|| Error::new(format!("-m {bytes} is not a RoCE MTU; use 256, 512, 1024, 2048 or 4096")))
}

impl TuningOptions {
    fn check(self, test: Test) -> Result<Tuning> {
        let Self { tx_depth, rx_depth, cq_mod, post_list, mtu, .. } = self;
        let limits = Limits::DEVICE;
        for (flag, value) in
            [("-t", tx_depth), ("-r", rx_depth), ("-Q", cq_mod.unwrap_or(1)), ("-l", post_list)]
        {
            let most = limits.work_requests.into();
            ensure!((1..=most).contains(&value), "{flag} {value} is out of range; use 1 to {most}");
        }
        let (inline_bytes, most) = (self.inline_size, limits.inline_bytes.into());
        ensure!(inline_bytes <= most, "-I {inline_bytes} is out of range; use 0 to {most}");
        let (outstanding_reads, most) = (self.outs.unwrap_or(limits.reads.into()), limits.reads.into());
        ensure!(
            (1..=most).contains(&outstanding_reads),
            "-o {outstanding_reads} is out of range; use 1 to {most}"
        );
        ensure!(
            post_list <= tx_depth,
            "-l {post_list} does not fit a send queue of {tx_depth}; raise -t or lower -l"
        );
        ensure!(
            post_list == 1 || test.metric == Metric::Bandwidth,
            "{test} has one message in flight, so -l does not apply; leave it out"
        );
        ensure!(
            !(self.events && test.is_ping_pong() && test.verb == Verb::Write),
            "{test} watches memory, so there is no event to sleep on; leave out -e, or use send-lat"
        );
        Ok(Tuning {
            send_depth: if test.metric == Metric::Bandwidth || test.is_ping_pong() { tx_depth } else { 1 },
            receive_depth: rx_depth,
            signal_interval: cq_mod,
            batch: post_list,
            inline_bytes,
            outstanding_reads: outstanding_reads as u8,
            timeout_exponent: self.qp_timeout,
            mtu: mtu.map(roce_mtu).transpose()?,
            gid_index: self.gid_index,
            events: self.events,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_take_units_up_to_their_limits() {
        let plan = Command::parse_line(
            "write-bw --local -s 2GiB -q 2 --verify -n 1000G --busy-poll=50us --queues all",
        );
        assert_eq!(
            (plan.workload.sizes, plan.workload.length),
            (Sizes::Bytes(1 << 31), Length::Iterations(10_u64.pow(12)))
        );
        assert_eq!((plan.device.busy_poll_micros, plan.device.queues), (50, None));
        let plan = Command::parse_line("read-bw -d eth0 -D 30days [2001:db8::1]");
        assert_eq!(plan.workload.length, Length::Timed(Duration::from_secs(30 * 86_400)));
        assert!(matches!(plan.place, Place::Network { server: Some(server), .. } if server == "2001:db8::1"));
    }
}

//! The command line of `fabric`.

use std::path::PathBuf;
use std::time::Duration;

use xroce::parse;

use super::hosts;
use super::survey::Pattern;
use super::verdict::Demands;
use crate::cli;
use crate::error::{Error, Result, ensure};
use crate::exchange::tcp;
use crate::few::Few;
use crate::output::Format;
use crate::secret::Secret;
use crate::workload::{Length, Metric, Sizes, Test, Verb, Workload};

/// All-to-all has each server run twice this many tests, which the default of `--max-clients` allows.
const MAX_ALL_TO_ALL_HOSTS: usize = 128;

#[derive(clap::Args)]
#[command(args_override_self = true)]
pub struct Options {
    /// The hosts, separated by commas, or @FILE; each runs `xroce-bench serve`
    #[arg(long, value_name = "LIST|@FILE")]
    hosts: String,
    /// The secret that the servers were given
    #[arg(long, value_name = "FILE")]
    token_file: PathBuf,
    /// The servers' TCP port
    #[arg(short, long, default_value_t = tcp::USUAL_PORT, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// The interface of link-local addresses that name none
    #[arg(short = 'd', long = "ib-dev", alias = "device", value_name = "IFACE")]
    interface: Option<String>,
    /// Instead of each pair in turn: all others send to this host at once
    #[arg(long, value_name = "HOST", group = "pattern", value_parser = hosts::name)]
    incast: Option<String>,
    /// All pairs run at once
    #[arg(long, group = "pattern")]
    all_to_all: bool,
    /// Each host sends to the next, at once
    #[arg(long, group = "pattern")]
    ring: bool,
    /// Where pairs take turns, run this many at once that share no host
    #[arg(long, value_name = "COUNT", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    parallel: u8,
    /// The test of bandwidth
    #[arg(long, value_name = "TEST", default_value = "write-bw")]
    test: Bandwidth,
    /// Message sizes, of which the largest is judged [default: 4K,16K,64K in turn, 64K at once]
    #[arg(short, long, value_parser = cli::sizes)]
    size: Option<Few>,
    /// The time for each size [default: 250ms in turn, 3s at once]
    #[arg(short = 'D', long, value_name = "TIME", value_parser = parse::duration)]
    duration: Option<Duration>,
    /// Queue pairs for each pair of hosts; several spread over a fabric's equal paths
    #[arg(short = 'q', long = "qp", value_name = "COUNT", default_value_t = 1)]
    queue_pairs: usize,
    /// Path MTU [default: the largest that both hosts carry]
    #[arg(short, long, value_parser = parse::size)]
    mtu: Option<u64>,
    /// Also name a pair that carries less than this many Gb/s
    #[arg(long = "limit_bw", alias = "limit-bw", value_name = "GBPS", value_parser = cli::positive)]
    limit_bw: Option<f64>,
    /// Also name a pair whose 99th percentile of latency is above this, in microseconds or as 2ms
    #[arg(long, value_name = "TIME", value_parser = cli::microseconds)]
    max_p99: Option<f64>,
    /// Print one JSON document instead of the matrices
    #[arg(long)]
    json: bool,
    /// Print a line of CSV for each pair instead
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    /// The folder for report.html and report.json
    #[arg(short, long, value_name = "FOLDER", default_value = "xroce-report")]
    output: PathBuf,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Bandwidth {
    #[value(name = "write-bw", alias = "write_bw")]
    Write,
    #[value(name = "read-bw", alias = "read_bw")]
    Read,
    #[value(name = "send-bw", alias = "send_bw")]
    Send,
}

/// The options, checked.
pub struct Terms {
    pub hosts: Vec<String>,
    pub port: u16,
    pub interface: Option<String>,
    pub secret: Secret,
    pub pattern: Pattern,
    /// The host that an incast goes to.
    pub target: Option<usize>,
    pub parallel: usize,
    pub workload: Workload,
    pub mtu_bytes: Option<u64>,
    pub demands: Demands,
    pub format: Format,
    pub folder: PathBuf,
}

impl Options {
    pub fn check(self) -> Result<Terms> {
        let mut hosts = hosts::read(&self.hosts)?;
        let target = self.incast.map(|name| {
            hosts.iter().position(|host| host.eq_ignore_ascii_case(&name)).unwrap_or_else(|| {
                hosts.push(name);
                hosts.len() - 1
            })
        });
        let chosen = [
            (target.is_some(), Pattern::Incast),
            (self.all_to_all, Pattern::AllToAll),
            (self.ring, Pattern::Ring),
        ];
        let pattern = chosen.into_iter().find(|it| it.0).map_or(Pattern::Pairs, |it| it.1);
        ensure!(
            !self.all_to_all || hosts.len() <= MAX_ALL_TO_ALL_HOSTS,
            "--all-to-all takes {MAX_ALL_TO_ALL_HOSTS} hosts at most; name fewer, or use --ring"
        );
        let (sizes, milliseconds) = if pattern == Pattern::Pairs {
            (vec![4 << 10, 16 << 10, 64 << 10], 250)
        } else {
            (vec![64 << 10], 3000)
        };
        let verb = [Verb::Write, Verb::Read, Verb::Send][self.test as usize];
        let workload = Workload {
            sizes: Sizes::Listed(self.size.map_or_else(|| sizes.try_into(), Ok).map_err(Error::new)?),
            length: Length::Timed(self.duration.unwrap_or(Duration::from_millis(milliseconds))),
            queue_pairs: self.queue_pairs,
            ..Workload::usual(Test { verb, metric: Metric::Bandwidth })
        };
        workload.check()?;
        self.mtu.map(cli::roce_mtu).transpose()?;
        let formats = [(self.json, Format::Json), (self.csv, Format::Csv)];
        Ok(Terms {
            hosts,
            port: self.port,
            interface: self.interface,
            secret: Secret::read(&self.token_file)?,
            pattern,
            target,
            parallel: self.parallel.into(),
            workload,
            mtu_bytes: self.mtu,
            demands: Demands { gbps: self.limit_bw, p99_us: self.max_p99 },
            format: formats.into_iter().find(|it| it.0).map_or(Format::Table, |it| it.1),
            folder: self.output,
        })
    }
}

impl Terms {
    /// The workload with only the size that is judged.
    pub fn largest_alone(&self) -> Workload {
        let Sizes::Listed(sizes) = self.workload.sizes else { return self.workload };
        Workload { sizes: Sizes::Listed(Few::one(sizes.iter().copied().max().unwrap_or(1))), ..self.workload }
    }
}

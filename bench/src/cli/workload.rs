//! The flags that both ends must agree on.

use std::time::Duration;

use clap::{Args, ValueEnum};
use xroce::parse;

use crate::error::Result;
use crate::few::Few;
use crate::workload::{Atomic, Connection, Length, Sizes, Test, Workload};

#[derive(Args)]
#[command(next_help_heading = "Workload (an xroce-bench server follows its client)")]
pub struct WorkloadOptions {
    /// Message size, such as 65536 or 64K, or several such as 4K,64K [default: 64K for bandwidth, 2 for latency]
    #[arg(short, long, value_parser = sizes, conflicts_with = "all")]
    size: Option<Few>,
    /// Run every power of two from 2 bytes to 8 MiB
    #[arg(short, long)]
    all: bool,
    /// Messages on each queue pair [default: 5000 for write-bw, else 1000]
    #[arg(short = 'n', long = "iters", value_name = "COUNT", value_parser = parse::count, conflicts_with = "duration")]
    iterations: Option<u64>,
    /// Run for this long instead, in seconds or as 500ms or 2min
    #[arg(short = 'D', long, value_name = "TIME", value_parser = parse::duration)]
    duration: Option<Duration>,
    /// Leave this much at each end of -D out of the figures
    #[arg(short = 'f', long, value_name = "TIME", value_parser = parse::duration)]
    margin: Option<Duration>,
    /// Run until Ctrl-C, and print figures every -D [default: 5 s]
    #[arg(long = "run_infinitely", alias = "run-infinitely")]
    is_endless: bool,
    /// Threads, each with a core and -q queue pairs of its own
    #[arg(long, value_name = "COUNT", default_value_t = 1)]
    threads: usize,
    /// Have the server post the requests
    #[arg(long)]
    reversed: bool,
    /// Queue pairs
    #[arg(short = 'q', long = "qp", value_name = "COUNT", value_parser = parse::count, default_value = "1")]
    queue_pairs: u64,
    /// Send both ways at once, and report the sum
    #[arg(short, long)]
    bidirectional: bool,
    /// The transport service: RC, UC or UD
    #[arg(short, long, value_name = "TYPE", value_parser = connection, default_value = "RC")]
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
    #[arg(long, alias = "data_validation")]
    verify: bool,
    /// Connect the queue pairs through the connection manager
    #[arg(short = 'R', long = "rdma_cm", alias = "rdma-cm", conflicts_with = "local")]
    managed: bool,
    /// Meet a perftest that trades its keys through the connection manager, and connect without it
    #[arg(short = 'z', long = "comm_rdma_cm", alias = "com_rdma_cm", conflicts_with = "local")]
    trades_over_rdma: bool,
}

impl WorkloadOptions {
    pub fn may_meet_over_rdma(&self) -> bool {
        self.managed || self.trades_over_rdma
    }

    /// How often an endless run prints its figures, unless `--interval` says.
    pub fn interval(&self) -> Option<Duration> {
        self.is_endless.then(|| self.duration.unwrap_or(Duration::from_secs(5)))
    }

    pub fn check(&self, test: Test) -> Result<Workload> {
        let length = self.duration.map(Length::Timed).or(self.iterations.map(Length::Iterations));
        let workload = Workload {
            test,
            connection: self.connection,
            atomic: self.atomic,
            sizes: if self.all { Sizes::All } else { self.size.map_or(Sizes::Usual, Sizes::Listed) },
            length: if self.is_endless { Length::Endless } else { length.unwrap_or(Length::usual(test)) },
            margin: self.margin.filter(|margin| !margin.is_zero() && !self.is_endless),
            threads: self.threads,
            reversed: self.reversed,
            queue_pairs: self.queue_pairs.try_into().unwrap_or(usize::MAX),
            bidirectional: self.bidirectional,
            verify: self.verify,
            managed: self.managed,
        };
        workload.check().map(|()| workload)
    }
}

pub fn sizes(text: &str) -> std::result::Result<Few, String> {
    // Such as 65,536.
    let has_thousands = text.split(',').skip(1).all(|part| part.len() == 3 && part.parse::<u16>().is_ok());
    if text.contains(',')
        && has_thousands
        && text.split(',').next().is_some_and(|part| part.trim().parse::<u16>().is_ok_and(|it| it < 1000))
    {
        return Err(format!(
            "{text:?} could be one size or a list; leave out the commas, or write a list like 64B,128B"
        ));
    }
    Few::parse(text, parse::size)
}

fn connection(text: &str) -> std::result::Result<Connection, &'static str> {
    Connection::from_str(text, true).map_err(|_| match &*text.to_ascii_uppercase() {
        "XRC" => "this benchmark has no XRC; run perftest under `xroce run`",
        "DC" | "SRD" | "RAWETH" => "only a vendor's own adapters have that; use RC, UC or UD",
        _ => "use RC, UC or UD",
    })
}

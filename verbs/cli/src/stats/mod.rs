//! `xroce stats`: the counters of running devices, as tables, JSON or Prometheus text, which it can also serve.

mod exporter;
mod http;
mod prometheus;
mod report;
mod text;

use std::io::IsTerminal;
use std::net::SocketAddr;
use std::process::ExitCode;
use std::time::Duration;

use self::report::Report;
use crate::tool::{self, Result, Selection};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

/// Show the counters of running devices
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    selection: Selection,

    /// Show counters that are zero, and every queue pair
    #[arg(short, long)]
    all: bool,

    /// Show them again and again, with rates
    #[arg(short, long, value_name = "SECONDS", num_args = 0..=1, default_missing_value = "1", value_parser = interval)]
    watch: Option<Duration>,

    /// Stop watching after this many readings
    #[arg(short, long, requires = "watch", value_parser = tool::positive_count)]
    count: Option<u64>,

    /// Print one JSON document, or with --watch one on each line
    #[arg(long)]
    json: bool,

    /// Print Prometheus text
    #[arg(long, conflicts_with_all = ["json", "watch"])]
    prometheus: bool,

    /// Serve that text at /metrics on this port of the loopback address, or on ADDRESS:PORT
    #[arg(short, long, value_name = "[ADDRESS:]PORT", value_parser = exporter::address)]
    #[arg(conflicts_with_all = ["json", "watch"])]
    listen: Option<SocketAddr>,
}

fn interval(text: &str) -> std::result::Result<Duration, &'static str> {
    let allowed = Duration::from_millis(100)..=Duration::from_secs(3600);
    let interval = xroce::parse::duration(text).ok().filter(|interval| allowed.contains(interval));
    interval.ok_or("give a time from 0.1 to 3600 seconds, such as 2 or 500ms")
}

pub fn execute(arguments: &Arguments) -> Result<ExitCode> {
    if let Some(address) = arguments.listen {
        return exporter::serve(address, &arguments.selection);
    }
    let (mut earlier, mut status) = (Report::default(), ExitCode::SUCCESS);
    let readings = arguments.watch.map_or(1, |_| arguments.count.unwrap_or(u64::MAX));
    for reading in 0..readings {
        if let (Some(interval), 1..) = (arguments.watch, reading) {
            std::thread::sleep(interval);
        }
        let (report, failures) = Report::take(&arguments.selection)?;
        if arguments.json {
            tool::print_json(&report)?;
        } else if arguments.prometheus {
            tool::print(&prometheus::render(&report, failures.len()))?;
        } else {
            let clear = arguments.watch.is_some() && std::io::stdout().is_terminal();
            let text = match report.devices.is_empty() && failures.is_empty() {
                true => arguments.selection.absence() + "\n",
                false => text::render(&report, &earlier, arguments.all),
            };
            tool::print(&format!("{}{text}", if clear { CLEAR_SCREEN } else { "" }))?;
        }
        failures.iter().for_each(|failure| status = tool::fail(failure, 1));
        earlier = report;
    }
    Ok(status)
}

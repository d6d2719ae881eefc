//! `xroce-bench report`: every figure that the project promises, beside its baseline.
//!
//! `rows` says what to compare, and each `Probe` is one run of child processes. A round makes every run
//! once, a baseline just before the first row that needs it, so that a machine whose speed drifts
//! moves both sides of a ratio. `results` takes the medians, which `markdown`, `page` and `plots` show.

mod child;
mod markdown;
mod network;
mod page;
mod peer;
mod plots;
mod printed;
mod probe;
mod results;
mod rows;
mod runner;
mod stock;
mod tools;
mod wording;

use std::path::{Path, PathBuf};
use std::time::Duration;

use signal_hook::consts::SIGHUP;

use self::peer::Peer;
use self::plots::Plots;
use self::results::{Report, Runs, Verdict};
use self::rows::Row;
pub use self::rows::figure_of;
use self::runner::Runner;
use self::tools::Tools;
use crate::conductor;
use crate::error::{Result, ensure};
use crate::exchange::tcp;
use crate::{html, output};

#[derive(clap::Args)]
pub struct Options {
    /// Between two hosts: the server's name or address; leave it out to be the server
    #[arg(requires = "interface", value_parser = xroce::parse::host)]
    server: Option<String>,
    /// Measure between two hosts, on this interface
    #[arg(short = 'd', long = "ib-dev", alias = "device", value_name = "IFACE")]
    interface: Option<String>,
    /// The TCP port on which two hosts meet
    #[arg(short, long, default_value_t = tcp::USUAL_PORT, value_parser = clap::value_parser!(u16).range(1..))]
    port: u16,
    /// Only these rows; a name's first words, such as veth or veth-read, select all that begin so
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    rows: Vec<String>,
    /// Name the rows and measure nothing
    #[arg(long)]
    list: bool,
    /// How many times to make each run
    #[arg(long, value_name = "COUNT", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=99))]
    rounds: u32,
    /// The length of a run, from 100ms to 1min
    #[arg(long, value_name = "TIME", default_value = "1", value_parser = run_time)]
    seconds: Duration,
    /// The folder for report.html, report.json, report.md and the plots
    #[arg(short, long, value_name = "FOLDER", default_value = "xroce-report")]
    output: PathBuf,
    /// The folder that holds link-ceiling and memory-ceiling [default: ci/tools of the checkout]
    #[arg(long, value_name = "FOLDER")]
    tools: Option<PathBuf>,
}

fn run_time(text: &str) -> std::result::Result<Duration, String> {
    let allowed = Duration::from_millis(100)..=Duration::from_secs(60);
    Some(xroce::parse::duration(text).map_err(|error| error.to_string())?)
        .filter(|time| allowed.contains(time))
        .ok_or("use 100ms to 1min".into())
}

pub fn run(options: &Options) -> Result<()> {
    let seconds = options.seconds.as_secs_f64();
    let table = if options.interface.is_some() { rows::between_hosts() } else { rows::local(seconds) };
    let rows = rows::select(table, &options.rows)?;
    if options.list {
        return rows.iter().try_for_each(|row| output::print(format_args!("{:24}{}", row.name, row.work)));
    }
    let tools = Tools::find(options.tools.as_deref())?;
    let mut runs = Runs::default();
    let mut report = Report::new(options.interface.as_deref(), options.rounds, seconds);
    write(&options.output, &report, &runs)?;

    let names: Vec<_> = rows.iter().map(|row| row.name.as_str()).collect();
    let terms = format!("--rounds {} --seconds {seconds} --rows {}", options.rounds, names.join(","));
    let meet = |interface| Peer::meet(interface, options.server.as_deref(), options.port, &terms);
    let mut peer = options.interface.as_deref().map(meet).transpose()?;
    report.peer = peer.as_mut().map(|peer| peer.introduce(&report.host)).transpose()?;
    report.is_server = peer.is_some() && options.server.is_none();
    let mut runner = Runner { tools, seconds, peer };
    conductor::catch_interrupts()?;
    // It may have namespaces to delete.
    conductor::catch(SIGHUP)?;

    for round in 1..=options.rounds {
        for (index, row) in rows.iter().enumerate() {
            measure(row, round, &mut runner, &mut runs)?;
            report.set(index, runs.judge(row));
            report.complete = round == options.rounds && index + 1 == rows.len();
            write(&options.output, &report, &runs)?;
            let line = markdown::cells(&report.rows[index])[1..].join("  ");
            crate::error::remark(format_args!("round {round} of {}: {}  {line}", options.rounds, row.name));
        }
    }
    output::print(markdown::render(&report))?;
    let failed = report.rows.iter().filter(|row| row.verdict == Verdict::Failed).count();
    ensure!(failed == 0, "{failed} of {} rows could not be measured; the table says why", rows.len());
    Ok(())
}

/// Makes those of the row's runs that this round still lacks. Only an interrupt is an error.
fn measure(row: &Row, round: u32, runner: &mut Runner, runs: &mut Runs) -> Result<()> {
    for probe in row.probes() {
        if runs.is_due(probe, round) {
            let outcome = runner.run(probe);
            child::check_interrupt()?;
            runs.record(probe, outcome);
        }
    }
    Ok(())
}

fn write(folder: &Path, report: &Report, runs: &Runs) -> Result<()> {
    let mut document = serde_json::to_value(report)?;
    document["runs"] = serde_json::to_value(runs)?;
    let mut files = vec![
        ("report.json", format!("{document:#}\n")),
        ("report.md", markdown::render(report)),
        ("report.html", page::render(report, runs)),
    ];
    files.extend(Plots { report, runs }.files());
    html::save(folder, &files)
}

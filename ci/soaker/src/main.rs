//! The soak: checked traffic between twelve processes on four hosts, while things go wrong around them.
//!
//! The [`conductor`] builds the network, starts this same program as each [`node`], and disturbs them.
//! Every two nodes keep up [`connection`]s, whose ends both know what the other sends and so can check
//! every byte and completion. A node that finds a fault exits with the cause, and that ends the run.

mod conductor;
mod connection;
mod control;
mod error;
mod footprint;
mod network;
mod node;
mod orders;
mod tally;

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use clap::Parser;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use crate::error::Result;

/// Checked RC, UC, UD and connection-manager traffic on both backends, through loss, link flaps and kills.
#[derive(Parser)]
struct Options {
    /// How long to run, up to a week. Growth is judged only in runs of 2 minutes or more.
    #[arg(default_value = "60", value_parser = minutes)]
    minutes: Duration,
    /// Fixes the traffic and the disturbances, but not their timing. Random by default.
    #[arg(long)]
    seed: Option<u64>,
    /// The mean rest between a connection's bursts, in milliseconds. Less takes more processor time.
    #[arg(long, default_value_t = 5000)]
    rest_ms: u16,
    #[arg(long, hide = true)]
    node: Option<String>,
}

fn minutes(text: &str) -> std::result::Result<Duration, &'static str> {
    let minutes = text.parse::<f64>().ok().filter(|&minutes| minutes > 0.0 && minutes <= 7.0 * 24.0 * 60.0);
    minutes.map(|minutes| Duration::from_secs_f64(minutes * 60.0)).ok_or("give minutes, such as 30 or 0.5")
}

fn run(options: Options) -> Result {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&stop))?;
    }
    match options.node {
        Some(orders) => node::run(&serde_json::from_str(&orders)?, &stop),
        None => {
            let seed = options.seed.unwrap_or_else(|| fastrand::u32(..).into());
            conductor::run(options.minutes, seed, options.rest_ms, &stop)
        }
    }
}

fn main() -> ExitCode {
    run(Options::parse()).map_or_else(
        |error| {
            eprintln!("xroce-soak: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

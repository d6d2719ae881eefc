//! `xroce-bench compare`: what changed between two saved results, beyond noise.
//!
//! `saved` reads a file, `documents` turns each kind into named figures, `judge` sets the two side by side,
//! and `table` shows the outcome.

mod documents;
mod figure;
mod judge;
mod saved;
mod table;

use std::path::PathBuf;

use self::judge::Comparison;
use self::saved::Saved;
use crate::error::Result;
use crate::output;

#[derive(clap::Args)]
pub struct Options {
    /// What a test or `fabric` printed with --json, or a report.json, or the folder that holds one
    old: PathBuf,
    /// The same kind of result, to be judged against OLD
    new: PathBuf,
    /// The largest change in a rate or a median latency that is taken for noise
    #[arg(long, value_name = "PERCENT", default_value = "20", value_parser = percent)]
    tolerance: f64,
    /// Print one JSON document instead of the table
    #[arg(long)]
    json: bool,
}

fn percent(text: &str) -> std::result::Result<f64, &'static str> {
    let number = text.trim_end_matches('%').trim().parse().ok();
    number
        .filter(|percent| (0.0..100.0).contains(percent))
        .ok_or("use a percentage below 100, such as 5 or 5%")
}

/// Prints the comparison. It fails only for input that cannot be compared.
pub fn show(options: &Options) -> Result<Comparison> {
    let comparison =
        Comparison::new(Saved::read(&options.old)?, Saved::read(&options.new)?, options.tolerance)?;
    output::print(match options.json {
        true => serde_json::to_string_pretty(&comparison)?,
        false => table::render(&comparison),
    })?;
    Ok(comparison)
}

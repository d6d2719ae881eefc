//! What the user wants printed, and in which units.

use std::path::PathBuf;
use std::time::Duration;

#[derive(Clone, Default)]
pub struct Style {
    pub format: Format,
    pub gigabits: bool,
    pub interval: Option<Duration>,
    pub shows_processors: bool,
    pub shows_directions: bool,
    pub shows_distribution: bool,
    /// For perftest's own JSON.
    pub file: Option<PathBuf>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Format {
    #[default]
    Table,
    Json,
    Csv,
    Only(Figure),
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Figure {
    Bandwidth,
    MessageRate,
    Latency,
}

impl Style {
    pub fn unit(&self) -> &'static str {
        if self.gigabits { "Gb/sec" } else { "MiB/sec" }
    }

    /// The bytes in the unit that bandwidth is printed in.
    pub fn unit_bytes(&self) -> f64 {
        if self.gigabits { 1e9 / 8.0 } else { f64::from(1 << 20) }
    }

    pub fn bandwidth(&self, messages_per_second: f64, message_bytes: usize) -> f64 {
        messages_per_second * message_bytes as f64 / self.unit_bytes()
    }
}

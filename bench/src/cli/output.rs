//! The flags that say what is printed, and what the figures must reach.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use xroce::parse;

use super::tuning::positive;
use crate::error::{Result, ensure};
use crate::limits::Limits;
use crate::output::{Figure, Format, Style};
use crate::workload::{Metric, Test};

/// Ends that time round trips look at the clock every 20 ms.
const MIN_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct OutputOptions {
    /// Print one JSON document instead of the table; with --interval, a line for each and then the document
    #[arg(long, group = "format")]
    json: bool,
    /// Print CSV instead of the table
    #[arg(long, group = "format")]
    csv: bool,
    /// Print one figure alone
    #[arg(long, value_name = "FIGURE", group = "format")]
    output: Option<Figure>,
    /// Print figures this often while a round runs
    #[arg(long, value_name = "TIME", value_parser = parse::duration)]
    interval: Option<Duration>,
    /// Print bandwidth in Gb/s instead of MiB/s
    #[arg(long = "report_gbits", alias = "report-gbits")]
    report_gbits: bool,
    /// With -b, print each direction too
    #[arg(long = "report-both", alias = "report_both")]
    report_both: bool,
    /// Print the distribution of latency too
    #[arg(short = 'H', long = "report-histogram", alias = "report-histogrm")]
    report_histogram: bool,
    /// Print how busy the machine's cores were
    #[arg(long = "cpu_util", alias = "cpu-util")]
    cpu_util: bool,
    /// Also write the result in perftest's JSON
    #[arg(long = "out_json", alias = "out-json")]
    out_json: bool,
    /// The file for that [default: perftest_out.json]
    #[arg(long = "out_json_file", alias = "out-json-file", value_name = "FILE")]
    out_json_file: Option<PathBuf>,
    /// Fail if the average bandwidth is below this, in the unit that is printed
    #[arg(short = 'w', long = "limit_bw", alias = "limit-bw", value_name = "RATE", value_parser = positive)]
    limit_bw: Option<f64>,
    /// Fail if the message rate is below this many millions a second
    #[arg(short = 'y', long = "limit_msgrate", alias = "limit-msgrate", value_name = "MPPS", value_parser = positive)]
    limit_msgrate: Option<f64>,
    /// Fail if the 99th percentile of latency is above this, in microseconds or as 2ms
    #[arg(long, alias = "max_p99", value_name = "TIME", value_parser = microseconds)]
    max_p99: Option<f64>,
}

/// A latency, which is in microseconds unless it says otherwise.
pub fn microseconds(text: &str) -> std::result::Result<f64, String> {
    let number = text.trim().trim_end_matches(['u', '\u{b5}', '\u{3bc}', 's', 'e', 'c']);
    let unit = &text.trim()[number.len()..];
    match positive(number) {
        Ok(time) if !unit.starts_with('s') => Ok(time),
        _ => parse::duration(text)
            .map(|time| time.as_secs_f64() * 1e6)
            .map_err(|_| "write it like 20, 2.5us or 1ms".into()),
    }
}

impl OutputOptions {
    pub fn check(self, test: Test, usual_interval: Option<Duration>) -> Result<(Style, Limits)> {
        let interval = self.interval.or(usual_interval);
        ensure!(
            interval.is_none_or(|time| time >= MIN_INTERVAL),
            "the interval is too short; use 50ms or more"
        );
        let rates = [self.limit_bw.is_some(), self.limit_msgrate.is_some()];
        let is_of_rate = self.output.map(|figure| figure != Figure::Latency);
        for (is_used, flag, metric) in [
            (rates[0], "--limit_bw", Metric::Bandwidth),
            (rates[1], "--limit_msgrate", Metric::Bandwidth),
            (is_of_rate == Some(true), "that --output", Metric::Bandwidth),
            (is_of_rate == Some(false), "that --output", Metric::Latency),
            (self.max_p99.is_some(), "--max-p99", Metric::Latency),
        ] {
            ensure!(
                !is_used || test.metric == metric,
                "{test} has no figure for {flag}; use {}",
                Test { metric, ..test }
            );
        }
        let style = Style {
            format: match self.output {
                Some(figure) => Format::Only(figure),
                None if self.json => Format::Json,
                None if self.csv => Format::Csv,
                None => Format::Table,
            },
            gigabits: self.report_gbits,
            interval,
            shows_processors: self.cpu_util,
            shows_directions: self.report_both,
            shows_distribution: self.report_histogram,
            file: self.out_json_file.or(self.out_json.then(|| "perftest_out.json".into())),
        };
        Ok((style, Limits { bandwidth: self.limit_bw, mpps: self.limit_msgrate, p99_us: self.max_p99 }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_latency_is_in_microseconds_unless_it_says_otherwise() {
        let read = ["20", "2.5", "2.5us", "7 µs", "3usec", "1ms", "2s"].map(microseconds);
        assert_eq!(read, [20.0, 2.5, 2.5, 7.0, 3.0, 1e3, 2e6].map(Ok));
        assert!(["", "us", "fast", "-1"].map(microseconds).iter().all(std::result::Result::is_err));
    }
}

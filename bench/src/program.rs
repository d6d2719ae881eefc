//! The subcommands, and the status that each ends with.

use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{CommandFactory, Parser};

use crate::error::{Error, remark};
use crate::{cli, compare, fabric, launch, report, serve};

const USAGE: u8 = 2;
/// As a shell has it for Ctrl-C.
const INTERRUPTED: u8 = 130;

const EXAMPLES: &str = "\
Examples:
  xroce-bench write-bw --local              both ends on this machine
  xroce-bench write-bw -d eth0              the server
  xroce-bench write-bw -d eth0 SERVER       its client
  xroce-bench serve -d eth0 --token-file T  on every host, and then from any:
  xroce-bench fabric --hosts @FILE --token-file T";

/// Bandwidth and latency tests for xroce, in the manner of perftest.
#[derive(Parser)]
#[command(name = "xroce-bench", version, propagate_version = true, after_help = EXAMPLES)]
#[command(subcommand_value_name = "TEST", subcommand_help_heading = "Tests")]
enum Program {
    #[command(flatten)]
    Test(Box<cli::Command>),
    /// Stay up, and run any test for any number of clients
    Serve(Box<serve::Options>),
    /// Measure every link between hosts that serve, and name what stands out
    Fabric(Box<fabric::Options>),
    /// Measure every speed target beside its baseline, and write a table, JSON and a page with plots
    Report(report::Options),
    /// Show what changed between two saved results, beyond noise; the status is 1 for a regression
    Compare(compare::Options),
    #[command(hide = true)]
    Manual(xroce_console::Manual),
}

enum Failure {
    /// The command line, or a file that it names, cannot work.
    Usage(Error),
    Run(Error),
}

/// Does what this process's command line says.
pub fn main() -> ExitCode {
    let (status, error) = match parse().and_then(Program::run) {
        Ok(()) => return ExitCode::SUCCESS,
        Err(Failure::Usage(error)) => (ExitCode::from(USAGE), error),
        Err(Failure::Run(error)) if error.is_interrupt() => (ExitCode::from(INTERRUPTED), error),
        Err(Failure::Run(error)) => (ExitCode::FAILURE, error),
    };
    remark(error);
    status
}

fn parse() -> Result<Program, Failure> {
    Program::try_parse().map_err(|error| {
        let is_help =
            !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand;
        if is_help { error.exit() } else { Failure::Usage(one_line(&error)) }
    })
}

impl Program {
    fn run(self) -> Result<(), Failure> {
        use Failure::{Run, Usage};
        let outcome = match self {
            Self::Test(command) => launch::run(&command.plan().map_err(Usage)?),
            Self::Serve(options) => serve::run(&options.check().map_err(Usage)?),
            Self::Fabric(options) => fabric::run(&options.check().map_err(Usage)?),
            Self::Report(options) => report::run(&options),
            Self::Compare(options) => compare::show(&options).map_err(Usage)?.check_for_regressions(),
            Self::Manual(manual) => manual.write(Self::command()).map_err(Error::new),
        };
        outcome.map_err(Run)
    }
}

/// clap's complaint and its tip, without the usage text around them.
fn one_line(error: &clap::Error) -> Error {
    let text = error.render().to_string();
    let paragraphs = text.trim_start_matches("error: ").split("\n\n");
    let parts: Vec<_> = paragraphs
        .take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more information"))
        .map(|part| part.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    Error::new(format!("{}; see --help", parts.join("; ")))
}

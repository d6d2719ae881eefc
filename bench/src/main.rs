//! `xroce-bench`: perftest's eight tests, on the public API of `xroce`.
//!
//! `cli` makes a `Plan`, and `launch` opens the devices and drives an `End` for each side and thread. An end meets
//! its peer through `exchange`, keeps its verbs objects in an `Endpoint`, has `run` do the timed part, and leaves its
//! figures with a `Recorder`. `serve` runs ends for whoever comes, and `fabric` has such servers test each other.

mod cli;
mod compare;
mod conductor;
mod cores;
mod end;
mod endpoint;
mod error;
mod exchange;
mod fabric;
mod few;
mod host;
mod html;
mod launch;
mod layout;
mod lent;
mod limits;
mod loss;
mod managed;
mod measure;
mod meeting;
mod orders;
mod output;
mod pattern;
mod plan;
mod readable;
mod relay;
mod report;
mod round;
mod run;
mod secret;
mod serve;
mod session;
mod stage;
mod task;
mod text;
mod workload;

use std::process::ExitCode;

use clap::Parser;
use clap::error::ErrorKind;

/// The status for a command line that cannot work, as against a run that failed.
const USAGE: u8 = 2;
/// As a shell has it for Ctrl-C.
const INTERRUPTED: u8 = 130;

fn main() -> ExitCode {
    let plan = match cli::Program::try_parse() {
        Ok(cli::Program::Report(options)) => return exit(Ok(report::run(&options))),
        Ok(cli::Program::Serve(options)) => return exit(options.check().map(|terms| serve::run(&terms))),
        Ok(cli::Program::Fabric(options)) => return exit(options.check().map(|terms| fabric::run(&terms))),
        Ok(cli::Program::Compare(options)) => return exit(compare::run(&options)),
        Ok(cli::Program::Manual(manual)) => {
            return exit(Ok(manual
                .write(<cli::Program as clap::CommandFactory>::command())
                .map_err(error::Error::new)));
        }
        Ok(cli::Program::Test(command)) => command.plan(),
        Err(help)
            if !help.use_stderr() || help.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            help.exit()
        }
        Err(error) => Err(cli::one_line(&error)),
    };
    exit(plan.map(|plan| launch::run(&plan)))
}

/// The outer error is the command line's or its files', and the inner one the run's.
fn exit(outcome: error::Result<error::Result<()>>) -> ExitCode {
    let (error, status) = match outcome {
        Ok(Ok(())) => return ExitCode::SUCCESS,
        Ok(Err(error)) if error.is_interrupt() => (error, ExitCode::from(INTERRUPTED)),
        Ok(Err(error)) => (error, ExitCode::FAILURE),
        Err(error) => (error, ExitCode::from(USAGE)),
    };
    crate::error::remark(error);
    status
}

//! The `xroce` command. Each subcommand is a module with its arguments and an `execute` function.

mod capture;
mod doctor;
mod kernel;
mod run;
mod serve;
mod stats;
mod status;
mod tool;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// `xroce serve` allocates on behalf of its members.
#[global_allocator]
static ALLOCATOR: xroce::Allocator = xroce::Allocator;

/// A kernel-bypass soft RoCE adapter
#[derive(Parser)]
#[command(name = "xroce", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Run(run::Arguments),
    Status(status::Arguments),
    Doctor(doctor::Arguments),
    Stats(stats::Arguments),
    Capture(capture::Arguments),
    Serve(serve::Arguments),
    #[command(hide = true)]
    Manual(xroce_console::Manual),
    #[command(hide = true)]
    Rank(run::mpi::Arguments),
}

fn main() -> ExitCode {
    let words = run::line::flag_interface(Arguments::command(), std::env::args_os().collect());
    let command = Arguments::parse_from(words).command;
    if !matches!(&command, Command::Run(run) if run.is_quiet()) && !xroce::diagnostics::is_silenced() {
        xroce::settings::unknown_variables().for_each(tool::remark);
    }
    match command {
        Command::Run(arguments) => {
            run::execute(&arguments).unwrap_or_else(|error| tool::fail(&error, error.exit_status()))
        }
        Command::Rank(arguments) => {
            let Err(error) = run::mpi::execute(&arguments);
            tool::fail(&error, error.exit_status())
        }
        Command::Status(arguments) => tool::finish(status::execute(&arguments)),
        Command::Doctor(arguments) => tool::finish(doctor::execute(&arguments)),
        Command::Stats(arguments) => tool::finish(stats::execute(&arguments)),
        Command::Capture(arguments) => tool::finish(capture::execute(&arguments)),
        Command::Manual(manual) => {
            let written = manual.write(Arguments::command()).map_err(tool::Error::Other);
            tool::finish(written.map(|()| ExitCode::SUCCESS))
        }
        Command::Serve(arguments) => tool::finish(serve::execute(&arguments)),
    }
}

//! The `xroce` command. Each subcommand is a module with its arguments and an `execute` function.

mod run;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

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
}

fn main() -> ExitCode {
    match Arguments::parse().command {
        Command::Run(arguments) => {
            let Err(error) = run::execute(&arguments);
            fail(&error, error.exit_status())
        }
    }
}

fn fail(error: &dyn std::error::Error, status: u8) -> ExitCode {
    eprintln!("xroce: {error}");
    ExitCode::from(status)
}

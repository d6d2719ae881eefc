//! Checks the data path's lock-free code under loom.
//!
//! The files here that are links are the product's own. The others stand in for what those import,
//! under the same names. Each model runs once as it is, and must pass; then once for each line that it
//! is said to depend on, with that line [broken](std::sabotage), and must fail.
//!
//! Usage: `cargo run --manifest-path ci/model/Cargo.toml --target-dir target/model [PART-OF-A-NAME]`.
//! `LOOM_MAX_PREEMPTIONS` sets how deep every model is searched.

// The linked files offer more than the models use.
#![allow(dead_code)]

extern crate self as crossbeam_channel;
extern crate self as crossbeam_queue;
extern crate self as crossbeam_utils;
extern crate self as libc;
extern crate self as rustc_hash;
extern crate self as rustix;

mod crossbeam;
mod engine;
mod inert;
mod models;
mod port;
mod queue;
mod sync;
mod system;
mod thread;
mod time;

use std::process::{Command, ExitCode};

use crate::crossbeam::*;
use crate::inert::*;
use crate::models::{MODELS, Model};
use crate::system::*;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    // A line that is being broken comes as two more arguments.
    let part = arguments.first().map_or("", String::as_str);
    let chosen: Vec<_> = MODELS.iter().filter(|model| model.name.contains(part)).collect();
    assert!(!chosen.is_empty(), "no model's name contains {part:?}");
    if let [_, file, line] = &arguments[..] {
        std::sabotage::aim(file.clone(), line.parse().expect("a line number"));
        std::explore(chosen[0].preemptions, chosen[0].run);
        return ExitCode::SUCCESS;
    }
    let mut all_noticed = true;
    for model in chosen {
        eprint!("{}: ", model.name);
        eprintln!("holds in {} executions", std::explore(model.preemptions, model.run));
        for (file, text) in model.depends_on {
            let failure = failure_without(model, file, text);
            all_noticed &= failure.is_some();
            eprintln!("    without `{text}`: {}", failure.as_deref().unwrap_or("NOT NOTICED"));
        }
    }
    if all_noticed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// How `model` fails when the line of `file` that `text` names is broken. It runs in a process of
/// its own, since a failure under loom may abort.
fn failure_without(model: &Model, file: &str, text: &str) -> Option<String> {
    let file = format!("src/{file}");
    let source = std::fs::read_to_string(format!("{}/{file}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let mut lines = source.lines().enumerate();
    let found = text.split(" ... ").map(|part| lines.find(|(_, line)| line.contains(part))).last();
    let Some((index, _)) = found.flatten() else {
        panic!("{file} no longer has `{text}`; name the line that replaced it in src/models/mod.rs");
    };
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.env("RUST_BACKTRACE", "0");
    let output = child.args([model.name, &file, &(index + 1).to_string()]).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    let message =
        said.lines().skip_while(|line| !line.contains("panicked at")).skip(1).find(|it| !it.is_empty());
    Some(message?.split(';').next()?.to_owned())
}

//! Running the models, as they are and with each line that they rest on broken.

use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{atomic, descriptor, sabotage};
use crate::time::{Instant, MODEL_CLOCK, Nanos};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../datapath/src");

pub struct Model {
    pub name: &'static str,
    pub run: fn(),
    /// `None` searches every interleaving.
    pub preemptions: Option<usize>,
    /// Files, and text from a line of each. `a ... b` is the first line with `b` after one with `a`.
    pub depends_on: &'static [(&'static str, &'static str)],
}

/// Lists the models of a file: for each its function, its preemptions, and the lines that it rests on.
macro_rules! models {
    ($($name:ident, $preemptions:expr, [$($file:literal: $text:literal),* $(,)?];)*) => {
        pub const MODELS: &[$crate::model::Model] = &[$($crate::model::Model {
            name: stringify!($name),
            run: $name,
            preemptions: $preemptions,
            depends_on: &[$(($file, $text)),*],
        }),*];
    };
}
pub(crate) use models;

pub fn check(models: &[&[Model]]) -> ExitCode {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    // A line that is being broken comes as two more arguments.
    let part = arguments.first().map_or("", String::as_str);
    let chosen: Vec<_> = models.iter().copied().flatten().filter(|model| model.name.contains(part)).collect();
    assert!(!chosen.is_empty(), "no model's name contains {part:?}");
    if let [_, file, line] = &arguments[..] {
        sabotage::aim(file.clone(), line.parse().expect("a line number"));
        explore(chosen[0]);
        return ExitCode::SUCCESS;
    }
    let mut all_noticed = true;
    for model in chosen {
        eprint!("{}: ", model.name);
        eprintln!("holds in {} executions", explore(model));
        for (file, text) in model.depends_on {
            let failure = failure_without(model, file, text);
            all_noticed &= failure.is_some();
            eprintln!("    without `{text}`: {}", failure.as_deref().unwrap_or("NOT NOTICED"));
        }
    }
    if all_noticed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Runs a model in every way that has no more than its preemptions, and returns how many they were.
fn explore(&Model { run, preemptions, .. }: &Model) -> usize {
    static RUNS: AtomicUsize = AtomicUsize::new(0);

    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = builder.preemption_bound.or(preemptions);
    builder.max_branches = 10_000;
    builder.check(move || {
        RUNS.fetch_add(1, Relaxed);
        atomic::reset();
        descriptor::reset();
        // Late enough that an application which has never called counts as away.
        MODEL_CLOCK.set(Instant(0) + Nanos::millis(1000));
        run();
    });
    RUNS.swap(0, Relaxed)
}

/// How `model` fails when the line of `file` that `text` names is broken. It runs in a process of
/// its own, since a failure under loom may abort.
fn failure_without(model: &Model, file: &str, text: &str) -> Option<String> {
    let source = std::fs::read_to_string(format!("{SOURCES}/{file}")).unwrap();
    let mut lines = source.lines().enumerate();
    let found = text.split(" ... ").map(|part| lines.find(|(_, line)| line.contains(part))).last();
    let Some((index, _)) = found.flatten() else {
        panic!("{file} no longer has `{text}`; name the line that replaced it beside {}", model.name);
    };
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.env("RUST_BACKTRACE", "0");
    let output = child.args([model.name, file, &(index + 1).to_string()]).output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    let message =
        said.lines().skip_while(|line| !line.contains("panicked at")).skip(1).find(|it| !it.is_empty());
    Some(message?.split(';').next()?.to_owned())
}

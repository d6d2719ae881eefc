//! `xroce-bench`: perftest's eight tests, on the public API of `xroce`.
//!
//! `cli` makes a `Plan`, and `launch` opens the devices and drives an `End` for each side and thread. An end meets
//! its peer through `exchange`, keeps its verbs objects in an `Endpoint`, has `run` do the timed part, and leaves its
//! figures with a `Recorder`. `serve` runs ends for whoever comes, and `fabric` has such servers test each other.
//!
//! This library is the inside of that command, and promises nothing to other users.
#![cfg_attr(fuzzing, allow(missing_docs, reason = "only the fuzzer sees more than `main`"))]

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
mod program;
mod readable;
mod relay;
mod report;
mod round;
mod run;
mod secret;
mod serve;
mod session;
mod sizing;
mod stage;
mod task;
mod text;
mod tuning;
mod workload;

pub use program::main;

/// What `ci/fuzz` needs to run two ends, and to tamper with what they say to each other.
#[cfg(fuzzing)]
pub mod fuzzing {
    pub use crate::cli::Command;
    pub use crate::conductor::Crew;
    pub use crate::end::End;
    pub use crate::exchange::{Greeting, Hello, Note, Tally, script};
    pub use crate::few::Few;
    pub use crate::host::Host;
    pub use crate::layout::Layout;
    pub use crate::measure::{Findings, Latency, Rate};
    pub use crate::meeting::Meeting;
    pub use crate::output::{Format, Path, Printer, Recorder, Style};
    pub use crate::plan::Plan;
    pub use crate::task::Task;
    pub use crate::workload::{Atomic, Connection, Length, Metric, Role, Sizes, Test, Verb, Workload};
}

//! xroce-bench as its users run it: the built binary, on real links.

mod bad_input;
mod compare;
mod fabric;
mod flags;
mod local;
mod long_runs;
mod loss;
mod managed;
mod perftest;
mod report;
mod serve;
mod support;
mod verify;
mod wire;
mod zero_copy;

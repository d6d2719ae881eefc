//! xroce-bench as its users run it: the built binary, on real links.

mod bad_input;
mod local;
mod managed;
mod perftest;
mod report;
mod support;
mod verify;
mod wire;
mod zero_copy;

//! The timed part: one round of traffic at one message size.
//!
//! The loop here polls and posts. Unless `--verify` is on, nothing in it allocates, and only
//! latency tests read the clock for each message.

mod checker;
mod driver;
mod ping_pong;
mod requester;
mod stream;
mod target;
mod traffic;
mod watch;

pub use driver::{round, warm_up};
pub use watch::Watch;

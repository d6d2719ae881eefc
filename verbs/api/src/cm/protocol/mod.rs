//! The InfiniBand communication manager (chapter 12), with no I/O and no clock.
//!
//! Feed a [`Manager`] with the application's calls, [`handle_datagram`](Manager::handle_datagram) and
//! [`handle_timeout`](Manager::handle_timeout). After each, drain [`poll_transmit`](Manager::poll_transmit)
//! and [`poll_notice`](Manager::poll_notice), and sleep until [`next_deadline`](Manager::next_deadline).
//!
//! Whoever is given a [`CommunicationId`] owns it until [`release`](Manager::release). A peer can make
//! the manager remember only what fits in the listeners' backlogs, in grace and in timewait, all bounded.
//! No step looks at any connection but those that it concerns.

mod codec;
mod connection;
mod context;
mod ending;
mod grace;
#[cfg(any(test, fuzzing))]
#[cfg_attr(fuzzing, allow(dead_code))]
mod invariants;
mod listeners;
mod mad;
mod manager;
mod output;
mod path;
mod receive;
mod retry;
#[cfg(test)]
mod tests;
mod timewait;

pub use connection::Terms;
pub use listeners::MAX_BACKLOG;
pub(crate) use listeners::{Binding, Scope};
pub(crate) use mad::CommunicationId;
pub use mad::{Ece, LookupStatus, Offer, PortSpace, RejectReason, Route};
pub use manager::DATAGRAM_QKEY;
pub(crate) use manager::{Injected, Manager};
pub use output::Counters;
pub(crate) use output::{Notice, Refusal, Transmit};
pub(crate) use path::Path;
pub(crate) use xroce_share::mad_layout::DATAGRAM_BYTES;

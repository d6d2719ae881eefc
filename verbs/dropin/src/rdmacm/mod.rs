//! librdmacm, over [`xroce::cm`]. Queue pairs and their kin are made through this library's own
//! libibverbs, so the program can use them with any verb.
//!
//! [`id`] has the id itself, and most other modules add to it the methods of one group of calls. Those that end in an
//! event wait for it through [`delivery`].

mod address;
mod binding;
mod bridge;
mod channel;
mod connection;
mod creation;
mod delivery;
mod devices;
mod endpoint;
mod event;
mod handover;
mod id;
mod multicast;
mod options;
mod queue_pair;
mod registry;
mod returning;
mod rsocket;
mod stage;
mod transitions;
mod twin;
mod unsupported;

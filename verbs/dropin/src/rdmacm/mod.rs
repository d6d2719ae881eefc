//! librdmacm, over [`xroce::cm`]. Queue pairs and their kin are made through this library's own
//! libibverbs, so the program can use them with any verb.

mod address;
mod binding;
mod bridge;
mod channel;
mod connection;
mod devices;
mod endpoint;
mod event;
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

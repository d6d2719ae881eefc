//! The AF_XDP port on real sockets, in network namespaces.

mod boundaries;
mod errors;
mod fork;
mod frames;
mod modes;
mod support;

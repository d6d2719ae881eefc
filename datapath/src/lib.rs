//! Frames in, frames out: everything between a network interface and the verbs.

pub mod fork;
pub mod netdev;
pub mod port;

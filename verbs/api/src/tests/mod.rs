//! The whole stack on a simulated network: no privileges, no threads and no real time.

mod frames;
mod harness;
mod recovery;

//! The whole stack on a simulated network: no privileges, no threads and no real time.

mod congestion;
mod conversation;
mod differential;
mod explanations;
mod flow;
mod garbage;
mod guarded;
mod hardware;
mod harness;
mod keys;
mod limits;
mod loss;
mod mixes;
mod paths;
mod puppet;
mod queues;
mod recovery;
mod refusals;
mod rxe;
mod states;
mod strict;
mod unreliable;
mod windows;
mod xrc;

//! Shared memory whose other end writes what it likes, where it likes. An input's first byte chooses what is on
//! this end: a [bare port](ring), or [a lane with queue pairs behind it](lane).
#![no_main]

mod lane;
/// The peer's own view of the memory.
#[path = "../../../../../datapath/src/port/shm/mapping.rs"]
#[allow(dead_code)]
mod mapping;
mod ring;

use xroce_datapath::{fork, port};
use xroce_fuzz::Input;

fn run(mut input: Input) {
    match input.byte() % 4 {
        depth @ 0..2 => ring::run(depth.into(), input),
        _ => lane::run(input),
    }
}

fn seeds() -> Vec<Vec<u8>> {
    let rings = [0, 1].map(|depth| [vec![depth], ring::seed()].concat());
    rings.into_iter().chain(lane::seeds().map(|seed| [vec![2], seed].concat())).collect()
}

xroce_fuzz::target!(run, seeds);

//! Devices with real threads and real time, joined in memory or by a veth pair.

mod allocation;
mod exhaustion;
mod flood;
mod frames;
mod inspection;
mod interface;
mod limits;
mod locking;
mod sharing;
mod support;
mod teardown;
mod workers;

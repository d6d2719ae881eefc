//! Devices with real threads and real time, joined in memory or by a veth pair.

mod allocation;
mod interface;
mod support;
mod teardown;
mod workers;

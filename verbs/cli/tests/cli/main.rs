//! The `xroce` command and the drop-in library, tested as a user meets them: with Debian's own programs,
//! and with the small C programs in `c/`. Run `cargo build --workspace` first.

mod abi;
mod beside;
mod checker;
mod connections;
mod containers;
mod debuggers;
mod doctor;
mod endings;
mod explanations;
mod faults;
mod frameworks;
mod futures;
mod guide;
mod gvisor;
mod inspection;
mod memory;
mod monitoring;
mod mpi;
mod networks;
mod nics;
mod old_kernel;
mod one_host;
mod package;
mod parent;
mod questions;
mod run;
mod rxe;
mod semantics;
mod sharing;
mod stock;
mod support;
mod sysfs;
mod teardown;
mod udp;
mod users;

//! Addresses, routes, neighbours and link state: the kernel's, read over netlink and kept current.
//!
//! This crate is part of the inside of [`xroce`](https://docs.rs/xroce), and promises nothing to other users.
//!
//! An [`Interface`] belongs to the network namespace of the thread that opened it, whichever thread
//! uses it later. Nothing here reads `/sys/class/net`, which shows the namespace of whoever mounted it.

pub mod echo;
mod error;
mod interface;
mod link;
mod lookup;
mod monitor;
mod multicast;
mod namespace;
mod neighbour;
mod route;
mod state;
mod sys;
mod topology;
pub mod veth;

pub use error::NetdevError;
pub use interface::{Interface, interfaces};
pub use link::is_link_local;
pub use lookup::Flow;
pub use multicast::Membership;
pub use route::Route;
pub use state::{LinkState, LocalAddress};

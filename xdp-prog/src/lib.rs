//! The XDP program that steers RoCE frames to AF_XDP sockets, and its loader.
//!
//! A [`Program`] is attached through a BPF link and nothing else, so it is gone as soon as the last
//! copy of the link's descriptor is, and it can never replace a program that is already there.

mod address;
mod error;
mod link;
mod metadata;
mod program;
mod refusals;

pub use address::{MAX_ADDRESSES, MAX_HOST_ADDRESSES, address_key, destination_key};
pub use error::Error;
pub use program::{DESCRIPTORS, Mode, Program};
pub use refusals::Refusals;

/// The compiled program, as an ELF object.
pub static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/steer.o"));

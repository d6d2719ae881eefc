//! The XDP program that steers RoCE frames to AF_XDP sockets, and its loader.
//!
//! A [`Program`] is attached through a BPF link and nothing else, so it is gone as soon as the last
//! copy of the link's descriptor is, and it can never replace a program that is already there.

#[cfg(feature = "program")]
mod address;
#[cfg(feature = "program")]
mod error;
#[cfg(feature = "program")]
mod link;
#[cfg(feature = "program")]
mod metadata;
mod mode;
#[cfg(feature = "program")]
mod program;
#[cfg(feature = "program")]
mod refusals;

#[cfg(feature = "program")]
pub use address::{MAX_ADDRESSES, MAX_HOST_ADDRESSES, address_key, destination_key};
#[cfg(feature = "program")]
pub use error::Error;
pub use mode::{DESCRIPTORS, Mode};
#[cfg(feature = "program")]
pub use program::{Program, StrippedTags};
#[cfg(feature = "program")]
pub use refusals::Refusals;

/// The compiled program, as an ELF object.
#[cfg(feature = "program")]
pub static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/steer.o"));

//! The only door to user memory.
//!
//! Every access names a key, a domain, a range and the rights it needs, and gets a [`Grant`] for
//! exactly that range or an [`AccessError`]. Each worker has its own [`Keys`] table, changed only
//! between steps, so a lookup takes no lock and a key removed from every table is out of use.
//! What cannot wait for a step, such as memory that is being unmapped, goes by the gate.

mod backing;
mod buffer;
mod copy;
mod frames;
mod gate;
mod grant;
mod key_source;
mod keys;
mod pull;
mod region;
mod scatter;
mod source;
mod window;

pub use backing::{Backing, Observer, Withdrawal};
pub use buffer::Buffer;
pub use copy::recover;
pub use frames::{FrameLayout, FrameRegion, PostedFrames};
pub use gate::wait_out_copies;
pub use grant::Grant;
pub use key_source::KeySource;
pub use keys::Keys;
pub use pull::{MAX_PULL_BYTES, Offer, Pull, Stamp, may_pull_from};
pub use region::{OpenRegion, Region};
pub use scatter::Slice;
pub use source::{Source, Uncut};
pub use window::{Bind, Window, WindowType};

use crate::wire::Qpn;

/// A protection domain: keys work only for queue pairs of the same one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Domain(pub u64);

/// The queue pair on whose behalf memory is touched.
#[derive(Clone, Copy, Debug)]
pub struct Accessor {
    /// Every key that it uses must be of this one.
    pub domain: Domain,
    /// A type 2 window works only for the one that bound it.
    pub queue_pair: Qpn,
}

bitflags::bitflags! {
    /// Rights to memory. Reading locally is always allowed. The values are those of libibverbs.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Access: u32 {
        /// Receives, READs and atomics may put their results here.
        const LOCAL_WRITE = 1;
        /// Peers may WRITE.
        const REMOTE_WRITE = 1 << 1;
        /// Peers may READ.
        const REMOTE_READ = 1 << 2;
        /// Peers may run atomics.
        const REMOTE_ATOMIC = 1 << 3;
        /// Memory windows may be bound to it.
        const BIND_WINDOW = 1 << 4;
        /// Addresses count from zero at its start.
        const ZERO_BASED = 1 << 5;
        /// Peers may FLUSH.
        #[doc(alias = "IBV_ACCESS_FLUSH_GLOBAL")]
        const REMOTE_FLUSH = 1 << 8;
    }
}

impl Access {
    /// Every right that a peer can have.
    pub const REMOTE: Self =
        Self::REMOTE_WRITE.union(Self::REMOTE_READ).union(Self::REMOTE_ATOMIC).union(Self::REMOTE_FLUSH);
    /// Local writes, and everything for peers.
    pub const FULL: Self = Self::LOCAL_WRITE.union(Self::REMOTE);

    /// Whether a peer with these rights can change the memory.
    pub const fn lets_peers_write(self) -> bool {
        self.intersects(Self::REMOTE_WRITE.union(Self::REMOTE_ATOMIC))
    }
}

impl std::fmt::Display for Access {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        bitflags::parser::to_writer(self, f)
    }
}

/// Which check an access failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs)]
pub enum AccessError {
    #[error("key {key:#x} names no registered region or bound window; it is wrong, or no longer valid")]
    UnknownKey { key: u32 },
    #[error("key {key:#x} belongs to another protection domain; register the memory in the queue pair's own")]
    WrongDomain { key: u32 },
    #[error(
        "{length} bytes at {address:#x} reach outside key {key:#x}, which covers {covered} bytes at {start:#x}"
    )]
    OutOfRange { key: u32, address: u64, length: u64, start: u64, covered: u64 },
    #[error(
        "the memory of key {key:#x} was unmapped, freed, protected or cut off its file while it was registered; deregister it first, or if it is paged on demand, keep it mapped while it is used"
    )]
    Gone { key: u32 },
    #[error("key {key:#x} lacks the right {needed}; register or bind the memory with it")]
    MissingRight { key: u32, needed: Access },
    #[error("key {key:#x} is not of persistent memory, and no key is; flush for global visibility alone")]
    NotPersistent { key: u32 },
    #[error("window {key:#x} was bound through another queue pair, and works only there")]
    WrongQueuePair { key: u32 },
    #[error("address {address:#x} is not aligned to 8 bytes, as an atomic operation needs")]
    Misaligned { address: u64 },
    #[error("window {key:#x} is still bound; invalidate it before binding it again")]
    StillBound { key: u32 },
    #[error("key {key:#x} is not that of a type 2 window, the only kind that can be invalidated")]
    NotInvalidatable { key: u32 },
    #[error("window {key:#x} is of type 1, which cannot be zero-based; use a type 2 window")]
    ZeroBasedTypeOne { key: u32 },
    #[error("window {key:#x} is of type 2, which cannot be bound to no bytes; invalidate it instead")]
    EmptyTypeTwo { key: u32 },
    #[error(
        "region {key:#x} is zero-based, so no window can be bound to it; make the window zero-based instead"
    )]
    ZeroBasedRegion { key: u32 },
    /// It fails no request: the payload is sent again through the ring, which shows any real fault.
    #[error("the payload could not be read from the peer's memory")]
    NotPulled,
}

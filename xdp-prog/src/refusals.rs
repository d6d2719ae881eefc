//! The program's counts of the RoCE frames that it gave to no socket.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use aya::maps::{Array, IterableMap, Map, MapData};

use crate::Error;

// `enum refusal` in the program.
const FORGED_SOURCE: u32 = 0;
const NO_GID: u32 = 1;
const UNBOUND_QUEUE: u32 = 2;

/// A view of those counts, which keeps nothing attached.
pub struct Refusals(Array<MapData, u64>);

impl Refusals {
    /// Counts from zero, whatever an earlier holder of the map saw.
    pub(crate) fn start(map: OwnedFd) -> Result<Self, Error> {
        let map = Map::Array(MapData::from_fd(map).map_err(Error::update)?);
        let mut counts = Array::try_from(map).map_err(Error::update)?;
        (0..counts.len()).try_for_each(|index| counts.set(index, 0, 0)).map_err(Error::update)?;
        Ok(Self(counts))
    }

    /// Frames that were dropped, since they claimed to come from this host.
    pub fn forged_source(&self) -> u64 {
        self.0.get(&FORGED_SOURCE, 0).unwrap_or(0)
    }

    /// Frames that were left to the kernel, since their destination is this host's but is not steered on
    /// their VLAN.
    pub fn no_gid(&self) -> u64 {
        self.0.get(&NO_GID, 0).unwrap_or(0)
    }

    /// Frames that were left to the kernel, since their queue has no socket.
    pub fn unbound_queue(&self) -> u64 {
        self.0.get(&UNBOUND_QUEUE, 0).unwrap_or(0)
    }
}

impl AsFd for Refusals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.map().fd().as_fd()
    }
}

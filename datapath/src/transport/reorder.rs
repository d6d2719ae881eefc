//! Requests that arrived after a gap, kept so that one lost packet costs one retransmission.
//!
//! This is a direct-mapped cache shared by a worker's queue pairs. A packet that is overwritten is
//! simply asked for again, so nothing needs evicting or cleaning up when a connection ends.

use crate::pages::{LockError, PageLock};
use crate::port::Frame;
use crate::wire::{Header, Mtu};

const SLOTS: usize = 512;
const SLOT_BYTES: usize = Mtu::Bytes4096.bytes() as usize;

/// How far beyond the gap a responder keeps packets.
pub(super) const REACH_PACKETS: u64 = 256;

/// One packet of one connection. Connections are numbered for the life of the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Place {
    pub connection: u64,
    pub sequence: u64,
}

impl Place {
    fn slot(self) -> usize {
        let scattered = self.connection.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        scattered.wrapping_add(self.sequence) as usize % SLOTS
    }
}

/// A worker's room for early packets: 2 MiB, of which a link without loss touches nothing.
pub struct ReorderBuffer {
    headers: Box<[Option<(Place, Header, u16)>]>,
    payloads: Box<[u8]>,
}

impl Default for ReorderBuffer {
    fn default() -> Self {
        Self { headers: vec![None; SLOTS].into(), payloads: vec![0; SLOTS * SLOT_BYTES].into() }
    }
}

impl ReorderBuffer {
    pub(crate) fn lock_pages(&self, lock: &mut PageLock) -> Result<(), LockError> {
        lock.add(&self.headers)?;
        lock.add(&self.payloads)
    }

    /// Returns whether the packet fitted.
    pub(super) fn store(&mut self, place: Place, header: &Header, payload: Frame<'_>) -> bool {
        let fits = payload.len() <= SLOT_BYTES;
        if fits {
            payload.copy_to(&mut self.payloads[place.slot() * SLOT_BYTES..][..payload.len()]);
            self.headers[place.slot()] = Some((place, *header, payload.len() as u16));
        }
        fits
    }

    pub(super) fn find(&self, place: Place) -> Option<(&Header, Frame<'_>)> {
        let (_, header, bytes) = self.headers[place.slot()].as_ref().filter(|(kept, ..)| *kept == place)?;
        Some((header, self.payloads[place.slot() * SLOT_BYTES..][..usize::from(*bytes)].into()))
    }
}

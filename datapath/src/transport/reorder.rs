//! Requests and responses that arrived after a gap, kept so that one lost packet costs one retransmission.
//!
//! A worker's queue pairs share one ring, in which each packet overwrites the oldest. That one is simply
//! asked for again, so nothing needs cleaning up when a connection ends.

use std::sync::atomic::{AtomicU64, Ordering};

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::pages::{LockError, PageLock};
use crate::port::Frame;
use crate::wire::{Header, Mtu};

const SLOTS: usize = 512;
const SLOT_BYTES: usize = Mtu::Bytes4096.bytes() as usize;

/// How far beyond the gap packets are kept.
pub(super) const REACH_PACKETS: u64 = 256;

/// Tells the packets that one role of one connection keeps from all others. Each default is a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Connection(u64);

impl Default for Connection {
    fn default() -> Self {
        static MADE: AtomicU64 = AtomicU64::new(0);
        Self(MADE.fetch_add(1, Ordering::Relaxed))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Place {
    pub connection: Connection,
    pub sequence: u64,
}

/// A worker's room for early packets: 2 MiB, of which a link without loss touches nothing.
pub struct ReorderBuffer {
    headers: Box<[Option<(Place, Header, u16)>]>,
    payloads: Box<[u8]>,
    /// It is never half full, so it never grows.
    slots: FxHashMap<Place, usize>,
    oldest: usize,
}

impl Default for ReorderBuffer {
    fn default() -> Self {
        Self {
            headers: vec![None; SLOTS].into(),
            payloads: vec![0; SLOTS * SLOT_BYTES].into(),
            slots: FxHashMap::with_capacity_and_hasher(3 * SLOTS, FxBuildHasher),
            oldest: 0,
        }
    }
}

impl ReorderBuffer {
    pub(crate) fn lock_pages(&self, lock: &mut PageLock) -> Result<(), LockError> {
        lock.add(&self.headers)?;
        lock.add(&self.payloads)
    }

    /// Returns whether the packet is kept, as it may have been before.
    pub(super) fn store(&mut self, place: Place, header: &Header, payload: Frame<'_>) -> bool {
        if payload.len() > SLOT_BYTES || self.slots.contains_key(&place) {
            return payload.len() <= SLOT_BYTES;
        }
        let slot = self.oldest;
        if let Some((overwritten, ..)) = self.headers[slot].replace((place, *header, payload.len() as u16)) {
            self.slots.remove(&overwritten);
        }
        payload.copy_to(&mut self.payloads[slot * SLOT_BYTES..][..payload.len()]);
        self.slots.insert(place, slot);
        self.oldest = (slot + 1) % SLOTS;
        true
    }

    pub(super) fn find(&self, place: Place) -> Option<(&Header, Frame<'_>)> {
        let slot = *self.slots.get(&place)?;
        let (_, header, bytes) = self.headers[slot].as_ref()?;
        Some((header, self.payloads[slot * SLOT_BYTES..][..usize::from(*bytes)].into()))
    }
}

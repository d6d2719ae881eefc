//! Requests and responses that arrived after a gap, kept so that one lost packet costs one retransmission.
//!
//! A worker's queue pairs share one ring, in which each packet overwrites the oldest. That one is simply
//! asked for again, so nothing needs cleaning up when a connection ends.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering};

use rustc_hash::FxBuildHasher;

use crate::pages::{LockError, PageLock};
use crate::port::Frame;
use crate::wire::{Header, Mtu};

/// The model check makes a device thousands of times over, and loses no packet.
const SLOTS: usize = if cfg!(loom) { 2 } else { 512 };
const SLOT_BYTES: usize = Mtu::Bytes4096.bytes() as usize;
const CHAINS: usize = 2 * SLOTS;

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

impl Place {
    fn chain(self) -> usize {
        FxBuildHasher.hash_one(self) as usize % CHAINS
    }
}

#[derive(Clone, Copy)]
struct Early {
    place: Place,
    header: Header,
    bytes: u16,
    /// The number of the packet before it in its chain.
    earlier: usize,
}

/// A worker's room for early packets: 2 MiB, of which a link without loss touches nothing.
///
/// Packets are numbered as they are stored, and those whose places hash alike form a chain, newest first.
/// A chain ends at a number that has been overwritten, so nothing is ever unlinked.
pub struct ReorderBuffer {
    packets: Box<[Option<Early>]>,
    payloads: Box<[u8]>,
    newest: Box<[usize]>,
    next_number: usize,
}

impl Default for ReorderBuffer {
    fn default() -> Self {
        Self {
            packets: vec![None; SLOTS].into(),
            payloads: vec![0; SLOTS * SLOT_BYTES].into(),
            newest: vec![0; CHAINS].into(),
            next_number: SLOTS + 1,
        }
    }
}

impl ReorderBuffer {
    pub(crate) fn lock_pages(&self, lock: &mut PageLock) -> Result<(), LockError> {
        lock.add(&self.packets)?;
        lock.add(&self.newest)?;
        lock.add(&self.payloads)
    }

    /// Returns whether the packet is kept, as it may have been before.
    pub(super) fn store(&mut self, place: Place, &header: &Header, payload: Frame<'_>) -> bool {
        if payload.len() > SLOT_BYTES || self.find(place).is_some() {
            return payload.len() <= SLOT_BYTES;
        }
        let slot = self.next_number % SLOTS;
        let earlier = std::mem::replace(&mut self.newest[place.chain()], self.next_number);
        self.packets[slot] = Some(Early { place, header, bytes: payload.len() as u16, earlier });
        payload.copy_to(&mut self.payloads[slot * SLOT_BYTES..][..payload.len()]);
        self.next_number += 1;
        true
    }

    pub(super) fn find(&self, place: Place) -> Option<(&Header, Frame<'_>)> {
        let mut number = self.newest[place.chain()];
        while self.next_number - number <= SLOTS {
            let (slot, kept) = (number % SLOTS, self.packets[number % SLOTS].as_ref()?);
            if kept.place == place {
                return Some((&kept.header, self.payloads[slot * SLOT_BYTES..][..kept.bytes.into()].into()));
            }
            number = kept.earlier;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{Kind, Opcode, Psn, Qpn};

    #[test]
    fn exactly_the_last_ring_of_packets_is_found() {
        let (mut buffer, connections) = (ReorderBuffer::default(), [(); 7].map(|()| Connection::default()));
        let place = |count: usize| Place { connection: connections[count % 7], sequence: count as u64 / 7 };
        let header = Header::new(Opcode::reliable(Kind::Send), Qpn::default(), Psn::default());
        for count in 0..3 * SLOTS {
            assert!(buffer.store(place(count), &header, count.to_ne_bytes()[..].into()));
            for earlier in count.saturating_sub(SLOTS + 8)..count + 8 {
                let found =
                    buffer.find(place(earlier)).map(|(_, payload)| usize::from_ne_bytes(payload.array(0)));
                assert_eq!(found, (earlier <= count && count - earlier < SLOTS).then_some(earlier));
            }
        }
    }
}

//! The table in shared memory where each queue pair notes the last message that it took.
//!
//! It is all atomics and any value is valid, so a reader needs no trust in the writer.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::fs::SealFlags;
use zerocopy::IntoBytes;

use super::layout::{Ack, SLOTS, TABLE_BYTES};
use crate::fork::{self, NotInherited};
use crate::port::shm::SharedMemory;
use crate::wire::Qpn;

type Slots = [[AtomicU64; 2]; SLOTS];

/// A mapping of the table. Only the pages of slots in use take memory.
#[derive(Debug)]
pub struct AckTable(SharedMemory);

/// The memory of an empty table.
pub(super) fn create(seals: SealFlags) -> io::Result<NotInherited<OwnedFd>> {
    let _forks = fork::postpone();
    SharedMemory::create("xroce-journal", TABLE_BYTES, seals).map(NotInherited::new)
}

/// A table that a server makes for a member to write. The server never maps it, so the only pages that it
/// has are those that the member pays for.
#[derive(Debug)]
pub struct ServedAcks(NotInherited<OwnedFd>);

impl ServedAcks {
    /// An empty table, and a descriptor for the member to [map](AckTable::map).
    pub fn create() -> io::Result<(Self, NotInherited<OwnedFd>)> {
        let (_forks, memory) = (fork::postpone(), create(SealFlags::GROW)?);
        let theirs = NotInherited::new(memory.try_clone()?);
        Ok((Self(memory), theirs))
    }

    /// What the queue pairs of the member that had `block` noted last.
    pub fn read(self, block: u8) -> Vec<(Qpn, Ack)> {
        let mut slots = vec![[0; 2]; SLOTS];
        // What cannot be read stays empty.
        let _ = rustix::io::pread(&self.0, slots.as_mut_bytes(), 0);
        let numbers = (u32::from(block) * SLOTS as u32..).map(Qpn::new);
        slots
            .into_iter()
            .zip(numbers)
            .filter_map(|(words, from)| Some((from, Ack::from_words(words)?)))
            .collect()
    }
}

impl AckTable {
    /// Maps the table that `memory` starts with.
    pub fn map(memory: impl AsFd) -> io::Result<Arc<Self>> {
        Ok(Arc::new(Self(SharedMemory::map(memory, TABLE_BYTES, false)?)))
    }

    /// Notes a message. It must come before the message's completion can be seen.
    #[inline]
    pub fn set(&self, number: Qpn, ack: Ack) {
        let ([says, stamp], words) = (self.slot(number), ack.to_words());
        says.store(words[0], Relaxed);
        stamp.store(words[1], Release);
    }

    /// Forgets a connection that is over.
    pub fn clear(&self, number: Qpn) {
        self.slot(number)[1].store(0, Relaxed);
    }

    /// What queue pair `number` noted last.
    pub fn get(&self, number: Qpn) -> Option<Ack> {
        let [says, stamp] = self.slot(number);
        let stamp = stamp.load(Acquire);
        Ack::from_words([says.load(Relaxed), stamp])
    }

    /// Says that nothing is to be done for the table's process when it ends. The mark is in slot 0, which no
    /// queue pair has.
    pub fn mark_silent(&self) {
        self.slot(Qpn::new(0))[0].store(1, Relaxed);
    }

    /// Whether it has that mark.
    pub fn is_silent(&self) -> bool {
        self.slot(Qpn::new(0))[0].load(Relaxed) != 0
    }

    #[inline]
    fn slot(&self, number: Qpn) -> &[AtomicU64; 2] {
        // SAFETY: the mapping is aligned, has this size, cannot shrink, and lasts as long as `self`.
        &(unsafe { self.0.base().cast::<Slots>().as_ref() })[number.get() as usize % SLOTS]
    }
}

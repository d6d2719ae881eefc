//! Packets on their way between workers, and the buffers for those that their link cannot lend.

use crossbeam_queue::ArrayQueue;

use crate::link::{OwnedOrigin, Run};
use crate::pages::{LockError, PageLock};
use crate::port::{Frame, Loan, MAX_FRAME_BYTES};

const SPARE_BUFFERS: usize = 512;

enum Bytes {
    /// Still in the UMEM.
    Lent(Loan),
    Copied(Box<[u8]>, usize),
}

/// A packet that has outlived its run.
pub(super) struct HeldPacket {
    pub origin: OwnedOrigin,
    bytes: Bytes,
}

impl HeldPacket {
    pub fn packet(&self) -> Frame<'_> {
        match &self.bytes {
            Bytes::Lent(loan) => loan.frame(),
            Bytes::Copied(buffer, bytes) => buffer[..*bytes].into(),
        }
    }
}

/// All workers share them.
pub(super) struct Spares(ArrayQueue<Box<[u8]>>);

impl Spares {
    /// A lone worker hands nothing over.
    pub fn new(workers: usize) -> Self {
        let buffers = ArrayQueue::new(SPARE_BUFFERS);
        while workers > 1 && buffers.push(vec![0; MAX_FRAME_BYTES].into()).is_ok() {}
        Self(buffers)
    }

    pub fn lock_pages(&self, lock: &mut PageLock) -> Result<(), LockError> {
        (0..self.free()).map_while(|_| self.0.pop()).try_for_each(|buffer| {
            let locked = lock.add(&buffer);
            let _ = self.0.push(buffer);
            locked
        })
    }

    pub fn free(&self) -> usize {
        self.0.len()
    }

    /// Keeps a packet of a run, unless that takes a buffer and none is free.
    pub fn hold(&self, run: &Run<'_>, index: usize) -> Option<HeldPacket> {
        let bytes = (run.lend)(index).map(Bytes::Lent).or_else(|| {
            let packet = Some(run.packets[index]).filter(|packet| packet.len() <= MAX_FRAME_BYTES)?;
            let mut buffer = self.0.pop()?;
            packet.copy_to(&mut buffer[..packet.len()]);
            Some(Bytes::Copied(buffer, packet.len()))
        })?;
        Some(HeldPacket { origin: OwnedOrigin::new(run.origin), bytes })
    }

    pub fn recycle(&self, packet: HeldPacket) {
        if let Bytes::Copied(buffer, _) = packet.bytes {
            // The queue has a place for every buffer that exists.
            let _ = self.0.push(buffer);
        }
    }
}

//! A link made of shared memory: two rings of frames, one each way, between threads or processes.
//!
//! The other end is not trusted with anything but the frames' contents. Whatever it writes, this end
//! stays inside the mapping and does bounded work, and at the first nonsense it stops for good. It can
//! still rewrite a frame that is being read, so whoever polices frames must check a copy.

mod doorbell;
#[cfg_attr(loom, path = "model_mapping.rs")]
mod mapping;
mod memory;
#[cfg(loom)]
pub(crate) mod models;
mod ring;
#[cfg(test)]
mod tests;

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use doorbell::Doorbell;
pub use mapping::{Depth, MAX_SPAN_BYTES, record_offset};
use mapping::{Mapping, Side};
pub use memory::SharedMemory;
use ring::{Consumer, Producer};

pub use super::cursors::Cursors;
use super::{Frame, FrameMut, Port, PortDrops};
use crate::fork::NotInherited;

/// What the other end needs, in the order to pass it over a Unix socket: the memory, and its end of the
/// doorbell.
pub type ShmDescriptors = [NotInherited<OwnedFd>; 2];

/// One end of a shared-memory link. It loses nothing: a full ring refuses further frames.
pub struct ShmPort {
    incoming: Consumer,
    outgoing: Producer,
    doorbell: Doorbell,
    /// Whether the other end is another process's.
    is_shared: bool,
}

impl ShmPort {
    /// Both ends of a new link, for one process.
    pub fn pair() -> io::Result<(Self, Self)> {
        let ((mapping, _), [first, second]) = (Mapping::create(Depth::Shallow, true)?, doorbell::sockets()?);
        let end = |side, doorbell| Self { is_shared: false, ..Self::new(&mapping, side, doorbell) };
        Ok((end(Side::Creator, first), end(Side::Adopter, second)))
    }

    /// One end of a new link, and the descriptors from which another process [adopts](Self::adopt) the
    /// other. Frames may be sent before it does. A shallow one takes memory only as it is used.
    pub fn create(depth: Depth) -> io::Result<(Self, ShmDescriptors)> {
        let (mapping, memory) = Mapping::create(depth, depth == Depth::Deep)?;
        let [own, theirs] = doorbell::sockets()?;
        Ok((Self::new(&mapping, Side::Creator, own), [memory, theirs]))
    }

    /// The other end of a link that [`create`](Self::create) made. It refuses memory that could
    /// shrink, or that has another layout.
    pub fn adopt([memory, doorbell]: ShmDescriptors, depth: Depth) -> io::Result<Self> {
        Ok(Self::new(&Mapping::adopt(&memory, depth)?, Side::Adopter, doorbell))
    }

    fn new(mapping: &Arc<Mapping>, side: Side, doorbell: NotInherited<OwnedFd>) -> Self {
        Self {
            incoming: Consumer::new(mapping.ring_from(side.other())),
            outgoing: Producer::new(mapping.ring_from(side)),
            doorbell: Doorbell::new(doorbell),
            is_shared: true,
        }
    }

    /// Whether a frame of `bytes` would fit now.
    #[inline]
    pub fn has_room(&mut self, bytes: usize) -> bool {
        !self.is_broken() && self.outgoing.has_room(bytes as u32)
    }

    /// How far the other end has read. A broken port has nothing that it is worth waiting for.
    #[inline]
    pub fn cursors(&self) -> Cursors {
        let cursors = self.outgoing.cursors();
        if self.is_broken() { Cursors { read: cursors.sent, ..cursors } } else { cursors }
    }

    /// Whether the other end has said that it sleeps.
    #[inline]
    pub fn is_asleep(&self) -> bool {
        self.outgoing.control().watched.0.load(Relaxed) != 0
    }

    /// Sets a word that the other end can read at no cost while it does not change. It starts as zero.
    pub fn set_word(&mut self, word: u32) {
        self.incoming.control().word.0.store(word, Relaxed);
    }

    /// The word that the other end has set.
    #[inline]
    pub fn their_word(&self) -> u32 {
        self.outgoing.control().word.0.load(Relaxed)
    }

    /// Whether the other end has written nonsense. A broken port neither sends nor receives.
    #[inline]
    pub fn is_broken(&self) -> bool {
        self.incoming.is_broken() | self.outgoing.is_broken()
    }

    #[inline]
    fn take(&mut self, limit: usize) -> usize {
        if self.is_broken() { 0 } else { self.incoming.take(limit) }
    }
}

impl Port for ShmPort {
    #[inline]
    fn receive(&mut self, limit: usize) -> usize {
        let frames = self.take(limit);
        if frames == 0 && limit != 0 && self.doorbell.has_fired(&self.incoming.control().watched.0) {
            self.doorbell.arm(&self.incoming.control().watched.0);
            // Another thread may be asleep on the bell, and will not hear the ring that we just answered.
            return self.take(limit);
        }
        frames
    }

    #[inline]
    fn frame(&self, index: usize) -> Frame<'_> {
        self.incoming.frame(index).into()
    }

    fn occupancy(&mut self) -> f32 {
        self.incoming.occupancy()
    }

    #[inline]
    fn release(&mut self) {
        self.incoming.release();
    }

    #[inline]
    fn reserve(&mut self, bytes: usize) -> Option<FrameMut<'_>> {
        if self.is_broken() { None } else { self.outgoing.reserve(bytes).map(FrameMut::from) }
    }

    #[inline]
    fn commit(&mut self) {
        self.outgoing.commit();
    }

    #[inline]
    fn flush(&mut self) -> bool {
        if self.outgoing.publish() {
            self.doorbell.ring_if_watched(&self.outgoing.control().watched.0);
        }
        false
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.doorbell.descriptor()
    }

    fn watch(&mut self, watched: bool) -> bool {
        let flag = &self.incoming.control().watched.0;
        if watched {
            self.doorbell.arm(flag)
        } else {
            self.doorbell.disarm(flag)
        }
        watched && !self.is_broken() && self.incoming.has_frames()
    }

    fn silence(&mut self) {
        self.doorbell.silence();
    }

    fn cursors_of_reader(&self) -> Option<Cursors> {
        self.is_shared.then(|| self.cursors())
    }

    fn drops(&self) -> PortDrops {
        PortDrops { invalid_descriptor: self.is_broken().into(), ..PortDrops::default() }
    }
}

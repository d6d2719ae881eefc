//! Copies of the frames that a device receives and sends, for a capture.
//!
//! They go into a ring of slots in shared memory, which the capturing process makes and empties. So a
//! frame that was copied is there however the device's process ends. A worker never waits for that reader:
//! with no slot free, it counts the frame as missed and goes on. Neither end relies on what the other
//! writes to stay inside the memory.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, SystemTime};

use rustix::fs::SealFlags;

use super::seam::{Filter, Form, Link, Outbound, Sink, Writer};
use super::wrapped::Wrapper;
use crate::port::shm::SharedMemory;
use crate::port::{Frame, MAX_FRAME_BYTES};

/// The memory for copies. The less is kept of each frame, the more frames it holds.
const RING_BYTES: usize = 32 << 20;
const MAX_RING_FRAMES: usize = 65536;

/// Which way a frame went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Direction {
    /// From the link, before any check.
    Received,
    /// To the link, or to another queue pair on this host.
    Sent,
}

/// The copy of one frame.
#[derive(Clone, Debug)]
pub struct CapturedFrame {
    /// When its worker saw it, counted from the Unix epoch.
    pub time: Duration,
    /// Whether the device sent it, or else received it.
    pub sent: bool,
    /// Its length on the link, which may be more than was kept.
    pub frame_bytes: u32,
    /// As much of it as is kept.
    pub data: Vec<u8>,
}

/// The start of the memory. Frames are numbered from 0, and take the slots in turn.
#[repr(C, align(128))]
struct Counts {
    begun: AtomicU64,
    taken: AtomicU64,
    missed: AtomicU64,
}

/// What precedes the kept bytes of a frame.
#[repr(C)]
struct Slot {
    /// One more than the frame's number, once the rest is written.
    finished: AtomicU64,
    nanos: AtomicU64,
    /// Twice the frame's length, plus one if it was sent.
    shape: AtomicU64,
}

/// One process's view of the ring. All workers of a device write, and one thread of the other process reads.
#[derive(Debug)]
pub struct Tap {
    memory: SharedMemory,
    kept_bytes: usize,
    slots: u64,
}

fn slot_bytes(kept_bytes: usize) -> usize {
    (size_of::<Slot>() + kept_bytes).next_multiple_of(align_of::<Slot>())
}

fn slots(kept_bytes: usize) -> usize {
    (RING_BYTES / slot_bytes(kept_bytes)).min(MAX_RING_FRAMES)
}

fn memory_bytes(kept_bytes: usize) -> usize {
    size_of::<Counts>() + slots(kept_bytes) * slot_bytes(kept_bytes)
}

impl Tap {
    /// The reader's view of a new ring that keeps the first `kept_bytes` of each frame, and its memory.
    pub fn create(kept_bytes: usize) -> io::Result<(Self, OwnedFd)> {
        let bytes = memory_bytes(kept_bytes.min(MAX_FRAME_BYTES));
        let memory = SharedMemory::create("xroce-capture", bytes, SealFlags::GROW)?;
        Ok((Self::map(&memory, kept_bytes)?, memory))
    }

    /// The device's view. It refuses memory that could shrink, or that has another size.
    pub fn map(memory: &OwnedFd, kept_bytes: usize) -> io::Result<Self> {
        let kept_bytes = kept_bytes.min(MAX_FRAME_BYTES);
        let bytes = memory_bytes(kept_bytes);
        if SharedMemory::sealed_bytes(memory) != Some(bytes) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        // Populated, so that no worker takes the page faults.
        let memory = SharedMemory::map(memory, bytes, true)?;
        Ok(Self { memory, kept_bytes, slots: slots(kept_bytes) as u64 })
    }

    fn counts(&self) -> &Counts {
        // SAFETY: the mapping is page-aligned and starts with them, and they are all atomics.
        unsafe { self.memory.base().cast().as_ref() }
    }

    /// The slot of a frame, and the room for `kept_bytes` behind it.
    fn slot(&self, number: u64) -> (&Slot, *mut u8) {
        let offset = size_of::<Counts>() + (number % self.slots) as usize * slot_bytes(self.kept_bytes);
        // SAFETY: every slot is aligned and inside the mapping, and its head is all atomics.
        unsafe {
            let slot = self.memory.base().add(offset).cast::<Slot>();
            (slot.as_ref(), slot.add(1).cast().as_ptr())
        }
    }

    #[cold]
    fn record(&self, direction: Direction, frame: Frame<'_>) {
        let Counts { begun, taken, missed } = self.counts();
        // A `number` that the reader has passed is stale, and the exchange fails and tries again.
        let has_room = |number: u64| number < taken.load(Acquire).saturating_add(self.slots);
        let Ok(number) = begun.fetch_update(Relaxed, Relaxed, |number| has_room(number).then(|| number + 1))
        else {
            missed.fetch_add(1, Relaxed);
            return;
        };
        let ((slot, room), kept) = (self.slot(number), frame.slice(0..frame.len().min(self.kept_bytes)));
        // SAFETY: the room is that long. A reader that does not keep off it can only spoil the copy.
        kept.copy_to(unsafe { std::slice::from_raw_parts_mut(room, kept.len()) });
        slot.nanos.store(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64, Relaxed);
        slot.shape.store(2 * frame.len() as u64 + u64::from(direction == Direction::Sent), Relaxed);
        slot.finished.store(number + 1, Release);
    }

    /// The oldest copy, if it is finished.
    pub fn take(&mut self) -> Option<CapturedFrame> {
        let number = self.counts().taken.load(Relaxed);
        let (slot, room) = self.slot(number);
        if slot.finished.load(Acquire) != number.wrapping_add(1) {
            return None;
        }
        let (time, shape) = (Duration::from_nanos(slot.nanos.load(Relaxed)), slot.shape.load(Relaxed));
        let frame_bytes = (shape / 2).min(MAX_FRAME_BYTES as u64) as usize;
        // SAFETY: the room is that long. A writer that does not keep off it can only spoil the copy.
        let data = unsafe { std::slice::from_raw_parts(room, frame_bytes.min(self.kept_bytes)) }.to_vec();
        self.counts().taken.store(number.wrapping_add(1), Release);
        Some(CapturedFrame { time, sent: shape % 2 == 1, frame_bytes: frame_bytes as u32, data })
    }

    /// Every copy that is left once the device has stopped. One that a worker died over counts as missed.
    pub fn take_rest(&mut self) -> Vec<CapturedFrame> {
        let left = self.counts().begun.load(Relaxed).wrapping_sub(self.counts().taken.load(Relaxed));
        let next = |tap: &mut Self| {
            let frame = tap.take();
            if frame.is_none() {
                tap.counts().taken.fetch_add(1, Relaxed);
                tap.counts().missed.fetch_add(1, Relaxed);
            }
            frame
        };
        (0..left.min(self.slots)).filter_map(|_| next(self)).collect()
    }

    /// How many frames found the ring full.
    pub fn missed_frames(&self) -> u64 {
        self.counts().missed.load(Relaxed)
    }
}

impl Wrapper for Arc<Tap> {
    fn send(&mut self, link: &mut dyn Link, run: &Outbound<'_>, write: &mut Writer<'_>) -> u32 {
        link.send(&Outbound { form: Form::Frame, ..*run }, &mut |index, room| {
            write(index, room).then(|| self.record(Direction::Sent, room.frame())).is_some()
        })
    }

    fn receive(
        &mut self,
        link: &mut dyn Link,
        sink: &mut dyn Sink,
        mut filter: Option<&mut Filter<'_>>,
    ) -> usize {
        let record: &mut Filter<'_> = &mut |frame| {
            self.record(Direction::Received, frame);
            filter.as_mut().is_none_or(|filter| filter(frame))
        };
        link.receive(sink, Some(record))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FRAME: Frame<'_> = Frame { head: b"ab", tail: b"cde" };

    fn ends(kept_bytes: usize) -> (Tap, Tap) {
        let (reader, memory) = Tap::create(kept_bytes).unwrap();
        (Tap::map(&memory, kept_bytes).unwrap(), reader)
    }

    #[test]
    fn a_full_ring_counts_what_it_misses_and_recovers() {
        let (device, mut reader) = ends(3);
        (0..MAX_RING_FRAMES + 7).for_each(|_| device.record(Direction::Sent, FRAME));
        assert_eq!(
            reader.take().map(|it| (it.data, it.frame_bytes, it.sent)),
            Some((b"abc".to_vec(), 5, true))
        );
        device.record(Direction::Received, FRAME);
        assert_eq!(reader.missed_frames(), 7);
        assert_eq!(std::iter::from_fn(|| reader.take()).position(|it| !it.sent), Some(MAX_RING_FRAMES - 1));
    }

    #[test]
    fn a_copy_that_was_never_finished_is_counted_and_hides_no_later_one() {
        let (device, mut reader) = ends(64);
        device.counts().begun.fetch_add(1, Relaxed);
        device.record(Direction::Sent, FRAME);
        drop(device);
        assert!(reader.take().is_none());
        assert_eq!((reader.take_rest().len(), reader.missed_frames()), (1, 1));
    }

    #[test]
    fn nonsense_from_the_other_end_costs_only_frames() {
        let (device, mut reader) = ends(14);
        for [begun, taken] in [[u64::MAX, u64::MAX], [0, u64::MAX], [u64::MAX, 0], [5, 1 << 40]] {
            device.counts().begun.store(begun, Relaxed);
            device.counts().taken.store(taken, Relaxed);
            device.record(Direction::Sent, FRAME);
            device.slot(taken).0.shape.store(u64::MAX, Relaxed);
            device.slot(taken).0.finished.store(taken.wrapping_add(1), Relaxed);
            assert_eq!(reader.take().map(|frame| frame.data.len()), Some(14));
            assert!(reader.take_rest().len() <= MAX_RING_FRAMES);
        }
        assert!(Tap::map(&Tap::create(14).unwrap().1, 128).is_err());
    }
}

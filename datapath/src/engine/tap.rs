//! Copies of the frames that a device receives and sends, for a capture.
//!
//! Workers fill buffers that were set aside beforehand, and one reader empties them. A worker never
//! waits for that reader: with no buffer free, it counts the frame as missed and goes on.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use crossbeam_queue::ArrayQueue;

use super::Engine;
use crate::port::{Frame, MAX_FRAME_BYTES};

/// The memory for copies. The less is kept of each frame, the more frames it holds.
const RING_BYTES: usize = 32 << 20;
const MAX_RING_FRAMES: usize = 65536;

/// Which way a frame went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the link, before any check.
    Received,
    /// To the link, or to another queue pair on this host.
    Sent,
}

/// The copy of one frame.
#[derive(Debug)]
pub struct Tapped {
    /// When the worker saw it.
    pub time: SystemTime,
    /// Which way it went.
    pub direction: Direction,
    /// Its whole length.
    pub frame_bytes: usize,
    /// As much of it as is kept.
    pub data: Vec<u8>,
}

/// A ring of copies, shared by all workers of a device.
pub struct Tap {
    free: ArrayQueue<Vec<u8>>,
    filled: ArrayQueue<Tapped>,
    kept_bytes: usize,
    missed_frames: AtomicU64,
}

impl Tap {
    /// A tap that keeps the first `kept_bytes` of each frame.
    pub fn new(kept_bytes: usize) -> Self {
        let kept_bytes = kept_bytes.clamp(1, MAX_FRAME_BYTES);
        let frames = (RING_BYTES / kept_bytes).min(MAX_RING_FRAMES);
        let free = ArrayQueue::new(frames);
        // Written once, so that no worker takes the page faults.
        (0..frames).for_each(|_| drop(free.push(vec![u8::MAX; kept_bytes])));
        Self { free, filled: ArrayQueue::new(frames), kept_bytes, missed_frames: AtomicU64::new(0) }
    }

    /// Shows the oldest copy to `read`, if there is one, and frees its buffer.
    pub fn take<R>(&self, read: impl FnOnce(&Tapped) -> R) -> Option<R> {
        let tapped = self.filled.pop()?;
        let result = read(&tapped);
        // Each queue has a place for every buffer.
        let _ = self.free.push(tapped.data);
        Some(result)
    }

    /// How many frames found the ring full.
    pub fn missed_frames(&self) -> u64 {
        self.missed_frames.load(Ordering::Relaxed)
    }

    #[cold]
    pub(super) fn record(&self, direction: Direction, frame: Frame<'_>) {
        let Some(mut data) = self.free.pop() else {
            self.missed_frames.fetch_add(1, Ordering::Relaxed);
            return;
        };
        let kept = frame.slice(0..frame.len().min(self.kept_bytes));
        data.clear();
        data.extend_from_slice(kept.head);
        data.extend_from_slice(kept.tail);
        let _ =
            self.filled.push(Tapped { time: SystemTime::now(), direction, frame_bytes: frame.len(), data });
    }
}

impl Engine {
    /// Has every worker copy its frames to `tap`, or with `None`, stop.
    pub fn set_tap(&self, tap: Option<Arc<Tap>>) {
        self.call_each(move |worker| worker.links.tap = tap.clone());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_ring_counts_what_it_misses_and_recovers() {
        let (tap, frame) = (Tap::new(3), Frame { head: b"ab", tail: b"cde" });
        (0..MAX_RING_FRAMES + 7).for_each(|_| tap.record(Direction::Sent, frame));
        assert_eq!(tap.missed_frames(), 7);
        assert_eq!(tap.take(|tapped| (tapped.data.clone(), tapped.frame_bytes)), Some((b"abc".to_vec(), 5)));
        tap.record(Direction::Received, frame);
        assert_eq!(tap.missed_frames(), 7);
        assert_eq!(
            std::iter::from_fn(|| tap.take(|tapped| tapped.direction)).last(),
            Some(Direction::Received)
        );
    }
}

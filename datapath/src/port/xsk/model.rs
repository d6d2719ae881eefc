//! A model of a zero-copy driver, which veth cannot be.
//!
//! It is as awkward as the contract allows. It reads a frame only when it completes it, scribbles on
//! a chunk as soon as it is given one, shows a frame's segments one by one, and sleeps whenever a
//! ring runs dry. It knows who owns each chunk, and panics on one that is handed over twice.
//!
//! Like a real one it can have a ring that it wants full, restart, and free sent frames only at its interrupt.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard};

use super::layout::{CHUNK_BYTES, Layout};
use super::port::{RingPort, Share};
use super::rings::{Kick, Rings};
use crate::port::arena::{Arena, Segment};
use crate::port::{FramePool, MAX_FRAME_BYTES, PortDrops};

pub(super) const LAYOUT: Layout = Layout { receive_chunks: 32, transmit_chunks: 16, nic_ring: 0 };
/// Fewer than the chunks, so that either can run out first.
pub(super) const TRANSMIT_SLOTS: usize = 8;

pub(super) const POOL_CHUNKS: u32 = 24;

pub(super) struct Driver {
    pub(super) pool: Arc<FramePool>,
    arena: Arena,
    layout: Layout,
    busy_polls: bool,
    transmit_slots: usize,
    owned: Vec<bool>,
    pub(super) fill: VecDeque<u32>,
    pub(super) fill_slots: usize,
    /// Written, and not yet on the receive ring.
    arriving: VecDeque<Segment>,
    receive: VecDeque<Segment>,
    transmit: VecDeque<Segment>,
    /// Taken from the transmit ring, and not yet read.
    sending: VecDeque<Segment>,
    completion: Vec<u32>,
    /// Sent, and not yet freed, if it frees only at an interrupt.
    pub(super) awaiting_interrupt: Option<Vec<u32>>,
    pub(super) is_restarting: bool,
    pub(super) receive_asleep: bool,
    pub(super) transmit_asleep: bool,
    /// Answers for the next kicks, each with the frames that it takes first.
    pub(super) kicks: VecDeque<(usize, Kick)>,
    pub(super) system_calls: usize,
    pub(super) sent: Vec<Vec<u8>>,
}

impl Driver {
    /// Receives a frame in pieces of `segment_bytes`. Returns false if it had to be dropped.
    pub(super) fn arrive(&mut self, frame: &[u8], segment_bytes: usize) -> bool {
        let pieces = frame.len().div_ceil(segment_bytes);
        if !self.can_receive(pieces) {
            return false;
        }
        // A frame that finds no room on the socket's ring leaves its chunks with the driver.
        if self.arriving.len() + self.receive.len() + pieces > self.layout.receive_ring_slots() as usize {
            return false;
        }
        for (number, piece) in frame.chunks(segment_bytes).enumerate() {
            let segment = Segment::new(self.fill.pop_front().unwrap(), piece.len(), number + 1 < pieces);
            self.bytes(segment).copy_from_slice(piece);
            self.arriving.push_back(segment);
        }
        true
    }

    /// Whether it has room for a frame of so many chunks, be that for the socket or for the host.
    pub(super) fn can_receive(&mut self, chunks: usize) -> bool {
        self.receive_asleep |= self.fill.len() < chunks;
        !self.receive_asleep && !self.is_restarting
    }

    /// Takes the link down, as attaching a program does. What it had fetched is completed unsent.
    pub(super) fn restart(&mut self) {
        self.completion.extend(self.sending.drain(..).map(|segment| segment.chunk));
        self.interrupt();
        (self.is_restarting, self.receive_asleep, self.transmit_asleep) = (true, true, true);
    }

    pub(super) fn interrupt(&mut self) {
        self.completion.extend(self.awaiting_interrupt.iter_mut().flat_map(|chunks| chunks.drain(..)));
    }

    /// Puts up to `segments` on the receive ring.
    pub(super) fn show(&mut self, segments: usize) {
        self.receive.extend(self.arriving.drain(..segments.min(self.arriving.len())));
    }

    /// Takes up to `frames` from the transmit ring, if awake.
    pub(super) fn fetch(&mut self, frames: usize) {
        for _ in 0..frames {
            self.transmit_asleep |= self.transmit.is_empty();
            if self.transmit_asleep {
                return;
            }
            self.sending.extend(take_frame(&mut self.transmit));
        }
    }

    /// Reads, sends and completes up to `frames` of those fetched.
    pub(super) fn finish(&mut self, frames: usize) {
        for _ in 0..frames {
            if self.sending.is_empty() {
                return;
            }
            let mut frame = Vec::new();
            for segment in take_frame(&mut self.sending) {
                frame.extend_from_slice(self.bytes(segment));
                self.awaiting_interrupt.as_mut().unwrap_or(&mut self.completion).push(segment.chunk);
            }
            self.sent.push(frame);
        }
    }

    fn bytes(&mut self, segment: Segment) -> &mut [u8] {
        assert!(self.owned[segment.chunk as usize]);
        // SAFETY: the driver owns the chunk.
        unsafe { &mut *self.arena.locate(segment) }
    }

    fn pass(&mut self, chunk: u32, to_driver: bool) {
        assert_ne!(self.owned[chunk as usize], to_driver, "chunk {chunk} was handed over twice");
        self.owned[chunk as usize] = to_driver;
    }
}

fn take_frame(ring: &mut VecDeque<Segment>) -> Vec<Segment> {
    let last = ring.iter().position(|segment| !segment.continues).expect("half a frame on the ring");
    ring.drain(..=last).collect()
}

/// A handle on the driver. The port has one and the test another.
#[derive(Clone)]
pub(super) struct Model(Arc<Mutex<Driver>>);

impl Model {
    pub(super) fn with_port() -> (Self, RingPort<Self>) {
        Self::with_options(MAX_FRAME_BYTES, false)
    }

    pub(super) fn with_options(max_frame_bytes: usize, busy_poll: bool) -> (Self, RingPort<Self>) {
        let (model, port) = Self::with_shape(LAYOUT, TRANSMIT_SLOTS, max_frame_bytes);
        model.driver().busy_polls = busy_poll;
        (model, port)
    }

    /// With the rings that a real socket of this layout has.
    pub(super) fn with_layout(layout: Layout) -> (Self, RingPort<Self>) {
        Self::with_shape(layout, layout.transmit_ring_slots() as usize, MAX_FRAME_BYTES)
    }

    fn with_shape(layout: Layout, transmit_slots: usize, max_frame_bytes: usize) -> (Self, RingPort<Self>) {
        let chunks = layout.chunks() + POOL_CHUNKS;
        let arena = Arena::on_heap(chunks);
        // SAFETY: these chunks are in no share.
        let pool = unsafe { FramePool::new(arena.clone(), layout.chunks()..chunks) };
        let model = Self(Arc::new(Mutex::new(Driver {
            pool: pool.clone(),
            arena: arena.clone(),
            layout,
            busy_polls: false,
            transmit_slots,
            owned: vec![false; chunks as usize],
            fill: VecDeque::new(),
            fill_slots: layout.fill_ring_slots() as usize,
            arriving: VecDeque::new(),
            receive: VecDeque::new(),
            transmit: VecDeque::new(),
            sending: VecDeque::new(),
            completion: Vec::new(),
            awaiting_interrupt: None,
            is_restarting: false,
            receive_asleep: false,
            transmit_asleep: true,
            kicks: VecDeque::new(),
            system_calls: 0,
            sent: Vec::new(),
        })));
        let share = Share { queue: 0, arena, layout, first_chunk: 0, pool, max_frame_bytes };
        // SAFETY: the rings and the arena were just made, for this port alone.
        (model.clone(), unsafe { RingPort::new(model, share) })
    }

    pub(super) fn driver(&self) -> MutexGuard<'_, Driver> {
        self.0.lock().unwrap()
    }
}

// SAFETY: `Driver::bytes` and `Driver::pass` check ownership.
unsafe impl Rings for Model {
    fn busy_polls(&self) -> bool {
        self.driver().busy_polls
    }

    fn waiting(&mut self) -> usize {
        self.driver().receive.len()
    }

    fn receive(&mut self, segments: &mut [Segment]) -> usize {
        let mut driver = self.driver();
        let taken = segments.len().min(driver.receive.len());
        for segment in &mut segments[..taken] {
            *segment = driver.receive.pop_front().unwrap();
            driver.pass(segment.chunk, false);
        }
        taken
    }

    unsafe fn fill(&mut self, chunks: &[u32]) -> usize {
        let mut driver = self.driver();
        let taken = chunks.len().min(driver.fill_slots.saturating_sub(driver.fill.len()));
        for &chunk in &chunks[..taken] {
            driver.pass(chunk, true);
            driver
                .bytes(Segment { chunk, offset: 0, bytes: CHUNK_BYTES as u16, continues: false })
                .fill(0xdb);
            driver.fill.push_back(chunk);
        }
        taken
    }

    fn fill_needs_wakeup(&self) -> bool {
        let driver = self.driver();
        driver.receive_asleep || driver.fill.len() < driver.layout.nic_ring as usize
    }

    fn wake_receive(&mut self) {
        let mut driver = self.driver();
        driver.system_calls += 1;
        driver.receive_asleep = driver.fill.is_empty() || driver.is_restarting;
    }

    fn transmit_room(&mut self) -> usize {
        let driver = self.driver();
        driver.transmit_slots - driver.transmit.len()
    }

    unsafe fn transmit(&mut self, segments: &[Segment]) {
        assert!(segments.len() <= self.transmit_room(), "the transmit ring was overrun");
        let mut driver = self.driver();
        for &segment in segments {
            assert_ne!(segment.bytes, 0);
            driver.pass(segment.chunk, true);
            driver.transmit.push_back(segment);
        }
    }

    fn transmit_needs_wakeup(&self) -> bool {
        self.driver().transmit_asleep
    }

    fn wake_transmit(&mut self) -> Kick {
        let mut driver = self.driver();
        driver.system_calls += 1;
        if driver.is_restarting {
            return Kick::Down;
        }
        driver.transmit_asleep = false;
        let Some((frames, kick)) = driver.kicks.pop_front() else { return Kick::Accepted };
        driver.fetch(frames);
        driver.transmit_asleep = true;
        kick
    }

    fn complete(&mut self, free: &mut Vec<u32>) {
        let mut driver = self.driver();
        for chunk in std::mem::take(&mut driver.completion) {
            driver.pass(chunk, false);
            free.push(chunk);
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn drops(&self) -> PortDrops {
        PortDrops::default()
    }
}

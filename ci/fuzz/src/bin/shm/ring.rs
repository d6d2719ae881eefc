//! A shared-memory port whose peer writes what it likes, where it likes, between any two calls.
//!
//! Besides not panicking or blocking: every frame and every room lies inside its own direction's area, a
//! batch keeps its limit and its lengths, and a port that has broken stays broken and silent.

use std::net::Shutdown;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use rustix::net::{RecvFlags, SendFlags};
use xroce_datapath::fork::NotInherited;
use xroce_datapath::port::Port;
use xroce_datapath::port::shm::{self, ShmPort};
use xroce_datapath::wire::Packet;
use xroce_fuzz::{Input, reached, script};

use crate::mapping::{Depth, FIRST_CURSOR, LINE_BYTES, Mapping, Ring, Side, record_bytes};

const STEP_BYTES: usize = 8;

/// Making a mapping takes longer than a run, so each is wiped and used again.
static MAPPINGS: LazyLock<[(Arc<Mapping>, NotInherited<OwnedFd>); 2]> =
    LazyLock::new(|| [Depth::Shallow, Depth::Deep].map(|depth| Mapping::create(depth, true).unwrap()));

xroce_fuzz::steps! {
    Receive, Release, Send, Flush, Watch, Silence,
    /// The peer keeps the rules...
    Produce, Consume,
    /// ...and breaks them.
    SetLength, SetCursor, SetFlag, Scribble, Ring, Answer, HangUp,
}

struct World {
    port: ShmPort,
    /// The lengths of the batch, as first seen.
    batch: Vec<usize>,
    /// Where the port's two areas lie in its own mapping.
    areas: [Range<usize>; 2],
    /// Into the port, and out of it.
    rings: [Ring; 2],
    /// The lengths that the peer has written, to be wiped for the next run.
    touched: Vec<(usize, u32)>,
    doorbell: UnixStream,
}

/// A distance at or near one of those that the checks care about.
fn distance(input: &mut Input, ring: &Ring) -> u32 {
    let edge = input.pick(&[0, ring.longest_frame(), ring.bytes(), ring.bytes() / 2, 1 << 31]);
    edge.wrapping_add_signed(i32::from(input.u16() as i16) * input.pick(&[1, LINE_BYTES as i32]))
}

impl World {
    fn new(depth: usize) -> Self {
        let ((mapping, memory), depth) = (&MAPPINGS[depth], [shm::Depth::Shallow, shm::Depth::Deep][depth]);
        let rings = [Side::Creator, Side::Adopter].map(|side| mapping.ring_from(side));
        for control in rings.iter().map(Ring::control) {
            control.produced.0.store(FIRST_CURSOR, Relaxed);
            control.consumed.0.store(FIRST_CURSOR, Relaxed);
            control.watched.0.store(0, Relaxed);
        }
        let (doorbell, theirs) = UnixStream::pair().unwrap();
        let mut port =
            ShmPort::adopt([memory.try_clone().unwrap(), theirs.into()].map(NotInherited::new), depth)
                .unwrap();
        let first_room = port.reserve(0).unwrap().head.as_ptr().addr();
        let shift = first_room.wrapping_sub(rings[1].frame(FIRST_CURSOR, 0).as_ptr().addr());
        let starts = rings.each_ref().map(|ring| ring.length(0).as_ptr().addr().wrapping_add(shift));
        let areas = starts.map(|start| start..start + (starts[1] - starts[0]));
        Self { port, batch: Vec::new(), areas, rings, touched: Vec::new(), doorbell }
    }

    fn step(&mut self, input: &mut Input) {
        let (was_broken, longest) = (self.port.is_broken(), self.rings[0].longest_frame() as usize);
        match input.pick(Step::ALL) {
            Step::Receive => {
                let limit = input.u16().into();
                let frames = self.port.receive(limit);
                assert!(frames <= limit && !(was_broken && frames > 0));
                self.batch = (0..frames).map(|index| self.port.frame(index).len()).collect();
            }
            Step::Release => {
                self.port.release();
                self.batch.clear();
            }
            Step::Send => self.send(usize::from(input.u16()) % (longest + 1), input.byte(), was_broken),
            Step::Flush => _ = self.port.flush(),
            Step::Watch => _ = self.port.watch(input.flag()),
            Step::Silence => self.port.silence(),
            step => self.peer_acts(step, input),
        }
        for (index, &bytes) in self.batch.iter().enumerate() {
            let frame = self.port.frame(index);
            assert!(frame.len() == bytes && bytes <= longest);
            assert_within(frame.head, &self.areas[0]);
            _ = Packet::parse(frame);
        }
        assert!(self.port.is_broken() || !was_broken);
        std::hint::black_box((
            self.port.occupancy(),
            self.port.drops(),
            self.port.descriptor(),
            self.port.cursors(),
        ));
    }

    fn send(&mut self, bytes: usize, more: u8, was_broken: bool) {
        for _ in 0..=more {
            let Some(room) = self.port.reserve(bytes) else { return reached("a full or broken ring") };
            assert!(room.len() == bytes && !was_broken);
            assert_within(room.head, &self.areas[1]);
            room.head.last_mut().into_iter().for_each(|byte| *byte = 1);
            self.port.commit();
        }
    }

    fn set_length(&mut self, ring: usize, cursor: u32, bytes: u32) {
        self.rings[ring].length(cursor).store(bytes, Relaxed);
        self.touched.push((ring, cursor));
    }

    fn peer_acts(&mut self, step: Step, input: &mut Input) {
        let side = usize::from(input.flag());
        let control = self.rings[side].control();
        let produced = control.produced.0.load(Relaxed);
        match step {
            Step::Produce => {
                let bytes = u32::from(input.u16()) % (self.rings[0].longest_frame() + 1);
                for _ in 0..=input.byte() {
                    let cursor = self.rings[0].control().produced.0.fetch_add(record_bytes(bytes), Relaxed);
                    self.set_length(0, cursor, bytes);
                }
            }
            Step::Consume => control.consumed.0.store(produced, Relaxed),
            Step::SetLength => {
                let cursor = produced.wrapping_sub(u32::from(input.byte()) * LINE_BYTES);
                self.set_length(side, cursor, distance(input, &self.rings[0]));
            }
            Step::SetCursor => {
                let cursor = input.pick(&[&control.produced, &control.consumed]);
                cursor.0.store(produced.wrapping_add(distance(input, &self.rings[0])), Relaxed);
            }
            Step::SetFlag => control.watched.0.store(input.u32(), Relaxed),
            Step::Scribble => self.set_length(side, u32::from(input.u16()) * LINE_BYTES, input.u32()),
            Step::Ring => {
                let rings = &[1; 256][..input.byte().into()];
                _ = rustix::net::send(&self.doorbell, rings, SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            }
            Step::Answer => _ = rustix::net::recv(&self.doorbell, &mut [0; 64], RecvFlags::DONTWAIT),
            _ => _ = self.doorbell.shutdown(input.pick(&[Shutdown::Both, Shutdown::Read, Shutdown::Write])),
        }
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.touched.iter().for_each(|&(ring, cursor)| self.rings[ring].length(cursor).store(0, Relaxed));
    }
}

fn assert_within(bytes: &[u8], area: &Range<usize>) {
    let Range { start, end } = bytes.as_ptr_range();
    assert!(
        area.start <= start.addr() && end.addr() <= area.end,
        "{start:?} to {end:?} is outside {area:x?}"
    );
}

pub fn run(depth: usize, input: Input) {
    let mut world = World::new(depth);
    input.steps(STEP_BYTES, 48).for_each(|mut step| world.step(&mut step));
    reached(if world.port.is_broken() { "a broken port" } else { "a working port" });
    let consumed_bytes = world.rings[0].control().consumed.0.load(Relaxed).wrapping_sub(FIRST_CURSOR);
    if !world.port.is_broken() && consumed_bytes > world.rings[0].bytes() {
        reached("a whole lap of the ring");
    }
}

pub fn seed() -> Vec<u8> {
    use Step::*;
    let lap: [&[u8]; 8] = [
        &[Watch as u8, 1],
        &[Produce as u8, 0, 0x80, 0x10, 100],
        &[Ring as u8, 0, 1],
        &[Receive as u8, 200],
        &[Release as u8],
        &[Send as u8, 0x80, 0x10, 100],
        &[Flush as u8],
        &[Consume as u8, 1],
    ];
    script(STEP_BYTES, &lap).repeat(2)
}

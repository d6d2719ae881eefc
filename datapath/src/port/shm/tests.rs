use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fastrand::Rng;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};

use super::mapping::{FIRST_CURSOR, Ring, record_bytes};
use super::*;
use crate::port::MAX_FRAME_BYTES;

const RING_BYTES: u32 = Depth::Shallow as u32;
const SEGMENT_BYTES: usize = Depth::Shallow.mapping_bytes();

fn send(port: &mut ShmPort, frame: &[u8]) -> bool {
    let sent = port.reserve(frame.len()).map(|room| room.head.copy_from_slice(frame)).is_some();
    port.commit();
    sent
}

fn random_frame(rng: &mut Rng) -> Vec<u8> {
    let sizes = [rng.usize(..200), rng.usize(..=MAX_FRAME_BYTES), MAX_FRAME_BYTES];
    let mut frame = vec![0; sizes[rng.usize(..3)]];
    rng.fill(&mut frame);
    frame
}

fn readable(port: &ShmPort, within: Duration) -> bool {
    let Some(descriptor) = port.descriptor() else { return false };
    let mut descriptors = [PollFd::from_borrowed_fd(descriptor, PollFlags::IN)];
    poll(&mut descriptors, Some(&Timespec::try_from(within).unwrap())).unwrap() == 1
}

/// A port, with the other end's raw view of the rings into it and out of it.
fn exposed(depth: Depth) -> (ShmPort, Ring, Ring) {
    let (port, [memory, ..]) = ShmPort::create(depth).unwrap();
    let mapping = Mapping::adopt(&memory, depth).unwrap();
    (port, mapping.ring_from(Side::Adopter), mapping.ring_from(Side::Creator))
}

#[test]
fn the_ring_behaves_as_a_bounded_queue_across_the_cursor_wrap() {
    for seed in 0..4 {
        let mut rng = Rng::with_seed(seed);
        let (mut sender, mut receiver) = ShmPort::pair().unwrap();
        let (mut committed, mut flushed, mut held) = (Vec::new(), VecDeque::new(), Vec::<Vec<u8>>::new());
        let (mut used_bytes, mut refusals) = (0, 0);
        for step in 0..20_000 {
            // The receiver keeps up and lags by turns, so the ring is often empty and often full.
            let limit = if step / 4000 % 2 == 0 { 40 } else { 3 };
            match rng.u8(..10) {
                0..6 => {
                    let frame = random_frame(&mut rng);
                    let bytes = record_bytes(frame.len() as u32);
                    let fits = used_bytes + bytes <= RING_BYTES;
                    assert_eq!(send(&mut sender, &frame), fits, "seed {seed}");
                    refusals += u32::from(!fits);
                    used_bytes += if fits { bytes } else { 0 };
                    committed.extend(fits.then_some(frame));
                }
                6 => sender
                    .reserve(rng.usize(..=MAX_FRAME_BYTES))
                    .into_iter()
                    .for_each(|room| room.head.fill(0xee)),
                7 => {
                    sender.flush();
                    flushed.extend(committed.drain(..));
                }
                _ if held.is_empty() => {
                    held.extend(flushed.drain(..limit.min(flushed.len())));
                    assert_eq!(receiver.receive(limit), held.len(), "seed {seed}");
                }
                _ => {
                    for (index, frame) in held.drain(..).enumerate() {
                        assert!(receiver.frame(index).head == frame, "seed {seed}, step {step}");
                        used_bytes -= record_bytes(frame.len() as u32);
                    }
                    receiver.release();
                }
            }
        }
        assert!(refusals > 0 && !sender.is_broken() && !receiver.is_broken(), "seed {seed}");
    }
}

#[test]
fn a_sleeping_thread_gets_every_frame_in_order() {
    const FRAMES: u32 = 20_000;
    let (mut sender, descriptors) = ShmPort::create(Depth::Deep).unwrap();
    let mut receiver = ShmPort::adopt(descriptors, Depth::Deep).unwrap();
    // Every so often the sender waits for an answer, so that a lost wake-up stops both.
    let is_last_of_burst = |number: u32| number % 100 == 99;
    let wait = |port: &mut ShmPort| loop {
        match port.receive(32) {
            0 => assert!(port.watch(true) || readable(port, Duration::from_secs(60)), "a wake-up was lost"),
            frames => return frames,
        }
        port.watch(false);
    };
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut rng = Rng::with_seed(1);
            for number in 0..FRAMES {
                assert!(send(&mut sender, &random_frame(&mut rng)));
                sender.flush();
                if is_last_of_burst(number) {
                    assert_eq!((wait(&mut sender), sender.frame(0).head), (1, &number.to_le_bytes()[..]));
                    sender.release();
                }
            }
        });
        let (mut rng, mut received) = (Rng::with_seed(1), 0);
        while received < FRAMES {
            for index in 0..wait(&mut receiver) {
                assert!(receiver.frame(index).head == random_frame(&mut rng), "frame {received}");
                received += 1;
            }
            receiver.release();
            if is_last_of_burst(received - 1) {
                assert!(send(&mut receiver, &(received - 1).to_le_bytes()));
                receiver.flush();
            }
        }
    });
}

#[test]
fn the_descriptor_is_readable_only_for_frames_while_watched() {
    let (mut sender, mut receiver) = ShmPort::pair().unwrap();
    let mut send_one = || assert!(send(&mut sender, b"frame") && !sender.flush());
    send_one();
    assert!(!readable(&receiver, Duration::ZERO));
    assert!(receiver.watch(true), "a frame came before");
    for round in 0..3 {
        assert_eq!(readable(&receiver, Duration::ZERO), round != 0);
        assert_eq!([receiver.receive(8), receiver.receive(8)], [1, 0]);
        assert!(!readable(&receiver, Duration::ZERO));
        send_one();
    }
    receiver.watch(false);
    assert_eq!(receiver.receive(8), 1);
    receiver.watch(true);
    receiver.watch(false);
    send_one();
    assert!(!readable(&receiver, Duration::ZERO));
}

#[test]
fn each_kind_of_nonsense_breaks_the_port_for_good() {
    let (shallow, deep) = (Depth::Shallow, Depth::Deep);
    for (depth, length, produced_bytes) in [
        (shallow, 60, RING_BYTES + 64),
        (shallow, 60, u32::MAX),
        (shallow, 60, 64),
        (shallow, u32::MAX, 64),
        (shallow, 2 * MAX_SPAN_BYTES, RING_BYTES),
        (deep, 4225, 8192),
    ] {
        let (mut port, inward, _) = exposed(depth);
        inward.length(FIRST_CURSOR).store(length, Relaxed);
        inward.control().produced.0.store(FIRST_CURSOR.wrapping_add(produced_bytes), Relaxed);
        assert_eq!((port.receive(8), port.is_broken(), port.drops().invalid_descriptor), (0, true, 1));

        inward.length(FIRST_CURSOR).store(1, Relaxed);
        inward.control().produced.0.store(FIRST_CURSOR + 64, Relaxed);
        port.silence();
        assert!(!port.watch(true));
        assert!(port.receive(8) == 0 && port.reserve(1).is_none() && !readable(&port, Duration::ZERO));
    }
    for consumed in [FIRST_CURSOR + 64, FIRST_CURSOR - RING_BYTES] {
        let (mut port, _, outward) = exposed(shallow);
        outward.control().consumed.0.store(consumed, Relaxed);
        assert_eq!((0..10_000).take_while(|_| send(&mut port, &[0; 54])).count(), RING_BYTES as usize / 64);
        assert!(port.is_broken());
    }
}

#[test]
fn random_scribbling_yields_only_frames_of_legal_size() {
    let mut frames = 0;
    for seed in 0..50 {
        let mut rng = Rng::with_seed(seed);
        let (mut port, inward, outward) = exposed(Depth::Deep);
        // Mostly plausible values, since a wild one ends the run at once.
        for cursor in (0..inward.bytes()).step_by(64) {
            inward.length(cursor).store(rng.u32(..MAX_FRAME_BYTES as u32 + 10), Relaxed);
        }
        for _ in 0..100 {
            inward.control().produced.0.fetch_add(rng.u32(..inward.bytes() / 4), Relaxed);
            outward.control().consumed.0.store(rng.u32(..), Relaxed);
            inward.control().watched.0.store(rng.u32(..3), Relaxed);
            port.watch(rng.bool());
            for index in 0..port.receive(rng.usize(..16)) {
                inward.length(rng.u32(..)).store(rng.u32(..), Relaxed);
                assert!(port.frame(index).to_vec().len() <= MAX_FRAME_BYTES, "seed {seed}");
                frames += 1;
            }
            port.release();
            send(&mut port, &random_frame(&mut rng));
            port.flush();
        }
        assert!(port.is_broken(), "seed {seed}");
    }
    assert!(frames > 500, "only {frames} frames were read");
}

#[test]
fn memory_cannot_shrink_and_memory_that_could_is_refused() {
    let (_port, [memory, doorbell]) = ShmPort::create(Depth::Shallow).unwrap();
    assert!(ftruncate(&memory, 0).is_err());

    let unsealed = memfd_create("unsealed", MemfdFlags::CLOEXEC).unwrap();
    let mut copy = vec![0; SEGMENT_BYTES];
    rustix::io::pread(&memory, &mut copy[..], 0).unwrap();
    assert_eq!(rustix::io::write(&unsealed, &copy), Ok(SEGMENT_BYTES));
    let error = ShmPort::adopt([NotInherited::new(unsealed), doorbell], Depth::Shallow).err().unwrap();
    assert_eq!(error.kind(), io::ErrorKind::InvalidData);
}

#[test]
fn a_doorbell_that_is_never_answered_or_is_closed_blocks_and_wakes_nobody() {
    let (mut port, [memory, doorbell]) = ShmPort::create(Depth::Shallow).unwrap();
    rustix::fs::fcntl_setfl(&doorbell, rustix::fs::OFlags::empty()).unwrap();
    let outward = Mapping::adopt(&memory, Depth::Shallow).unwrap().ring_from(Side::Creator);
    // Far more rings than the socket holds.
    for _ in 0..4000 {
        outward.control().watched.0.store(1, Relaxed);
        assert!(send(&mut port, b"frame") && !port.flush());
    }
    port.watch(true);
    rustix::io::write(&doorbell, b"unasked").unwrap();
    port.silence();
    assert!(!readable(&port, Duration::ZERO));
    drop(doorbell);
    port.silence();
    assert!(!readable(&port, Duration::ZERO));
}

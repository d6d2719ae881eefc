//! The work-request ring and the shared-memory link. Each is filled past its size, so a slot is reused.

use std::os::fd::{self, AsRawFd};
use std::thread::{spawn, yield_now};

use super::Memory;
use crate::port::Port;
use crate::port::shm::ShmPort;
use crate::queue::ring::ring;

/// Being overwritten counts as a write.
#[derive(Default)]
struct Entry(Memory);

impl Entry {
    fn new(value: u32) -> Self {
        let entry = Self::default();
        entry.0.write(value);
        entry
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.0.write(0);
    }
}

pub fn work_requests_arrive_whole_and_in_order() {
    let (mut producer, mut consumer) = ring::<Entry>(2, 0);
    let poster = spawn(move || {
        for value in 1..=3 {
            while producer.stage(Entry::new(value)).is_none() {
                yield_now();
            }
            producer.publish();
        }
        producer
    });
    for value in 1..=3 {
        while !consumer.reaches(consumer.tail()) {
            yield_now();
        }
        assert_eq!(consumer.get(consumer.tail()).unwrap().0.0.read(), value);
        consumer.release();
    }
    poster.join().unwrap();
}

pub fn send(port: &mut ShmPort, byte: u8) {
    loop {
        match port.reserve(1) {
            Some(frame) => break frame.0[0] = byte,
            None => yield_now(),
        }
    }
    port.commit();
    port.flush();
}

/// Sends frames that hold 1 to `count`, and receives them, calling `idle` whenever there are none.
fn carry(count: u8, idle: impl Fn(&mut ShmPort)) {
    let (mut near, mut far) = ShmPort::pair().unwrap();
    let sender = spawn(move || (1..=count).for_each(|byte| send(&mut far, byte)));
    let mut bytes = Vec::<u8>::new();
    while bytes.len() < count.into() {
        match near.receive(usize::MAX) {
            0 => idle(&mut near),
            frames => (0..frames).for_each(|index| bytes.extend(near.frame(index).0)),
        }
        near.release();
        assert!(!near.is_broken(), "an honest peer was taken for a broken one");
    }
    assert_eq!(bytes, Vec::from_iter(1..=count), "a frame was torn");
    sender.join().unwrap();
}

pub fn frames_arrive_whole_and_in_order() {
    carry(3, |_| yield_now());
}

pub fn a_receiver_never_sleeps_through_a_frame() {
    carry(2, |port| {
        if !port.watch(true) {
            fd::wait(&[port.descriptor().unwrap().as_raw_fd()]);
        }
        port.watch(false);
    });
}

//! The shared-memory link under loom. Its ring is filled past its size, so a record is reused.

use std::os::fd::AsRawFd;

use super::ShmPort;
use crate::model::{descriptor, models, thread};
use crate::port::Port;
use crate::primitives::yield_now;

models! {
    frames_arrive_whole_and_in_order, Some(3), [
        "port/shm/ring.rs": "produced.0.store(",
        "port/shm/ring.rs": "produced.0.load(Acquire",
        "port/shm/ring.rs": "consumed.0.store(",
        "port/shm/ring.rs": "consumed.0.load(Acquire",
    ];
    a_receiver_never_sleeps_through_a_frame, Some(3), [
        "port/shm/doorbell.rs": "fn ring_if_watched ... fence(",
        "port/shm/doorbell.rs": "fn arm ... fence(",
    ];
}

pub fn send(port: &mut ShmPort, byte: u8) {
    loop {
        match port.reserve(1) {
            Some(frame) => break frame.head[0] = byte,
            None => yield_now(),
        }
    }
    port.commit();
    port.flush();
}

/// Sends frames that hold 1 to `count`, and receives them, calling `idle` whenever there are none.
fn carry(count: u8, idle: impl Fn(&mut ShmPort)) {
    let (mut near, mut far) = ShmPort::pair().unwrap();
    let sender = thread::start(move || (1..=count).for_each(|byte| send(&mut far, byte)));
    let mut bytes = Vec::<u8>::new();
    while bytes.len() < count.into() {
        match near.receive(usize::MAX) {
            0 => idle(&mut near),
            frames => (0..frames).for_each(|index| bytes.extend(near.frame(index).head)),
        }
        near.release();
        assert!(!near.is_broken(), "an honest peer was taken for a broken one");
    }
    assert_eq!(bytes, Vec::from_iter(1..=count), "a frame was torn");
    sender.join().unwrap();
}

fn frames_arrive_whole_and_in_order() {
    carry(3, |_| yield_now());
}

fn a_receiver_never_sleeps_through_a_frame() {
    carry(2, |port| {
        if !port.watch(true) {
            descriptor::wait(&[port.descriptor().unwrap().as_raw_fd()]);
        }
        port.watch(false);
    });
}

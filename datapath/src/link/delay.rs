//! Packets that have arrived, and are kept from the transport until their time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::origin::OwnedOrigin;
use super::seam::{Run, Sink};
use crate::port::{Frame, MAX_FRAME_BYTES};
use crate::time::Instant;
use crate::wire::Qpn;

/// The most packets that one worker keeps.
pub(super) const CAPACITY: usize = 4096;

struct Delayed {
    origin: OwnedOrigin,
    to: Qpn,
    looped: bool,
    bytes: usize,
}

/// All of its memory is allocated at the start.
pub(super) struct DelayQueue {
    /// When each is due, its number in order of arrival, and its slot.
    order: BinaryHeap<Reverse<(Instant, u64, usize)>>,
    arrivals: u64,
    slots: Box<[Option<Delayed>]>,
    buffers: Box<[u8]>,
    /// The last to be freed is used first, so a short queue touches few pages.
    vacant: Vec<usize>,
}

impl DelayQueue {
    pub fn new(capacity: usize) -> Self {
        Self {
            order: BinaryHeap::with_capacity(capacity),
            arrivals: 0,
            slots: (0..capacity).map(|_| None).collect(),
            buffers: vec![0; capacity * MAX_FRAME_BYTES].into(),
            vacant: (0..capacity).rev().collect(),
        }
    }

    /// Copies one packet of a run, and returns whether there was room.
    pub fn hold(&mut self, run: &Run<'_>, packet: Frame<'_>, due: Instant) -> bool {
        let Some(slot) = self.vacant.pop_if(|_| packet.len() <= MAX_FRAME_BYTES) else { return false };
        let (origin, bytes) = (OwnedOrigin::new(run.origin), packet.len());
        packet.copy_to(&mut self.buffers[slot * MAX_FRAME_BYTES..][..bytes]);
        self.slots[slot] = Some(Delayed { origin, to: run.to, looped: run.looped, bytes });
        self.arrivals += 1;
        self.order.push(Reverse((due, self.arrivals, slot)));
        true
    }

    pub fn next_due(&self) -> Instant {
        self.order.peek().map_or(Instant::NEVER, |&Reverse((due, ..))| due)
    }

    /// Gives `sink` as many of those that are due as it has room for, and returns how many.
    pub fn release(&mut self, now: Instant, sink: &mut dyn Sink) -> usize {
        let (room, mut released) = (sink.room(), 0);
        while released < room
            && self.next_due() <= now
            && let Some(Reverse((.., slot))) = self.order.pop()
            && let Some(Delayed { origin, to, looped, bytes }) = self.slots[slot].take()
        {
            let packet = Frame::from(&self.buffers[slot * MAX_FRAME_BYTES..][..bytes]);
            sink.take(&Run { looped, ..Run::one(origin.get(), to, &packet) });
            self.vacant.push(slot);
            released += 1;
        }
        released
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::{Origin, Sender};

    impl Sink for Vec<u8> {
        fn take(&mut self, run: &Run<'_>) {
            self.extend(run.packets[0].head);
        }

        fn room(&self) -> usize {
            2
        }
    }

    #[test]
    fn packets_leave_by_their_time_and_then_by_arrival_and_a_full_queue_refuses() {
        let (mut queue, mut taken) = (DelayQueue::new(4), Vec::<u8>::new());
        let hold = |queue: &mut DelayQueue, (name, due): (u8, u64)| {
            let (bytes, origin) = ([name], Origin::Process(Sender { block: 1, flow: 0, span: None }, None));
            let packet = Frame::from(&bytes[..]);
            queue.hold(&Run::one(origin, Qpn::new(2), &packet), packet, Instant(due))
        };
        let held = [(b'd', 9), (b'a', 5), (b'b', 5), (b'c', 5), (b'x', 1)].map(|it| hold(&mut queue, it));
        assert_eq!((held, queue.next_due()), ([true, true, true, true, false], Instant(5)));
        assert_eq!([4, 5, 5, 8].map(|now| queue.release(Instant(now), &mut taken)), [0, 2, 1, 0]);
        assert!(hold(&mut queue, (b'e', 9)));
        assert_eq!((queue.release(Instant(9), &mut taken), queue.next_due()), (2, Instant::NEVER));
        assert_eq!(taken, b"abcde");
    }
}

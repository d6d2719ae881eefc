//! The ring of work requests under loom. It is filled past its size, so a slot is reused.

use super::ring::ring;
use crate::model::{Memory, models, thread};
use crate::primitives::yield_now;

models! {
    work_requests_arrive_whole_and_in_order, Some(4), [
        "queue/ring.rs": "head.store(",
        "queue/ring.rs": "head.load(",
        "queue/ring.rs": "tail.store(",
        "queue/ring.rs": "tail.load(",
    ];
}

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

fn work_requests_arrive_whole_and_in_order() {
    let (mut producer, mut consumer) = ring::<Entry>(2, 0);
    let poster = thread::start(move || {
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

//! The completion queue against its writers.

use std::os::fd::{self, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::thread::{JoinHandle, spawn};

use crate::queue::completion_queue::{CompletionQueue, CompletionWriter};
use crate::queue::{Completion, Status};
use crate::sync::Mutex;

/// A queue, and the channel that it announces on.
fn queue() -> (Arc<CompletionQueue>, Arc<OwnedFd>) {
    let channel = Arc::new(OwnedFd::event(0));
    let announce = Arc::clone(&channel);
    (Arc::new(CompletionQueue::new(2, Arc::new(move |_| announce.write()))), channel)
}

fn complete(writer: &mut CompletionWriter, id: u32) {
    writer.push(Completion { id, queue_pair: 0, status: Status::Success }, false).unwrap();
}

fn spawn_worker(mut writer: CompletionWriter, id: u32) -> JoinHandle<()> {
    spawn(move || complete(&mut writer, id))
}

/// The loop of every program that sleeps on a channel: arm, poll, sleep.
pub fn an_entry_is_polled_or_announced() {
    let (queue, channel) = queue();
    let mut writer = queue.writer();
    let worker = spawn(move || (0..2).for_each(|id| complete(&mut writer, id)));
    let mut ids = Vec::new();
    loop {
        queue.arm(false);
        queue.drain(2, |completion| ids.push(completion.id));
        if ids.len() == 2 {
            break;
        }
        fd::wait(&[channel.as_raw_fd()]);
        channel.read();
    }
    assert_eq!(ids, [0, 1]);
    worker.join().unwrap();
}

pub fn two_workers_announce_once() {
    let (queue, channel) = queue();
    let [first, second] = [queue.writer(), queue.writer()];
    let workers = [spawn_worker(first, 0), spawn_worker(second, 1)];
    queue.arm(false);
    let polled = queue.drain(2, drop);
    workers.into_iter().for_each(|worker| worker.join().unwrap());
    let announced = channel.read();
    assert!(announced <= 1, "one arming was announced twice");
    assert!(announced == 1 || polled == 2, "an entry was neither polled nor announced");
}

pub fn resizing_keeps_every_entry_in_order() {
    let (queue, _) = queue();
    let worker = Arc::new(Mutex::new(queue.writer()));
    let stepping = Arc::clone(&worker);
    let steps = spawn(move || (0..2).for_each(|id| complete(&mut stepping.lock(), id)));
    queue.resize(4, || drop(worker.lock())).unwrap();
    steps.join().unwrap();
    let mut ids = Vec::new();
    queue.drain(4, |completion| ids.push(completion.id));
    assert_eq!(ids, [0, 1], "an entry stayed in the old segment");
}

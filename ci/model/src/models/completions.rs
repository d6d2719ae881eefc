//! The completion queue against its writers.

use std::os::fd::{self, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::thread::{JoinHandle, spawn, yield_now};

use super::Memory;
use crate::queue::completion::{Completion, Status};
use crate::queue::completion_queue::{CompletionQueue, CompletionWriter, Sharing};
use crate::queue::notice::Notice;
use crate::queue::polled::Polled;
use crate::sync::Mutex;

const ONE_WORKER: Sharing = Sharing { has_several_writers: false, has_channel: false, has_timestamps: false };
const TWO_WORKERS: Sharing = Sharing { has_several_writers: true, ..ONE_WORKER };

/// A queue of two entries, and the channel that it announces on.
fn queue(sharing: Sharing) -> (Arc<CompletionQueue>, Arc<OwnedFd>) {
    let channel = Arc::new(OwnedFd::event(0));
    let announce = Arc::clone(&channel);
    (Arc::new(CompletionQueue::new(2, sharing, Arc::new(move |_| announce.write()))), channel)
}

fn completion(id: u32) -> Completion {
    Completion { id, queue_pair: id, status: Status::Success, frees: (0, 0) }
}

fn complete(writer: &mut CompletionWriter, id: u32) {
    writer.push(false, || completion(id)).unwrap();
}

fn poll(queue: &CompletionQueue, ids: &mut Vec<u32>) -> usize {
    if queue.is_empty() { 0 } else { queue.drain(4, |completion| ids.push(completion.id)) }
}

fn spawn_worker(mut writer: CompletionWriter, id: u32) -> JoinHandle<()> {
    spawn(move || complete(&mut writer, id))
}

/// The third entry takes the first one's slot, or overruns the queue.
pub fn entries_arrive_in_order_until_one_overruns() {
    let (queue, _) = queue(ONE_WORKER);
    let mut writer = queue.writer();
    let worker =
        spawn(move || (0..3).take_while(|&id| writer.push(false, || completion(id)).is_ok()).count());
    let mut ids = Vec::new();
    while ids.len() < 3 {
        let has_overrun = queue.has_overrun();
        match poll(&queue, &mut ids) {
            0 if has_overrun => break,
            0 => yield_now(),
            _ => {}
        }
    }
    assert_eq!(ids, Vec::from_iter(0..worker.join().unwrap() as u32), "an entry was missed");
}

/// A worker, a poller and a poster, of which the first and last use the same send slot.
pub fn a_send_slot_is_reused_only_after_its_completion_is_polled() {
    let ((queue, _), polled, slot) = (queue(ONE_WORKER), Arc::<Polled>::default(), Arc::<Memory>::default());
    let (mut writer, wqe) = (queue.send_writer(&polled), Arc::clone(&slot));
    let worker = spawn(move || writer.push_send(1, || completion(wqe.read())).unwrap());
    let poster = spawn(move || (polled.get() == 1).then(|| slot.write(1)));
    while poll(&queue, &mut Vec::new()) == 0 {
        yield_now();
    }
    poster.join().unwrap();
    worker.join().unwrap();
}

/// A queue as deep as its send queue, which another thread refills and sends from.
pub fn a_freed_send_slot_has_room_for_its_completion() {
    let ((queue, _), polled) = (queue(ONE_WORKER), Arc::<Polled>::default());
    let mut writer = queue.send_writer(&polled);
    (0..2).for_each(|id| writer.push_send(id + 1, || completion(id)).unwrap());
    let poster = spawn(move || (polled.get() == 1).then(|| writer.push_send(3, || completion(2)).unwrap()));
    queue.drain(1, drop);
    poster.join().unwrap();
}

pub fn a_purge_hides_no_other_entry_from_a_poll() {
    let (queue, _) = queue(ONE_WORKER);
    (0..2).for_each(|id| complete(&mut queue.writer(), id));
    let (polled, mut ids) = (Arc::clone(&queue), Vec::new());
    let poller = spawn(move || (poll(&polled, &mut ids), ids).1);
    queue.purge(0);
    assert_eq!(poller.join().unwrap().last(), Some(&1), "an entry was hidden");
}

/// The loop of every program that sleeps on a channel: arm, poll, sleep.
pub fn an_entry_is_polled_or_announced() {
    let (queue, channel) = queue(Sharing { has_channel: true, ..ONE_WORKER });
    let mut writer = queue.writer();
    let worker = spawn(move || (0..2).for_each(|id| complete(&mut writer, id)));
    let mut ids = Vec::new();
    loop {
        queue.arm(false);
        poll(&queue, &mut ids);
        if ids.len() == 2 {
            break;
        }
        fd::wait(&[channel.as_raw_fd()]);
        channel.read();
    }
    assert_eq!(ids, [0, 1]);
    worker.join().unwrap();
}

/// The same loop under moderation. Here the period ends as soon as it has begun.
pub fn a_held_notice_is_released() {
    let (channel, timer) = (Arc::new(OwnedFd::event(0)), Arc::new(OwnedFd::event(0)));
    let (announce, start) = (Arc::clone(&channel), Arc::clone(&timer));
    let observer =
        move |notice| if matches!(notice, Notice::Held) { start.write() } else { announce.write() };
    let queue =
        Arc::new(CompletionQueue::new(2, Sharing { has_channel: true, ..ONE_WORKER }, Arc::new(observer)));
    queue.moderate(2);
    let mut writer = queue.writer();
    let worker = spawn(move || (0..2).for_each(|id| complete(&mut writer, id)));
    let mut ids = Vec::new();
    loop {
        queue.arm(false);
        poll(&queue, &mut ids);
        if ids.len() == 2 {
            break;
        }
        while channel.read() == 0 {
            fd::wait(&[channel.as_raw_fd(), timer.as_raw_fd()]);
            if timer.read() != 0 {
                queue.release();
            }
        }
    }
    worker.join().unwrap();
}

pub fn two_workers_announce_once() {
    let (queue, channel) = queue(Sharing { has_channel: true, ..TWO_WORKERS });
    let [first, second] = [queue.writer(), queue.writer()];
    let workers = [spawn_worker(first, 0), spawn_worker(second, 1)];
    queue.arm(false);
    let polled = poll(&queue, &mut Vec::new());
    workers.into_iter().for_each(|worker| worker.join().unwrap());
    let announced = channel.read();
    assert!(announced <= 1, "one arming was announced twice");
    assert!(announced == 1 || polled == 2, "an entry was neither polled nor announced");
}

/// The worker that does the resize is the one that writes, or with `TWO_WORKERS` another.
fn resize_under_traffic(sharing: Sharing) {
    let (queue, _) = queue(sharing);
    let worker = Arc::new(Mutex::new(queue.writer()));
    let stepping = Arc::clone(&worker);
    let steps = spawn(move || (0..2).for_each(|id| complete(&mut stepping.lock(), id)));
    let resized = queue.resize(4, |swap| {
        let _between_steps = (!sharing.has_several_writers).then(|| worker.lock());
        swap()
    });
    steps.join().unwrap();
    let mut ids = Vec::new();
    poll(&queue, &mut ids);
    assert_eq!((resized, ids), (Ok(()), vec![0, 1]), "an entry stayed in the old ring");
}

pub fn resizing_keeps_every_entry_in_order() {
    resize_under_traffic(ONE_WORKER);
}

pub fn resizing_keeps_another_workers_entries() {
    resize_under_traffic(TWO_WORKERS);
}

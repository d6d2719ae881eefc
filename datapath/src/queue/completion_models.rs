//! The completion queue against its writers, under loom.

use std::sync::Arc;

use super::{Completion, CompletionKind, CompletionQueue, CompletionWriter, Notice, Polled, Sharing};
use crate::model::descriptor::{self, Event};
use crate::model::{Memory, models, thread};
use crate::primitives::{JoinHandle, Mutex, yield_now};
use crate::wire::Qpn;

models! {
    entries_arrive_in_order_until_one_overruns, Some(3), [
        "queue/completion_queue.rs": "head.store(",
        "queue/completion_queue.rs": "head.load(Acquire",
        "queue/completion_queue.rs": "reading.tail.store(",
        "queue/completion_queue.rs": "fn find_room ... tail.load(",
        "queue/completion_queue.rs": "overrun.load(Acquire",
        "queue/completion_queue.rs": "overrun.swap(",
    ];
    a_send_slot_is_reused_only_after_its_completion_is_polled, Some(3), [
        "queue/polled.rs": "self.0.load(",
        "queue/polled.rs": "self.0.store(",
    ];
    a_freed_send_slot_has_room_for_its_completion, None, [
        "queue/polled.rs": "self.0.store(",
    ];
    a_purge_hides_no_other_entry_from_a_poll, None, [
        "queue/completion_queue.rs": "fn is_empty ... tail.load(",
    ];
    an_entry_is_polled_or_announced, Some(4), [
        "queue/completion_queue.rs": "fn arm ... fence(",
        "queue/completion_queue.rs": "fn announce ... fence(",
    ];
    a_held_notice_is_released, Some(3), [
        "queue/completion_queue.rs": "fn announce ... fence(",
    ];
    two_workers_announce_once, Some(2), [
        "queue/completion_queue.rs": "fn announce ... fence(",
        "model/sync.rs": "is_held.swap(",
    ];
    resizing_keeps_every_entry_in_order, None, [
        "model/sync.rs": "is_held.swap(",
    ];
    resizing_keeps_another_workers_entries, Some(3), [
        "model/sync.rs": "is_held.swap(",
    ];
}

const ONE_WORKER: Sharing = Sharing { has_several_writers: false, has_channel: false, has_timestamps: false };
const TWO_WORKERS: Sharing = Sharing { has_several_writers: true, ..ONE_WORKER };
const WITH_CHANNEL: Sharing = Sharing { has_channel: true, ..ONE_WORKER };

/// A queue of two entries, and the channel that it announces on.
fn queue(sharing: Sharing) -> (Arc<CompletionQueue>, Event) {
    let channel = Event::new();
    (Arc::new(CompletionQueue::new(2, sharing, Arc::new(move |_| channel.write()))), channel)
}

/// Each is of a queue pair of its own, which has its ID for a number.
fn completion(id: u32) -> Completion {
    Completion::success(id.into(), CompletionKind::Send, Qpn::new(id), 0)
}

fn complete(writer: &mut CompletionWriter, id: u32) {
    writer.push(false, || completion(id)).unwrap();
}

fn poll(queue: &CompletionQueue, ids: &mut Vec<u32>) -> usize {
    if queue.is_empty() { 0 } else { queue.drain(4, |completion| ids.push(completion.id as u32)) }
}

fn spawn_worker(mut writer: CompletionWriter, id: u32) -> JoinHandle<()> {
    thread::start(move || complete(&mut writer, id))
}

/// The third entry takes the first one's slot, or overruns the queue.
fn entries_arrive_in_order_until_one_overruns() {
    let (queue, _) = queue(ONE_WORKER);
    let mut writer = queue.writer();
    let worker =
        thread::start(move || (0..3).take_while(|&id| writer.push(false, || completion(id)).is_ok()).count());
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
fn a_send_slot_is_reused_only_after_its_completion_is_polled() {
    let ((queue, _), polled, slot) = (queue(ONE_WORKER), Arc::<Polled>::default(), Arc::<Memory>::default());
    let (mut writer, wqe) = (queue.send_writer(&polled), Arc::clone(&slot));
    let worker = thread::start(move || writer.push_send(1, || completion(wqe.read())).unwrap());
    let poster = thread::start(move || (polled.get() == 1).then(|| slot.write(1)));
    while poll(&queue, &mut Vec::new()) == 0 {
        yield_now();
    }
    poster.join().unwrap();
    worker.join().unwrap();
}

/// A queue as deep as its send queue, which another thread refills and sends from.
fn a_freed_send_slot_has_room_for_its_completion() {
    let ((queue, _), polled) = (queue(ONE_WORKER), Arc::<Polled>::default());
    let mut writer = queue.send_writer(&polled);
    (0..2).for_each(|id| writer.push_send(id + 1, || completion(id)).unwrap());
    let poster =
        thread::start(move || (polled.get() == 1).then(|| writer.push_send(3, || completion(2)).unwrap()));
    queue.drain(1, drop);
    poster.join().unwrap();
}

fn a_purge_hides_no_other_entry_from_a_poll() {
    let (queue, _) = queue(ONE_WORKER);
    (0..2).for_each(|id| complete(&mut queue.writer(), id));
    let (polled, mut ids) = (Arc::clone(&queue), Vec::new());
    let poller = thread::start(move || (poll(&polled, &mut ids), ids).1);
    queue.purge(Qpn::new(0));
    assert_eq!(poller.join().unwrap().last(), Some(&1), "an entry was hidden");
}

/// The loop of every program that sleeps on a channel: arm, poll, sleep. A worker adds two entries meanwhile.
fn arm_poll_and_sleep(queue: &Arc<CompletionQueue>, sleep: impl Fn()) {
    let (mut writer, mut ids) = (queue.writer(), Vec::new());
    let worker = thread::start(move || (0..2).for_each(|id| complete(&mut writer, id)));
    loop {
        queue.arm(false);
        poll(queue, &mut ids);
        if ids.len() == 2 {
            break;
        }
        sleep();
    }
    assert_eq!(ids, [0, 1]);
    worker.join().unwrap();
}

fn an_entry_is_polled_or_announced() {
    let (queue, channel) = queue(WITH_CHANNEL);
    arm_poll_and_sleep(&queue, || {
        descriptor::wait(&[channel.0]);
        channel.read();
    });
}

/// The same under moderation. Here the period ends as soon as it has begun.
fn a_held_notice_is_released() {
    let (channel, timer) = (Event::new(), Event::new());
    let observer = move |notice| if matches!(notice, Notice::Held) { timer.write() } else { channel.write() };
    let queue = Arc::new(CompletionQueue::new(2, WITH_CHANNEL, Arc::new(observer)));
    queue.moderate(2);
    arm_poll_and_sleep(&queue, || {
        while channel.read() == 0 {
            descriptor::wait(&[channel.0, timer.0]);
            if timer.read() != 0 {
                queue.release();
            }
        }
    });
}

fn two_workers_announce_once() {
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
    let steps = thread::start(move || (0..2).for_each(|id| complete(&mut stepping.lock(), id)));
    let resized = queue.resize(4, |swap| {
        let _between_steps = (!sharing.has_several_writers).then(|| worker.lock());
        swap()
    });
    steps.join().unwrap();
    let mut ids = Vec::new();
    poll(&queue, &mut ids);
    assert_eq!((resized, ids), (Ok(()), vec![0, 1]), "an entry stayed in the old ring");
}

fn resizing_keeps_every_entry_in_order() {
    resize_under_traffic(ONE_WORKER);
}

fn resizing_keeps_another_workers_entries() {
    resize_under_traffic(TWO_WORKERS);
}

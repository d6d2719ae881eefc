//! What must hold, and the lines that it rests on.

mod completions;
mod hand_over;
mod rings;

use std::os::fd::{self, AsRawFd, OwnedFd};

pub struct Model {
    pub name: &'static str,
    pub run: fn(),
    /// `None` searches every interleaving.
    pub preemptions: Option<usize>,
    /// Files, and text from a line of each. `a ... b` is the first line with `b` after one with `a`.
    pub depends_on: &'static [(&'static str, &'static str)],
}

macro_rules! models {
    ($($module:ident::$name:ident, $preemptions:expr, [$($file:literal: $text:literal),* $(,)?];)*) => {
        pub const MODELS: &[Model] = &[$(Model {
            name: stringify!($name),
            run: $module::$name,
            preemptions: $preemptions,
            depends_on: &[$(($file, $text)),*],
        }),*];
    };
}

models! {
    rings::work_requests_arrive_whole_and_in_order, Some(4), [
        "queue/ring.rs": "head.store(",
        "queue/ring.rs": "head.load(",
        "queue/ring.rs": "tail.store(",
        "queue/ring.rs": "tail.load(",
    ];
    rings::frames_arrive_whole_and_in_order, Some(3), [
        "port/shm/ring.rs": "produced.0.store(",
        "port/shm/ring.rs": "produced.0.load(Acquire",
        "port/shm/ring.rs": "consumed.0.store(",
        "port/shm/ring.rs": "consumed.0.load(Acquire",
    ];
    rings::a_receiver_never_sleeps_through_a_frame, Some(3), [
        "port/shm/doorbell.rs": "fn ring_if_watched ... fence(",
        "port/shm/doorbell.rs": "fn arm ... fence(",
    ];
    completions::entries_arrive_in_order_until_one_overruns, Some(3), [
        "queue/completion_queue.rs": "head.store(",
        "queue/completion_queue.rs": "head.load(Acquire",
        "queue/completion_queue.rs": "reading.tail.store(",
        "queue/completion_queue.rs": "fn find_room ... tail.load(",
        "queue/completion_queue.rs": "overrun.load(Acquire",
        "queue/completion_queue.rs": "overrun.swap(",
    ];
    completions::a_send_slot_is_reused_only_after_its_completion_is_polled, Some(3), [
        "queue/polled.rs": "self.0.load(",
        "queue/polled.rs": "self.0.store(",
    ];
    completions::a_freed_send_slot_has_room_for_its_completion, None, [
        "queue/polled.rs": "self.0.store(",
    ];
    completions::a_purge_hides_no_other_entry_from_a_poll, None, [
        "queue/completion_queue.rs": "fn is_empty ... tail.load(",
    ];
    completions::an_entry_is_polled_or_announced, Some(4), [
        "queue/completion_queue.rs": "fn arm ... fence(",
        "queue/completion_queue.rs": "fn announce ... fence(",
    ];
    completions::a_held_notice_is_released, Some(3), [
        "queue/completion_queue.rs": "fn announce ... fence(",
    ];
    completions::two_workers_announce_once, Some(2), [
        "queue/completion_queue.rs": "fn announce ... fence(",
        "sync.rs": "is_held.swap(",
    ];
    completions::resizing_keeps_every_entry_in_order, None, [
        "sync.rs": "is_held.swap(",
    ];
    completions::resizing_keeps_another_workers_entries, Some(3), [
        "sync.rs": "is_held.swap(",
    ];
    hand_over::plain_posts_leave_though_the_caller_never_returns, Some(2), [
        "engine/doorbell.rs": "rung.swap(true",
        "engine/doorbell.rs": "rung.swap(false",
    ];
    hand_over::corked_posts_leave_though_the_caller_never_returns, Some(2), [
        "engine/presence.rs": "posture.load(SeqCst) == RESTING",
        "engine/presence.rs": "fn keep_alert ... waker.wake()",
    ];
    hand_over::a_corked_post_cuts_a_doze_short, Some(2), [
        "engine/presence.rs": "fn shorten_naps ... waker.wake()",
        "engine/background.rs": "posture.store(DOZING",
    ];
    hand_over::a_post_that_finds_the_worker_taken_cuts_a_doze_short, Some(2), [
        "engine/presence.rs": "fn shorten_naps ... waker.wake()",
    ];
    hand_over::what_a_callers_step_leaves_is_finished, Some(2), [
        "engine/presence.rs": "fn keep_alert ... waker.wake()",
    ];
    hand_over::no_mail_is_lost, Some(2), [
        "engine/mailbox.rs": "waker.wake()",
    ];
    hand_over::a_frame_is_served_though_a_poll_answers_the_bell, Some(2), [
        "port/shm/doorbell.rs": "fn ring_if_watched ... fence(",
    ];
    hand_over::handing_back_ends_a_doze, Some(2), [
        "engine/presence.rs": "fn hand_back ... waker.wake()",
        "engine/presence.rs": "fn hand_back ... posture.fetch_update(",
    ];
    hand_over::revoked_memory_is_left_alone, Some(2), [
        "engine/call.rs": "waker.wake()",
        "sync.rs": "is_held.store(",
    ];
    hand_over::a_pinned_worker_takes_posts_and_lets_go_of_memory, Some(2), [
        "engine/doorbell.rs": "rung.swap(false",
    ];
}

/// Plain memory. Loom fails the model if a write to it is not ordered with every other access.
#[derive(Default)]
pub struct Memory(loom::cell::Cell<u32>);

// SAFETY: loom runs one thread at a time.
unsafe impl Sync for Memory {}

impl Memory {
    pub fn read(&self) -> u32 {
        self.0.get()
    }

    pub fn write(&self, value: u32) {
        self.0.set(value);
    }
}

/// Sleeps until `event` has been written `count` times.
fn await_events(event: &OwnedFd, count: u32) {
    let mut seen = 0;
    while seen < count {
        fd::wait(&[event.as_raw_fd()]);
        seen += event.read();
    }
    assert_eq!(seen, count, "something happened twice");
}

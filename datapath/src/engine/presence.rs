//! The words through which callers and the [background thread](super::background) hand a worker over.
//!
//! That thread announces its posture before its last look for work, and a caller leaves work before it
//! looks at the posture. So one of them sees the other.

use std::cell::Cell;

use crossbeam_utils::CachePadded;

use super::timing::{ATTENDANCE, BURST_POSTS, CORK_REQUESTS, WAIT_GAP, WAITING};
use crate::primitives::atomic::Ordering::{Relaxed, SeqCst};
use crate::primitives::atomic::{AtomicBool, AtomicU8, AtomicU64};
use crate::primitives::thread::{Waker, give_way};
use crate::time::{Instant, Nanos};

pub(super) const AWAKE: u8 = 0;
pub(super) const NAPPING: u8 = 1;
pub(super) const DOZING: u8 = 2;
pub(super) const WATCHING: u8 = 3;
pub(super) const RESTING: u8 = 4;

/// Beyond the count of posts: one has found a deep queue since the last poll, or had before it.
const DEEP: u8 = u8::MAX;
const WAS_DEEP: u8 = DEEP - 1;

/// A thread's wait for a worker that another has.
#[derive(Clone, Copy)]
struct WorkerWait {
    /// Tells one stay of an application's thread in the worker from the next.
    stay: Instant,
    since: Instant,
    last_try: Instant,
}

thread_local! {
    static WAIT: Cell<WorkerWait> = const { Cell::new(WorkerWait { stay: Instant(0), since: Instant(0), last_try: Instant(0) }) };
}

/// What the application's threads and the background thread know of each other. Only `calls` is written
/// all the time, and only by those who use this worker.
#[derive(Default)]
pub(super) struct Presence {
    pub posture: AtomicU8,
    /// Whether it has posted or polled without needing a step. Cheaper to note than the time.
    pub stirred: AtomicBool,
    /// Whether it has said that it will sleep.
    pub handed_back: AtomicBool,
    /// Whether a post found the worker taken, and counts on whoever has it.
    pub is_wanted: AtomicBool,
    calls: CachePadded<Calls>,
}

#[derive(Default)]
struct Calls {
    /// When the application last ran a step or tried to. While it is inside one, a time that never comes, and that is
    /// another for each.
    last: AtomicU64,
    /// Its posts since it last polled, up to a burst.
    posts: AtomicU8,
    /// The last thread to poll this worker as its own, and when.
    attendant: AtomicU64,
    attended_at: AtomicU64,
}

impl Presence {
    #[inline]
    pub fn note_inside(&self, now: Instant) {
        self.note_call(Instant(!now.0));
    }

    #[inline]
    pub fn note_call(&self, at: Instant) {
        self.calls.last.store(at.0, Relaxed);
    }

    pub fn last_call(&self) -> Instant {
        Instant(self.calls.last.load(Relaxed))
    }

    pub fn note_attendant(&self, thread: u64, now: Instant) {
        self.calls.attendant.store(thread, Relaxed);
        self.calls.attended_at.store(now.0, Relaxed);
    }

    /// Whether a thread other than this one has polled the worker as its own lately.
    pub fn is_attended_by_another(&self, thread: u64, now: Instant) -> bool {
        self.calls.attendant.load(Relaxed) != thread
            && now - Instant(self.calls.attended_at.load(Relaxed)) < ATTENDANCE
    }

    #[inline]
    pub fn note_stirring(&self) {
        if !self.stirred.load(Relaxed) {
            self.stirred.store(true, Relaxed);
        }
    }

    /// Returns whether a post behind `ahead` requests is corked. Threads that race here only miscount a hint.
    #[inline]
    pub fn note_post(&self, ahead: u32) -> bool {
        let posts = self.calls.posts.load(Relaxed);
        let is_deep = ahead >= CORK_REQUESTS || posts == DEEP;
        self.calls.posts.store(if is_deep { DEEP } else { BURST_POSTS.min(posts + 1) }, Relaxed);
        ahead != 0 && (is_deep || posts >= BURST_POSTS)
    }

    #[inline]
    pub fn note_poll(&self) {
        let was_deep = self.calls.posts.load(Relaxed) >= WAS_DEEP;
        self.calls.posts.store(if was_deep { WAS_DEEP } else { 0 }, Relaxed);
    }

    /// A poller found the worker taken. The background thread lets go when asked, and may share this core. Another
    /// poller lets go by itself, unless it has lost its own.
    #[inline(never)]
    pub fn ask_for_worker(&self, now: Instant) {
        let is_background = self.posture.load(Relaxed) == AWAKE;
        let (stay, last) = (if is_background { Instant(0) } else { self.last_call() }, WAIT.get());
        let since = if last.stay == stay && now - last.last_try < WAIT_GAP { last.since } else { now };
        WAIT.set(WorkerWait { stay, since, last_try: now });
        if is_background {
            self.note_call(Instant::now());
        }
        if is_background || now - since > WAITING {
            give_way(now - since);
        }
    }

    /// Makes sure that the background thread looks in within a nap, for a caller that leaves work.
    #[inline]
    pub fn keep_alert(&self, waker: &Waker) {
        if self.posture.load(SeqCst) == RESTING && self.claim_wake() {
            waker.wake();
        }
    }

    /// Makes a dozing thread look in often, for a caller that has left something in the mailbox.
    #[inline]
    pub fn shorten_naps(&self, waker: &Waker) {
        if self.posture.load(SeqCst) == DOZING
            && self.posture.compare_exchange(DOZING, NAPPING, SeqCst, SeqCst).is_ok()
        {
            waker.wake();
        }
    }

    /// Whether the caller should wake the thread for work that no socket will announce.
    #[inline]
    pub fn claim_wake(&self) -> bool {
        self.posture.fetch_update(SeqCst, SeqCst, |posture| (posture >= WATCHING).then_some(AWAKE)).is_ok()
    }

    pub fn hand_back(&self, waker: &Waker) {
        self.handed_back.store(true, SeqCst);
        let rouse = |posture| matches!(posture, NAPPING | DOZING).then_some(AWAKE);
        if self.posture.fetch_update(SeqCst, SeqCst, rouse).is_ok() {
            waker.wake();
        }
    }

    pub fn absence(&self, now: Instant) -> Nanos {
        now - self.last_call()
    }
}

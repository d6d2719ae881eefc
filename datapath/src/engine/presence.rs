//! The words through which callers and the [background thread](super::background) hand a worker over.
//!
//! That thread announces its posture before its last look for work, and a caller leaves work before it
//! looks at the posture. So one of them sees the other.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64};

use crate::thread::Waker;
use crate::time::{Instant, Nanos};

pub(super) const AWAKE: u8 = 0;
pub(super) const DOZING: u8 = 1;
pub(super) const WATCHING: u8 = 2;
pub(super) const RESTING: u8 = 3;

/// What the application's threads and the background thread know of each other.
#[derive(Default)]
pub(super) struct Presence {
    pub posture: AtomicU8,
    /// When the application last ran a step or tried to; `NEVER` while it is inside one.
    pub last_call: AtomicU64,
    /// Whether it has posted or polled without needing a step. Cheaper to note than the time.
    pub stirred: AtomicBool,
    /// Its posts since it last polled.
    posts: AtomicU8,
    /// Whether it has said that it will sleep.
    pub handed_back: AtomicBool,
}

impl Presence {
    #[inline]
    pub fn note_inside(&self) {
        self.note_call(Instant::NEVER);
    }

    #[inline]
    pub fn note_call(&self, at: Instant) {
        self.last_call.store(at.0, Relaxed);
    }

    #[inline]
    pub fn note_stirring(&self) {
        self.stirred.store(true, Relaxed);
    }

    /// Returns the posts before this one. Threads that race here only miscount a hint.
    #[inline]
    pub fn note_post(&self) -> u8 {
        let posts = self.posts.load(Relaxed);
        self.posts.store(posts.saturating_add(1), Relaxed);
        posts
    }

    #[inline]
    pub fn note_poll(&self) {
        self.posts.store(0, Relaxed);
    }

    /// A poller found the worker taken. If the background thread has it, they may share a core.
    pub fn ask_for_worker(&self) {
        if self.posture.load(Relaxed) == AWAKE {
            self.note_call(Instant::now());
            std::thread::yield_now();
        }
    }

    /// Makes sure that the background thread looks in within a nap, for a caller that leaves work.
    #[inline]
    pub fn keep_alert(&self, waker: &Waker) {
        if self.posture.load(SeqCst) == RESTING && self.claim_wake() {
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
        if self.posture.compare_exchange(DOZING, AWAKE, SeqCst, SeqCst).is_ok() {
            waker.wake();
        }
    }

    pub fn absence(&self, now: Instant) -> Nanos {
        now - Instant(self.last_call.load(Relaxed))
    }
}

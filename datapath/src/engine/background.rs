//! Inline mode's background thread, which runs a worker whenever the application does not.
//!
//! It is always in one of four postures:
//!
//! - **Dozing** while the application polls. It stays off the sockets, where each frame would wake it
//!   for nothing, and looks in once a millisecond.
//! - **Watching** the sockets, at urgent priority, when the application calls only now and then. It
//!   goes back to dozing after a run of wake-ups that found the application polling.
//! - **Resting**: the same without the millisecond, when nothing has happened lately.
//! - **Awake**, running steps. It spins between frames only while traffic flows, the application
//!   is away and the core is free, and then never at urgent priority.

use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, fence};

use super::mailbox::Mailbox;
use super::{Shared, Worker};
use crate::port::Port;
use crate::sync::{Mutex, MutexGuard};
use crate::thread::{Priority, Sleeper, Wake, Waker, processor_time};
use crate::time::{Instant, Nanos};

/// The longest that anything waits when the application leaves without a word.
const NAP: Nanos = Nanos::millis(1);
/// An application whose last call is older than this is not polling.
const POLL_GAP: Nanos = Nanos::micros(100);
/// One whose last call is older than this is away.
const AWAY: Nanos = Nanos::millis(2);
/// Frames that make traffic worth spinning for, and the silence that ends it.
const SPIN_AFTER_FRAMES: u32 = 64;
const SPIN_SILENCE: Nanos = Nanos::micros(500);
/// How long it tries a full link before it sleeps.
const FULL_LINK_SPIN: Nanos = Nanos::micros(10);
/// How often a spinning thread checks that it has the core to itself, and how long it gives way if not.
const SHARE_CHECK: Nanos = Nanos::millis(10);
const GIVE_WAY: Nanos = Nanos::millis(100);
/// Needless wake-ups in a row before dozing: at first, and after it has proved wrong many times.
const PATIENCE: std::ops::RangeInclusive<u32> = 8..=1024;

const AWAKE: u8 = 0;
const DOZING: u8 = 1;
const WATCHING: u8 = 2;
const RESTING: u8 = 3;

/// What the application's threads and the background thread know of each other.
#[derive(Default)]
pub(super) struct Presence {
    posture: AtomicU8,
    /// When the application last ran a step or tried to; `NEVER` while it is inside one.
    last_call: AtomicU64,
    /// Whether its last call was a poll that found nothing, so that another will follow.
    waiting: AtomicBool,
    /// Whether it has said that it will sleep.
    handed_back: AtomicBool,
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
    pub fn note_waiting(&self) {
        self.waiting.store(true, Relaxed);
    }

    #[inline]
    pub fn note_leaving(&self) {
        self.waiting.store(false, Relaxed);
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

    fn absence(&self, now: Instant) -> Nanos {
        now - Instant(self.last_call.load(Relaxed))
    }

    fn is_polling(&self, now: Instant) -> bool {
        self.waiting.load(Relaxed) && self.absence(now) < POLL_GAP
    }
}

/// Tells whether a spinning thread has its core to itself.
#[derive(Default)]
struct CoreShare {
    since: Option<(Instant, Nanos)>,
    give_way_until: Instant,
}

impl CoreShare {
    fn is_free(&mut self, now: Instant) -> bool {
        if now < self.give_way_until {
            return false;
        }
        let (start, used) = *self.since.get_or_insert_with(|| (now, processor_time()));
        if now - start > SHARE_CHECK {
            self.since = None;
            if (processor_time().0 - used.0) * 3 < (now - start).0 * 2 {
                self.give_way_until = now + GIVE_WAY;
            }
        }
        true
    }
}

struct Background<'a> {
    shared: &'a Shared,
    worker: &'a Mutex<Worker>,
    mailbox: &'a Mailbox,
    sleeper: Sleeper,
    priority: Priority,
    share: CoreShare,
    needless_wakes: u32,
    patience: u32,
    /// Frames handled since the application's last call, and when that was.
    unattended: (u32, u64),
}

pub(super) fn run(shared: &Shared, id: usize) {
    let mut thread = Background {
        shared,
        worker: &shared.workers[id],
        mailbox: &shared.board.mailboxes[id],
        sleeper: Sleeper::default(),
        priority: Priority::default(),
        share: CoreShare::default(),
        needless_wakes: 0,
        patience: *PATIENCE.start(),
        unattended: (0, 0),
    };
    while !thread.is_stopping() {
        let mut worker = thread.worker.lock();
        watch_ports(&mut worker, false);
        let pending = thread.serve(&mut worker);
        if thread.needless_wakes >= thread.patience {
            drop(worker);
            thread.doze();
        } else {
            thread.watch(worker, pending);
        }
    }
}

fn watch_ports(worker: &mut Worker, watched: bool) {
    worker.links.all_ports().for_each(|port| port.watch(watched));
}

impl Background<'_> {
    fn is_stopping(&self) -> bool {
        self.shared.stopping.load(Relaxed)
    }

    /// Runs steps until the work runs out or the application wants to. Returns whether work is left.
    fn serve(&mut self, worker: &mut Worker) -> bool {
        let presence = &self.mailbox.presence;
        let woke = Instant::now();
        let (mut now, mut last_frame) = (woke, woke);
        self.share.since = None;
        loop {
            let activity = worker.step(now);
            now = Instant::now();
            // A full link drains only when its reader runs, and that may need this very core.
            if activity.frames == 0 && activity.pending && now - last_frame > FULL_LINK_SPIN {
                return true;
            }
            if activity.frames != 0 {
                last_frame = now;
            }
            let (last_call, (frames, seen_call)) = (presence.last_call.load(Relaxed), self.unattended);
            self.unattended =
                (if last_call == seen_call { frames.saturating_add(activity.frames) } else { 0 }, last_call);
            let spin = self.unattended.0 >= SPIN_AFTER_FRAMES
                && presence.absence(now) > AWAY
                && self.share.is_free(now);
            if spin || now - woke > NAP {
                self.priority.set_urgent(false);
            }
            let silent = now - last_frame > SPIN_SILENCE;
            if silent {
                self.unattended.0 = 0;
            }
            if silent
                || activity.frames == 0 && !activity.pending && !spin
                || presence.is_polling(now)
                || self.is_stopping()
            {
                return activity.pending;
            }
        }
    }

    /// Sleeps until a frame, a deadline or mail comes, and notes whether that was needed.
    fn watch(&mut self, mut worker: MutexGuard<'_, Worker>, pending: bool) {
        let (presence, now) = (&self.mailbox.presence, Instant::now());
        let resting = presence.absence(now) > AWAY;
        let limit = match (pending, resting) {
            (true, _) => POLL_GAP,
            (false, false) => NAP,
            (false, true) => Nanos::FOREVER,
        };
        let timeout = (worker.next_deadline() - now).min(limit);
        watch_ports(&mut worker, true);
        worker
            .links
            .all_ports()
            .filter_map(|port| Port::descriptor(port))
            .for_each(|port| self.sleeper.watch(port.as_raw_fd()));
        presence.posture.store(if resting { RESTING } else { WATCHING }, SeqCst);
        drop(worker);

        self.priority.set_urgent(true);
        fence(SeqCst);
        let wake =
            self.sleeper.sleep(&self.mailbox.waker, if self.mailbox.is_empty() { timeout } else { Nanos(0) });
        presence.posture.store(AWAKE, SeqCst);

        if presence.handed_back.swap(false, SeqCst) {
            self.needless_wakes = 0;
        } else if presence.is_polling(Instant::now()) {
            self.needless_wakes += 1;
        } else if wake == Wake::Descriptor && presence.absence(Instant::now()) != Nanos(0) {
            self.needless_wakes = 0;
        }
    }

    /// Keeps out of the way for as long as the application keeps calling.
    fn doze(&mut self) {
        let presence = &self.mailbox.presence;
        let mut naps = 0;
        self.priority.set_urgent(true);
        presence.posture.store(DOZING, SeqCst);
        while !presence.handed_back.load(SeqCst)
            && self.sleeper.sleep(&self.mailbox.waker, NAP) == Wake::Timeout
            && presence.absence(Instant::now()) < POLL_GAP
        {
            naps += 1;
        }
        presence.posture.store(AWAKE, SeqCst);
        // A doze that ends this soon has left something waiting for a whole nap.
        self.patience = if naps < 16 { self.patience * 2 } else { self.patience / 2 }
            .clamp(*PATIENCE.start(), *PATIENCE.end());
        self.needless_wakes = 0;
    }
}

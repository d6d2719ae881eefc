//! Inline mode's background thread, which runs a worker whenever the application does not.
//!
//! It is always in one of four postures:
//!
//! - **Dozing** while the application polls. It stays off the sockets, where each frame would wake it
//!   for nothing, and looks in every few milliseconds. While posts are being left for a later step it is
//!   **napping**, and at first looks in several times a millisecond.
//! - **Watching** the sockets, at urgent priority, when the application calls only now and then.
//!   Serving each frame first, it cannot tell whether the application would have, so after a run of
//!   wake-ups with the application active it tries dozing, and tries more rarely if that was wrong.
//! - **Resting**: the same without the millisecond, when nothing has happened lately.
//! - **Awake**, running steps. It spins between frames only while traffic flows, the application
//!   is away and the core is free, and then never at urgent priority.

use std::os::fd::AsRawFd;

use super::mailbox::Mailbox;
use super::presence::{AWAKE, DOZING, NAPPING, RESTING, WATCHING};
use super::shared::Shared;
use super::timing::{
    AWAY, CORK_NAP, FULL_LINK_SPIN, GIVE_WAY, LONG_NAP, LONG_NAPS_AFTER, NAP, PATIENCE, POLL_GAP, RETRY,
    SHARE_CHECK, SPIN_AFTER_FRAMES, SPIN_SILENCE, SPIN_YIELD, USEFUL_DOZE,
};
use super::worker::Worker;
use crate::primitives::atomic::Ordering::{Relaxed, SeqCst};
use crate::primitives::atomic::fence;
use crate::primitives::thread::{Priority, Sleeper, Wake, processor_time};
use crate::primitives::{Mutex, MutexGuard, yield_now};
use crate::time::{Instant, Nanos};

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
    /// Wake-ups in a row with the application active.
    wakes: u32,
    patience: u32,
    /// When the application was last seen to call, and the frames handled since.
    active_at: Instant,
    unattended_frames: u32,
    /// Whether frames were waiting at the last sleep, and none has moved since.
    is_stuck: bool,
}

pub(super) fn run(shared: &Shared, id: usize) {
    let mut thread = Background {
        shared,
        worker: &shared.workers[id],
        mailbox: &shared.mailboxes[id],
        sleeper: Sleeper::default(),
        priority: Priority::inherited(),
        share: CoreShare::default(),
        wakes: 0,
        patience: *PATIENCE.start(),
        active_at: Instant(0),
        unattended_frames: 0,
        is_stuck: false,
    };
    while !thread.is_stopping() {
        let mut worker = thread.worker.lock();
        worker.link.watch(None);
        let pending = thread.serve(&mut worker);
        if thread.wakes >= thread.patience {
            drop(worker);
            thread.doze();
        } else {
            thread.watch(worker, pending);
        }
    }
}

/// A long nap ends on a multiple of its length, where the kernel's tick interrupts the application anyway.
fn nap_after(dozed: Nanos, now: Instant, short: Nanos) -> Nanos {
    if dozed < LONG_NAPS_AFTER { short } else { Nanos(LONG_NAP.0 - now.0 % LONG_NAP.0) }
}

impl Background<'_> {
    fn is_stopping(&self) -> bool {
        self.shared.stopping.load(Relaxed)
    }

    /// Whether the application has made no call lately.
    fn finds_away(&mut self, now: Instant) -> bool {
        let presence = &self.mailbox.presence;
        let stirred = presence.stirred.load(Relaxed) && presence.stirred.swap(false, Relaxed);
        let called_at = if stirred { now } else { presence.last_call().min(now) };
        if called_at > self.active_at {
            (self.active_at, self.unattended_frames) = (called_at, 0);
        }
        now - self.active_at > AWAY
    }

    /// Runs steps until the work runs out or the application wants to. Returns whether work is left.
    fn serve(&mut self, worker: &mut Worker) -> bool {
        let presence = &self.mailbox.presence;
        let (mut woke, called_at) = (Instant::now(), presence.last_call());
        let (mut now, mut last_frame) = (woke, woke);
        self.share.since = None;
        loop {
            if self.mailbox.is_being_written() {
                // At normal priority, waiting for the writer lets it run.
                self.priority.step_back();
            }
            let activity = worker.step(now);
            now = Instant::now();
            // A full link drains only when its reader runs, and that may need this very core.
            if activity.frames == 0 && activity.pending && now - last_frame > FULL_LINK_SPIN {
                return true;
            }
            if activity.frames != 0 {
                (last_frame, self.is_stuck) = (now, false);
            }
            let silent = now - last_frame > SPIN_SILENCE;
            self.unattended_frames =
                if silent { 0 } else { self.unattended_frames.saturating_add(activity.frames) };
            let spin = self.finds_away(now)
                && self.unattended_frames >= SPIN_AFTER_FRAMES
                && !self.priority.is_among_realtime()
                && self.share.is_free(now);
            if spin || now - woke > NAP {
                self.priority.step_back();
                woke = now;
            }
            let idle = activity.frames == 0 && !activity.pending;
            if silent || idle && !spin || presence.last_call() != called_at || self.is_stopping() {
                return activity.pending;
            }
            if idle && now - last_frame > SPIN_YIELD {
                yield_now();
                now = Instant::now();
            }
        }
    }

    /// Sleeps until a frame, a deadline or mail comes.
    fn watch(&mut self, mut worker: MutexGuard<'_, Worker>, pending: bool) {
        let (presence, now) = (&self.mailbox.presence, Instant::now());
        let resting = self.finds_away(now);
        let limit = match (pending, resting) {
            (true, _) => RETRY,
            (false, false) => NAP,
            (false, true) => Nanos::FOREVER,
        };
        let timeout = (worker.next_deadline() - now).min(limit);
        let has_frames =
            worker.link.watch(Some(&mut |descriptor| self.sleeper.watch(descriptor.as_raw_fd())));
        presence.posture.store(if resting { RESTING } else { WATCHING }, SeqCst);
        drop(worker);

        self.priority.set_urgent(true);
        fence(SeqCst);
        let timeout = match (has_frames, std::mem::replace(&mut self.is_stuck, has_frames)) {
            // They wait for room that another thread must make, and that may need this very core.
            (true, true) if self.mailbox.is_empty() => timeout.min(RETRY),
            (false, _) if self.mailbox.is_empty() => timeout,
            _ => Nanos(0),
        };
        let wake = self.sleeper.sleep(&self.mailbox.waker, timeout);
        presence.posture.store(AWAKE, SeqCst);

        self.wakes = match wake {
            _ if presence.handed_back.swap(false, SeqCst) || resting => 0,
            // A poller on another core takes each frame first, so the sleep runs its length.
            Wake::Timeout if !has_frames && presence.absence(Instant::now()) < RETRY => {
                self.wakes + PATIENCE.start()
            }
            _ => self.wakes + 1,
        };
    }

    /// Keeps out of the way for as long as the application keeps running steps.
    fn doze(&mut self) {
        let (mailbox, presence, start) = (self.mailbox, &self.mailbox.presence, Instant::now());
        let (mut now, mut deposits, mut napping_until) = (start, mailbox.deposits(), start);
        // Since when the application has sent what it corked.
        let mut corking_since = start;
        self.priority.set_urgent(true);
        loop {
            presence.posture.store(DOZING, SeqCst);
            if !mailbox.is_empty() || deposits != mailbox.deposits() {
                (deposits, napping_until) = (mailbox.deposits(), now + LONG_NAP);
            }
            let is_napping = now < napping_until;
            let nap = if is_napping {
                presence.posture.store(NAPPING, SeqCst);
                nap_after(now - corking_since, now, CORK_NAP)
            } else {
                nap_after(now - start, now, NAP)
            };
            if presence.handed_back.load(SeqCst) || self.is_stopping() {
                break;
            }
            let wake = self.sleeper.sleep(&mailbox.waker, nap);
            let is_shortened = !is_napping && presence.posture.load(SeqCst) == NAPPING;
            if wake != Wake::Timeout && !is_shortened {
                break;
            }
            now = Instant::now();
            let absence = presence.absence(now);
            if !is_napping || absence >= RETRY {
                corking_since = now;
            }
            if absence >= POLL_GAP {
                let was_useful = now - start >= USEFUL_DOZE;
                self.patience =
                    if was_useful { *PATIENCE.start() } else { (self.patience * 16).min(*PATIENCE.end()) };
                break;
            }
            if absence >= RETRY
                && !mailbox.is_empty()
                && let Some(mut worker) = self.worker.try_lock()
            {
                self.serve(&mut worker);
                drop(worker);
                self.priority.set_urgent(true);
            }
        }
        presence.posture.store(AWAKE, SeqCst);
        self.wakes = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::{Engine, Mode};
    use crate::link::Nic;

    #[test]
    fn a_poller_that_will_sleep_does_not_yield_for_a_worker_that_is_taken() {
        let engine = Engine::start(Mode::Inline, vec![Nic::new(Vec::new()).unwrap()], 1).unwrap();
        let (_taken, mailbox) = (engine.shared.workers[0].lock(), &engine.shared.mailboxes[0]);
        mailbox.alert();
        let asks = |will_sleep| {
            engine.poll_as(|| will_sleep);
            mailbox.presence.last_call() != Instant(0)
        };
        assert_eq!([true, false].map(asks), [false, true]);
    }
}

//! The data path's entry points, and who runs a worker on their behalf.

use super::doorbell::Doorbell;
use super::handle::{Engine, Mode};
use super::numbering::slot_of;
use super::timing::{BURST_POSTS, CORK_REQUESTS, STEPS_PER_POST};
use super::worker::{Activity, Worker};
use crate::time::Instant;
use crate::wire::Qpn;

impl Engine {
    /// Tells a queue pair's worker that requests were posted behind `ahead` earlier ones.
    #[inline]
    pub fn ring(&self, number: Qpn, doorbell: &Doorbell, ahead: impl FnOnce() -> u32) {
        let (mailboxes, slot) = (&self.shared.mailboxes, slot_of(number));
        let inline = matches!(self.mode, Mode::Inline) && !self.is_inherited();
        let home = mailboxes.home(slot);
        let corked = inline && {
            let in_burst = mailboxes[home].presence.note_post() >= BURST_POSTS;
            ahead() >= if in_burst { 1 } else { CORK_REQUESTS }
        };
        if inline
            && !corked
            && let Some(mut worker) = self.shared.workers[home].try_lock()
            && worker.dispatcher.scheduler.touch(number).is_some()
        {
            // The request leaves first. The steps are for a long message, or one to this device.
            let mut activity = self.run_for_caller(home, |now| worker.transmit(now));
            for _ in 1..STEPS_PER_POST {
                if activity.frames == 0 || !activity.pending {
                    break;
                }
                activity = self.step_for_caller(home, &mut worker);
                activity.pending &= worker.dispatcher.scheduler.has_work();
            }
        } else if doorbell.raise() {
            let mailbox = mailboxes.ring(slot);
            if corked {
                mailbox.presence.keep_alert(&mailbox.waker);
            } else if inline {
                mailbox.alert();
            }
        }
    }

    /// In inline mode, runs a step of each worker that nobody else is running, for a caller that is
    /// waiting for something. Returns whether any frame moved.
    #[inline]
    pub fn poll(&self) -> bool {
        self.poll_as(|| false)
    }

    /// The same for a caller that may be about to sleep. If it is, it leaves a worker that is taken to
    /// whoever has it. Asking for it means yielding, which on a busy machine costs a whole time slice.
    #[inline]
    pub fn poll_as(&self, will_sleep: impl Fn() -> bool) -> bool {
        if !matches!(self.mode, Mode::Inline) || self.is_inherited() {
            return false;
        }
        let mut moved = false;
        for (id, (worker, mailbox)) in
            self.shared.workers.iter().zip(self.shared.mailboxes.iter()).enumerate()
        {
            mailbox.presence.note_poll();
            if let Some(mut worker) = worker.try_lock() {
                moved |= self.step_for_caller(id, &mut worker).frames != 0;
            } else if !will_sleep() {
                mailbox.presence.ask_for_worker();
            }
        }
        moved
    }

    /// Says that the caller has polled and found something, so that no step was needed.
    #[inline]
    pub fn note_satisfied(&self) {
        if matches!(self.mode, Mode::Inline) {
            self.shared.mailboxes.iter().for_each(|mailbox| mailbox.presence.note_stirring());
        }
    }

    /// Says that the caller is about to sleep, so the background threads must watch the ports.
    pub fn hand_back(&self) {
        if matches!(self.mode, Mode::Inline) && !self.is_inherited() {
            self.shared.mailboxes.iter().for_each(|mailbox| mailbox.presence.hand_back(&mailbox.waker));
        }
    }

    /// In manual mode, runs a step of each worker. Returns what they did, and their next deadline.
    pub fn step_at(&self, now: Instant) -> (Activity, Instant) {
        let (mut all, mut deadline) = (Activity::default(), Instant::NEVER);
        for worker in &self.shared.workers {
            let mut worker = worker.lock();
            let activity = worker.step(now);
            all = Activity { frames: all.frames + activity.frames, pending: all.pending || activity.pending };
            deadline = deadline.min(worker.next_deadline());
        }
        all.pending |= self.shared.mailboxes.iter().any(|mailbox| !mailbox.is_empty());
        (all, deadline)
    }

    #[inline]
    pub(super) fn step_for_caller(&self, id: usize, worker: &mut Worker) -> Activity {
        self.run_for_caller(id, |now| worker.step(now))
    }

    #[inline]
    fn run_for_caller(&self, id: usize, work: impl FnOnce(Instant) -> Activity) -> Activity {
        let mailbox = &self.shared.mailboxes[id];
        let now = Instant::now();
        mailbox.presence.note_inside();
        let activity = work(now);
        // A few frames take so little time that the clock need not be read again.
        mailbox.presence.note_call(if activity.frames > 4 { Instant::now() } else { now });
        if activity.frames != 0 || activity.pending {
            mailbox.presence.keep_alert(&mailbox.waker);
        }
        activity
    }
}

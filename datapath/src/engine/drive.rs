//! The data path's entry points, and who runs a worker on their behalf.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::JoinHandle;

use super::numbering::slot_of;
use super::{Activity, Doorbell, Engine, Mode, Shared, Worker};
use crate::thread;
use crate::time::Instant;
use crate::wire::Qpn;

/// With this many requests ahead of a post, an ACK is on its way and will cause a step. Leaving the
/// post for that step lets one system call carry many frames.
const CORK_REQUESTS: u32 = 8;
/// After this many posts without a poll, one request ahead is enough. ACKs could otherwise keep up
/// with the posts, and each frame would get a system call and an ACK of its own.
const BURST_POSTS: u8 = 4;
/// The most steps that one post runs, to get a long message going.
const STEPS_PER_POST: usize = 4;

impl Engine {
    /// Tells a queue pair's worker that requests were posted behind `ahead` earlier ones.
    #[inline]
    pub fn ring(&self, number: Qpn, doorbell: &Doorbell, ahead: impl FnOnce() -> u32) {
        let (board, slot) = (&self.shared.board, slot_of(number));
        let inline = matches!(self.mode, Mode::Inline) && !self.is_inherited();
        let home = board.home(slot);
        let corked = inline && {
            let in_burst = board.mailboxes[home].presence.note_post() >= BURST_POSTS;
            ahead() >= if in_burst { 1 } else { CORK_REQUESTS }
        };
        if inline
            && !corked
            && let Some(mut worker) = self.shared.workers[home].try_lock()
            && worker.core.scheduler.touch(number).is_some()
        {
            // The request leaves first. The steps are for the rest, and for a caller that never polls.
            self.run_for_caller(home, |now| worker.transmit(now));
            for _ in 1..STEPS_PER_POST {
                let activity = self.step_for_caller(home, &mut worker);
                if activity.frames == 0 || !activity.pending {
                    break;
                }
            }
        } else if doorbell.raise() {
            let mailbox = board.ring(slot);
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
            self.shared.workers.iter().zip(&self.shared.board.mailboxes).enumerate()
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
            self.shared.board.mailboxes.iter().for_each(|mailbox| mailbox.presence.note_stirring());
        }
    }

    /// Says that the caller is about to sleep, so the background threads must watch the ports.
    pub fn hand_back(&self) {
        if matches!(self.mode, Mode::Inline) && !self.is_inherited() {
            self.shared.board.mailboxes.iter().for_each(|mailbox| mailbox.presence.hand_back(&mailbox.waker));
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
        all.pending |= self.shared.board.mailboxes.iter().any(|mailbox| !mailbox.is_empty());
        (all, deadline)
    }

    #[inline]
    pub(super) fn step_for_caller(&self, id: usize, worker: &mut Worker) -> Activity {
        self.run_for_caller(id, |now| worker.step(now))
    }

    #[inline]
    fn run_for_caller(&self, id: usize, work: impl FnOnce(Instant) -> Activity) -> Activity {
        let mailbox = &self.shared.board.mailboxes[id];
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

/// Starts a thread that holds one worker for good, and spins on it.
pub(super) fn spawn_pinned(
    name: String,
    shared: Arc<Shared>,
    id: usize,
    core: usize,
) -> io::Result<JoinHandle<()>> {
    let (report, pinned) = crossbeam_channel::bounded(1);
    let thread = thread::spawn(name, move || {
        let mut worker = shared.workers[id].lock();
        let is_pinned = core < libc::CPU_SETSIZE as usize
            && core_affinity::set_for_current(core_affinity::CoreId { id: core });
        worker.localize();
        let _ = report.send(is_pinned);
        while is_pinned && !shared.stopping.load(Ordering::Relaxed) {
            if worker.step(Instant::now()).frames == 0 {
                std::hint::spin_loop();
            }
        }
    })?;
    if pinned.recv() == Ok(true) {
        return Ok(thread);
    }
    let message = format!(
        "core {core} does not exist or is not allowed to this process; pick one that `taskset -cp $$` lists"
    );
    Err(io::Error::new(io::ErrorKind::InvalidInput, message))
}

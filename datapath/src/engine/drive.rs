//! The data path's entry points, and who runs a worker on their behalf.

use std::cell::Cell;

use super::doorbell::Doorbell;
use super::handle::{Engine, Mode};
use super::numbering::slot_of;
use super::presence::Presence;
use super::timing::{ATTENDANCE, CORK_REQUESTS, FEW_FRAMES, LANE_CORK_POSTS, STEPS_PER_POST};
use super::worker::{Activity, Worker};
use crate::primitives::MutexGuard;
use crate::primitives::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::primitives::thread::give_way;
use crate::time::Instant;
use crate::wire::Qpn;

/// A thread's view of a device with several workers, by which threads that post to different workers keep
/// off each other's locks and cache lines.
#[derive(Clone, Copy)]
struct View {
    engine: *const Engine,
    /// The worker that it last posted to.
    home: usize,
    /// A bit for each worker that it leaves to other threads, until a time.
    attended: u64,
    until: Instant,
}

impl View {
    const NONE: Self = Self { engine: std::ptr::null(), home: usize::MAX, attended: 0, until: Instant(0) };
}

thread_local!(static VIEW: Cell<View> = const { Cell::new(View::NONE) });

impl Engine {
    #[inline]
    fn is_inline(&self) -> bool {
        matches!(self.mode, Mode::Inline) && !self.is_inherited()
    }

    /// Tells a queue pair's worker that requests were posted behind `ahead` earlier ones.
    #[inline]
    pub fn ring(&self, number: Qpn, doorbell: &Doorbell, ahead: impl FnOnce() -> u32) {
        // A post behind one that still waits goes with it, and only that which makes the queue deep is news.
        // Looking at a pinned worker's progress would take a cache line from it.
        let ahead = if matches!(self.mode, Mode::Inline) { ahead() } else { 0 };
        if !doorbell.seems_raised() || ahead == CORK_REQUESTS {
            self.cork_or_transmit(number, doorbell, ahead);
        } else if doorbell.raise() {
            self.leave_post(number);
        }
    }

    /// The same for a queue pair whose peer is another process on this host, and whose requests now end at `index`.
    #[inline]
    pub fn ring_for_lane(&self, number: Qpn, doorbell: &Doorbell, index: u32, ahead: impl FnOnce() -> u32) {
        if index.is_multiple_of(LANE_CORK_POSTS) && doorbell.seems_raised() && self.is_inline() {
            self.uncork(number, doorbell);
        } else {
            self.ring(number, doorbell, ahead);
        }
    }

    #[inline(never)]
    fn uncork(&self, number: Qpn, doorbell: &Doorbell) {
        self.transmit(self.shared.mailboxes.home(slot_of(number)), number, doorbell);
    }

    #[inline(never)]
    fn cork_or_transmit(&self, number: Qpn, doorbell: &Doorbell, ahead: u32) {
        let mailboxes = &self.shared.mailboxes;
        if self.is_inline()
            && let home = mailboxes.home(slot_of(number))
            && !mailboxes[home].presence.note_post(ahead)
        {
            self.transmit(home, number, doorbell);
        } else if doorbell.raise() {
            self.leave_post(number);
        }
    }

    /// Leaves a post for the next step, whoever runs it.
    #[inline(never)]
    fn leave_post(&self, number: Qpn) {
        let mailbox = self.shared.mailboxes.ring(slot_of(number));
        if self.is_inline() {
            mailbox.presence.keep_alert(&mailbox.waker);
            mailbox.presence.shorten_naps(&mailbox.waker);
        }
    }

    /// Sends a post now, or has whoever holds its worker do so.
    #[inline]
    fn transmit(&self, home: usize, number: Qpn, doorbell: &Doorbell) {
        self.note_use(number);
        let Some(mut worker) = self.shared.workers[home].try_lock() else {
            return self.hand_over(home, number, doorbell);
        };
        if worker.dispatcher.scheduler.touch(number).is_none() {
            drop(worker);
            return self.hand_over(home, number, doorbell);
        }
        self.run_for_caller(home, |now| {
            // The request leaves first. The steps are for a long message, or one to this device.
            let (mut last, mut frames) = (worker.transmit(now), 0);
            for _ in 1..STEPS_PER_POST {
                if (last.frames == 0 || !last.pending) && now < worker.step_due {
                    break;
                }
                frames += last.frames;
                last = worker.step(if frames > FEW_FRAMES { Instant::now() } else { now });
                last.pending &= worker.dispatcher.scheduler.has_work();
            }
            Activity { frames: frames + last.frames, ..last }
        });
        self.leave(home, worker);
    }

    /// For a post whose worker is taken, or whose queue pair is moving.
    #[cold]
    fn hand_over(&self, home: usize, number: Qpn, doorbell: &Doorbell) {
        let mailboxes = &self.shared.mailboxes;
        let mailbox = if doorbell.raise() { mailboxes.ring(slot_of(number)) } else { &mailboxes[home] };
        mailboxes[home].presence.is_wanted.store(true, Release);
        mailbox.alert();
        // The holder may have gone already.
        self.step_if_wanted(home);
    }

    /// Lets a worker go, and sends what was posted meanwhile. There is no fence, since a post that is
    /// missed here only waits for the background thread.
    #[inline]
    pub(super) fn leave(&self, id: usize, worker: MutexGuard<'_, Worker>) {
        drop(worker);
        if self.shared.mailboxes[id].presence.is_wanted.load(Relaxed) {
            self.step_if_wanted(id);
        }
    }

    #[cold]
    fn step_if_wanted(&self, id: usize) {
        let is_wanted = &self.shared.mailboxes[id].presence.is_wanted;
        for _ in 0..STEPS_PER_POST {
            let Some(mut worker) =
                is_wanted.load(Relaxed).then(|| self.shared.workers[id].try_lock()).flatten()
            else {
                return;
            };
            is_wanted.swap(false, Acquire);
            self.run_for_caller(id, |now| worker.step(now));
        }
    }

    /// Says that this thread posts to a queue pair, and so will poll its worker.
    #[inline]
    pub fn note_use(&self, number: Qpn) {
        if self.workers() > 1 {
            VIEW.set(View { home: self.shared.mailboxes.home(slot_of(number)), ..self.view() });
        }
    }

    fn view(&self) -> View {
        Some(VIEW.get())
            .filter(|view| std::ptr::eq(view.engine, self))
            .unwrap_or(View { engine: self, ..View::NONE })
    }

    /// The workers that this thread's poll leaves to other threads, a bit for each.
    #[inline(never)]
    fn attended_workers(&self, now: Instant) -> u64 {
        let (mut view, mailboxes) = (self.view(), &self.shared.mailboxes);
        let thread = VIEW.with(|view| view.as_ptr().addr() as u64);
        mailboxes.get(view.home).inspect(|home| home.presence.note_attendant(thread, now));
        if now >= view.until {
            let is_attended = |id: usize| mailboxes[id].presence.is_attended_by_another(thread, now);
            view.attended = (0..mailboxes.len()).map(|id| u64::from(is_attended(id)) << id).sum();
            VIEW.set(View { until: now + ATTENDANCE, ..view });
        }
        view.attended & !(1u64.checked_shl(view.home as u32).unwrap_or(0))
    }

    /// In inline mode, runs a step of each worker that nobody else is running, for a caller that is
    /// waiting for something. Returns whether any frame moved.
    #[inline]
    pub fn poll(&self) -> bool {
        self.poll_as(|| false)
    }

    /// The same for a caller that may be about to sleep. If it is, it leaves a worker that is taken to
    /// whoever has it. Asking for it means yielding, which on a busy machine costs a whole time slice.
    #[inline(never)]
    pub fn poll_as(&self, will_sleep: impl Fn() -> bool) -> bool {
        if !self.is_inline() {
            return false;
        }
        let (mut now, mut moved, mut has_asked) = (Instant::now(), false, false);
        let attended = if self.workers() > 1 { self.attended_workers(now) } else { 0 };
        for id in (0..self.workers()).filter(|id| attended >> id & 1 == 0) {
            let presence = &self.shared.mailboxes[id].presence;
            presence.note_poll();
            if let Some(mut worker) = self.shared.workers[id].try_lock() {
                // Another thread may have run it since the clock was read, and its time must not go back.
                now = now.max(worker.dispatcher.cx.now);
                let activity;
                (activity, now) = attend(presence, now, |now| worker.step(now));
                moved |= activity.frames != 0;
                if activity.frames != 0 || activity.pending {
                    presence.keep_alert(&self.shared.mailboxes[id].waker);
                }
                let waited = if activity.frames == 0 { worker.time_kept_waiting(now) } else { None };
                self.leave(id, worker);
                waited.filter(|_| !will_sleep()).into_iter().for_each(give_way);
            } else if !will_sleep() && !std::mem::replace(&mut has_asked, true) {
                presence.ask_for_worker(now);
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
        if self.is_inline() {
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

    /// Runs work that a call has brought. Even if nothing left, it may have set a timer.
    #[inline]
    pub(super) fn run_for_caller(&self, id: usize, work: impl FnOnce(Instant) -> Activity) {
        let mailbox = &self.shared.mailboxes[id];
        attend(&mailbox.presence, Instant::now(), work);
        mailbox.presence.keep_alert(&mailbox.waker);
    }
}

/// Returns what the work did, and about when it ended.
#[inline]
fn attend(presence: &Presence, now: Instant, work: impl FnOnce(Instant) -> Activity) -> (Activity, Instant) {
    presence.note_inside(now);
    let activity = work(now);
    let now = if activity.frames > FEW_FRAMES { Instant::now() } else { now };
    presence.note_call(now);
    (activity, now)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use super::*;
    use crate::engine::background;
    use crate::engine::presence::{AWAKE, DOZING, NAPPING, RESTING};
    use crate::link::Nic;
    use crate::queue::{CompletionQueue, send_queue};
    use crate::transport::{Parts, Settings, State};
    use crate::wire::Service;

    /// An inline engine whose background threads are not running.
    fn unattended(workers: usize) -> Engine {
        let links = (0..workers).map(|_| Nic::new(Vec::new()).unwrap()).collect();
        let mut engine = Engine::start(Mode::Manual, links, 1).unwrap();
        engine.mode = Mode::Inline;
        engine
    }

    /// A failed queue pair with a request that is yet to be rung for. Its first turn completes that.
    fn posted(engine: &Engine, worker: usize) -> (Qpn, Arc<Doorbell>, Arc<CompletionQueue>) {
        let doorbell = Arc::default();
        let (mut producer, sends) = send_queue(1, 1, 0);
        let (parts, completions) = Parts::sending(Service::ReliableConnected, sends, 1);
        let number = engine.create_queue_pair(parts, &doorbell, Some(worker)).unwrap();
        engine.with_queue_pair(number, |it| it.modify(State::Error, Settings::default()));
        producer.stage_in_place();
        producer.publish();
        (number, doorbell, completions)
    }

    #[test]
    fn a_post_that_finds_its_worker_taken_leaves_when_the_holder_does() {
        let engine = Arc::new(unattended(1));
        let ((number, doorbell, completions), poster) = (posted(&engine, 0), Arc::clone(&engine));
        let seen = Arc::clone(&completions);
        engine.call(0, move |_| {
            std::thread::spawn(move || poster.ring(number, &doorbell, || 0)).join().unwrap();
            assert!(seen.is_empty());
        });
        assert!(!completions.is_empty());
    }

    #[test]
    fn a_corked_post_cuts_a_doze_short_and_leaves_with_no_further_call() {
        let mut engine = unattended(1);
        let ((number, doorbell, completions), shared) = (posted(&engine, 0), Arc::clone(&engine.shared));
        let posture = &engine.shared.mailboxes[0].presence.posture;
        posture.store(DOZING, Relaxed);
        engine.ring(number, &doorbell, || u32::MAX);
        assert_eq!((completions.is_empty(), posture.load(Relaxed)), (true, NAPPING));
        engine.threads.push(std::thread::spawn(move || background::run(&shared, 0)));
        assert!((0..30_000).any(|_| {
            std::thread::sleep(Duration::from_millis(1));
            !completions.is_empty()
        }));
    }

    #[test]
    fn a_post_that_sends_nothing_wakes_a_resting_thread_and_takes_a_step_that_is_due() {
        let engine = unattended(1);
        let ((number, doorbell, _), posture) =
            (posted(&engine, 0), &engine.shared.mailboxes[0].presence.posture);
        posture.store(RESTING, Relaxed);
        engine.shared.workers[0].lock().step_due = Instant(0);
        engine.ring(number, &doorbell, || 0);
        assert_eq!(posture.load(Relaxed), AWAKE);
        assert_ne!(engine.shared.workers[0].lock().step_due, Instant(0));
    }

    #[test]
    fn a_poll_leaves_a_worker_to_another_thread_only_while_that_polls_it() {
        let (engine, now) = (unattended(3), Instant::now());
        let attend = |worker, now| {
            let (number, doorbell, _) = posted(&engine, worker);
            engine.ring(number, &doorbell, || 0);
            engine.attended_workers(now)
        };
        std::thread::scope(|scope| assert_eq!(scope.spawn(|| attend(1, now)).join().unwrap(), 0));
        assert_eq!([attend(2, now), attend(0, now + ATTENDANCE)], [0b10, 0]);
    }
}

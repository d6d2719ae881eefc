//! The loop body: read the mail, receive, fire timers, transmit. Only a command in the mail may allocate.

use std::any::Any;
use std::sync::Arc;

use super::dispatcher::Dispatcher;
use super::mailbox::Mailboxes;
use super::migration::Adoption;
use super::scheduler::Scheduler;
use super::timing::{POSTING_STEP, WAITING};
use crate::counters::Counters;
use crate::link::{Arrivals, Link, PacketFaults, Sink, Tap, Wrapped};
use crate::primitives::channel::Receiver;
use crate::time::{Instant, Nanos};
use crate::transport::{QueuePair, ReorderBuffer};
use crate::wire::Qpn;

/// About the most packets that one step sends.
const TRANSMIT_BATCH: u32 = 64;
/// The same on a link with trains, where each step ends one early and costs a system call each way.
const TRAIN_BATCH: u32 = 256;
/// The most batches that one command sends or receives, since others' traffic may never end.
pub(super) const BATCHES_PER_COMMAND: usize = 64;

pub(super) type Command = Box<dyn FnOnce(&mut Worker) + Send>;

/// A link that whoever made it can have back as what it is.
pub(super) trait AnyLink: Link + Any {}

impl<L: Link + Any> AnyLink for L {}

/// What stands between a worker and its link. They are behind one pointer, so that a step with none tests only that.
#[derive(Default)]
pub(super) struct Wrappers {
    pub tap: Option<Arc<Tap>>,
    pub faults: Option<PacketFaults>,
}

/// What a step did, and what it left.
#[derive(Clone, Copy, Debug, Default)]
pub struct Activity {
    /// Frames received and sent.
    pub frames: u32,
    /// Whether another step has work even if nothing arrives.
    pub pending: bool,
}

/// One core's share of a device.
pub struct Worker {
    pub(super) link: Box<dyn AnyLink>,
    wrappers: Option<Box<Wrappers>>,
    pub(super) dispatcher: Dispatcher,
    commands: Receiver<Command>,
    /// The mailbox's count of deposits when it was last emptied.
    deposits_read: u64,
    /// When a caller that only posts must also take a whole step.
    pub(super) step_due: Instant,
    /// When a frame last moved.
    moved_at: Instant,
}

impl Worker {
    pub(super) fn new(
        id: usize,
        link: Box<dyn AnyLink>,
        commands: Receiver<Command>,
        mailboxes: &Arc<Mailboxes>,
    ) -> Self {
        let dispatcher = Dispatcher::new(id, mailboxes);
        Self {
            link,
            wrappers: None,
            dispatcher,
            commands,
            deposits_read: 0,
            step_due: Instant(0),
            moved_at: Instant(0),
        }
    }

    /// Makes the tables anew before the first step, since a page comes from the NUMA node of the thread
    /// that first touches it.
    pub(super) fn localize(&mut self) {
        let Dispatcher { scheduler, adoption, cx, .. } = &mut self.dispatcher;
        (*scheduler, *adoption, cx.reorder) = (Scheduler::new(), Adoption::new(), ReorderBuffer::default());
    }

    /// Does a bounded amount of everything that is due.
    pub fn step(&mut self, now: Instant) -> Activity {
        (self.dispatcher.cx.now, self.step_due) = (now, Instant(now.0 + POSTING_STEP.0));
        let deposits = self.dispatcher.mailboxes[self.dispatcher.id].deposits();
        let (mail, is_left) =
            if deposits == self.deposits_read { (0, false) } else { self.read_mailbox(deposits) };
        let activity = self.with_link(|link, dispatcher| {
            // Packets come before timers, so that a worker that was descheduled sees its ACKs first.
            let received = link.receive(dispatcher, None);
            dispatcher.scheduler.fire_timers(&mut dispatcher.cx, link);
            send(link, dispatcher, (mail + received) as u32)
        });
        if activity.frames != 0 {
            self.moved_at = now;
        }
        Activity { pending: activity.pending || is_left, ..activity }
    }

    /// Only the sending half of a step, for a post that should not wait for the rest.
    #[inline]
    pub(super) fn transmit(&mut self, now: Instant) -> Activity {
        (self.dispatcher.cx.now, self.moved_at) = (now, now);
        self.with_link(|link, dispatcher| send(link, dispatcher, 0))
    }

    /// How long nothing has moved, if that is long enough to ask why, and the reason is another process.
    #[inline]
    pub(super) fn time_kept_waiting(&mut self, now: Instant) -> Option<Nanos> {
        Some(now - self.moved_at).filter(|&waited| waited > WAITING && self.link.awaits_process(now))
    }

    /// Returns how much mail it read, and whether more is left.
    #[inline(never)]
    fn read_mailbox(&mut self, deposits: u64) -> (usize, bool) {
        while !self.commands.is_empty()
            && let Ok(command) = self.commands.try_recv()
        {
            command(self);
        }
        let mail = self.dispatcher.read_mail();
        self.dispatcher.answer_doorbells();
        let is_left = !self.dispatcher.mailboxes[self.dispatcher.id].inbox.is_empty();
        if !is_left {
            self.deposits_read = deposits;
        }
        (mail, is_left)
    }

    /// Runs `work` on the link, inside its wrappers. A capture is next to it, and so sees what a wire would carry.
    #[inline]
    pub(super) fn with_link<R>(&mut self, work: impl FnOnce(&mut dyn Link, &mut Dispatcher) -> R) -> R {
        let (mut capture, mut injector);
        let mut link: &mut dyn Link = &mut *self.link;
        if let Some(Wrappers { tap, faults }) = self.wrappers.as_deref_mut() {
            if let Some(tap) = tap {
                capture = Wrapped { link, wrapper: tap };
                link = &mut capture;
            }
            if let Some(faults) = faults {
                injector = Wrapped { link, wrapper: faults };
                link = &mut injector;
            }
        }
        work(link, &mut self.dispatcher)
    }

    /// Runs `work` on the link as it was given. What that receives still meets the faults.
    pub(super) fn with_bare_link<R>(&mut self, work: impl FnOnce(&mut dyn Any, &mut dyn Sink) -> R) -> R {
        match self.wrappers.as_mut().and_then(|wrappers| wrappers.faults.as_mut()) {
            None => work(&mut *self.link, &mut self.dispatcher),
            Some(faults) => work(&mut *self.link, &mut Arrivals { faults, sink: &mut self.dispatcher }),
        }
    }

    pub(super) fn rewrap(&mut self, change: impl FnOnce(&mut Wrappers)) {
        let mut wrappers = self.wrappers.take().unwrap_or_default();
        change(&mut wrappers);
        self.wrappers = Some(wrappers).filter(|it| it.tap.is_some() || it.faults.is_some());
        // Receiving tells the processes on this host whether to send frames.
        self.dispatcher.cx.now = self.dispatcher.cx.now.max(Instant::now());
        self.with_link(|link, dispatcher| link.receive(dispatcher, None));
    }

    fn faults(&self) -> Option<&PacketFaults> {
        self.wrappers.as_ref()?.faults.as_ref()
    }

    /// Sends a queue pair's held ACK, and returns the queue pair.
    pub(super) fn settle(&mut self, number: Qpn) -> Option<&mut QueuePair> {
        self.with_link(|link, Dispatcher { scheduler, cx, .. }| {
            scheduler.touch(number)?.queue_pair.flush_acknowledgement(cx, link);
            Some(link.flush())
        })?;
        self.dispatcher.scheduler.touch(number).map(|it| &mut it.queue_pair)
    }

    /// When a step is next needed if nothing arrives and nothing is pending.
    pub fn next_deadline(&self) -> Instant {
        let timers = self.dispatcher.scheduler.next_deadline();
        self.faults().map_or(timers, |faults| timers.min(faults.next_deadline()))
    }

    /// Its counters, with its link's.
    pub fn counters(&mut self) -> Counters {
        let mut counters = self.link.counters();
        counters += self.dispatcher.cx.counters;
        counters += self.faults().map(|faults| faults.counters).unwrap_or_default();
        counters
    }
}

#[inline(always)]
fn send(link: &mut dyn Link, Dispatcher { scheduler, cx, .. }: &mut Dispatcher, received: u32) -> Activity {
    let mut sent = if scheduler.has_work() { scheduler.transmit(cx, link, TRANSMIT_BATCH) } else { 0 };
    if sent >= TRANSMIT_BATCH && link.has_trains() {
        sent += scheduler.transmit(cx, link, TRAIN_BATCH - TRANSMIT_BATCH);
    }
    Activity { frames: received + sent, pending: link.flush() || scheduler.has_work() }
}

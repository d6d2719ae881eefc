//! A worker whose step looks at the same things as the real one's, in the same order.

use std::any::Any;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;

use crossbeam_channel::Receiver;

use super::Doorbell;
use super::mailbox::Mailboxes;
use crate::link::Sink;
use crate::models::Memory;
use crate::port::Port;
use crate::port::shm::ShmPort;
use crate::queue::ring::Consumer;
use crate::time::{Instant, Nanos};
use crate::wire::Qpn;

pub type Command = Box<dyn FnOnce(&mut Worker) + Send>;

#[derive(Clone, Copy, Default)]
pub struct Activity {
    pub frames: u32,
    pub pending: bool,
}

pub struct Parts {
    pub port: Option<ShmPort>,
    pub requests: Consumer<u8>,
    pub doorbell: Arc<Doorbell>,
    /// Written once for each frame, piece of mail and request.
    pub served: Arc<OwnedFd>,
}

pub struct Worker {
    pub link: Box<Link>,
    pub dispatcher: Dispatcher,
    /// Written in every step.
    pub region: Option<Arc<Memory>>,
    pub step_due: Instant,
    mailboxes: Arc<Mailboxes>,
    commands: Receiver<Command>,
    deposits_read: u64,
    doorbell: Arc<Doorbell>,
    served: Arc<OwnedFd>,
}

pub struct Link(Option<ShmPort>);

pub struct Dispatcher {
    pub scheduler: Scheduler,
    pub cx: Context,
}

impl Sink for Dispatcher {}

pub struct Context {
    pub now: Instant,
}

pub struct Scheduler {
    requests: Consumer<u8>,
    is_ready: bool,
}

impl Link {
    pub fn watch(&mut self, sleeper: Option<&mut dyn FnMut(BorrowedFd<'_>) -> bool>) -> bool {
        let (Some(port), is_watched) = (&mut self.0, sleeper.is_some()) else { return false };
        if sleeper.zip(port.descriptor()).is_some_and(|(sleeper, descriptor)| sleeper(descriptor)) {
            port.silence();
        }
        port.watch(is_watched)
    }
}

impl Scheduler {
    pub fn touch(&mut self, _: Qpn) -> Option<()> {
        self.is_ready = true;
        Some(())
    }

    pub fn has_work(&self) -> bool {
        self.is_ready
    }

    /// One request a step, so that a second is left pending.
    fn transmit(&mut self) -> usize {
        let waiting = if self.is_ready { self.requests.refresh() } else { 0 };
        self.is_ready = waiting > 1;
        (waiting != 0).then(|| self.requests.release()).iter().count()
    }
}

impl Worker {
    pub(super) fn new(parts: Parts, commands: Receiver<Command>, mailboxes: &Arc<Mailboxes>) -> Self {
        let (Parts { port, requests, doorbell, served }, mailboxes) = (parts, Arc::clone(mailboxes));
        let dispatcher = Dispatcher {
            scheduler: Scheduler { requests, is_ready: false },
            cx: Context { now: Instant(0) },
        };
        let (link, region, step_due) = (Box::new(Link(port)), None, Instant::NEVER);
        Self { link, dispatcher, region, step_due, mailboxes, commands, deposits_read: 0, doorbell, served }
    }

    pub fn step(&mut self, _: Instant) -> Activity {
        let (mailboxes, mut frames) = (Arc::clone(&self.mailboxes), 0);
        let (mailbox, deposits) = (&mailboxes[0], mailboxes[0].deposits());
        if deposits != std::mem::replace(&mut self.deposits_read, deposits) {
            while !self.commands.is_empty() {
                self.commands.try_recv().unwrap()(self);
            }
            frames += (0..mailbox.inbox.len()).map_while(|_| mailbox.inbox.pop()).count();
            for _ in (0..mailbox.doorbells.len()).map_while(|_| mailbox.doorbells.pop()) {
                self.doorbell.lower();
                self.dispatcher.scheduler.is_ready = true;
            }
        }
        if let Some(port) = &mut self.link.0 {
            frames += port.receive(usize::MAX);
            port.release();
        }
        self.send(frames)
    }

    pub fn transmit(&mut self, _: Instant) -> Activity {
        self.send(0)
    }

    fn send(&mut self, received: usize) -> Activity {
        let frames = received + self.dispatcher.scheduler.transmit();
        self.region.iter().for_each(|region| region.write(1));
        (0..frames).for_each(|_| self.served.write());
        Activity { frames: frames as u32, pending: self.dispatcher.scheduler.has_work() }
    }

    pub fn with_bare_link<R>(&mut self, work: impl FnOnce(&mut dyn Any, &mut dyn Sink) -> R) -> R {
        work(&mut *self.link, &mut self.dispatcher)
    }

    pub fn time_kept_waiting(&self, _: Instant) -> Option<Nanos> {
        None
    }

    pub fn next_deadline(&self) -> Instant {
        Instant::NEVER
    }

    pub fn localize(&mut self) {}
}

//! A worker whose step looks at the same things as the real one's, in the same order.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::Doorbell;
use super::mailbox::Switchboard;
use crate::models::Memory;
use crate::port::Port;
use crate::port::shm::ShmPort;
use crate::queue::ring::Consumer;
use crate::time::Instant;
use crate::wire::Qpn;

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
    pub links: Links,
    pub core: Dispatcher,
    /// Written in every step.
    pub region: Option<Arc<Memory>>,
    board: Arc<Switchboard>,
    doorbell: Arc<Doorbell>,
    served: Arc<OwnedFd>,
}

pub struct Links(Option<ShmPort>);

pub struct Dispatcher {
    pub scheduler: Scheduler,
}

pub struct Scheduler {
    requests: Consumer<u8>,
    is_ready: bool,
}

impl Links {
    pub fn all_ports(&mut self) -> impl Iterator<Item = &mut ShmPort> {
        self.0.iter_mut()
    }

    pub fn watch(&mut self, watched: bool) {
        self.all_ports().for_each(|port| port.watch(watched));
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
    pub(super) fn new(Parts { port, requests, doorbell, served }: Parts, board: &Arc<Switchboard>) -> Self {
        let core = Dispatcher { scheduler: Scheduler { requests, is_ready: false } };
        Self { links: Links(port), core, region: None, board: Arc::clone(board), doorbell, served }
    }

    pub fn step(&mut self, _: Instant) -> Activity {
        let board = Arc::clone(&self.board);
        let mailbox = &board.mailboxes[0];
        while !mailbox.commands.1.is_empty() {
            mailbox.commands.1.try_recv().unwrap()(self);
        }
        let mut frames = 0;
        for port in self.links.all_ports() {
            frames += port.receive(usize::MAX);
            port.release();
        }
        frames += (0..mailbox.inbox.len()).map_while(|_| mailbox.inbox.pop()).count();
        for _ in (0..mailbox.doorbells.len()).map_while(|_| mailbox.doorbells.pop()) {
            self.doorbell.lower();
            self.core.scheduler.is_ready = true;
        }
        self.send(frames)
    }

    pub fn transmit(&mut self, _: Instant) -> Activity {
        self.send(0)
    }

    fn send(&mut self, received: usize) -> Activity {
        let frames = received + self.core.scheduler.transmit();
        self.region.iter().for_each(|region| region.write(1));
        (0..frames).for_each(|_| self.served.write());
        Activity { frames: frames as u32, pending: self.core.scheduler.has_work() }
    }

    pub fn next_deadline(&self) -> Instant {
        Instant::NEVER
    }

    pub fn localize(&mut self) {}
}

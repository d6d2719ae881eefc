//! The ends of queue pairs and of processes: what must still leave, and what a survivor takes over.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::handle::{Engine, Mode};
use super::numbering::block_of;
use super::worker::Worker;
use crate::journal::{Ack, AckTable, Journal, NoCloser, Subject};
use crate::link::{Run, Sink};
use crate::path::Path;
use crate::queue::Cause;
use crate::time::{Instant, Nanos};
use crate::transport::Wait;
use crate::wire::{
    Addressing, Aeth, Envelope, Header, Kind, Opcode, OpenedFrame, Psn, Qpn, Service, Syndrome,
};

/// The longest that posted requests hold up the end of a queue pair or a process.
const DRAIN_LIMIT: Nanos = Nanos::millis(1000);
/// A window that stays shut this long has a peer that is gone or not ready, and an adapter would not wait either.
const WINDOW_PATIENCE: Nanos = Nanos::millis(20);
const DRAIN_INTERVAL: Duration = Duration::from_micros(100);
/// The most batches that one command sends or receives, since others' traffic may never end.
const BATCHES: usize = 64;

/// What keeps a queue pair's requests from leaving.
#[derive(Clone, Copy, PartialEq)]
enum Obstacle {
    None,
    /// This host: a lane that is full or still being made, or a full NIC.
    Link,
    /// The peer, while the worker has received this many packets. Answers to other queue pairs count,
    /// since this one may be in line behind them.
    Window(u64),
    /// The peer, while the queue pair itself has received this many. It has all that it may in flight.
    Answers(u64),
}

impl Engine {
    /// From now on, queue pairs note what they owe in a journal. It must come before the first of them.
    pub fn open_journal(&self) -> io::Result<()> {
        let _ = self.journal.set(Journal::new()?);
        self.copy_acks_to(None);
        Ok(())
    }

    /// A device whose peers are all in its own process has none.
    pub fn journal(&self) -> Option<&Journal> {
        self.journal.get()
    }

    /// Has ACKs noted in a server's table as well as the journal's, in place of any earlier server's.
    pub fn copy_acks_to(&self, table: Option<Arc<AckTable>>) {
        let tables: Vec<_> =
            self.journal().map(|it| Arc::clone(it.acks())).into_iter().chain(table).collect();
        self.call_each(move |worker| worker.dispatcher.cx.acks = tables.clone());
    }

    /// Enters the ACK of a reliable queue pair that is about to be connected.
    pub fn enter_ack(&self, number: Qpn, path: &Path, peer: Qpn) -> Result<(), NoCloser> {
        let header = ack_header(Ack { peer: peer.get(), psn: 0, msn: 0, at_nanos: 0 });
        self.journal().map_or(Ok(()), |journal| journal.enter(Subject::QueuePair(number), path, &header, &[]))
    }

    /// Forgets what a queue pair that is not connected owed. It also faults in its place in the tables.
    pub fn strike_ack(&self, number: Qpn) {
        if let Some(journal) = self.journal() {
            journal.strike(Subject::QueuePair(number));
            self.call(self.home_of(number), move |worker| {
                worker.dispatcher.cx.acks.iter().for_each(|table| table.clear(number))
            });
        }
    }

    /// Takes the ACKs that the process on this host that had `block` left behind. `last_ack` looks up
    /// that of one of its queue pairs.
    pub fn take_last_acks(&self, block: u8, last_ack: impl Fn(Qpn) -> Option<Ack> + Clone + Send + 'static) {
        // Its responses to READs must come first, and may pass from one worker to another.
        self.call_each(|worker| {
            worker.dispatcher.cx.now = Instant::now();
            worker.with_link(|link, dispatcher| (0..BATCHES).all(|_| link.receive(dispatcher, None) != 0))
        });
        self.call_each(move |worker| {
            let _ = (0..BATCHES).all(|_| worker.dispatcher.read_mail() != 0);
            for number in worker.dispatcher.scheduler.numbers() {
                worker.take_last_ack(number, |peer| (block_of(peer) == block).then(|| last_ack(peer))?);
            }
        });
    }

    /// Fails the queue pairs that are connected to `block` on this host, whose process has died.
    pub fn abort_connections_to(&self, block: u8) {
        self.call_each(|worker| (0..BATCHES).all(|_| worker.dispatcher.read_mail() != 0));
        self.with_each_queue_pair(move |_, queue_pair| {
            let (peer, path) = (queue_pair.settings().peer, &queue_pair.settings().path);
            if block_of(peer) == block && path.as_ref().is_some_and(|path| path.local) {
                queue_pair.abort(Cause::PeerDied { peer });
            }
        });
    }

    /// Returns once all that was posted has left, but for what a peer holds up.
    pub fn drain(&self) {
        let deadline = Instant::now() + DRAIN_LIMIT;
        for id in 0..self.workers() {
            for number in self.call(id, |worker| worker.dispatcher.scheduler.numbers()) {
                self.drain_queue_pair_until(number, deadline);
            }
        }
        while self.call_each(|worker| worker.link.flush()).contains(&true) && Instant::now() < deadline {
            std::thread::sleep(DRAIN_INTERVAL);
        }
    }

    /// The same for one queue pair.
    pub(super) fn drain_queue_pair(&self, number: Qpn) {
        if self.mode != Mode::Manual {
            self.drain_queue_pair_until(number, Instant::now() + DRAIN_LIMIT);
        }
    }

    fn drain_queue_pair_until(&self, number: Qpn, deadline: Instant) {
        let (mut last, mut since) = (Obstacle::None, Instant(0));
        loop {
            let obstacle = self.call(self.home_of(number), move |worker| worker.send_posted(number));
            let now = Instant::now();
            if std::mem::replace(&mut last, obstacle) != obstacle {
                since = now;
            }
            match obstacle {
                Obstacle::None => return,
                Obstacle::Window(_) | Obstacle::Answers(_) if now - since > WINDOW_PATIENCE => return,
                _ if now > deadline => return,
                _ => std::thread::sleep(DRAIN_INTERVAL),
            }
            self.poll();
        }
    }
}

impl Worker {
    fn send_posted(&mut self, number: Qpn) -> Obstacle {
        self.settle(number);
        let _ = (0..BATCHES)
            .all(|_| self.transmit(Instant::now()).frames != 0 && self.dispatcher.scheduler.is_ready(number));
        let is_ready = self.dispatcher.scheduler.is_ready(number);
        let Some(queue_pair) = self.dispatcher.scheduler.touch(number).map(|it| &mut it.queue_pair) else {
            return Obstacle::None;
        };
        let is_held = queue_pair.service() == Service::UnreliableDatagram && self.link.is_holding();
        match queue_pair.waits_for() {
            _ if is_ready || is_held => Obstacle::Link,
            Wait::Window | Wait::WindowUrgently => {
                Obstacle::Window(self.dispatcher.cx.counters.received_packets)
            }
            _ if queue_pair.sends_more_when_answered() => {
                Obstacle::Answers(queue_pair.counters().received_packets)
            }
            Wait::Nothing | Wait::Link => Obstacle::None,
        }
    }

    /// The ACK takes the way of any other, so it can do no more than one that the process had sent.
    fn take_last_ack(&mut self, number: Qpn, last_ack: impl Fn(Qpn) -> Option<Ack>) -> Option<()> {
        let queue_pair =
            self.dispatcher.scheduler.touch(number).map(|it| &it.queue_pair).filter(|it| it.awaits_peer())?;
        let path = queue_pair.settings().path.as_ref().filter(|path| path.local)?;
        let header = ack_header(last_ack(queue_pair.settings().peer).filter(|ack| ack.peer == number.get())?);
        let ours = *path.envelope.addressing();
        let envelope =
            Envelope::new(Addressing { source: ours.destination, destination: ours.source, ..ours });
        let mut frame = vec![0; envelope.frame_bytes(&header, 0)];
        envelope.seal(&mut frame.as_mut_slice().into(), ours.source_mac, &header, 0);
        let frame = OpenedFrame::new(frame.as_slice().into()).ok()?;
        self.dispatcher.take(&Run::one(frame.network, number, &frame.packet()));
        Some(())
    }
}

fn ack_header(Ack { peer, psn, msn, .. }: Ack) -> Header {
    Header {
        aeth: Aeth { syndrome: Syndrome::Ack, msn },
        ..Header::new(Opcode::reliable(Kind::Acknowledge), Qpn::new(peer), Psn::new(psn))
    }
}

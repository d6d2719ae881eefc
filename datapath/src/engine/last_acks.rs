//! The ACKs that a process owes when it ends: noting its own for a survivor, and taking a dead peer's.

use std::io;
use std::sync::Arc;

use super::handle::Engine;
use super::worker::{BATCHES_PER_COMMAND, Worker};
use crate::journal::{Ack, AckTable, Journal, NoCloser, Subject};
use crate::link::{Origin, Run, Sender, Sink};
use crate::path::Path;
use crate::port::Frame;
use crate::queue::Cause;
use crate::time::Instant;
use crate::wire::{Aeth, Header, Opcode, Psn, Qpn, Room, Service, Syndrome, block_of};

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

    /// Makes the end of a process look as a host's loss of power does. This one leaves nothing for its peers, and
    /// takes no notice of theirs. It must come before the first queue pair.
    pub fn make_deaths_silent(&self) {
        self.journal().inspect(|journal| journal.acks().mark_silent());
        self.copy_acks_to(None);
    }

    /// Whether they [were made so](Self::make_deaths_silent).
    pub fn are_deaths_silent(&self) -> bool {
        self.journal().is_some_and(|journal| journal.acks().is_silent())
    }

    /// Has ACKs noted in a server's table as well as the journal's, in place of any earlier server's.
    pub fn copy_acks_to(&self, table: Option<Arc<AckTable>>) {
        let tables = self.journal().map(|it| Arc::clone(it.acks())).into_iter().chain(table);
        let tables: Vec<_> = tables.filter(|_| !self.are_deaths_silent()).collect();
        self.call_each(move |worker| worker.dispatcher.cx.acks = tables.clone());
    }

    /// Enters the ACK of a reliable queue pair that is about to be connected.
    pub fn enter_ack(&self, number: Qpn, service: Service, path: &Path, peer: Qpn) -> Result<(), NoCloser> {
        let header = ack_header(service, Ack { peer: peer.get(), psn: 0, msn: 0, at_nanos: 0 });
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
        if self.are_deaths_silent() {
            return;
        }
        // Its responses to READs must come first, and may pass from one worker to another.
        self.call_each(|worker| {
            worker.dispatcher.cx.now = Instant::now();
            worker.with_link(|link, dispatcher| {
                (0..BATCHES_PER_COMMAND).all(|_| link.receive(dispatcher, None) != 0)
            })
        });
        self.call_each(move |worker| {
            let _ = (0..BATCHES_PER_COMMAND).all(|_| worker.dispatcher.read_mail() != 0);
            for number in worker.dispatcher.scheduler.numbers() {
                worker.take_last_ack(number, |peer| (block_of(peer) == block).then(|| last_ack(peer))?);
            }
        });
    }

    /// Fails the queue pairs that are connected to `block` on this host, whose process has died.
    pub fn abort_connections_to(&self, block: u8) {
        self.call_each(|worker| (0..BATCHES_PER_COMMAND).all(|_| worker.dispatcher.read_mail() != 0));
        self.with_each_queue_pair(move |_, queue_pair| {
            let (peer, path) = (queue_pair.settings().peer, &queue_pair.settings().path);
            if block_of(peer) == block && path.as_ref().is_some_and(|path| path.local) {
                queue_pair.abort(Cause::PeerDied { peer });
            }
        });
    }
}

impl Worker {
    /// The ACK takes the way of any other, so it can do no more than one that the process had sent.
    fn take_last_ack(&mut self, number: Qpn, last_ack: impl Fn(Qpn) -> Option<Ack>) -> Option<()> {
        let queue_pair =
            self.dispatcher.scheduler.touch(number).map(|it| &it.queue_pair).filter(|it| it.awaits_peer())?;
        let path = queue_pair.settings().path.as_ref().filter(|path| path.local)?;
        let ack = last_ack(queue_pair.settings().peer).filter(|ack| ack.peer == number.get())?;
        let header = ack_header(queue_pair.service(), ack);
        let (block, flow) = (block_of(queue_pair.settings().peer), path.envelope.reply_digest());
        let mut packet = vec![0; header.opcode.packet_bytes(0)];
        Room::bare(&mut packet).write_copy(&header, Frame::default());
        let origin = Origin::Process(Sender { block, flow, span: None }, None);
        self.dispatcher.take(&Run::one(origin, number, &packet[..].into()));
        Some(())
    }
}

fn ack_header(service: Service, Ack { peer, psn, msn, .. }: Ack) -> Header {
    Header {
        aeth: Aeth { syndrome: Syndrome::Ack, msn },
        ..Header::new(Opcode::acknowledge(service), Qpn::new(peer), Psn::new(psn))
    }
}

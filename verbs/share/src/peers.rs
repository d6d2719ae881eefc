//! Direct links between the processes of one user. One is made when a queue pair is connected to the other, or a
//! datagram for it is about to be posted.
//!
//! The caller makes its own lanes, so it can send before the other process has so much as woken. Two that
//! call each other at once end up with two sets, which does no harm: each sends on its first.
//!
//! A process listens under its block's name: an abstract one that it took, or one that a server gave it.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;

use xroce_datapath::journal::AckTable;
use xroce_datapath::limits::MAX_WORKERS;
use xroce_datapath::memory::may_pull_from;
use xroce_datapath::port::shm::{Depth, ShmPort};
use xroce_datapath::time::{Instant, Nanos};

use crate::blocks::{BLOCKS, Blocks};
use crate::diagnostics;
use crate::error::{Error, Result};
use crate::lobby::Lobby;
use crate::local::Local;
use crate::message::{End, IpcMessage};
use crate::socket::{self, Connection, Descriptor, Listener, Name, Ready, Watched};
use crate::spares::Spares;

/// How long a process that will not talk to us is left alone.
const REFUSED_FOR: Nanos = Nanos::millis(500);
/// A user may have only so many descriptors in flight, and a call that finds no room keeps its own meanwhile.
/// Beyond this many such calls the next waits.
const MAX_BACKLOG: usize = 16;
/// The longest that it does.
const BACKLOG_PATIENCE: Nanos = Nanos::millis(2000);

type Acks = HashMap<u8, Arc<AckTable>>;

#[derive(Default)]
pub(crate) struct Peers {
    /// Our claim to our block where there is no server. Anyone can call it.
    public: Option<Listener>,
    /// Our claim to it with a server, and the key to our user's sockets. Only who has that can call it.
    private: Option<(Listener, u64)>,
    lobby: Lobby,
    links: Vec<(u8, Connection)>,
    /// What each of them would owe us if it ended now.
    acks: Acks,
    /// The blocks that we reach through a server, while there is one.
    distant: Blocks,
    /// Those that are not called again before a time.
    refused: HashMap<u8, Instant>,
    backlog_since: Option<Instant>,
    pub spares: Spares,
    leaving: bool,
}

impl Peers {
    /// Takes a free block out of `choice`, at random, so that a restarted process does not reuse numbers that
    /// peers remember.
    pub fn claim_block(&mut self, ifindex: u32, choice: impl Iterator<Item = u8>) -> io::Result<Option<u8>> {
        let mut blocks: Vec<_> = choice.collect();
        xroce_datapath::random().shuffle(&mut blocks);
        for block in blocks {
            self.public = Listener::claim(ifindex, Name::Block(block))?;
            if self.public.is_some() {
                return Ok(Some(block));
            }
        }
        Ok(None)
    }

    /// Listens on the socket that a server sent with our block.
    pub fn take_block(&mut self, key: u64, mut descriptors: Vec<Descriptor>) -> io::Result<()> {
        let socket = descriptors.pop().ok_or_else(left_out)?;
        self.private = Some((Listener::on(socket)?, key));
        Ok(())
    }

    /// From now on only a server's members can call.
    pub fn withdraw_from_public(&mut self) {
        self.public = None;
    }

    fn listeners(&self) -> impl Iterator<Item = &Listener> {
        self.private.iter().map(|(listener, _)| listener).chain(&self.public)
    }

    pub fn watch(&self, watched: &mut Watched) {
        self.listeners().for_each(|listener| watched.listener(listener));
        self.lobby.watch(watched);
        self.links.iter().for_each(|(_, connection)| watched.connection(connection));
    }

    pub fn serve(&mut self, local: &Local, ready: &Ready) {
        if self.listeners().any(|listener| ready.has(&listener.0))
            || self.links.iter().any(|(_, connection)| ready.has(connection))
            || !self.lobby.is_empty()
            || !local.inbox.requests().is_empty()
        {
            self.spares.release();
            self.take_callers(local, ready);
            self.make_calls(local);
            self.spares.refill(&local.inbox.waker);
        }
    }

    fn take_callers(&mut self, local: &Local, ready: &Ready) {
        // Departures come first, since a newcomer may have the block of one who has gone.
        self.listen(local, ready);
        let public = self.public.iter().flat_map(|listener| listener.accept(ready));
        let private = self.private.iter().flat_map(|(listener, _)| listener.accept(ready));
        for mut connection in public.filter(|caller| is_own_user(local, caller)).chain(private) {
            connection.trusted = true;
            self.lobby.enter(connection);
        }
        // One at a time, since each brings descriptors that it will not keep.
        while let Some((mut connection, message, descriptors)) =
            self.lobby.take_introduced(|ahead, _| ahead.is_empty()).pop()
        {
            if let IpcMessage::Hello { block, workers: workers @ 1..=MAX_WORKERS } = message
                && BLOCKS.contains(&block)
                && block != local.engine.block()
            {
                match self.answer(local, block, &mut connection, workers, descriptors) {
                    Ok(()) => self.add(block, connection),
                    Err(error) => self.refuse(local, block, error),
                }
            }
        }
    }

    fn make_calls(&mut self, local: &Local) {
        let now = Instant::now();
        self.backlog_since = (self.backlog() > MAX_BACKLOG).then(|| self.backlog_since.unwrap_or(now));
        let must_wait = self.backlog_since.is_some_and(|since| now - since < BACKLOG_PATIENCE);
        for block in local.inbox.requests() {
            let is_known = self.links.iter().any(|(linked, _)| *linked == block)
                || self.refused.get(&block).is_some_and(|&until| now < until);
            if must_wait && !is_known {
                continue;
            }
            let failure = if is_known { None } else { self.call(local, block).err() };
            let errno = failure.and_then(|error| self.note_failure(local, block, error));
            self.publish(local);
            local.inbox.answer(block, errno);
        }
    }

    /// Tells those who post which blocks need no call.
    pub fn publish(&self, local: &Local) {
        let distant = self.distant.filter(|_| local.is_served());
        local.inbox.set_reached(self.links.iter().map(|&(block, _)| block).chain(distant).collect());
    }

    /// How many links have something that the other process has yet to be given.
    pub fn backlog(&self) -> usize {
        self.links.iter().filter(|(_, connection)| connection.backlog() != 0).count()
    }

    pub fn say_goodbye(&mut self) {
        if !std::mem::replace(&mut self.leaving, true) {
            self.links.iter_mut().for_each(|(_, connection)| connection.send(&IpcMessage::Goodbye));
        }
    }

    /// A server says that a process has ended. Of one that we are linked to, the link has told us.
    pub fn note_gone(&mut self, local: &Local, block: u8, died: bool) {
        if self.distant.remove(block) {
            local.report_departure(block, died);
        }
    }

    /// A server says who has a block. The others ended while we could not be told.
    pub fn note_survivors(&mut self, local: &Local, survivors: Blocks) {
        for block in self.distant.filter(|&block| !survivors.has(block)) {
            self.note_gone(local, block, true);
        }
    }

    fn call(&mut self, local: &Local, block: u8) -> Result<()> {
        let key = self.private.as_ref().filter(|_| local.is_served()).map(|&(_, key)| key);
        let ifindex = local.link.ifindex;
        let connection = match key.zip(local.run_directory.as_ref()) {
            Some((key, directory)) => Connection::dial(directory.block_socket(block, key).as_path()),
            None if rustix::process::geteuid().as_raw() == local.user => {
                Connection::dial((ifindex, Name::Block(block)))
            }
            None => {
                let name = Name::Caller(local.engine.block(), xroce_datapath::random().u64(..));
                Connection::dial_from(socket::bind((ifindex, name))?, (ifindex, Name::Block(block)))
            }
        };
        match connection? {
            Some(mut connection) if key.is_some() || connection.peer.user == Some(local.user) => {
                connection.trusted = true;
                let (workers, holder) = (local.engine.workers(), pull_source(local, &connection));
                let lanes = (0..workers).map(|_| ShmPort::create(Depth::Shallow));
                let (lanes, theirs): (Vec<_>, Vec<_>) = lanes.collect::<io::Result<_>>()?;
                let descriptors = own_acks(local).chain(theirs.into_iter().flatten().map(Arc::new));
                connection
                    .send_with(&IpcMessage::Hello { block: local.engine.block(), workers }, descriptors);
                for (number, lane) in lanes.into_iter().enumerate() {
                    local.switch.add_lane(number, block, lane, holder);
                }
                self.add(block, connection);
            }
            Some(stranger) => {
                return Err(Error::Denied(format!(
                    "the peer on this host is {}, and only `xroce serve` carries frames between users; run both as one user",
                    stranger.peer
                )));
            }
            None if key.is_some() => self.distant.insert(block),
            None => {}
        }
        Ok(())
    }

    /// Takes a caller's lanes, and makes those that it has too few workers for.
    fn answer(
        &mut self,
        local: &Local,
        block: u8,
        caller: &mut Connection,
        workers: usize,
        descriptors: Vec<Descriptor>,
    ) -> Result<()> {
        let (mut descriptors, holder) = (descriptors.into_iter(), pull_source(local, caller));
        let mut next = || descriptors.next().ok_or_else(left_out);
        self.acks.insert(block, AckTable::map(next()?)?);
        caller.send_with(&IpcMessage::Acks, own_acks(local));
        for number in 0..workers.max(local.engine.workers()) {
            let lane = if number < workers {
                ShmPort::adopt([next()?, next()?], Depth::Shallow)?
            } else {
                let (lane, theirs) = ShmPort::create(Depth::Shallow)?;
                caller.send_with(&IpcMessage::Lane { number }, theirs);
                lane
            };
            local.switch.add_lane(number, block, lane, holder);
        }
        Ok(())
    }

    fn add(&mut self, block: u8, mut connection: Connection) {
        if self.leaving {
            connection.send(&IpcMessage::Goodbye);
        }
        self.distant.remove(block);
        self.links.push((block, connection));
    }

    /// Returns the errno of a failure of this process's own, which is for the caller to report.
    fn note_failure(&mut self, local: &Local, block: u8, error: Error) -> Option<i32> {
        if let Error::System(cause) = &error {
            return cause.raw_os_error();
        }
        self.refuse(local, block, error);
        None
    }

    fn refuse(&mut self, local: &Local, block: u8, error: Error) {
        report_failure(error);
        self.links.retain(|(linked, _)| *linked != block);
        self.acks.remove(&block);
        self.refused.insert(block, Instant::now() + REFUSED_FOR);
        local.switch.remove_peer(block);
    }

    /// Reads what the linked processes have said, and deals with those that have gone.
    fn listen(&mut self, local: &Local, ready: &Ready) {
        let mut ended = Vec::new();
        for (block, connection) in self.links.iter_mut().filter(|(_, connection)| ready.has(connection)) {
            if let Err(end) = hear(local, *block, connection, &mut self.acks) {
                ended.push((*block, end.mismatch(connection.peer)));
            }
        }
        for (block, mismatch) in ended {
            if let Some(mismatch) = mismatch {
                self.refuse(local, block, mismatch);
                continue;
            }
            let mut closed: Vec<_> = self.links.extract_if(.., |(linked, _)| *linked == block).collect();
            // A second connection may have brought a lane, with frames in it.
            closed.iter_mut().for_each(|(_, connection)| _ = hear(local, block, connection, &mut self.acks));
            if !closed.is_empty() {
                local.switch.remove_peer(block);
                match self.acks.remove(&block) {
                    Some(acks) if acks.is_silent() => continue,
                    Some(acks) => local.engine.take_last_acks(block, move |from| acks.get(from)),
                    None => {}
                }
                local.report_departure(block, !closed.iter().any(|(_, connection)| connection.leaving));
            }
        }
    }
}

/// A device stays with the user who opened it. So a caller that has changed its user since names its block, whose
/// socket still has the credentials of that time.
fn is_own_user(local: &Local, caller: &Connection) -> bool {
    let holds_block = || {
        let holder = Connection::dial((local.link.ifindex, Name::Block(caller.claimed_block()?))).ok()??.peer;
        Some(holder.user == Some(local.user) && holder.process == caller.peer.process && holder.process != 0)
    };
    caller.peer.user == Some(local.user) || holds_block() == Some(true)
}

/// The peer's process, if we may pull from it.
fn pull_source(local: &Local, peer: &Connection) -> Option<u32> {
    Some(peer.peer.process).filter(|&process| local.pulls && process != 0 && may_pull_from(process))
}

fn own_acks(local: &Local) -> impl Iterator<Item = Arc<Descriptor>> {
    local.engine.journal().map(|journal| journal.share()).into_iter()
}

fn hear(local: &Local, block: u8, connection: &mut Connection, acks: &mut Acks) -> Result<(), End> {
    connection.converse(|connection, message, descriptors| {
        match message {
            IpcMessage::Acks => _ = acks.insert(block, adopt_acks(descriptors)?),
            IpcMessage::Lane { number } => {
                let lane = adopt_lane(descriptors, Depth::Shallow)?;
                local.switch.add_lane(number, block, lane, pull_source(local, connection));
            }
            _ => return Err(End::Closed),
        }
        Ok(())
    })
}

pub(crate) fn adopt_lane(descriptors: Vec<Descriptor>, depth: Depth) -> Result<ShmPort, End> {
    adopt(descriptors, |descriptors| ShmPort::adopt(descriptors, depth))
}

pub(crate) fn adopt_acks(descriptors: Vec<Descriptor>) -> Result<Arc<AckTable>, End> {
    adopt(descriptors, |[memory]| AckTable::map(memory))
}

fn adopt<const N: usize, T>(
    descriptors: Vec<Descriptor>,
    map: impl FnOnce([Descriptor; N]) -> io::Result<T>,
) -> Result<T, End> {
    descriptors.try_into().map_err(|_| left_out()).and_then(map).map_err(|error| {
        report_failure(error.into());
        End::Closed
    })
}

/// Why a message has too few descriptors: the kernel leaves out those that we have no numbers for.
fn left_out() -> io::Error {
    io::Error::from_raw_os_error(libc::EMFILE)
}

fn report_failure(error: Error) {
    diagnostics::say(format_args!("cannot link to another process: {error}"));
}

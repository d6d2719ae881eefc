//! Direct links between the processes of one user. One is made when a worker first has a frame for it.
//!
//! The caller makes its own lanes, so it can send before the other process has so much as woken. Two that
//! call each other at once end up with two sets, which does no harm: each sends on its first.
//!
//! A process listens under its block's name: an abstract one that it took, or one that a server gave it.

use std::collections::HashMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use xroce_datapath::journal::AckTable;
use xroce_datapath::limits::MAX_WORKERS;
use xroce_datapath::port::shm::{Depth, ShmPort};
use xroce_datapath::time::{Instant, Nanos};

use crate::diagnostics;
use crate::directory::{BLOCKS, Blocks};
use crate::error::{Error, Result};
use crate::local::Local;
use crate::message::{End, IpcMessage};
use crate::socket::{Connection, Descriptor, Listener, Lobby, Name, Ready, Watched};
use crate::switch::Route;

/// How long frames for a block that nobody has are dropped, before another asks again.
const VACANT_FOR: Nanos = Nanos::millis(10);
/// The same for a block whose process will not talk to us.
const REFUSED_FOR: Nanos = Nanos::millis(500);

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
    /// The blocks that we reach through a server.
    distant: Blocks,
    leaving: bool,
}

impl Peers {
    /// Takes a free block out of `choice`, at random, so that a restarted process does not reuse numbers that
    /// peers remember.
    pub fn claim_block(&mut self, ifindex: u32, choice: impl Iterator<Item = u8>) -> io::Result<Option<u8>> {
        let mut blocks: Vec<_> = choice.collect();
        // The thread's own generator would give a forked child the same numbers as its sibling.
        fastrand::Rng::with_seed(Instant::now().0).shuffle(&mut blocks);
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
        let socket = descriptors.pop().ok_or(io::Error::from_raw_os_error(libc::EMFILE))?;
        self.private = Some((Listener::on(socket)?, key));
        Ok(())
    }

    /// From now on only a server's members can call.
    pub fn withdraw_from_public(&mut self) {
        self.public = None;
    }

    pub fn watch(&self, watched: &mut Watched) {
        let private = self.private.iter().map(|(listener, _)| listener);
        private.chain(&self.public).for_each(|listener| watched.listener(listener));
        self.lobby.watch(watched);
        self.links.iter().for_each(|(_, connection)| watched.connection(connection));
    }

    pub fn serve(&mut self, local: &Local, ready: &Ready) {
        // Departures come first, since a newcomer may have the block of one who has gone.
        self.listen(local, ready);
        let public = self.public.iter().flat_map(|listener| listener.accept(ready));
        let private = self.private.iter().flat_map(|(listener, _)| listener.accept(ready));
        for mut connection in public.filter(|it| it.peer.user == Some(local.user)).chain(private) {
            connection.trusted = true;
            self.lobby.enter(connection);
        }
        for (mut connection, message) in self.lobby.take_introduced(|_, _| true) {
            if let IpcMessage::Hello { block, workers: workers @ 1..=MAX_WORKERS } = message
                && BLOCKS.contains(&block)
                && block != local.engine.block()
            {
                match offer_lanes(local, block, &mut connection, workers..local.engine.workers()) {
                    Ok(()) => self.add(block, connection),
                    Err(error) => self.refuse(local, block, error),
                }
            }
        }
        for block in local.exchange.take_requests() {
            if !self.links.iter().any(|(linked, _)| *linked == block) {
                self.call(local, block).unwrap_or_else(|error| self.refuse(local, block, error));
            }
        }
    }

    pub fn say_goodbye(&mut self) {
        if !std::mem::replace(&mut self.leaving, true) {
            self.links.iter_mut().for_each(|(_, connection)| connection.send(&IpcMessage::Goodbye));
        }
    }

    /// A server says that a process has ended. Of one that we are linked to, the link has told us.
    pub fn note_gone(&mut self, local: &Local, block: u8, died: bool) {
        if self.distant.remove(block) {
            local.switch.set_route(block, Route::Unknown);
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
        let connection = match key.zip(local.run_directory.as_ref()) {
            Some((key, directory)) => Connection::dial(directory.block_socket(block, key).as_path()),
            None => Connection::dial((local.link.ifindex, Name::Block(block))),
        };
        match connection? {
            Some(mut connection) if key.is_some() || connection.peer.user == Some(local.user) => {
                connection.trusted = true;
                let workers = local.engine.workers();
                connection.send(&IpcMessage::Hello { block: local.engine.block(), workers });
                offer_lanes(local, block, &mut connection, 0..workers)?;
                self.add(block, connection);
            }
            Some(stranger) => {
                return Err(Error::Denied(format!(
                    "the peer on this host is {}, and only `xroce serve` carries frames between users; run both as one user",
                    stranger.peer
                )));
            }
            None if key.is_some() => {
                self.distant.insert(block);
                local.switch.set_route(block, Route::ThroughOwner);
            }
            None => local.switch.set_route(block, Route::Absent(Instant::now() + VACANT_FOR)),
        }
        Ok(())
    }

    /// Without their server, other blocks must be asked for anew.
    pub fn forget_distant(&mut self, local: &Local) {
        std::mem::take(&mut self.distant).for_each(|block| local.switch.set_route(block, Route::Unknown));
    }

    fn add(&mut self, block: u8, mut connection: Connection) {
        if self.leaving {
            connection.send(&IpcMessage::Goodbye);
        }
        self.distant.remove(block);
        self.links.push((block, connection));
    }

    fn refuse(&mut self, local: &Local, block: u8, error: Error) {
        diagnostics::say(error);
        self.links.retain(|(linked, _)| *linked != block);
        self.acks.remove(&block);
        local.switch.set_route(block, Route::Absent(Instant::now() + REFUSED_FOR));
    }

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
                local.switch.set_route(block, Route::Unknown);
                if let Some(acks) = self.acks.remove(&block) {
                    local.engine.take_last_acks(block, move |from| acks.get(from));
                }
                local.report_departure(block, !closed.iter().any(|(_, connection)| connection.leaving));
            }
        }
    }
}

fn hear(local: &Local, block: u8, connection: &mut Connection, acks: &mut Acks) -> Result<(), End> {
    connection.converse(|_, message, descriptors| {
        match message {
            IpcMessage::Acks => _ = acks.insert(block, adopt_acks(descriptors)?),
            IpcMessage::Lane { number } => local.switch.add_lane(number, block, adopt_lane(descriptors)?),
            _ => return Err(End::Closed),
        }
        Ok(())
    })
}

fn offer_lanes(local: &Local, block: u8, connection: &mut Connection, numbers: Range<usize>) -> Result<()> {
    if let Some(journal) = local.engine.journal() {
        connection.send_with(&IpcMessage::Acks, vec![journal.share()?]);
    }
    for number in numbers {
        let (lane, descriptors) = ShmPort::create(Depth::Shallow)?;
        connection.send_with(&IpcMessage::Lane { number }, descriptors.into());
        local.switch.add_lane(number, block, lane);
    }
    Ok(())
}

pub(crate) fn adopt_lane(descriptors: Vec<Descriptor>) -> Result<ShmPort, End> {
    adopt(descriptors, ShmPort::adopt)
}

pub(crate) fn adopt_acks(descriptors: Vec<Descriptor>) -> Result<Arc<AckTable>, End> {
    adopt(descriptors, |[memory]| AckTable::map(memory))
}

fn adopt<const N: usize, T>(
    descriptors: Vec<Descriptor>,
    map: impl FnOnce([Descriptor; N]) -> io::Result<T>,
) -> Result<T, End> {
    // The kernel leaves out the descriptors that we have no numbers for.
    let descriptors = descriptors.try_into().map_err(|_| io::Error::from_raw_os_error(libc::EMFILE));
    descriptors.and_then(map).map_err(|error| {
        diagnostics::say(format_args!("cannot link to another process: {}", Error::from(error)));
        End::Closed
    })
}

//! What `xroce serve` keeps that no other owner does: its members' claims, the processes that have a block but no
//! connection, and the memory that it spends on each user.

mod claim_file;
mod known_ids;
mod ledger;
mod log;

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::fs::{FallocateFlags, fallocate, fstat};
use xroce_datapath::journal::ServedAcks;
use xroce_datapath::wire::{Gid, Qpn, block_of};

use self::known_ids::KnownIds;
pub(crate) use self::ledger::Denial;
use self::ledger::Ledger;
use self::log::Log;
pub(crate) use self::log::{Event, Visitor};
use crate::admission::foreign_block;
use crate::blocks::{BLOCKS, Blocks};
use crate::credentials::ROOT;
use crate::error::Result;
use crate::local::Local;
use crate::mad::{Addressee, MadPrefix};
use crate::message::{IpcMessage, Objection};
use crate::run_directory::RunDirectory;
use crate::socket::Connection;
use crate::timeouts::TAKEOVER_TIMEOUT;

/// The limit for one user, since each lane is 4 MiB of the server's memory.
const MAX_LANES: usize = 256;
/// A dying process's sockets close within moments of each other, and one that lives may stay away for
/// long. So the time between looks at the absent doubles, from the first of these to the second.
const FIRST_LOOK: Duration = Duration::from_millis(1);
const LATEST_LOOK: Duration = Duration::from_millis(256);

pub(crate) struct Serving {
    pub ledger: Ledger,
    pub known_ids: KnownIds,
    pub log: Log,
    /// The blocks that are no member's just now, and whether each said goodbye.
    absent: HashMap<u8, bool>,
    /// When to look whether those still live, and how long after that to look again.
    next_look: (Instant, Duration),
    /// Where each block notes the messages that it takes.
    acks: HashMap<u8, ServedAcks>,
    /// Root's processes that had the interface before us, and until when nobody else is admitted. Their
    /// claims are not in the ledger until they come.
    expected: (Blocks, Instant),
    /// Connections that have ended with descriptors unread, which the kernel counts against us, and their lanes.
    unread: Vec<(Connection, usize)>,
}

impl Serving {
    pub fn new(local: &Local, directory: RunDirectory, expected: Blocks) -> Result<Self> {
        let log = Log::start(local, directory.listen_for_knocks()?)?;
        let (ledger, now) = (Ledger::open(local, directory)?, Instant::now());
        Ok(Self {
            absent: ledger.blocks().map(|block| (block, false)).collect(),
            ledger,
            known_ids: KnownIds::default(),
            log,
            next_look: (now, FIRST_LOOK),
            expected: (expected, now + TAKEOVER_TIMEOUT),
            acks: HashMap::new(),
            unread: Vec::new(),
        })
    }

    /// Whether a user must try again later.
    pub fn defers(&self, user: u32) -> bool {
        user != ROOT && !self.expected.0.is_empty() && Instant::now() < self.expected.1
    }

    /// Refuses `wanted` more lanes to a user whose members have `held`, if that is too many.
    pub fn check_lanes(&mut self, user: u32, held: usize, wanted: usize) -> Result<(), Objection> {
        self.unread.retain(|(connection, _)| connection.has_unread());
        let unread = self.unread.iter().filter(|(connection, _)| connection.peer.user == Some(user));
        let held = held + unread.map(|(_, lanes)| lanes).sum::<usize>();
        if held + wanted <= MAX_LANES {
            return Ok(());
        }
        Err(Objection::Exhausted(format!(
            "user {user} has {held} of the {MAX_LANES} lanes that `xroce serve` allows each user, and this \
             process needs {wanted}; end one of the user's processes, or use fewer workers"
        )))
    }

    /// Finds an applicant's block: the one that it names, or else a new one, which it is sent.
    pub fn assign_block(
        &mut self,
        local: &Local,
        applicant: &mut Connection,
        user: u32,
        named: Option<u8>,
    ) -> Result<u8, Objection> {
        let choice: Blocks = match (named, named.and_then(|block| self.ledger.user_of(block))) {
            (Some(block), Some(holder)) if holder == user => return Ok(block),
            // It had the block before there was a server.
            (Some(block), None)
                if BLOCKS.contains(&block) && (user == ROOT || !self.expected.0.has(block)) =>
            {
                Blocks::only(block)
            }
            (Some(block), _) => return Err(foreign_block(local, block)),
            (None, _) => BLOCKS.filter(|&block| !self.expected.0.has(block)).collect(),
        };
        let (block, key, socket) = self.ledger.allot(local, user, choice)?;
        applicant.send_with(&IpcMessage::Block { block, key }, vec![socket]);
        self.note_absent(block, false);
        Ok(block)
    }

    /// Has a new member note its ACKs where we can read them.
    pub fn ask_for_acks(&mut self, block: u8, member: &mut Connection) -> Result<(), Objection> {
        let (acks, theirs) = ServedAcks::create()?;
        member.send_with(&IpcMessage::Acks, vec![theirs]);
        self.acks.insert(block, acks);
        Ok(())
    }

    /// The ACKs that an ended process left, each with the block that it is for. There is at most one for
    /// each queue pair that had let that process send to it.
    pub fn last_acks(&mut self, block: u8) -> impl Iterator<Item = (u8, IpcMessage)> + use<> {
        let noted = self.acks.remove(&block).into_iter().flat_map(|acks| acks.read(block));
        let owed = noted.filter_map(|(from, ack)| {
            let (to, recipient) = (ack.peer, block_of(Qpn::new(ack.peer)));
            let message = IpcMessage::LastAck { from: from.get(), to, psn: ack.psn };
            self.ledger.hears(recipient, to, block).then_some((to, (recipient, message)))
        });
        owed.collect::<HashMap<_, _>>().into_values()
    }

    /// The block that a connection manager's message from `source` to `host` goes to, which may then answer it.
    pub fn direct(&mut self, message: &MadPrefix, source: Gid, host: Gid) -> Option<u8> {
        let block = match message.addressee(host) {
            Addressee::Port(port) => self.ledger.listener(port)?,
            Addressee::Block(block) => self.ledger.user_of(block).and(Some(block))?,
        };
        self.known_ids.note(message, source, block);
        Some(block)
    }

    pub fn note_arrival(&mut self, block: u8) {
        self.absent.remove(&block);
        self.ledger.begin_restating(block);
    }

    pub fn note_restated(&mut self, local: &Local, block: u8) {
        self.expected.0.remove(block);
        self.ledger.end_restating(local, block);
    }

    /// Takes what is left of a member. Its claims stand for as long as its process lives.
    pub fn note_dismissal(&mut self, block: u8, mut connection: Connection, lanes: Vec<OwnedFd>) {
        self.note_absent(block, connection.leaving);
        for memory in &lanes {
            // The process may keep the memfd. Pages that it touches from now on are its own.
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fstat(memory).and_then(|status| fallocate(memory, flags, 0, status.st_size as u64));
        }
        connection.hang_up();
        if connection.has_unread() {
            self.unread.push((connection, lanes.len()));
        }
    }

    /// Frees the block of a process that has ended, and returns the news.
    pub fn release(&mut self, local: &Local, block: u8) -> IpcMessage {
        self.ledger.release(local, block);
        self.known_ids.forget(block);
        IpcMessage::Gone { block, died: self.absent.remove(&block) != Some(true) }
    }

    pub fn absent(&self) -> Blocks {
        self.absent.keys().copied().collect()
    }

    /// When to look next whether they still live.
    pub fn deadline(&self) -> Option<Instant> {
        (!self.absent.is_empty()).then_some(self.next_look.0)
    }

    /// Whether that time has come, in which case it is set anew.
    pub fn take_due_look(&mut self) -> bool {
        let (now, (due, interval)) = (Instant::now(), self.next_look);
        if now >= due {
            self.next_look = (now + interval, LATEST_LOOK.min(2 * interval));
        }
        now >= due
    }

    fn note_absent(&mut self, block: u8, said_goodbye: bool) {
        self.absent.insert(block, said_goodbye);
        self.next_look = (Instant::now(), FIRST_LOOK);
    }
}

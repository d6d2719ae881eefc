//! What a device owes its peers, kept where it outlives the process.
//!
//! An adapter and its kernel outlive a program: what was received is acknowledged, and every connection is
//! ended. Here both are written down beforehand, in shared memory, so no code has to run as the process ends.
//!
//! | Owed | Written | Settled by |
//! |---|---|---|
//! | An ACK on this host | To the [`AckTable`], for each message | The peer itself, or `xroce serve` between users |
//! | An ACK to another host | The same, and its headers once to the [`Journal`] | The closer |
//! | The end of a connection to another host | To the journal, as its state changes | The closer |
//!
//! The closer is a small process, which is started with the first entry that names another host.

mod acks;
#[cfg(test)]
mod closer;
mod launch;
mod layout;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::fs::SealFlags;

pub use self::acks::{AckTable, ServedAcks};
pub use self::layout::Ack;
use self::layout::{Flow, HEAD_BYTES, RECORD_BYTES, Record, TABLE_BYTES};
use crate::descriptors::Kept;
use crate::fork::NotInherited;
use crate::path::Path;
use crate::sync::Mutex;
use crate::wire::{Header, ICRC_BYTES, Qpn};

/// What an entry is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    /// A reliable queue pair. Its entry is an ACK, which gets its PSN and MSN from the table.
    QueuePair(Qpn),
    /// A connection, by its communication ID. Its entry is a datagram that is safe to repeat.
    Connection(u32),
}

/// Why an entry will not be sent. The connection itself works all the same.
#[derive(Debug, thiserror::Error)]
#[error(
    "other hosts will not be told if this process is killed, since xroce-closer cannot start: {0}; it needs \
     five descriptors, one process (`ulimit -u`), and a `vm.memfd_noexec` below 2"
)]
pub struct NoCloser(io::Error);

/// One device's journal. What is still in it when it is dropped is sent, as after a death.
#[derive(Debug)]
pub struct Journal {
    memory: Arc<NotInherited<OwnedFd>>,
    acks: Arc<AckTable>,
    /// The network namespace that its closer must run in.
    namespace: Kept<File>,
    index: Mutex<Index>,
}

#[derive(Debug, Default)]
struct Index {
    /// Where in the memory each entry is.
    places: HashMap<Subject, usize>,
    vacant: Vec<usize>,
    closer: Closer,
}

#[derive(Debug, Default)]
enum Closer {
    #[default]
    NotStarted,
    Waiting {
        _lifeline: NotInherited<OwnedFd>,
    },
    Impossible,
}

impl Journal {
    /// An empty journal, for a device in the calling thread's network namespace.
    pub fn new() -> io::Result<Self> {
        let memory = Arc::new(acks::create(SealFlags::empty())?);
        let acks = AckTable::map(&memory)?;
        let namespace = Kept::new(File::open("/proc/thread-self/ns/net")?);
        Ok(Self { memory, acks, namespace, index: Mutex::default() })
    }

    /// The table that the device's queue pairs should write.
    pub fn acks(&self) -> &Arc<AckTable> {
        &self.acks
    }

    /// A descriptor from which a process of the same user can [map](AckTable::map) that table.
    pub fn share(&self) -> Arc<NotInherited<OwnedFd>> {
        Arc::clone(&self.memory)
    }

    /// Makes this packet the subject's entry. One for this host needs none, since its peer sees us end.
    pub fn enter(
        &self,
        subject: Subject,
        path: &Path,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), NoCloser> {
        if path.local || self.acks.is_silent() {
            self.strike(subject);
            return Ok(());
        }
        let mut index = self.index.lock();
        let Index { places, vacant, closer } = &mut *index;
        let end = TABLE_BYTES + (places.len() + vacant.len()) * RECORD_BYTES;
        let place = *places.entry(subject).or_insert_with(|| vacant.pop().unwrap_or(end));
        let written = self.write(place, &record(subject, path, header, payload).to_bytes());
        written.and_then(|()| self.start(closer)).map_err(NoCloser)
    }

    /// Takes the subject's entry out, if it has one.
    pub fn strike(&self, subject: Subject) {
        let mut index = self.index.lock();
        if let Some(place) = index.places.remove(&subject) {
            // This fails only where the entry could not be written either.
            let _ = self.write(place, &[0; RECORD_BYTES]);
            index.vacant.push(place);
        }
    }

    fn write(&self, place: usize, bytes: &[u8]) -> io::Result<()> {
        Ok(rustix::io::pwrite(&self.memory, bytes, place as u64).map(drop)?)
    }

    fn start(&self, closer: &mut Closer) -> io::Result<()> {
        // The first process of a PID namespace takes all the others with it.
        if !matches!(closer, Closer::NotStarted) || rustix::process::getpid().is_init() {
            return Ok(());
        }
        let launched = launch::launch(self.memory.as_fd(), self.namespace.as_fd()).inspect_err(|error| {
            let shortages = [libc::EMFILE, libc::ENFILE, libc::ENOMEM, libc::EAGAIN];
            if !error.raw_os_error().is_some_and(|code| shortages.contains(&code)) {
                *closer = Closer::Impossible;
            }
        });
        *closer = Closer::Waiting { _lifeline: launched? };
        Ok(())
    }
}

fn record(subject: Subject, path: &Path, header: &Header, payload: &[u8]) -> Record {
    let (envelope, addressing) = (&path.envelope, path.envelope.addressing());
    let (frame, payload_at) = (envelope.frame([0; 6], header, payload), envelope.payload_offset(header));
    let packet = &frame[payload_at - header.opcode.header_bytes()..frame.len() - ICRC_BYTES];
    debug_assert!(packet.iter().skip(HEAD_BYTES).all(|&byte| byte == 0));
    Record {
        flow: Flow {
            source: addressing.source.ip(),
            destination: addressing.destination.ip(),
            interface: padded(path.interface.as_bytes()),
            traffic_class: addressing.traffic_class,
            udp_port: addressing.destination_port,
        },
        slot: if let Subject::QueuePair(number) = subject { number.get() as u16 } else { 0 },
        packet_bytes: packet.len() as u16,
        head: padded(packet),
    }
}

fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

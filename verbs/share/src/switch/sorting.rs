//! Which processes a packet is for.
//!
//! A queue pair number says so in its top byte. Two name no process: every process has a QP 1, so there
//! the message says, and a multicast datagram is for all who have claimed its group.
//!
//! Those two take a look-up. A server has the answers in its [`Table`], and its members leave the question
//! to it. Without a server they are in the directory.

use std::sync::Arc;

use xroce_datapath::engine::block_of;
use xroce_datapath::time::{Instant, Nanos};
use xroce_datapath::wire::{Gid, Packet, Qpn};

use super::management::{MadPrefix, SIDR_REQ};
use super::served::Table;
use crate::directory::{BLOCKS, Blocks, Cover, Directory, SERVER_BLOCK, ServicePort};

/// How long a worker remembers who is in a group, and so how long after a claim all of them know of it.
pub const GROUP_DELAY: Nanos = Nanos::millis(1);
const REMEMBERED_GROUPS: usize = 16;

/// Who knows which process has a port or a group.
#[derive(Clone, Debug, Default)]
pub enum Lookup {
    /// Nobody needs to: this device is all of its host.
    #[default]
    Alone,
    /// The kernel.
    Directory(Arc<Directory>),
    /// The server that this device is a member of.
    AtServer,
    /// This device, which is the server.
    Serving(Table),
}

pub(super) struct Sorter {
    pub block: u8,
    pub lookup: Lookup,
    /// Groups, their blocks, and until when that is believed.
    groups: Box<[(Gid, Blocks, Instant); REMEMBERED_GROUPS]>,
}

impl Sorter {
    pub fn new(block: u8) -> Self {
        Self { block, lookup: Lookup::Alone, groups: Default::default() }
    }

    /// Whatever is for nobody is ours, to be refused or counted as the protocol says.
    #[inline]
    pub fn recipients(&mut self, packet: &Packet<'_>) -> Blocks {
        match packet.header.destination {
            Qpn::MULTICAST => self.group(packet.network.destination()),
            Qpn::MANAGEMENT => self.manager(packet),
            to if BLOCKS.contains(&block_of(to)) => Blocks::only(block_of(to)),
            _ => Blocks::only(self.block),
        }
    }

    fn group(&mut self, group: Gid) -> Blocks {
        let ours = Blocks::only(self.block);
        let directory = match &self.lookup {
            Lookup::Alone | Lookup::AtServer => return ours,
            Lookup::Serving(table) => {
                return Some(table.group(group)).filter(|it| !it.is_empty()).unwrap_or(ours);
            }
            Lookup::Directory(directory) => directory,
        };
        let (entry, now) =
            (&mut self.groups[usize::from(group.octets()[15]) % REMEMBERED_GROUPS], Instant::now());
        if entry.0 != group || now >= entry.2 {
            *entry = (group, directory.group(group), now + GROUP_DELAY);
        }
        if entry.1.is_empty() { ours } else { entry.1 }
    }

    /// The live block whose connection manager a message is for.
    fn manager(&mut self, packet: &Packet<'_>) -> Blocks {
        let ours = Blocks::only(self.block);
        let Some(message) = MadPrefix::of(packet) else { return ours };
        let port = message.service_port().map(|number| {
            let cover = Cover::address(packet.network.destination().ip());
            ServicePort { datagram: message.attribute() == SIDR_REQ, number, cover }
        });
        let named = message.receiver_id().to_be_bytes()[0];
        let block = match (&self.lookup, port) {
            (Lookup::Alone, _) => None,
            (Lookup::Directory(directory), _) => {
                port.map_or(Some(named), |port| directory.listener(port)).filter(|&it| directory.is_alive(it))
            }
            // The server sends back what is for nobody.
            (Lookup::AtServer, Some(_)) => Some(SERVER_BLOCK),
            (Lookup::AtServer, None) => Some(named).filter(|block| BLOCKS.contains(block)),
            (Lookup::Serving(table), _) => port
                .map_or(table.alive.has(named).then_some(named), |port| table.listener(port))
                .inspect(|&block| table.note(&message, packet.network.source(), block)),
        };
        block.map_or(ours, Blocks::only)
    }
}

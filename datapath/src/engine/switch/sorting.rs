//! Which processes a packet is for.
//!
//! A queue pair number says so in its top byte. Two name no process: every process has a QP 1, so there
//! the message says, and a multicast datagram is for all who have claimed its group.
//!
//! Those two take a look-up. A server has the answers in its [`Table`], and its members leave the question
//! to it. Without a server they are in the directory, which anyone can make slow by filling it with claims.
//! So a slow look-up is followed by a rest from its kind, and the worker keeps most of its time for other frames.

use std::sync::Arc;

use rustix::time::{ClockId, clock_gettime};

use super::management::{Message, SIDR_REQ};
use super::served::Table;
use crate::directory::{BLOCKS, Blocks, Cover, Directory, SERVER_BLOCK, ServicePort};
use crate::engine::numbering::block_of;
use crate::time::{Instant, Nanos};
use crate::wire::{Gid, Packet, Qpn};

/// How long a worker remembers who is in a group, and so how long after a claim all of them know of it.
pub const GROUP_DELAY: Nanos = Nanos::millis(1);
const REMEMBERED_GROUPS: usize = 16;

/// An ordinary look-up is a few system calls, and takes a small part of this.
const SLOW_LOOKUP: Nanos = Nanos::micros(200);
/// How many times as long as a slow look-up the rest after it is.
const REST_FACTOR: u64 = 10;
const LONGEST_REST: Nanos = Nanos::millis(50);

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

/// When look-ups of one kind may go on.
#[derive(Default)]
struct Rest {
    until: Instant,
}

impl Rest {
    /// Runs `look_up`, unless it is time to rest.
    fn pace<T>(&mut self, now: Instant, look_up: impl FnOnce() -> T) -> Option<T> {
        (now >= self.until).then(|| {
            let start = processor_time();
            let found = look_up();
            self.earn(Instant::now(), processor_time() - start);
            found
        })
    }

    fn earn(&mut self, now: Instant, cost: Nanos) {
        if cost >= SLOW_LOOKUP {
            self.until = now + cost.times(REST_FACTOR).min(LONGEST_REST);
        }
    }
}

/// The thread's own, so that a look-up does not count as slow because the worker was descheduled.
fn processor_time() -> Instant {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    Instant(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

pub(super) struct Sorter {
    pub block: u8,
    pub lookup: Lookup,
    /// Groups, their blocks, and until when that is believed.
    groups: Box<[(Gid, Blocks, Instant); REMEMBERED_GROUPS]>,
    group_rest: Rest,
    listener_rest: Rest,
}

impl Sorter {
    pub fn new(block: u8) -> Self {
        let (groups, group_rest, listener_rest) = Default::default();
        Self { block, lookup: Lookup::Alone, groups, group_rest, listener_rest }
    }

    /// For a datagram of our own, whose cost is this process's to choose.
    pub fn recipients_without_rest(&mut self, packet: &Packet<'_>) -> Blocks {
        (self.group_rest, self.listener_rest) = Default::default();
        self.recipients(packet)
    }

    /// Whatever is for nobody is ours, to be refused or counted as the protocol says. Only a request
    /// that comes during a rest has no recipient: a refusal would be final, and its sender will repeat it.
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
        if (entry.0 != group || now >= entry.2)
            && let Some(blocks) = self.group_rest.pace(now, || directory.group(group))
        {
            *entry = (group, blocks, now + GROUP_DELAY);
        }
        if entry.0 != group || entry.1.is_empty() { ours } else { entry.1 }
    }

    /// The live block whose connection manager a message is for.
    fn manager(&mut self, packet: &Packet<'_>) -> Blocks {
        let ours = Blocks::only(self.block);
        let Some(message) = Message::of(packet) else { return ours };
        let port = message.service_port().map(|number| {
            let cover = Cover::address(packet.network.destination().ip());
            ServicePort { datagram: message.attribute() == SIDR_REQ, number, cover }
        });
        let named = message.receiver_id().to_be_bytes()[0];
        let block = match (&self.lookup, port) {
            (Lookup::Alone, _) => None,
            (Lookup::Directory(directory), Some(port)) => {
                match self.listener_rest.pace(Instant::now(), || directory.listener(port)) {
                    Some(listener) => listener.filter(|&block| directory.is_alive(block)),
                    None => return Blocks::default(),
                }
            }
            (Lookup::Directory(directory), None) => Some(named).filter(|&block| directory.is_alive(block)),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_lookup_earns_a_bounded_rest() {
        let rest_after = |cost| {
            let mut rest = Rest::default();
            rest.earn(Instant(0), cost);
            rest.until - Instant(0)
        };
        let costs = [Nanos::micros(20), Nanos::millis(1), Nanos::millis(900)];
        assert_eq!(costs.map(rest_after), [0, 10, 50].map(Nanos::millis));

        let mut rest = Rest { until: Instant(100) };
        assert_eq!([99, 100].map(|now| rest.pace(Instant(now), || now)), [None, Some(100)]);
    }
}

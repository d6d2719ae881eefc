//! Which processes a packet is for.
//!
//! A queue pair number says so in its top byte. Two name no process: every process has a QP 1, so there
//! the message says, and a multicast datagram is for all who have claimed its group.
//!
//! Those two take a look-up in the directory, which anyone can make slow by filling it with claims. So a
//! slow look-up is followed by a rest from its kind, and the worker keeps most of its time for other frames.

use std::sync::Arc;

use rustix::time::{ClockId, clock_gettime};

use super::Exchange;
use crate::directory::{BLOCKS, Blocks, Cover, ServicePort};
use crate::engine::numbering::block_of;
use crate::time::{Instant, Nanos};
use crate::wire::{Gid, Packet, Qpn, Service};

/// How long a worker remembers who is in a group, and so how long after a claim all of them know of it.
pub const GROUP_DELAY: Nanos = Nanos::millis(1);
const REMEMBERED_GROUPS: usize = 16;

/// An ordinary look-up is a few system calls, and takes a small part of this.
const SLOW_LOOKUP: Nanos = Nanos::micros(200);
/// How many times as long as a slow look-up the rest after it is.
const REST_FACTOR: u64 = 10;
const LONGEST_REST: Nanos = Nanos::millis(50);

// Places in a management datagram of the communication manager (IBA 13.4.3, 12.6, 12.11).
const CLASS: usize = 1;
const ATTRIBUTE: usize = 16;
const FIRST_ID: usize = 24;
const SECOND_ID: usize = 28;
const REP_QUEUE_PAIR: usize = 36;
const SERVICE_PORT: usize = 38;
const REQ_QUEUE_PAIR: usize = 56;
const PREFIX_BYTES: usize = 60;

const COMMUNICATION_CLASS: u8 = 7;
const REQ: u16 = 0x10;
const REP: u16 = 0x13;
const SIDR_REQ: u16 = 0x17;
const SIDR_REP: u16 = 0x18;

/// The start of a message between connection managers. An ID has its maker's block in the top byte.
pub(super) struct Message([u8; PREFIX_BYTES]);

impl Message {
    pub fn of(packet: &Packet<'_>) -> Option<Self> {
        let fits = packet.header.destination == Qpn::MANAGEMENT
            && packet.header.opcode.belongs_to(Service::UnreliableDatagram)
            && packet.payload.len() >= PREFIX_BYTES;
        fits.then(|| Self(packet.payload.array(0))).filter(|message| message.0[CLASS] == COMMUNICATION_CLASS)
    }

    /// The block of the sender's ID. A reply to a look-up has none.
    pub fn sender(&self) -> Option<u8> {
        (self.word(ATTRIBUTE) != SIDR_REP).then_some(self.0[FIRST_ID])
    }

    /// The block of the queue pair that a request or a reply offers.
    pub fn offered(&self) -> Option<u8> {
        match self.word(ATTRIBUTE) {
            REQ => Some(self.0[REQ_QUEUE_PAIR]),
            REP => Some(self.0[REP_QUEUE_PAIR]),
            _ => None,
        }
    }

    fn word(&self, at: usize) -> u16 {
        u16::from_be_bytes([self.0[at], self.0[at + 1]])
    }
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
    /// Without one, this device is all of its host.
    pub exchange: Option<Arc<Exchange>>,
    /// Groups, their blocks, and until when that is believed.
    groups: Box<[(Gid, Blocks, Instant); REMEMBERED_GROUPS]>,
    group_rest: Rest,
    listener_rest: Rest,
}

impl Sorter {
    pub fn new(block: u8) -> Self {
        let (groups, group_rest, listener_rest) = Default::default();
        Self { block, exchange: None, groups, group_rest, listener_rest }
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
        let Some(exchange) = &self.exchange else { return ours };
        let (entry, now) =
            (&mut self.groups[usize::from(group.octets()[15]) % REMEMBERED_GROUPS], Instant::now());
        if (entry.0 != group || now >= entry.2)
            && let Some(blocks) = self.group_rest.pace(now, || exchange.directory.group(group))
        {
            *entry = (group, blocks, now + GROUP_DELAY);
        }
        if entry.0 != group || entry.1.is_empty() { ours } else { entry.1 }
    }

    /// The live block whose connection manager a message is for.
    fn manager(&mut self, packet: &Packet<'_>) -> Blocks {
        let ours = Blocks::only(self.block);
        let (Some(exchange), Some(message)) = (&self.exchange, Message::of(packet)) else { return ours };
        let directory = &exchange.directory;
        let block = match message.word(ATTRIBUTE) {
            attribute @ (REQ | SIDR_REQ) => {
                let (number, cover) =
                    (message.word(SERVICE_PORT), Cover::address(packet.network.destination().ip()));
                let port = ServicePort { datagram: attribute == SIDR_REQ, number, cover };
                match self.listener_rest.pace(Instant::now(), || directory.listener(port)) {
                    Some(listener) => listener.unwrap_or(self.block),
                    None => return Blocks::default(),
                }
            }
            SIDR_REP => message.0[FIRST_ID],
            _ => message.0[SECOND_ID],
        };
        if block != self.block && directory.is_alive(block) { Blocks::only(block) } else { ours }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_requests_and_replies_offer_a_queue_pair() {
        let offered = |attribute: u16| {
            // Each byte says where it is in the message, which follows a header of 24 bytes.
            let mut bytes = std::array::from_fn(|at| (at as u8).wrapping_sub(24));
            bytes[ATTRIBUTE..][..2].copy_from_slice(&attribute.to_be_bytes());
            Message(bytes).offered()
        };
        assert_eq!([REQ, REP, SIDR_REQ, SIDR_REP].map(offered), [Some(32), Some(12), None, None]);
    }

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

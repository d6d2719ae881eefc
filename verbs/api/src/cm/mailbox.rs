//! Queue pair 1, an ordinary datagram queue pair that carries the connection manager's messages.
//!
//! Nothing here blocks. A message whose next hop is not known yet is held back, so that an absent
//! host delays no other. What cannot be sent or held is lost, as it might be on the wire.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use xroce_datapath::journal::Subject;
use xroce_datapath::wire::{Header, Kind, Opcode, Position, Psn, Trailer};

use super::protocol::{CommunicationId, DATAGRAM_BYTES, Path, Transmit};
use crate::limits::Resource;
use crate::{
    Access, Address, AddressHandle, Capacities, CompletionChannel, CompletionQueue, Data, Device, ErrorKind,
    GRH_BYTES, MemoryRegion, Mtu, Qpn, QueuePair, QueuePairOptions, Result, SendRequest, Service, Status,
};

/// The Q_Key of queue pair 1 on every adapter.
const MANAGEMENT_QKEY: u32 = 0x8001_0000;
const SLOT_BYTES: usize = GRH_BYTES + DATAGRAM_BYTES;
const RECEIVES: u32 = 1024;
const SENDS: u32 = 256;
const MAX_HELD: usize = 1024;
/// Routes are remembered only briefly, and only so many, so they need no other upkeep.
const ROUTE_LIFETIME: Duration = Duration::from_secs(1);
const MAX_ROUTES: usize = 256;

pub(super) struct Mailbox {
    queue_pair: QueuePair,
    slots: MemoryRegion,
    received: CompletionQueue,
    sent: CompletionQueue,
    in_flight: usize,
    /// Messages with the time at which they are given up.
    held: VecDeque<(Arc<AddressHandle>, [u8; DATAGRAM_BYTES], Instant)>,
    routes: HashMap<Path, (Arc<AddressHandle>, Mtu)>,
    routes_since: Instant,
}

impl Mailbox {
    /// Opens queue pair 1. `channel` gets an event when there is something to [receive](Self::receive).
    pub fn open(device: &Device, channel: &CompletionChannel) -> Result<Self> {
        let domain = device.create_internal_domain()?;
        let received = device.create_completion_queue_as(Resource::Internal, RECEIVES, Some(channel), 0)?;
        let sent = device.create_completion_queue_as(Resource::Internal, SENDS, None, 0)?;
        let inline_bytes = DATAGRAM_BYTES as u32;
        let queue_pair = domain.create_management_queue_pair(&QueuePairOptions {
            receive_completions: received.clone(),
            capacities: Capacities {
                send_depth: SENDS,
                receive_depth: RECEIVES,
                inline_bytes,
                ..Default::default()
            },
            signal_all: true,
            ..QueuePairOptions::new(Service::UnreliableDatagram, &sent)
        })?;
        queue_pair.activate(MANAGEMENT_QKEY)?;
        let slots = domain.register(vec![0; RECEIVES as usize * SLOT_BYTES], Access::LOCAL_WRITE)?;
        let (held, routes) = Default::default();
        let mailbox = Self {
            queue_pair,
            slots,
            received,
            sent,
            in_flight: 0,
            held,
            routes,
            routes_since: Instant::now(),
        };
        (0..RECEIVES).try_for_each(|slot| mailbox.offer_slot(slot.into()))?;
        Ok(mailbox)
    }

    pub fn device(&self) -> &Device {
        self.queue_pair.domain().device()
    }

    /// Hands over each datagram that has arrived, with the way back and the largest MTU on that way.
    pub fn receive(&mut self, now: Instant, mut deliver: impl FnMut(Path, Mtu, &[u8])) {
        self.received.arm(false);
        let _ = self.received.clone().poll_each(RECEIVES as usize, |completion| {
            let (mut grh, mut datagram) = ([0; GRH_BYTES], [0; DATAGRAM_BYTES]);
            let start = completion.id as usize * SLOT_BYTES;
            self.slots.read_at(start, &mut grh);
            self.slots.read_at(start + GRH_BYTES, &mut datagram);
            if completion.status == Status::Success
                && let Some(path) = self.way_back(&grh)
                && let Some((_, mtu)) = self.route(now, path)
            {
                deliver(path, mtu, &datagram[..completion.bytes as usize - GRH_BYTES]);
            }
            if completion.status != Status::Flushed {
                let _ = self.offer_slot(completion.id);
            }
        });
        self.device().engine().note_satisfied();
    }

    /// Sends what was held back and can go now, and then `new`.
    pub fn send(&mut self, now: Instant, new: impl Iterator<Item = Transmit>) {
        for (route, bytes, expiry) in std::mem::take(&mut self.held) {
            if now < expiry {
                self.send_or_hold(route, bytes, expiry);
            }
        }
        for Transmit { path, bytes } in new {
            if let Some((route, _)) = self.route(now, path) {
                self.send_or_hold(route, bytes, now + ROUTE_LIFETIME);
            }
        }
    }

    /// Leaves a connection's last word in the journal, or takes it out.
    pub fn journal(&mut self, now: Instant, id: CommunicationId, last_word: Option<Transmit>) {
        let entry = last_word.and_then(|Transmit { path, bytes }| Some((self.route(now, path)?.0, bytes)));
        let (Some(journal), subject) = (self.device().engine().journal(), Subject::Connection(id.0)) else {
            return;
        };
        let Some((route, bytes)) = entry else { return journal.strike(subject) };
        let opcode = Opcode::new(Service::UnreliableDatagram, Kind::Send, Position::Only, Trailer::None);
        let header = Header {
            queue_key: MANAGEMENT_QKEY,
            source: Qpn::MANAGEMENT,
            ..Header::new(opcode, Qpn::MANAGEMENT, Psn::default())
        };
        journal.enter(subject, &route.path, &header, &bytes).unwrap_or_else(crate::diagnostics::say);
    }

    /// Whether [`send`](Self::send) should be called again soon.
    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// Whether any message has yet to reach the wire.
    pub fn is_busy(&mut self) -> bool {
        self.reap();
        self.is_holding() || self.in_flight != 0
    }

    fn send_or_hold(&mut self, route: Arc<AddressHandle>, bytes: [u8; DATAGRAM_BYTES], expiry: Instant) {
        if self.in_flight == SENDS as usize {
            self.reap();
        }
        // The next hop may become known at any moment, and this must not overtake what waited for it.
        let is_behind =
            || self.held.iter().any(|(held, ..)| Arc::ptr_eq(&held.path.next_hop, &route.path.next_hop));
        if route.path.next_hop.mac().is_some() && self.in_flight < SENDS as usize && !is_behind() {
            let request =
                SendRequest::send(Data::Inline(&bytes)).to(&route, Qpn::MANAGEMENT, MANAGEMENT_QKEY);
            match self.queue_pair.post_send(request) {
                Ok(()) => return self.in_flight += 1,
                Err(error) if error.kind() != ErrorKind::QueueFull => return,
                Err(_) => {}
            }
        }
        if self.held.len() < MAX_HELD {
            self.held.push_back((route, bytes, expiry));
        }
    }

    fn reap(&mut self) {
        if self.in_flight != 0 {
            self.in_flight -= self.sent.poll_each(self.in_flight, drop).unwrap_or(0);
            self.device().engine().note_satisfied();
        }
    }

    fn route(&mut self, now: Instant, path: Path) -> Option<(Arc<AddressHandle>, Mtu)> {
        if self.routes.len() == MAX_ROUTES || now - self.routes_since > ROUTE_LIFETIME {
            self.routes.clear();
            self.routes_since = now;
        }
        if !self.routes.contains_key(&path) {
            let address = Address {
                source_index: Some(path.gid_index),
                traffic_class: path.traffic_class,
                service_level: path.service_level,
                ..Address::new(path.remote)
            };
            let (route, mtu) = self.queue_pair.domain().create_unresolved_address_handle(&address).ok()?;
            self.routes.insert(path, (Arc::new(route), mtu));
        }
        self.routes.get(&path).cloned()
    }

    fn way_back(&self, grh: &[u8; GRH_BYTES]) -> Option<Path> {
        let sender =
            self.device().reply_address(grh).ok().filter(|it| !it.destination.ip().is_multicast())?;
        let entry = self.device().gid(sender.source_index?).ok()?;
        Some(Path {
            traffic_class: sender.traffic_class & !3,
            ..Path::new(entry.gid.ip(), sender.destination.ip(), entry.index)
        })
    }

    fn offer_slot(&self, slot: u64) -> Result<()> {
        let start = slot as usize * SLOT_BYTES;
        self.queue_pair.post_receive(slot, &[self.slots.slice(start..start + SLOT_BYTES)])
    }
}

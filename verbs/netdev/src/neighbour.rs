//! The next hops in use, and the probes that make the kernel find or confirm their MACs.
//!
//! The kernel speaks ARP and neighbour discovery; this module only prompts it and reads the result.
//! Entries that an administrator or a routing daemon made are never changed.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use netlink_packet_core::{Emitable, NLM_F_CREATE};
use netlink_packet_route::RouteNetlinkMessage::{GetNeighbour, NewNeighbour};
use netlink_packet_route::neighbour::{
    NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourHeader, NeighbourMessage, NeighbourState,
};
use rustix::net::SendFlags;
use xroce_datapath::netdev::netlink::{Attributes, Netlink};
use xroce_datapath::netdev::{Mac, NextHop};
use xroce_datapath::thread::Waker;

use crate::link::family;
use crate::lookup::Question;
use crate::{LocalAddress, sys};

/// The time between a probe's looks at the kernel's entry. It is well inside the half second that
/// stock programs retry for, so that a connection survives a change of MAC.
const STEP: Duration = Duration::from_millis(200);
/// A probe lasts at least this long, so a neighbour is probed at most once in this time.
const MIN_PROBE_TIME: Duration = Duration::from_secs(1);
/// Time for the three solicitations that the kernel sends by default.
const MAX_PROBE_TIME: Duration = Duration::from_secs(3);

const DISCARD_PORT: u16 = 9;
/// From linux/neighbour.h: present on entries that the kernel keeps resolved for a daemon.
const NDA_FLAGS_EXT: u16 = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Key {
    ifindex: u32,
    ip: IpAddr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Status {
    /// There is no MAC.
    Unknown,
    /// There is a MAC that nothing has confirmed lately.
    Unconfirmed,
    Reachable,
    /// Somebody else maintains the entry.
    Static,
}

/// A row of the kernel's neighbour table.
pub(crate) struct Entry {
    key: Key,
    status: Status,
    mac: Option<Mac>,
}

impl Entry {
    pub fn parse(payload: &[u8]) -> Option<Self> {
        let header = NeighbourHeader::parse(payload).ok()?;
        let attributes = Attributes(&payload[header.buffer_len()..]);
        let state = u16::from(header.state);
        let maintained = header.flags.bits() & libc::NTF_EXT_LEARNED != 0
            || attributes.get(NDA_FLAGS_EXT).u32().is_some_and(|flags| flags != 0);
        let status = match state {
            _ if maintained || state & (libc::NUD_PERMANENT | libc::NUD_NOARP) != 0 => Status::Static,
            libc::NUD_REACHABLE => Status::Reachable,
            libc::NUD_STALE | libc::NUD_DELAY | libc::NUD_PROBE => Status::Unconfirmed,
            _ => Status::Unknown,
        };
        // A bridge's forwarding entries come by the same messages.
        let is_ip = matches!(u8::from(header.family).into(), libc::AF_INET | libc::AF_INET6);
        let ip = attributes.get(libc::NDA_DST).ip().filter(|_| is_ip)?;
        let mac = attributes.get(libc::NDA_LLADDR).array().filter(|_| status != Status::Unknown);
        Some(Self { key: Key { ifindex: header.ifindex, ip }, status, mac })
    }
}

impl Key {
    fn message(self, state: NeighbourState, flags: NeighbourFlags) -> NeighbourMessage {
        let mut message = NeighbourMessage::default();
        message.header.family = family(self.ip);
        message.header.ifindex = self.ifindex;
        message.header.state = state;
        message.header.flags = flags;
        message.attributes.push(NeighbourAttribute::Destination(match self.ip {
            IpAddr::V4(ip) => NeighbourAddress::Inet(ip),
            IpAddr::V6(ip) => NeighbourAddress::Inet6(ip),
        }));
        message
    }

    /// Reads the kernel's entry into `hop`.
    fn read(self, netlink: &mut Netlink, hop: &NextHop) -> Status {
        let request = GetNeighbour(self.message(NeighbourState::None, NeighbourFlags::empty()));
        let Ok(entry) = netlink.get(request, Entry::parse) else { return Status::Unknown };
        if let Some(mac) = entry.mac {
            hop.learn(mac);
        }
        entry.status
    }

    /// Needs CAP_NET_ADMIN.
    fn set_state(self, netlink: &mut Netlink, state: NeighbourState) -> io::Result<()> {
        netlink.change(NewNeighbour(self.message(state, NeighbourFlags::empty())), 0)
    }

    /// Has the kernel act as if it had a packet for the neighbour. Without CAP_NET_ADMIN that takes a
    /// real one. A failure needs no report: the probe then times out.
    fn solicit(self, netlink: &mut Netlink) {
        let request = NewNeighbour(self.message(NeighbourState::None, NeighbourFlags::Use));
        let _ = netlink.change(request, NLM_F_CREATE).or_else(|_| self.send_empty_datagram());
    }

    fn send_empty_datagram(self) -> io::Result<()> {
        let socket = sys::udp_socket(self.ip)?;
        sys::bind_to_interface(&socket, self.ifindex)?;
        let flags = SendFlags::DONTROUTE | SendFlags::DONTWAIT;
        rustix::net::sendto(&socket, &[], flags, &SocketAddr::new(self.ip, DISCARD_PORT))?;
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Starting,
    /// The kernel is asking at the MAC that it has.
    Confirming,
    /// The kernel is asking the whole link.
    Searching,
    Answered,
}

struct Probe {
    stage: Stage,
    started: Instant,
    due: Instant,
}

impl Probe {
    /// Takes the step that is due, and returns whether there will be another.
    fn step(&mut self, now: Instant, key: Key, hop: &NextHop, netlink: &mut Netlink) -> bool {
        if self.stage == Stage::Answered || now >= self.started + MAX_PROBE_TIME {
            return false;
        }
        self.stage = match (self.stage, key.read(netlink, hop)) {
            (_, Status::Static) if hop.mac().is_some() => Stage::Answered,
            (stage, Status::Static) => stage,
            (Stage::Starting, Status::Reachable | Status::Unconfirmed) => {
                if key.set_state(netlink, NeighbourState::Probe).is_ok() {
                    Stage::Confirming
                } else {
                    key.solicit(netlink);
                    Stage::Searching
                }
            }
            (_, Status::Reachable) => Stage::Answered,
            (stage, status) => {
                // Left alone, the kernel would go on asking at the old MAC for seconds.
                if (stage, status) == (Stage::Confirming, Status::Unconfirmed) {
                    let _ = key.set_state(netlink, NeighbourState::None);
                }
                key.solicit(netlink);
                Stage::Searching
            }
        };
        self.due = if self.stage == Stage::Answered { self.started + MIN_PROBE_TIME } else { now + STEP };
        true
    }
}

/// A next hop, for the flows of one route that began at one neighbour.
struct Tracked {
    hop: Weak<NextHop>,
    /// The first of those flows, which the others follow.
    question: Question,
    key: Key,
    probe: Option<Probe>,
}

/// Every next hop that somebody holds, by source, destination and traffic class.
#[derive(Default)]
pub(crate) struct Neighbours {
    tracked: HashMap<(IpAddr, IpAddr, u8), Vec<Tracked>>,
}

impl Neighbours {
    /// The next hop for a flow whose route leads from `via` through `ip`.
    pub fn next_hop(
        &mut self,
        netlink: &mut Netlink,
        question: Question,
        via: &LocalAddress,
        ip: IpAddr,
        alarm: &Arc<Waker>,
    ) -> Arc<NextHop> {
        if self.tracked.len() == self.tracked.capacity() {
            self.forget_unused();
        }
        let key = Key { ifindex: via.ifindex, ip };
        let alike =
            self.tracked.entry((via.ip, question.destination, question.flow.traffic_class)).or_default();
        alike.retain(|tracked| tracked.hop.strong_count() > 0);
        let known =
            alike.iter().filter(|tracked| tracked.key == key).find_map(|tracked| tracked.hop.upgrade());
        let hop = known.unwrap_or_else(|| {
            let hop = NextHop::unresolved(ip, &via.interface, via.vlan, Arc::clone(alarm));
            alike.push(Tracked { hop: Arc::downgrade(&hop), question, key, probe: None });
            hop
        });
        let status = key.read(netlink, &hop);
        if hop.mac().is_none() || matches!(status, Status::Unknown | Status::Unconfirmed) {
            hop.start_afresh();
        }
        hop
    }

    /// Follows a change that the kernel announced.
    pub fn update(&self, entry: &Entry) {
        let hops = self.tracked.values().flatten().filter(|tracked| tracked.key == entry.key);
        for (hop, mac) in hops.filter_map(|tracked| tracked.hop.upgrade().zip(entry.mac)) {
            hop.learn(mac);
        }
    }

    /// Looks every route up again. One that has gone, or now leaves by another interface, keeps its neighbour.
    pub fn reroute(&mut self, netlink: &mut Netlink) {
        for Tracked { hop, question, key, probe } in self.tracked.values_mut().flatten() {
            if let Some(hop) = hop.upgrade()
                && let Some(ip) = question.neighbour(netlink, key.ifindex).filter(|&ip| ip != key.ip)
            {
                (key.ip, *probe) = (ip, None);
                hop.move_to(ip);
                key.read(netlink, &hop);
            }
        }
    }

    /// Reads every entry again, after announcements were lost or the link changed.
    pub fn refresh(&self, netlink: &mut Netlink) {
        for (key, hop) in self.hops() {
            if key.read(netlink, &hop) == Status::Unknown {
                hop.suspect();
            }
        }
    }

    /// Starts and advances probes, and returns when the next step is due.
    pub fn probe(&mut self, netlink: &mut Netlink, now: Instant) -> Option<Instant> {
        self.forget_unused();
        for Tracked { hop, key, probe, .. } in self.tracked.values_mut().flatten() {
            if let Some(hop) = hop.upgrade().filter(|hop| hop.is_suspected()) {
                let running = probe.get_or_insert(Probe { stage: Stage::Starting, started: now, due: now });
                if running.due <= now && !running.step(now, *key, &hop, netlink) {
                    *probe = None;
                    hop.conclude();
                }
            }
        }
        self.tracked.values().flatten().filter_map(|tracked| Some(tracked.probe.as_ref()?.due)).min()
    }

    /// Fails whatever is unresolved, since nobody will resolve it now.
    pub fn abandon(&self) {
        self.hops().for_each(|(_, hop)| hop.conclude());
    }

    fn forget_unused(&mut self) {
        self.tracked.retain(|_, alike| {
            alike.retain(|tracked| tracked.hop.strong_count() > 0);
            !alike.is_empty()
        });
    }

    fn hops(&self) -> impl Iterator<Item = (Key, Arc<NextHop>)> {
        self.tracked.values().flatten().filter_map(|tracked| Some((tracked.key, tracked.hop.upgrade()?)))
    }
}

//! Two managers on a link that a test can make faulty, on a clock that jumps to the next deadline.

mod captures;
mod duplicates;
mod exchanges;
mod faults;

use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use xroce_datapath::wire::{Mtu, Psn, Qpn};

use super::mad::{Body, Mad};
use super::*;

const CLIENT: usize = 0;
const SERVER: usize = 1;
const PORT: u16 = 7174;
const ADDRESSES: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(198, 18, 0, 1)), IpAddr::V4(Ipv4Addr::new(198, 18, 0, 2))];
const ROUTE: Route = Route {
    mtu: Mtu::Bytes4096,
    flow_label: 0xabcde,
    traffic_class: 0x6a,
    hop_limit: 64,
    service_level: 3,
    ack_timeout: 14,
};

fn path(side: usize) -> Path {
    Path::new(ADDRESSES[side], ADDRESSES[1 - side], 0)
}

fn binding(space: PortSpace) -> Binding {
    Binding { space, scope: Scope::Any, port: PORT }
}

fn manager(seed: u64) -> Manager {
    Manager::new(seed, 0x5a, Mtu::Bytes4096, seed)
}

fn offer(queue_pair: u32) -> Offer {
    Offer::new(Qpn::new(queue_pair))
}

fn padded(data: &[u8], bytes: usize) -> Vec<u8> {
    [data, &vec![0; bytes - data.len()]].concat()
}

fn sent(manager: &mut Manager) -> Vec<Body> {
    let transmits = std::iter::from_fn(|| manager.poll_transmit());
    transmits.map(|transmit| Mad::decode(&transmit.bytes).unwrap().body).collect()
}

/// What the link does to one message.
#[derive(Clone, Copy, Debug)]
enum Fate {
    Deliver,
    Lose,
    /// Delivers it, and delivers it again this much later.
    Repeat(Duration),
    Delay(Duration),
}

struct Link {
    now: Instant,
    sides: [Manager; 2],
    notices: [Vec<(CommunicationId, Notice)>; 2],
    /// The fates of the next messages, in the order they are sent. Any further ones are delivered.
    fates: Box<dyn Iterator<Item = Fate>>,
    in_flight: Vec<(Instant, usize, [u8; DATAGRAM_BYTES])>,
    messages: usize,
}

impl Link {
    /// A link whose server listens in both port spaces.
    fn new() -> Self {
        let (now, mut sides) = (Instant::now(), [manager(1), manager(2)]);
        sides[SERVER].listen(now, binding(PortSpace::Tcp), 0);
        sides[SERVER].listen(now, binding(PortSpace::Udp), 0);
        let (notices, in_flight) = Default::default();
        Self { now, sides, notices, fates: Box::new(std::iter::empty()), in_flight, messages: 0 }
    }

    fn connect(&mut self, space: PortSpace, offer: Offer) -> CommunicationId {
        self.sides[CLIENT].connect(self.now, space, path(CLIENT), (40_000, PORT), ROUTE, offer).unwrap()
    }

    /// Connects the two queue pairs with no time passing.
    fn establish(&mut self, client_queue_pair: u32, server_queue_pair: u32) -> [CommunicationId; 2] {
        let client = self.connect(PortSpace::Tcp, offer(client_queue_pair));
        self.deliver();
        let (server, Notice::Requested { .. }) = self.last_notice(SERVER) else { panic!("no request") };
        self.sides[SERVER].claim(server);
        self.sides[SERVER].accept(self.now, server, offer(server_queue_pair)).unwrap();
        self.deliver();
        assert!(matches!(self.last_notice(CLIENT), (_, Notice::Replied(_))));
        self.sides[CLIENT].establish(client).unwrap();
        self.deliver();
        assert_eq!(self.last_notice(SERVER), (server, Notice::Established));
        [client, server]
    }

    #[track_caller]
    fn last_notice(&mut self, side: usize) -> (CommunicationId, Notice) {
        self.notices[side].pop().expect("a notice")
    }

    /// Carries messages until none is due.
    fn deliver(&mut self) {
        for _ in 0..1000 {
            self.collect();
            let Some(due) = self.in_flight.iter().position(|&(at, ..)| at <= self.now) else { return };
            let (_, side, bytes) = self.in_flight.remove(due);
            self.sides[side].handle_datagram(self.now, path(side), &bytes);
        }
        panic!("the two sides answer each other for ever");
    }

    fn collect(&mut self) {
        for (side, manager) in self.sides.iter_mut().enumerate() {
            manager.assert_consistent();
            self.notices[side].extend(std::iter::from_fn(|| manager.poll_notice()));
            while let Some(Transmit { bytes, .. }) = manager.poll_transmit() {
                self.messages += 1;
                let delays: &[Duration] = match self.fates.next().unwrap_or(Fate::Deliver) {
                    Fate::Deliver => &[Duration::ZERO],
                    Fate::Lose => &[],
                    Fate::Repeat(later) => &[Duration::ZERO, later],
                    Fate::Delay(later) => &[later],
                };
                self.in_flight.extend(delays.iter().map(|&delay| (self.now + delay, 1 - side, bytes)));
            }
        }
    }

    /// Jumps to the next deadline or arrival, or to `alarm` if that is sooner. Returns whether there was one.
    fn advance(&mut self, alarm: Option<Instant>) -> bool {
        self.collect();
        let deadlines = self.sides.iter().filter_map(Manager::next_deadline);
        let Some(next) = deadlines.chain(self.in_flight.iter().map(|it| it.0)).chain(alarm).min() else {
            return false;
        };
        self.now = self.now.max(next);
        self.sides.iter_mut().for_each(|side| side.handle_timeout(self.now));
        self.deliver();
        true
    }

    fn run_until_idle(&mut self) {
        assert!((0..1000).any(|_| !self.advance(None)), "timers never stop");
    }

    #[track_caller]
    fn assert_nothing_is_left(&self) {
        for Manager { connections, context, .. } in &self.sides {
            assert!(connections.is_empty(), "{connections:?}");
            assert!(context.by_remote_id.is_empty() && context.by_remote_queue_pair.is_empty());
            assert!(context.deadlines.is_empty());
            assert!(context.timewait.answers() <= timewait::MAX_ANSWERS);
        }
    }
}

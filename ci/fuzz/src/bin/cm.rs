//! Two connection managers whose applications call in any order, and a forger between them who loses,
//! repeats and rewrites their datagrams.
//!
//! Besides not panicking: the tables agree after every step, each owner hears a story that makes sense, a
//! datagram is answered only to its sender and at most twice, a stranger disturbs no connection, and
//! nothing is left once the owners have let go.
#![no_main]

#[path = "../../../../verbs/api/src/cm/protocol/mod.rs"]
#[allow(dead_code, unused_imports)]
mod protocol;

use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};

use protocol::*;
use xroce_datapath::wire::{Mtu, Qpn};
use xroce_fuzz::{Input, reached, script};

const STEP_BYTES: usize = 8;
/// The two sides, and a stranger.
const HOSTS: [IpAddr; 3] = [host(1), host(2), host(3)];
const PORTS: [u16; 2] = [7174, 7175];
const SPACES: [PortSpace; 2] = [PortSpace::Tcp, PortSpace::Udp];
const MTUS: [Mtu; 3] = [Mtu::Bytes4096, Mtu::Bytes1024, Mtu::Bytes256];
/// Where a datagram says what it is, and where the ids of its sender and receiver follow each other.
const KIND: usize = 17;
const IDS: usize = 24;

const fn host(number: u8) -> IpAddr {
    IpAddr::V4(Ipv4Addr::new(198, 18, 0, number))
}

xroce_fuzz::steps! {
    Listen, StopListening, Connect, Claim, Accept, Reject, Establish, FirstPacket, Disconnect, Release,
    HangUp, Depart, SetMtu, Wait, Deliver, Lose,
    /// The forger starts a draft from a datagram that it has seen...
    Copy, Overwrite, ChangeKind, SwapIds,
    /// ...and sends it, whole or cut, from the peer's address or its own.
    Inject, Flood,
}

#[derive(Clone, Copy, PartialEq, PartialOrd, Debug)]
enum Heard {
    Nothing,
    Opened,
    Established,
    Disconnected,
    Over,
}

struct Side {
    manager: Manager,
    owned: Vec<(CommunicationId, Heard)>,
}

struct World {
    now: Instant,
    sides: [Side; 2],
    in_flight: Vec<(usize, [u8; DATAGRAM_BYTES])>,
    seen: Vec<[u8; DATAGRAM_BYTES]>,
    draft: [u8; DATAGRAM_BYTES],
}

fn path(local: usize, remote: usize) -> Path {
    Path::new(HOSTS[local], HOSTS[remote], 0)
}

fn binding(side: usize, input: &mut Input) -> Binding {
    let scopes = [Scope::Any, Scope::AnyIpv4, Scope::AnyIpv6, Scope::Address(HOSTS[side])];
    Binding { space: input.pick(&SPACES), port: input.pick(&PORTS), scope: input.pick(&scopes) }
}

fn offer(input: &mut Input) -> Offer {
    let queue_pair = Qpn::new(2 + u32::from(input.byte() % 4));
    Offer { private_data: vec![7; input.byte().into()], ..Offer::new(queue_pair) }
}

impl Side {
    fn hear(&mut self, id: CommunicationId, notice: &Notice) {
        let (name, after, heard) = match notice {
            Notice::Requested { .. } => {
                assert!(self.owned.iter().all(|it| it.0 != id), "{id:?} was given out twice");
                self.owned.push((id, Heard::Nothing));
                ("Requested", Heard::Nothing..=Heard::Nothing, Heard::Opened)
            }
            Notice::Replied(_) => ("Replied", Heard::Nothing..=Heard::Nothing, Heard::Opened),
            Notice::Established => ("Established", Heard::Opened..=Heard::Opened, Heard::Established),
            Notice::Disconnected => ("Disconnected", Heard::Opened..=Heard::Established, Heard::Disconnected),
            Notice::Drained => ("Drained", Heard::Disconnected..=Heard::Disconnected, Heard::Over),
            Notice::Rejected { .. } => ("Rejected", Heard::Nothing..=Heard::Opened, Heard::Over),
            Notice::TimedOut => ("TimedOut", Heard::Nothing..=Heard::Opened, Heard::Over),
            Notice::Found { .. } => ("Found", Heard::Nothing..=Heard::Nothing, Heard::Over),
            Notice::NotFound { .. } => ("NotFound", Heard::Nothing..=Heard::Nothing, Heard::Over),
        };
        let (_, so_far) = self.owned.iter_mut().find(|it| it.0 == id).expect("a notice has an owner");
        assert!(after.contains(so_far), "{notice:?} came after {so_far:?}");
        *so_far = heard;
        reached(name);
    }
}

impl World {
    fn new() -> Self {
        let side = |seed: u8| Side {
            manager: Manager::new(seed.into(), seed, Mtu::Bytes4096, seed.into()),
            owned: Vec::new(),
        };
        let (in_flight, seen) = Default::default();
        Self { now: Instant::now(), sides: [1, 2].map(side), in_flight, seen, draft: [0; _] }
    }

    fn step(&mut self, input: &mut Input) {
        let (step, side, now) = (input.pick(Step::ALL), usize::from(input.flag()), self.now);
        let Side { manager, owned } = &mut self.sides[side];
        match step {
            Step::Listen => manager.listen(now, binding(side, input), input.pick(&[4, 1, 0])),
            Step::StopListening => manager.stop_listening(now, binding(side, input)),
            Step::Connect => {
                let (space, ports, mtu) = (input.pick(&SPACES), (9, input.pick(&PORTS)), input.pick(&MTUS));
                let route = Route {
                    mtu,
                    flow_label: 1,
                    traffic_class: 0,
                    hop_limit: 9,
                    service_level: 0,
                    ack_timeout: 14,
                };
                let id = manager.connect(now, space, path(side, 1 - side), ports, route, offer(input));
                owned.extend(id.map(|id| (id, Heard::Nothing)));
            }
            Step::HangUp => manager.shut().into_iter().for_each(|id| manager.hang_up(now, id)),
            Step::Depart => manager.handle_departure(now, input.byte(), |_| true),
            Step::SetMtu => manager.set_largest_mtu(input.pick(&MTUS)),
            Step::Wait => (0..=input.byte() % 20).for_each(|_| _ = self.wait()),
            Step::Deliver => {
                for (to, datagram) in std::mem::take(&mut self.in_flight) {
                    self.arrive(path(to, 1 - to), &datagram);
                }
            }
            Step::Lose => self.in_flight.clear(),
            Step::Copy | Step::Overwrite | Step::ChangeKind | Step::SwapIds | Step::Inject | Step::Flood => {
                self.forge(step, side, input);
            }
            _ => self.call(step, side, input),
        }
        self.collect();
        self.sides.iter().for_each(|side| side.manager.assert_consistent());
    }

    /// An owner's call, which may well be refused.
    fn call(&mut self, step: Step, side: usize, input: &mut Input) {
        let Side { manager, owned } = &mut self.sides[side];
        let Some(&(id, _)) = input.recent(owned) else { return };
        match step {
            Step::Claim => manager.claim(id),
            Step::Accept => _ = manager.accept(self.now, id, offer(input)),
            Step::Reject => _ = manager.reject(id, &offer(input).private_data),
            Step::Establish => _ = manager.establish(id),
            Step::FirstPacket => _ = manager.handle_first_packet(id),
            Step::Disconnect => _ = manager.disconnect(self.now, id),
            _ => {
                manager.release(self.now, id);
                owned.retain(|it| it.0 != id);
            }
        }
    }

    fn forge(&mut self, step: Step, side: usize, input: &mut Input) {
        match step {
            Step::Copy => self.draft = input.recent(&self.seen).copied().unwrap_or([0; _]),
            Step::Overwrite => {
                let (at, count) = (usize::from(input.byte()), input.pick(&[1, 2, 3, 4]));
                self.draft[at..].iter_mut().take(count).for_each(|byte| *byte = input.byte());
            }
            Step::ChangeKind => self.draft[KIND] = 0x10 + input.byte() % 10,
            Step::SwapIds => self.draft[IDS..IDS + 8].rotate_left(4),
            _ => {
                let (path, mut draft) = (path(side, input.pick(&[1 - side, 2])), self.draft);
                let bytes = if input.byte() == 1 { input.byte().into() } else { DATAGRAM_BYTES };
                for _ in 0..if step == Step::Flood { 12 } else { 1 } {
                    self.arrive(path, &draft[..bytes]);
                    draft[IDS + 2] = draft[IDS + 2].wrapping_add(1);
                }
            }
        }
    }

    fn arrive(&mut self, path: Path, datagram: &[u8]) {
        let index = usize::from(path.local == HOSTS[1]);
        let side = &mut self.sides[index];
        side.manager.handle_datagram(self.now, path, datagram);
        let answers: Vec<_> = std::iter::from_fn(|| side.manager.poll_transmit()).collect();
        // A connection's answer has the class and level of its own route.
        let goes_back = |it: &Transmit| Path::new(it.path.local, it.path.remote, it.path.gid_index) == path;
        assert!(answers.len() <= 2 && answers.iter().all(goes_back), "{answers:?}");
        while let Some((id, notice)) = side.manager.poll_notice() {
            let is_its_own = side.manager.peer(id) == Some(path.remote);
            assert!(is_its_own, "{path:?} caused {notice:?} on another host's connection");
            side.hear(id, &notice);
        }
        answers.into_iter().for_each(|answer| self.carry(index, answer));
    }

    fn carry(&mut self, from: usize, Transmit { path, bytes }: Transmit) {
        self.seen.push(bytes);
        self.in_flight.extend((path.remote != HOSTS[2]).then_some((1 - from, bytes)));
    }

    fn collect(&mut self) {
        for index in 0..2 {
            while let Some(transmit) = self.sides[index].manager.poll_transmit() {
                self.carry(index, transmit);
            }
            while let Some((id, notice)) = self.sides[index].manager.poll_notice() {
                self.sides[index].hear(id, &notice);
            }
        }
    }

    /// Jumps to the next deadline, and returns whether there was one.
    fn wait(&mut self) -> bool {
        let deadline = self.sides.iter().filter_map(|side| side.manager.next_deadline()).min();
        self.now = deadline.map_or(self.now + Duration::from_secs(4), |deadline| deadline.max(self.now));
        self.sides.iter_mut().for_each(|side| side.manager.handle_timeout(self.now));
        self.collect();
        deadline.is_some()
    }

    fn finish(mut self) {
        let is_quiet = (0..10_000).any(|_| {
            for Side { manager, owned } in &mut self.sides {
                owned.drain(..).for_each(|(id, _)| manager.release(self.now, id));
            }
            !self.wait()
        });
        assert!(is_quiet, "the timers never stop");
        for Side { manager, .. } in &self.sides {
            manager.assert_consistent();
            assert_eq!(manager.counters().connections, 0, "{manager:?}");
        }
    }
}

fn run(input: Input) {
    let mut world = World::new();
    input.steps(STEP_BYTES, 64).for_each(|mut step| world.step(&mut step));
    world.finish();
}

fn seeds() -> Vec<Vec<u8>> {
    use Step::*;
    let [client, server] = [0, 1].map(|side| move |step: Step| [step as u8, side]);
    let deliver: &[u8] = &client(Deliver);
    let open = |space| script(STEP_BYTES, &[&[Listen as u8, 1, space], &[Connect as u8, 0, space], deliver]);
    let endings: [&[&[u8]]; 4] = [
        &[&server(Accept), deliver, &client(Establish), deliver, &client(Disconnect), deliver, deliver],
        &[&server(Reject), deliver, &server(StopListening), &client(Connect), deliver, &server(Listen)],
        &[&client(Copy), &server(Flood), &client(Wait), deliver, deliver, &[Wait as u8, 0, 19]],
        &[&server(Accept), &client(Copy), &client(ChangeKind), &client(Overwrite), &client(Inject)],
    ];
    (0..2)
        .flat_map(|space| endings.map(|ending| [open(space), script(STEP_BYTES, ending)].concat()))
        .collect()
}

xroce_fuzz::target!(run, seeds);

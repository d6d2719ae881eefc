//! The responder and the requester: two hosts with RC, UC, UD and XRC queue pairs on a simulated network, and
//! a forger who knows their keys and sequence numbers and gives every packet a right ICRC.
//!
//! Besides not panicking: no byte changes or leaves outside a grant (see `memory`), all that the hosts send
//! is well formed, and every request completes exactly once.
#![no_main]

#[path = "../../../../../verbs/api/src/tests/guarded.rs"]
mod guarded;
mod memory;
mod side;

use std::cell::RefCell;

use memory::{Memory, SECRET, edge, ending_at};
use side::{LANES, QUEUE_KEY, Side};
use xroce::harness::{End, Sim, Terms};
use xroce::*;
use xroce_datapath::port::sim::Conditions;
use xroce_datapath::time::Nanos;
use xroce_datapath::wire::forge::{self, flow};
use xroce_datapath::wire::{Addressing, Aeth, Feth, Header, Kind, Nak, Opcode, Packet, Syndrome};
use xroce_fuzz::reference::mend_icrc;
use xroce_fuzz::{Input, reached, script};

const STEP_BYTES: usize = 20;
const WORKERS: usize = 2;

thread_local! {
    /// Opening devices and registering memory take longer than a run.
    static HOSTS: RefCell<(Sim, [Memory; 2])> = RefCell::new({
        let sim = Sim::new(1, 2, WORKERS);
        sim.network.record();
        let memories = [0, 1].map(|host| Memory::new(&sim.hosts[host].domain));
        (sim, memories)
    });
}

xroce_fuzz::steps! {
    Forge, Replay, Send, Receive, Bind, Run, Wait, Weather, Steer, Modify, Reconnect, Deregister, DestroyWindow,
}

struct World<'a> {
    sim: &'a Sim,
    sides: [Side<'a>; 2],
    terms: Terms,
    /// What the hosts have sent, and which of them it was.
    seen: Vec<(usize, Vec<u8>)>,
    /// Whether the forger has damaged a frame, and so may have stored a secret byte by chance.
    has_scribbled: bool,
}

fn terms(input: &mut Input) -> Terms {
    let terms = Terms::with(|options| {
        options.mtu = Some(input.pick(&[Mtu::Bytes256, Mtu::Bytes1024, Mtu::Bytes4096]));
        options.retry_count = input.pick(&[7, 1, 0]);
        options.rnr_retry = input.pick(&[7, 1, 0]);
        options.timeout = input.pick(&[8, 0, 1, 31]);
        options.max_reads = input.pick(&[4, 1, 16]);
        options.access = Access::REMOTE.difference(Access::from_bits_truncate(input.byte().into()));
    });
    Terms { psn: Psn::new(terms.psn.get().wrapping_add(input.u32())), ..terms }
}

/// Mostly one of those that the service has.
fn opcode(service: Service, byte: u8) -> Opcode {
    Opcode::from_code(match (byte, service) {
        (0xf0.., _) => [0x81, 0x04, 0x24, 0x64, 0xa4, 0x15, 0x1f, 0x3f, 0xbf, 0xff][usize::from(byte % 10)],
        (_, Service::ReliableConnected) => byte % 0x1e,
        (_, Service::XrcInitiator) => 0xa0 | (byte % 0x1e),
        (_, Service::UnreliableConnected) => 0x20 | (byte % 0x0c),
        _ => 0x64 | (byte % 2),
    })
}

impl World<'_> {
    fn connect(&mut self, lane: usize) {
        (0..2).for_each(|host| self.sides[host].renew(lane, lane % WORKERS, host == 1));
        let [near, far] = self.sides.each_ref().map(|side| side.ends[lane].as_ref().unwrap());
        match LANES[lane] {
            Service::UnreliableDatagram => {
                [near, far].iter().for_each(|it| it.queue_pair.activate(QUEUE_KEY).unwrap())
            }
            service => near.join(far, &Terms { service, ..self.terms }),
        }
    }

    fn step(&mut self, input: &mut Input) {
        let weighted = [Step::ALL, &[Step::Forge; 6], &[Step::Send, Step::Receive, Step::Bind]].concat();
        let (step, place) = (input.pick(&weighted), usize::from(input.byte()));
        let (host, lane) = (place & 1, (place >> 1) % LANES.len());
        // Most refusals end a connection, which would leave the rest of a run with nothing to do.
        let end = self.sides[host].ends[lane].as_ref();
        let is_over = |end: &End| end.queue_pair.state() == State::Error && place & 0x70 != 0x70;
        if end.is_none_or(is_over) || step == Step::Reconnect {
            self.connect(lane);
        }
        let [side, peer] = self.sides.get_disjoint_mut([host, 1 - host]).unwrap();
        match step {
            Step::Forge => self.forge(host, lane, input),
            Step::Replay => {
                if let Some((from, frame)) = input.recent(&self.seen).cloned() {
                    self.inject(1 - from, frame, input);
                }
            }
            Step::Send => side.post_send(lane, peer, input),
            Step::Receive => side.post_receive(lane, input),
            Step::Bind => side.bind(lane, input),
            Step::Run => self.run(1 + input.byte() % 16, Nanos::micros(5)),
            Step::Wait => self.run(1 + input.byte() % 32, Nanos::millis(1000)),
            Step::Weather => {
                // Chances are all or nothing, so that a run does not depend on the runs before it.
                let [loss, backpressure] = [input.flag(), input.rarely()].map(f64::from);
                self.sim.network.set_conditions(Conditions { loss, backpressure, ..Conditions::default() });
            }
            Step::Steer => self.sim.network.steer(host, usize::from(input.flag())),
            Step::Modify => {
                let state = input.pick(&[State::SendQueueDrained, State::ReadyToSend, State::Error]);
                _ = side.queue_pair(lane).modify(&Attributes::to(state));
            }
            Step::Reconnect => {}
            Step::Deregister => side.memory.deregister(),
            Step::DestroyWindow => side.destroy_window(input.flag().into()),
        }
        // Without a step of the workers, the next packet arrives in the same batch.
        if place & 0x80 == 0 {
            self.run(1, Nanos::micros(1));
        }
        self.sides.iter_mut().for_each(Side::reap);
    }

    /// Packets that are right wherever the input is zero, so that they get past the first checks.
    fn forge(&mut self, host: usize, lane: usize, input: &mut Input) {
        let (side, flags) = (&self.sides[host], input.byte());
        let flag = |bit: u8| flags >> bit & 1 != 0;
        let (queue_pair, opcode) = (side.queue_pair(lane), opcode(LANES[lane], input.byte()));
        let attributes = queue_pair.attributes();
        let next = if opcode.is_response() { attributes.send_psn } else { attributes.receive_psn };
        let skipped = input.nudge() << input.pick(&[0, 0, 0, 0, 0, 4, 8, 23]);
        let back = i32::from(flags % 4 + 1) * i32::from(opcode.is_response());
        let psn = next.map_or(0, Psn::get).wrapping_add_signed(skipped.wrapping_sub(back));
        let (place, message_bytes, any_bytes) = (side.target(input), edge(input), edge(input) % 4100);
        let remote = if flag(6) { ending_at(place, message_bytes) } else { place };
        let payload_bytes = match opcode.kind {
            _ if input.rarely() => any_bytes,
            Kind::Send | Kind::Write | Kind::ReadResponse | Kind::AtomicWrite => {
                message_bytes.min(self.terms.options.mtu.map_or(0, Mtu::bytes))
            }
            _ => 0,
        };
        let naks =
            [Nak::Sequence, Nak::InvalidRequest, Nak::RemoteAccess, Nak::RemoteOperation].map(Syndrome::Nak);
        let others =
            [Syndrome::Ack, Syndrome::ReceiverNotReady(1), Syndrome::ReceiverNotReady(0), Syndrome::Reserved];
        let mut header = Header {
            ack_request: flag(2),
            solicited: flag(3),
            remote,
            message_bytes,
            operand: 2,
            compare: 0x1010_1010_1010_1010,
            aeth: Aeth { syndrome: input.pick([others, naks].as_flattened()), msn: 0 },
            feth: Feth(Feth::GLOBAL ^ input.byte()),
            srq: side.xrc_srq(input.byte()),
            trailer: remote.key,
            queue_key: QUEUE_KEY + u32::from(flag(4) && flag(7)),
            ..Header::new(opcode, queue_pair.number(), Psn::new(psn))
        };
        let flow = Addressing {
            traffic_class: if flag(5) { 3 } else { 0 },
            ..flow(self.sides[1 - host].host.gid(), side.host.gid())
        };
        // A long run of packets fills queues, and draws a queue pair to another worker.
        for index in 0..input.pick(&[1, 1, 1, 1, 1, 1, 2, 3, 4, 5, 20, 140]) {
            header.psn = Psn::new(psn.wrapping_add(index));
            self.inject(
                host,
                forge::frame(flow, &header, &vec![2; payload_bytes as usize]),
                &mut Input(input.0),
            );
        }
    }

    fn inject(&mut self, host: usize, mut frame: Vec<u8>, input: &mut Input) {
        if input.rarely() {
            let at = usize::from(input.byte() % 96) % frame.len();
            frame[at] ^= input.byte();
            self.has_scribbled = true;
        }
        mend_icrc(&mut frame);
        self.sim.network.inject(host, &frame);
    }

    /// Steps the workers, and each time lets the clock jump by up to `stride` to whatever is next.
    fn run(&mut self, steps: u8, stride: Nanos) {
        (0..steps).for_each(|_| _ = self.sim.step(self.sim.now() + stride));
        for sent in self.sim.network.take_log() {
            let packet = Packet::parse(sent.bytes[..].into()).expect("hosts send whole packets");
            let (header, run_bytes) = (packet.header, if self.has_scribbled { 8 } else { 1 });
            let leaks = |bytes: &[u8]| {
                bytes.contains(&SECRET)
                    && bytes.windows(run_bytes).any(|run| run == &[SECRET; 8][..run_bytes])
            };
            assert!(packet.is_intact(), "{header:?}");
            assert!(!leaks(packet.payload.head) && !leaks(&header.operand.to_ne_bytes()), "{header:?} leaks");
            match header.aeth.syndrome {
                Syndrome::Ack => reached(format_args!("sent: {:?}", header.opcode.kind)),
                refusal => reached(format_args!("sent: {refusal:?}")),
            }
            self.seen.push((sent.from, sent.bytes));
        }
    }
}

fn run_on((sim, memories): &mut (Sim, [Memory; 2]), input: Input) {
    let mut steps = input.steps(STEP_BYTES, 48);
    let Some(mut first) = steps.next() else { return };
    let [near, far] = memories.each_mut();
    let sides = [(0, near), (1, far)]
        .map(|(host, memory)| Side::new(&sim.hosts[host], memory, sim.hosts[1 - host].gid()));
    let mut world = World { sim, sides, terms: terms(&mut first), seen: Vec::new(), has_scribbled: false };
    steps.for_each(|mut step| world.step(&mut step));
    sim.network.set_conditions(Conditions::default());
    world.run(2, Nanos::micros(5));
    for side in &mut world.sides {
        side.finish(|| _ = sim.step(sim.now() + Nanos::micros(1)));
    }
    drop(world);
    sim.settle();
    sim.network.take_log();
    (0..2).for_each(|host| sim.network.steer(host, 0));
}

fn run(input: Input) {
    HOSTS.with_borrow_mut(|hosts| run_on(hosts, input));
}

/// Each verb from the real peer and each opcode from the forger, on each lane.
fn seeds() -> Vec<Vec<u8>> {
    use Step::*;
    let mut seeds = Vec::new();
    for [near, far] in [0, 2, 4, 6, 8].map(|lane| [lane, lane + 1]) {
        // Sizes are pairs of bytes for `edge`: 0 is nothing, 1 a word, 2 a packet, 4 four packets.
        let (receive, bind): (&[u8], &[u8]) =
            (&[Receive as u8, far, 0, 0, 4], &[Bind as u8, far, 1, 0, 0, 4, 0, 14]);
        let run: &[u8] = &[Run as u8, near, 12];
        for verb in 0..11 {
            let (target, size) =
                (if verb % 2 == 0 && verb != 10 { 9 } else { 0 }, if verb < 6 { 3 } else { 1 });
            let send = [Send as u8, near, verb, target, 0, 0, 0, 0, size];
            seeds.push(script(STEP_BYTES, &[&[], receive, bind, &send, run, &[Replay as u8, near, 1], run]));
            // The requester alone, with the forger for its responder.
            let opcode = [0x11, 0x0d, 0x12][usize::from(verb.clamp(4, 6) - 4)];
            let answer = [Forge as u8, near, u8::from(verb < 6), opcode, 0, 0, 0, 0, 0, 2];
            seeds.extend(
                (near == 0).then(|| script(STEP_BYTES, &[&[], &[Weather as u8, 0, 1], &send, &answer, run])),
            );
        }
        for (opcode, size) in
            [(0, 2), (4, 1), (0x0a, 1), (0x0b, 2), (0x0c, 3), (0x14, 1), (0x1c, 1), (0x1d, 1)]
        {
            // From the start of a region and of a window, and up to the end of each, or a byte further.
            for (flags, target, place) in [(4, 0, 0), (4, 9, 0), (0x44, 0, 8), (0x44, 9, 1)] {
                let forged = |nudge| [Forge as u8, far, flags, opcode, 0, 0, target, place, nudge, size];
                let further = if flags == 4 { 2 } else { 1 };
                seeds.push(script(STEP_BYTES, &[&[], receive, bind, &forged(0), &forged(further), run]));
            }
        }
    }
    seeds
}

xroce_fuzz::target!(run, seeds);

//! A worker with a lane to a peer that forges packets, spans and offers, and rewrites them while they are read:
//! once the lane has checked them, and from another thread at any moment.
//!
//! Besides not panicking or blocking: no byte outside the one open region changes or leaves, and a queue pair that
//! is connected to another process stays as it was.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::net::IpAddr;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};

use xroce_datapath::counters::{Counters, Drops};
use xroce_datapath::engine::{Doorbell, Engine, Mode};
use xroce_datapath::fork::NotInherited;
use xroce_datapath::link::{Filter, Lane, Link, Outbound, Run, Sink, Sleeper, Templates, Welcome, Writer};
use xroce_datapath::memory::{Access, Domain, Region, Slice};
use xroce_datapath::netdev::NextHop;
use xroce_datapath::path::Path;
use xroce_datapath::port::Port;
use xroce_datapath::port::shm::{Depth, ShmPort};
use xroce_datapath::queue::{
    CompletionQueue, Flags, Observer, Operation, Payload, Producer, ReceiveQueue, Request, Wqe, send_queue,
};
use xroce_datapath::time::{Instant, Nanos};
use xroce_datapath::transport::{Parts, Settings, State};
use xroce_datapath::wire::forge::{self, flow};
use xroce_datapath::wire::{
    Envelope, Gid, Header, Mtu, Opcode, Psn, Qpn, Remote, Service, Trailer, flow_digest,
};
use xroce_fuzz::{Input, reached, script};
use zerocopy::IntoBytes;

const STEP_BYTES: usize = 12;
const PEER_BLOCK: u8 = 2;
const MTU: Mtu = Mtu::Bytes1024;
/// The region lies between two margins of secret bytes.
const MARGIN_BYTES: usize = 4096;
const REGION_BYTES: usize = 1 << 15;
const SECRET: u8 = 0xa5;
const KEY: u32 = 7;
/// The peer's memory, and its stamp. It is this process, so an offer is never rewritten to name anything else.
static OFFERED: [u8; REGION_BYTES + 64] = [2; _];
static STAMP: u64 = 9;

xroce_fuzz::steps! { Forge, Step, Post, Receive, Wait, Rewrite, Race, Welcome }

/// The address of a byte in the ring, and what to flip in it.
type Flip = (usize, u8);

fn flip((address, bits): Flip) {
    // SAFETY: it is in the peer's mapping of the ring, which outlives the run.
    unsafe { AtomicU8::from_ptr(std::ptr::with_exposed_provenance_mut(address)) }.fetch_xor(bits, Relaxed);
}

#[derive(Default)]
struct OneLane {
    lane: Option<Lane>,
    templates: Templates,
    drops: Drops,
    /// Happens between the lane's checks and the transport's.
    rewrite: Option<Flip>,
}

struct Rewriting<'a>(&'a mut dyn Sink, Option<Flip>);

impl Sink for Rewriting<'_> {
    fn take(&mut self, run: &Run<'_>) {
        self.1.into_iter().for_each(flip);
        self.0.take(run);
    }

    fn room(&self) -> usize {
        self.0.room()
    }
}

impl Link for OneLane {
    fn send(&mut self, run: &Outbound<'_>, write: &mut Writer<'_>) -> u32 {
        self.lane.as_mut().map_or(0, |lane| lane.send(&mut self.templates, run, write))
    }

    fn welcome(&self, _: Qpn) -> Welcome {
        self.lane.as_ref().map_or(Welcome::empty(), Lane::welcome)
    }

    fn flush(&mut self) -> bool {
        self.lane.iter_mut().for_each(Lane::flush);
        false
    }

    fn receive(&mut self, sink: &mut dyn Sink, filter: Option<&mut Filter<'_>>) -> usize {
        let sink = &mut Rewriting(sink, self.rewrite.take());
        self.lane.as_mut().map_or(0, |lane| lane.receive(sink.room(), &mut self.drops, sink, filter))
    }

    fn watch(&mut self, _: Option<&mut Sleeper<'_>>) -> bool {
        false
    }

    fn set_carrier(&mut self, _: bool) {}

    fn counters(&mut self) -> Counters {
        Counters::default()
    }
}

struct End {
    number: Qpn,
    sends: Producer<Wqe>,
    receives: Arc<ReceiveQueue>,
    doorbell: Arc<Doorbell>,
}

/// What takes longer to make than a run.
struct Device {
    engine: Engine,
    memory: *mut u8,
    completions: Arc<CompletionQueue>,
    /// One that is connected to the peer, and a bystander.
    ends: [End; 2],
    now: Instant,
}

thread_local!(static DEVICE: RefCell<Device> = RefCell::new(Device::new()));

fn host() -> Gid {
    IpAddr::from([127, 0, 0, 1]).into()
}

impl Device {
    fn new() -> Self {
        let engine = Engine::start(Mode::Manual, vec![OneLane::default()], 1).unwrap();
        let memory = vec![SECRET; REGION_BYTES + 2 * MARGIN_BYTES].leak().as_mut_ptr();
        // SAFETY: it is never freed, and is looked at only between steps.
        let region = unsafe {
            Region::borrowing(memory.add(MARGIN_BYTES), REGION_BYTES, KEY, Domain(0), Access::FULL, 0)
        };
        engine.add_region(&Arc::new(region));
        let observer: Observer = Arc::new(drop);
        let completions = Arc::new(CompletionQueue::new(256, Default::default(), observer.clone()));
        let ends = [(); 2].map(|()| {
            let ((sends, consumer), doorbell) = (send_queue(8, 2, 0), Arc::default());
            let receives = Arc::new(ReceiveQueue::new(Domain(0), 8, 2, None));
            let parts = Parts {
                service: Service::ReliableConnected,
                domain: Domain(0),
                sends: consumer,
                receives: Arc::clone(&receives),
                send_completions: completions.writer(),
                receive_completions: completions.writer(),
                shared_state: Arc::default(),
                observer: observer.clone(),
            };
            End {
                number: engine.create_queue_pair(parts, &doorbell, None).unwrap(),
                sends,
                receives,
                doorbell,
            }
        });
        Self { engine, memory, completions, ends, now: Instant(1) }
    }

    fn connect(&self, end: usize) {
        let (envelope, next_hop) = (Envelope::new(flow(host(), host())), NextHop::fixed(host().ip(), [0; 6]));
        let path = Path {
            envelope,
            next_hop,
            local: true,
            static_rate_kbps: 0,
            interface: "lo".into(),
            audience: Default::default(),
        };
        let settings = Settings {
            path: Some(Arc::new(path)),
            peer: Qpn::new((u32::from(PEER_BLOCK) + end as u32) << 16 | 16),
            mtu: MTU,
            access: Access::REMOTE,
            timeout: 14,
            retry_count: 7,
            rnr_retry: 7,
            max_reads: 4,
            max_peer_reads: 4,
            ..Settings::default()
        };
        self.engine.with_queue_pair(self.ends[end].number, move |queue_pair| {
            for state in [State::Reset, State::Init, State::ReadyToReceive, State::ReadyToSend] {
                queue_pair.modify(state, settings.clone());
            }
        });
    }

    fn contents(&mut self) -> &mut [u8] {
        // SAFETY: no step is running.
        unsafe { std::slice::from_raw_parts_mut(self.memory, REGION_BYTES + 2 * MARGIN_BYTES) }
    }
}

struct World<'a> {
    device: &'a mut Device,
    peer: ShmPort,
    /// The headers of the records that are yet to be read, but for offers.
    unread: Vec<Range<usize>>,
}

/// A size or place at or near one that the checks care about.
fn edge(input: &mut Input) -> u32 {
    let edges = [0, 8, 1024, 2048, 5000, 16384, REGION_BYTES as u32 - 1024, REGION_BYTES as u32];
    input.pick(&edges).wrapping_add_signed(input.nudge())
}

fn pieces(input: &mut Input) -> [Slice; 2] {
    let first = Slice { address: edge(input).into(), length: edge(input) % (1 << 16), key: KEY };
    [first, Slice { address: 3, length: input.pick(&[0, 1, 3000]), key: KEY }]
}

impl World<'_> {
    fn step(&mut self, input: &mut Input) {
        let number = self.device.ends[0].number;
        if self.device.engine.with_queue_pair(number, |it| it.state()) == State::Error {
            self.device.connect(0);
        }
        match input.pick(&[Step::ALL, &[Step::Forge; 4]].concat()) {
            Step::Forge => self.forge(input),
            Step::Step => self.run(Nanos::micros(1)),
            Step::Wait => self.run(Nanos::millis(input.byte().into())),
            Step::Post => self.post(input),
            Step::Receive => _ = self.device.ends[0].receives.post(0, &pieces(input)),
            Step::Welcome => self.peer.set_word(input.u32()),
            Step::Rewrite => {
                let rewrite = self.choose_flip(input);
                self.device.engine.with_link(0, move |link: &mut OneLane, _| link.rewrite = rewrite);
                self.run(Nanos::micros(1));
            }
            Step::Race => {
                let (Some(race), [is_racing, is_over]) =
                    (self.choose_flip(input), [false; 2].map(AtomicBool::new))
                else {
                    return;
                };
                std::thread::scope(|scope| {
                    scope.spawn(|| {
                        is_racing.store(true, Relaxed);
                        // Bounded, since a step that panics never says that it is over.
                        (0..1 << 20).take_while(|_| !is_over.load(Relaxed)).for_each(|_| flip(race));
                    });
                    while !is_racing.load(Relaxed) {
                        std::thread::yield_now();
                    }
                    self.run(Nanos::micros(1));
                    is_over.store(true, Relaxed);
                });
                reached("a race with a step");
            }
        }
    }

    fn choose_flip(&self, input: &mut Input) -> Option<Flip> {
        let headers = input.recent(&self.unread)?;
        // The label's form is left alone, which would make an offer of any bytes.
        Some((headers.start + 1 + usize::from(input.byte()) % (headers.len() - 1), input.byte()))
    }

    /// A record that is right wherever the input is zero.
    fn forge(&mut self, input: &mut Input) {
        let (form, flags) = (input.pick(&[0x10, 0x23, 0x33, 0x00, 0x22, 0x36, 0x40]), input.byte());
        let (opcode, number) =
            (Opcode::from_code(input.byte()), self.device.ends[usize::from(flags & 0xc0 == 0xc0)].number);
        let (send_psn, receive_psn) = self.device.engine.with_queue_pair(number, |it| it.next_psns());
        let psn = if opcode.is_response() {
            send_psn.get().wrapping_sub((flags & 0x3f).into())
        } else {
            receive_psn.get()
        };
        let (address, bytes) = (edge(input).into(), edge(input).min(REGION_BYTES as u32));
        let header = Header {
            remote: Remote { address, key: KEY },
            message_bytes: if input.flag() { edge(input) } else { bytes },
            ack_request: true,
            ..Header::new(opcode, number, Psn::new(psn.wrapping_add_signed(input.nudge())))
        };
        let (source, stamp) =
            (OFFERED.as_ptr().addr() as u64 + u64::from(flags % 8), (&raw const STAMP).addr() as u64);
        let offer = [source, bytes.into(), stamp, STAMP + u64::from(flags & 0x38 == 0x38), 0, 0];
        let is_offer = form & 0xf0 == 0x30;
        let frame = forge::frame(
            flow(host(), host()),
            &header,
            if is_offer { offer.as_bytes() } else { &OFFERED[..bytes as usize] },
        );
        let contents = if form == 0 { &frame[..] } else { &frame[42..frame.len() - 4] };
        let record = [&[form, 0][..], &flow_digest(host(), host()).to_ne_bytes(), contents].concat();
        let Some(room) = self.peer.reserve(record.len()) else { return };
        room.head.copy_from_slice(&record);
        let start = room.head.as_mut_ptr().expose_provenance();
        self.unread.extend((!is_offer).then(|| start..start + record.len().min(80)));
        self.peer.commit();
        self.peer.flush();
    }

    fn post(&mut self, input: &mut Input) {
        let (remote, End { number, sends, doorbell, .. }) = (Remote::default(), &mut self.device.ends[0]);
        let operations = [
            Operation::read(remote),
            Operation::write(remote, Trailer::NONE),
            Operation::send(Trailer::NONE),
        ];
        let (operation, sges) = (&input.pick(&operations), pieces(input));
        let (payload, bytes) = (Payload::Sges(&sges), sges[0].length + sges[1].length);
        if let Some((wqe, spare)) = sends.stage_in_place() {
            wqe.compile(spare, Request { id: 0, operation, flags: Flags::SIGNALED, payload, bytes }, MTU);
            sends.publish();
            self.device.engine.ring(*number, doorbell, || 0);
        }
        self.run(Nanos::micros(1));
    }

    fn run(&mut self, later: Nanos) {
        self.device.now = self.device.now + later;
        self.device.engine.step_at(self.device.now);
        self.unread.clear();
        for index in 0..self.peer.receive(usize::MAX) {
            let record = self.peer.frame(index).head;
            // The gap behind a label holds whatever was there before, which was sent too.
            assert!(!record.windows(32).any(|run| run == [SECRET; 32]), "a margin has left");
            reached(format_args!("lane: sent form {:#04x}", record[0]));
        }
        self.peer.release();
        self.device
            .completions
            .drain(usize::MAX, |it| reached(format_args!("lane: {:?} {:?}", it.kind, it.status)));
    }
}

pub fn run(input: Input) {
    DEVICE.with_borrow_mut(|device| {
        let (peer, theirs): (_, [NotInherited<OwnedFd>; 2]) = ShmPort::create(Depth::Shallow).unwrap();
        let lane = Lane::new(
            ShmPort::adopt(theirs, Depth::Shallow).unwrap(),
            PEER_BLOCK,
            true,
            Some(std::process::id()),
        );
        device.engine.with_link(0, |link: &mut OneLane, _| link.lane = Some(lane));
        device.contents()[MARGIN_BYTES..][..REGION_BYTES].fill(0);
        (0..2).for_each(|end| device.connect(end));
        let pulled_bytes = device.engine.counters()[0].pulled_bytes;

        let mut world = World { device, peer, unread: Vec::new() };
        world.peer.set_word(Welcome::all().bits());
        input.steps(STEP_BYTES, 32).for_each(|mut step| world.step(&mut step));
        world.run(Nanos::micros(1));

        let (before, rest) = device.contents().split_at(MARGIN_BYTES);
        assert!([before, &rest[REGION_BYTES..]] == [[SECRET; MARGIN_BYTES]; 2], "a margin has changed");
        let bystander =
            device.engine.with_queue_pair(device.ends[1].number, |it| (it.state(), it.next_psns()));
        assert_eq!(bystander, (State::ReadyToSend, Default::default()));
        if device.engine.counters()[0].pulled_bytes != pulled_bytes {
            reached("lane: a pull");
        }
    });
}

/// A SEND, a WRITE and the answer to a READ in each form, left alone, rewritten and raced with.
pub fn seeds() -> impl Iterator<Item = Vec<u8>> {
    let shapes = (0..4).flat_map(|form| [0x04, 0x0a, 0x10].map(|opcode| (form, opcode)));
    shapes.flat_map(|(form, opcode)| {
        // For `edge`, 2 is one packet and 3 is two.
        let size = if matches!(form, 1 | 2) { 3 } else { 2 };
        [Step::Step, Step::Rewrite, Step::Race].map(|then| {
            let steps: [&[u8]; 4] = [
                &[Step::Receive as u8, 0, 0, 5],
                &[Step::Post as u8, 0, 0, 0, size],
                &[Step::Forge as u8, form, size - 1, opcode, 0, 0, size],
                &[then as u8, 0, 5, 1],
            ];
            script(STEP_BYTES, &steps)
        })
    })
}

//! Sharing a bottleneck: many senders, a sender with no window, a short queue, and a rate limit.
//! The time is virtual, so the rates are exact and repeatable.

use xroce_datapath::port::Port;
use xroce_datapath::port::sim::{Conditions, Links, SimPort};
use xroce_datapath::time::{Instant, Nanos};
use xroce_datapath::wire::{
    Addressing, Envelope, Header, Kind, Opcode, Packet, Position, Syndrome, Trailer, forge,
};

use super::harness::*;
use crate::device::Link;
use crate::*;

const MESSAGE_BYTES: usize = 64 << 10;
const MTU_BYTES: usize = 4096;
/// What a packet of that much payload takes on an Ethernet link.
const WIRE_BITS: f64 = 8.0 * (MTU_BYTES + 82) as f64;

pub fn terms() -> Terms {
    Terms::with(|options| options.mtu = Some(Mtu::Bytes4096))
}

/// Links whose queues never mark.
pub fn drop_tail(host_gbps: u64, gbps: u64, queue_bytes: u64) -> Conditions {
    let links = Links { host_gbps, gbps, queue_bytes, marking_bytes: (1 << 30, 1 << 31), marking: 0.0 };
    Conditions { links: Some(links), ..Conditions::default() }
}

/// A connection that keeps its send queue full of one kind of request.
pub struct Stream {
    pub ends: [End; 2],
    regions: [MemoryRegion; 2],
    read: bool,
}

impl Stream {
    pub fn new(sim: &Sim, hosts: [usize; 2], bytes: usize, read: bool) -> Self {
        let ends = sim.connect(hosts, &terms());
        Self { regions: hosts.map(|host| sim.hosts[host].register(vec![0; bytes])), ends, read }
    }

    fn top_up(&self) {
        assert!(self.ends[0].statuses().iter().all(|&status| status == Status::Success));
        let (local, remote) = (self.regions[0].slice(..), self.regions[1].remote(0));
        let request =
            if self.read { SendRequest::read(local, remote) } else { SendRequest::write(local, remote) };
        while self.ends[0].queue_pair.post_send(request.signaled()).is_ok() {}
    }

    /// Packets that have arrived in order, modulo 2^24.
    fn delivered(&self) -> u32 {
        if self.read {
            let counters = self.ends[0].queue_pair.counters();
            return (counters.received_packets - counters.dropped_packets) as u32;
        }
        self.ends[1].queue_pair.attributes().receive_psn.unwrap().get()
    }
}

/// Each stream's rate on the wire in Gb/s, over `span` after `warm_up`.
pub fn rates(sim: &Sim, streams: &[Stream], warm_up: Nanos, span: Nanos) -> Vec<f64> {
    let run = |span: Nanos| {
        let end = sim.now() + span;
        while sim.now() < end {
            streams.iter().for_each(Stream::top_up);
            sim.run_for(Nanos::micros(250));
        }
        streams.iter().map(Stream::delivered).collect::<Vec<_>>()
    };
    let (before, after) = (run(warm_up), run(span));
    let rate = |(after, before): (&u32, &u32)| {
        f64::from(Psn::new(after.wrapping_sub(*before)).get()) * WIRE_BITS / span.0 as f64
    };
    after.iter().zip(&before).map(rate).collect()
}

/// Jain's index.
pub fn fairness(rates: &[f64]) -> f64 {
    rates.iter().sum::<f64>().powi(2)
        / (rates.len() as f64 * rates.iter().map(|rate| rate * rate).sum::<f64>())
}

#[test]
fn sixty_four_senders_share_a_marking_switch_fully_and_fairly() {
    let sim = Sim::new(1, 65, 1);
    let links = Links {
        host_gbps: 100,
        gbps: 100,
        queue_bytes: 16 << 20,
        marking_bytes: (400 << 10, 1600 << 10),
        marking: 0.2,
    };
    sim.network.set_conditions(Conditions {
        delay: Nanos::micros(2),
        links: Some(links),
        ..Conditions::default()
    });
    let streams: Vec<_> = (1..=64).map(|host| Stream::new(&sim, [host, 0], MESSAGE_BYTES, false)).collect();

    let rates = rates(&sim, &streams, Nanos::millis(15), Nanos::millis(30));
    let total: f64 = rates.iter().sum();
    let fairness = fairness(&rates);
    let retransmitted: u64 = sim.hosts.iter().map(|host| host.device.counters().retransmitted_packets).sum();
    println!("{total:.1} Gb/s of 100, Jain's index {fairness:.3}, {retransmitted} retransmitted");
    assert!(total >= 90.0 && fairness >= 0.95);
    assert!(sim.hosts[0].device.counters().sent_cnps > 0);
}

#[test]
fn a_short_queue_that_only_drops_stays_full_of_useful_packets() {
    for (bytes, read) in [(MESSAGE_BYTES, false), (MESSAGE_BYTES, true), (8 << 20, false), (8 << 20, true)] {
        let sim = Sim::new(1, 2, 1);
        sim.network.set_conditions(drop_tail(10, 1, 256 << 10));
        let rates =
            rates(&sim, &[Stream::new(&sim, [0, 1], bytes, read)], Nanos::millis(30), Nanos::millis(200));
        println!("{bytes} bytes, read {read}: {:.3} Gb/s of 1", rates[0]);
        assert!(rates[0] >= 0.85);
    }
}

#[test]
fn random_loss_costs_a_short_link_little() {
    for (loss, least) in [(0.001, 0.99), (0.01, 0.9), (0.05, 0.6), (0.1, 0.4)] {
        let sim = Sim::new(1, 2, 1);
        sim.network.set_conditions(Conditions { loss, ..drop_tail(5, 5, 4 << 20) });
        let streams = [Stream::new(&sim, [0, 1], MESSAGE_BYTES, false)];
        let share = rates(&sim, &streams, Nanos::millis(20), Nanos::millis(200))[0] / 5.0;
        println!("loss {loss}: {share:.3} of the link");
        assert!(share >= least);
    }
}

#[test]
fn a_rate_limit_holds_in_both_roles_and_can_be_lifted() {
    for read in [false, true] {
        let sim = Sim::new(1, 2, 1);
        let streams = [Stream::new(&sim, [0, 1], MESSAGE_BYTES, read)];
        let sender = &streams[0].ends[usize::from(read)].queue_pair;
        let limit = |kbps| {
            sender.modify(&Attributes { rate_limit_kbps: Some(kbps), ..Attributes::default() }).unwrap()
        };
        limit(2_000_000);
        let limited = rates(&sim, &streams, Nanos::millis(2), Nanos::millis(20))[0];
        assert!((1.95..=2.05).contains(&limited), "{limited} Gb/s");
        assert_eq!(sim.hosts.iter().map(|host| host.device.counters().retransmitted_packets).sum::<u64>(), 0);
        limit(0);
        assert!(rates(&sim, &streams, Nanos::micros(250), Nanos::micros(250))[0] > 20.0);
    }
}

#[test]
fn a_static_rate_holds_when_the_rate_limit_is_lifted() {
    let sim = Sim::new(1, 2, 1);
    let streams = [Stream::new(&sim, [0, 1], MESSAGE_BYTES, false)];
    let [near, far] = &streams[0].ends;
    near.queue_pair.modify(&Attributes::to(State::Reset)).unwrap();
    near.connect_by(
        Address { static_rate_mbps: 2500, ..Address::new(far.host.gid()) },
        far.queue_pair.number(),
        &terms(),
    );
    near.queue_pair.modify(&Attributes { rate_limit_kbps: Some(0), ..Attributes::default() }).unwrap();
    let rate = rates(&sim, &streams, Nanos::millis(2), Nanos::millis(20))[0];
    assert!((2.3..=2.55).contains(&rate), "{rate} Gb/s");
}

/// An adapter as hardware is: it writes at line rate with no window, goes back on a NAK or a
/// timeout, and obeys CNPs by DCQCN with the constants of the paper.
struct Firehose {
    port: SimPort,
    envelope: Envelope,
    header: Header,
    acknowledged: u32,
    next: u32,
    progress_at: Instant,
    timeouts: u32,
    next_at: f64,
    rate: f64,
    target: f64,
    alpha: f64,
    rises: u32,
    tick_at: Instant,
}

impl Firehose {
    const LINE_GBPS: f64 = 40.0;
    const TICK: Nanos = Nanos::micros(55);
    const GAIN: f64 = 1.0 / 256.0;

    fn step(&mut self, now: Instant) {
        for index in 0..self.port.receive(64) {
            let header = Packet::parse(self.port.frame(index)).unwrap().header;
            if header.opcode.kind == Kind::Congestion {
                (self.target, self.rate) = (self.rate, self.rate * (1.0 - self.alpha / 2.0));
                (self.alpha, self.rises, self.tick_at) =
                    (self.alpha + Self::GAIN * (1.0 - self.alpha), 0, now + Self::TICK);
                continue;
            }
            let is_ack = header.aeth.syndrome == Syndrome::Ack;
            (self.acknowledged, self.progress_at, self.timeouts) =
                (header.psn.get() + u32::from(is_ack), now, 0);
            self.next = if is_ack { self.next.max(self.acknowledged) } else { self.acknowledged };
        }
        self.port.release();
        if now - self.progress_at > Nanos::millis(8) {
            (self.next, self.progress_at, self.timeouts) = (self.acknowledged, now, self.timeouts + 1);
            assert!(self.timeouts <= 7, "the sender ran out of retries");
        }
        if now >= self.tick_at {
            (self.alpha, self.rises, self.tick_at) =
                (self.alpha * (1.0 - Self::GAIN), self.rises + 1, now + Self::TICK);
            self.target = (self.target + if self.rises > 5 { 0.04 } else { 0.0 }).min(Self::LINE_GBPS);
            self.rate = (self.rate + self.target) / 2.0;
        }
        while self.next_at <= now.0 as f64 {
            let header = Header { psn: Psn::new(self.next), ..self.header };
            let mut frame = self.port.reserve(self.envelope.frame_bytes(&header, MTU_BYTES)).unwrap();
            self.envelope.seal(&mut frame, Link::memory(1).state().mac, &header, MTU_BYTES);
            self.port.commit();
            (self.next, self.next_at) = (self.next + 1, self.next_at + WIRE_BITS / self.rate);
        }
        self.port.flush();
    }
}

#[test]
fn a_sender_with_no_window_is_slowed_to_the_receivers_rate() {
    const RECEIVER_GBPS: f64 = Firehose::LINE_GBPS / 4.0;
    let sim = Sim::new(1, 1, 1);
    let (host, peer) = (&sim.hosts[0], Link::memory(2).state());
    let (end, target) = (host.end(Service::ReliableConnected, |_| {}), host.register(vec![0; MTU_BYTES]));
    let source = peer.addresses[0].ip.into();
    end.connect_to(source, Qpn::new(0x42), &Terms { psn: Psn::new(0), ..terms() });
    let opcode = Opcode::new(Service::ReliableConnected, Kind::Write, Position::Only, Trailer::None);
    let mut sender = Firehose {
        port: sim.network.attach(peer.mac, 1).remove(0),
        envelope: Envelope::new(Addressing {
            source_mac: peer.mac,
            traffic_class: 2,
            ..forge::flow(source, host.gid())
        }),
        header: Header {
            ack_request: true,
            remote: target.remote(0),
            message_bytes: MTU_BYTES as u32,
            ..Header::new(opcode, end.queue_pair.number(), Psn::new(0))
        },
        acknowledged: 0,
        next: 0,
        progress_at: Instant(0),
        timeouts: 0,
        next_at: 0.0,
        rate: Firehose::LINE_GBPS,
        target: Firehose::LINE_GBPS,
        alpha: 1.0,
        rises: 0,
        tick_at: Instant(0),
    };

    let (span, mut busy_until, mut taken) = (Nanos::millis(100), Instant(0), 0);
    for now in (0..span.0).step_by(1000).map(Instant) {
        sim.network.advance_to(now);
        sender.step(now);
        if now >= busy_until {
            host.device.engine().step_at(now);
            let received = host.device.counters().received_packets;
            busy_until = now + Nanos(((received - taken) as f64 * WIRE_BITS / RECEIVER_GBPS) as u64);
            taken = received;
        }
    }
    let share = f64::from(sender.acknowledged) * WIRE_BITS / span.0 as f64 / RECEIVER_GBPS;
    println!(
        "{share:.3} of the receiver's rate, {} dropped by the ring",
        host.drops(DropReason::ReceiveRingFull)
    );
    assert!(share >= 0.8);
    assert_eq!(end.queue_pair.state(), State::ReadyToSend);
}

#[test]
fn a_queue_pair_that_declines_congestion_control_is_not_marked_and_heeds_no_notification() {
    for is_allowed in [true, false] {
        let sim = Sim::new(1, 2, 1);
        sim.network.record();
        let ends = [0, 1].map(|host| sim.hosts[host].end(Service::ReliableConnected, |_| {}));
        ends.iter().for_each(|end| end.queue_pair.allow_congestion_control(is_allowed));
        ends[0].join(&ends[1], &terms());
        let regions = [0, 1].map(|host| sim.hosts[host].register(vec![0; 1 << 20]));
        let notification = Header::new(Opcode::congestion(), ends[1].queue_pair.number(), Psn::default());
        let time_of_write = || {
            let start = sim.now();
            ends[1].post(SendRequest::write(regions[1].slice(..), regions[0].remote(0)));
            sim.run_until(|| !ends[1].completions().is_empty());
            sim.now() - start
        };
        let [_, usual] = [time_of_write(), time_of_write()];
        for _ in 0..20 {
            sim.puppet_sends(&notification, &[]);
            sim.run_for(Nanos::micros(60));
        }
        assert_eq!(time_of_write() > usual.times(2), is_allowed);
        let is_markable =
            |bytes: &[u8]| Packet::parse(bytes.into()).unwrap().network.traffic_class() & 3 != 0;
        assert_eq!(sim.network.take_log().iter().any(|sent| is_markable(&sent.bytes)), is_allowed);
    }
}

//! The fast paths against the general ones: from one seed, both must make the same packets at the same
//! times, the same completions, the same counts and the same memory.

use fastrand::Rng;
use xroce_datapath::port::sim::{Conditions, Sent};
use xroce_datapath::time::Nanos;
use xroce_datapath::wire::{Header, Packet};

use super::harness::*;
use crate::*;

const MEMORY_BYTES: usize = 1 << 17;
const INLINE_BYTES: usize = 64;
const BURSTS: usize = 12;

/// One end, with two regions of its own, so that keys change within a burst.
struct Side {
    end: End,
    regions: [MemoryRegion; 2],
}

impl Side {
    fn is_idle(&self) -> bool {
        !self.end.host.device.engine().with_queue_pair(self.end.queue_pair.number(), |it| it.awaits_peer())
    }
}

/// Requests that are alike, as runs are made of, but for one now and then.
#[derive(Clone, Copy)]
struct Burst {
    verb: u8,
    bytes: usize,
    is_inline: bool,
    left: u32,
}

impl Burst {
    fn new(random: &mut Rng, mtu: usize) -> Self {
        let (bytes, left) = match random.u8(..6) {
            0 => (random.usize(..40 * mtu).min(MEMORY_BYTES / 2), 2),
            1 => (mtu * random.usize(1..6) + random.usize(..3) - 1, 6),
            2 => (random.usize(..=mtu), 20),
            _ => (random.usize(..=INLINE_BYTES), 50),
        };
        Self { verb: random.u8(..10), bytes, is_inline: bytes <= INLINE_BYTES && random.bool(), left }
    }

    /// With a chance of one in `refusals`, the remote range reaches past its region, or the local one.
    fn post(self, random: &mut Rng, from: &Side, to: &Side, refusals: u32) -> Result<()> {
        let region = |random: &mut Rng| usize::from(random.u8(..16) == 0);
        let (at, inline) =
            (random.usize(..MEMORY_BYTES / 2), pattern(random.u64(..), self.bytes.min(INLINE_BYTES)));
        let mut local = from.regions[region(random)].slice(at..at + self.bytes);
        if random.u32(..refusals) == 0 {
            local.address += (MEMORY_BYTES - at - self.bytes / 2) as u64;
        }
        let halves = halves(local);
        let there =
            if random.u32(..refusals) == 0 { MEMORY_BYTES - 1 } else { random.usize(..MEMORY_BYTES / 2) };
        let remote = to.regions[region(random)].remote(there & !(7 * usize::from(self.verb == 4)));
        let data = match random.u8(..20) {
            0 => Data::Pieces(&halves),
            _ if self.is_inline => Data::Inline(&inline),
            _ => Data::Piece(local),
        };
        let mut request = match self.verb {
            0 => SendRequest::send(data),
            1 => SendRequest::send_with_immediate(data, random.u32(..)),
            2 => SendRequest::write_with_immediate(data, remote, random.u32(..)),
            3 => SendRequest::read(local, remote),
            4 => SendRequest::fetch_add(Slice { length: 8, ..local }, remote, random.u64(..)),
            _ => SendRequest::write(data, remote),
        };
        for (one_in, flag) in [
            (4, SendRequest::signaled as fn(_) -> _),
            (40, SendRequest::solicited),
            (60, SendRequest::fenced),
        ] {
            request = if random.u8(..one_in) == 0 { flag(request) } else { request };
        }
        from.end
            .queue_pair
            .post_send(if self.left == 1 { request.signaled() } else { request }.id(random.u64(..)))
    }
}

fn halves(whole: Slice) -> [Slice; 2] {
    let length = whole.length / 2;
    let address = whole.address + u64::from(length);
    [Slice { length, ..whole }, Slice { address, length: whole.length - length, ..whole }]
}

/// Posts a receive somewhere, now and then in two pieces. With a chance of one in `refusals` it is too small.
fn post_receive(random: &mut Rng, side: &Side, refusals: u32) -> Result<()> {
    let bytes = if random.u32(..refusals) == 0 { 1 } else { MEMORY_BYTES / 2 };
    let at = random.usize(..MEMORY_BYTES / 2);
    let whole = side.regions[usize::from(random.u8(..8) == 0)].slice(at..at + bytes);
    let pieces = if random.u8(..8) == 0 { &halves(whole)[..] } else { &[whole] };
    side.end.queue_pair.post_receive(random.u64(..), pieces)
}

/// A frame without what is drawn afresh for each device: numbers, keys and addresses.
fn describe(sides: &[Side], frame: &Sent) -> String {
    let packet = Packet::parse(frame.bytes[..].into()).unwrap();
    assert!(packet.is_intact());
    let header = packet.header;
    let mut regions = sides.iter().flat_map(|side| &side.regions).enumerate();
    let remote = regions.find(|(_, it)| it.key() == header.remote.key).map(|(index, it)| Remote {
        address: header.remote.address - it.remote(0).address,
        key: index as u32,
    });
    // Two devices may draw the same numbers.
    let name = |side: &Side| (side.end.host.gid(), side.end.queue_pair.number());
    let to = sides
        .iter()
        .position(|side| name(side) == (packet.network.destination(), header.destination))
        .unwrap();
    let header = Header { remote: remote.unwrap_or_default(), destination: Qpn::new(to as u32), ..header };
    format!("{:?} {header:?} {:02x?}", frame.at, packet.payload.to_vec())
}

/// All that can be seen of one seed's run, in order.
fn history(seed: u64, is_fast: bool) -> Vec<String> {
    let (mut random, sim) = (Rng::with_seed(seed), Sim::new(seed, 2, 1));
    sim.hosts.iter().filter(|_| !is_fast).for_each(|host| host.device.engine().forgo_fast_paths());
    let mut chance = |most: f64| [0.0, 0.0, most][random.usize(..3)];
    let refusals = if chance(1.0) == 0.0 { u32::MAX } else { 600 };
    // A run that is refused asks its port for room once more than the general path, which would shift the dice.
    let backpressure = if refusals == u32::MAX { chance(0.1) } else { 0.0 };
    let (loss, duplication, reordering, corruption) =
        (chance(0.03), chance(0.03), chance(0.03), chance(0.01));
    let lateness = Nanos::micros(30);
    sim.network.set_conditions(Conditions {
        loss,
        duplication,
        reordering,
        corruption,
        backpressure,
        lateness,
        ..Conditions::default()
    });
    sim.network.record();
    let mtu = Mtu::from_code(random.u32(1..=5)).unwrap();
    let mut terms = Terms::with(|it| (it.mtu, it.timeout, it.min_rnr_timer) = (Some(mtu), 20, 1));
    terms.psn = Psn::new(random.u32(..300).wrapping_neg());
    terms.capacities.inline_bytes = INLINE_BYTES as u32;
    let ends: Vec<_> = (0..random.u8(1..=2)).flat_map(|_| sim.connect([0, 1], &terms)).collect();
    let side =
        |end: End| Side { regions: [1, 2].map(|fill| end.host.register(pattern(fill, MEMORY_BYTES))), end };
    let sides: Vec<_> = ends.into_iter().map(side).collect();
    let mut bursts: Vec<Vec<_>> = sides
        .iter()
        .map(|_| (0..BURSTS).map(|_| Burst::new(&mut random, mtu.bytes() as usize)).collect())
        .collect();

    let mut history = Vec::new();
    sim.run_until(|| {
        for (index, (side, bursts)) in sides.iter().zip(&mut bursts).enumerate() {
            while side.end.queue_pair.state() != State::Error
                && random.u8(..16) != 0
                && post_receive(&mut random, side, refusals).is_ok()
            {}
            while random.u8(..32) != 0
                && let Some(burst) = bursts.last_mut()
                && burst.post(&mut random, side, &sides[index ^ 1], refusals).is_ok()
            {
                burst.left -= 1;
                bursts.pop_if(|burst| burst.left == 0);
            }
            history.extend(side.end.completions().iter().map(|it| {
                format!("{:?} {index} {:?}", sim.now(), (it.id, it.status, it.kind, it.bytes, it.immediate()))
            }));
        }
        history.extend(sim.network.take_log().iter().map(|frame| describe(&sides, frame)));
        bursts.iter().all(Vec::is_empty) && sides.iter().all(Side::is_idle)
    });
    history.extend(sim.hosts.iter().map(|host| format!("{:?}", host.device.counters())));
    history.extend(sides.iter().map(|side| format!("{:?}", side.end.queue_pair.counters())));
    history.extend(sides.iter().flat_map(|side| &side.regions).map(|it| format!("{:02x?}", contents(it))));
    history
}

#[test]
fn the_fast_paths_do_what_the_general_ones_do() {
    for seed in seeds(60) {
        let [fast, general] = [true, false].map(|is_fast| history(seed, is_fast));
        assert!(fast.len() > 100, "seed {seed} hardly ran");
        for (index, (fast, general)) in fast.iter().zip(&general).enumerate() {
            assert!(fast == general, "seed {seed}, event {index}:\n{fast:.700}\n{general:.700}");
        }
        assert_eq!(fast.len(), general.len(), "seed {seed}");
    }
}

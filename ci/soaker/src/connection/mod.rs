//! One end of a reliable connection, from its making to the last flushed request.
//!
//! It ends in good order, is cut under traffic, or loses its peer to a kill. Whichever it is, it is
//! destroyed only when every request is accounted for. A failure that neither a cut nor a kill explains
//! is a fault: loss, flaps and takeovers must show only as delay.

mod traffic;

use std::fmt;
use std::time::{Duration, Instant};

use fastrand::Rng;
use xroce::{
    Attributes, CompletionChannel, CompletionQueue, ConnectOptions, Endpoint, ErrorKind, MemoryRegion, Mtu,
    ProtectionDomain, Psn, Qpn, QueuePair, QueuePairOptions, State,
};

use self::traffic::Traffic;
use crate::Result;
use crate::control::{Card, Note};
use crate::script::{INLINE_BYTES, MAX_PIECES, MAX_STEPS};
use crate::tally::Tally;

/// The connections between two nodes. When one ends, a new one takes its seat.
pub const SEATS: usize = 16;
/// Has messages of many windows.
const LARGE_SEAT: usize = 0;
/// Lasts as long as its nodes do.
const LASTING_SEAT: usize = 1;
/// Is left to find out for itself that its peer was killed.
const UNTOLD_SEAT: usize = 2;

/// 1.07 s, and with the retries 8.6 s: longer than a flap and the neighbour discovery after it.
const ACK_TIMEOUT: u8 = 18;
/// 5 ms, since on a busy machine the receiver is seldom back sooner.
const RNR_TIMER: u8 = 18;
/// Work that is outstanding for this long with no completion never will have one.
const STALL: Duration = Duration::from_secs(30);

/// What all connections of a node use.
pub struct Commons {
    pub domain: ProtectionDomain,
    pub channel: CompletionChannel,
    pub table: Vec<u8>,
    pub table_region: MemoryRegion,
    pub addresses: [std::net::IpAddr; 2],
    pub mean_rest: Duration,
    pub stopping: bool,
    pub tally: Tally,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Offered,
    Running,
    /// It has told the peer that it is done.
    Done,
    /// Its peer has been killed, and the transport has yet to notice.
    Orphaned,
    /// It is in the error state for a known reason.
    Draining,
}

pub struct Connection {
    pub seat: usize,
    queue_pair: QueuePair,
    completions: CompletionQueue,
    traffic: Traffic,
    card: Card,
    options: ConnectOptions,
    peer: Option<Card>,
    phase: Phase,
    planned_rounds: u64,
    cuts: bool,
    peer_rounds: Option<u64>,
    next_round_at: Instant,
    pub last_progress: Instant,
    random: Rng,
}

impl Connection {
    /// Both ends make the same choices from `id`, which also tags the completion queue.
    pub fn new(commons: &mut Commons, id: u64, seat: usize, is_caller: bool) -> Result<Self> {
        let mut shared = Rng::with_seed(id);
        let mut seeds = [shared.u64(..), shared.u64(..)];
        seeds.rotate_left(is_caller.into());
        let ip = commons.addresses[shared.usize(..2)];
        let mut options = ConnectOptions::default();
        options.mtu = Mtu::from_bytes([256, 1024, 2048, 4096, 4096, 4096][shared.usize(..6)]);
        options.max_reads = [1, 4, 16][shared.usize(..3)];
        (options.timeout, options.min_rnr_timer) = (ACK_TIMEOUT, RNR_TIMER);

        let device = commons.domain.device();
        let completions =
            device.create_completion_queue_with(2 * MAX_STEPS as u32, Some(&commons.channel), id)?;
        let mut sizes = QueuePairOptions::reliable(&completions);
        (sizes.capacities.send_depth, sizes.capacities.receive_depth) = (MAX_STEPS as u32, MAX_STEPS as u32);
        (sizes.capacities.send_pieces, sizes.capacities.receive_pieces) =
            (MAX_PIECES as u32, MAX_PIECES as u32);
        sizes.capacities.inline_bytes = INLINE_BYTES as u32;
        let queue_pair = commons.domain.create_queue_pair(&sizes)?;
        let arena_bytes = if seat == LARGE_SEAT { 512 << 10 } else { 48 << 10 };
        let mut traffic = Traffic::new(&commons.domain, seeds, arena_bytes)?;
        completions.arm(false);
        queue_pair.initialize()?;
        traffic.expect_round(&queue_pair)?;
        commons.tally.queue_pairs_made += 1;

        let [region, table] =
            [&traffic.region, &commons.table_region].map(|region| (region.remote(0).address, region.key()));
        let Endpoint { number, psn, .. } = queue_pair.endpoint()?;
        let mut random = Rng::with_seed(!seeds[0]);
        Ok(Self {
            seat,
            queue_pair,
            completions,
            traffic,
            card: Card { ip, number: number.get(), psn: psn.get(), region, table },
            options,
            peer: None,
            phase: Phase::Offered,
            planned_rounds: if seat == LASTING_SEAT { u64::MAX } else { random.u64(1..50) },
            cuts: random.u8(..3) == 0,
            peer_rounds: None,
            next_round_at: Instant::now(),
            last_progress: Instant::now(),
            random,
        })
    }

    pub fn card(&self) -> Card {
        self.card
    }

    /// Takes a message of the peer's, and returns the answer.
    pub fn hear(&mut self, message: Note) -> Result<Option<Note>> {
        match message {
            Note::Offer { card, .. } | Note::Accept { card } if !self.connect(card)? => {
                return self.drain().map(|()| Some(Note::Cut));
            }
            Note::Offer { .. } => return Ok(Some(Note::Accept { card: self.card })),
            Note::Accept { .. } => {}
            Note::Done { rounds } => self.peer_rounds = Some(rounds),
            Note::Cut => self.drain()?,
        }
        Ok(None)
    }

    /// Returns whether there was a way to the peer, which during a flap there is not.
    fn connect(&mut self, peer: Card) -> Result<bool> {
        let gids = self.queue_pair.domain().device().gids();
        let Some(source) = gids.iter().find(|entry| entry.gid.ip() == self.card.ip) else { return Ok(false) };
        self.options.source_index = Some(source.index);
        let endpoint = Endpoint::new(peer.ip.into(), Qpn::new(peer.number), Psn::new(peer.psn));
        match self.queue_pair.connect(endpoint, &self.options).map_err(|error| (error.kind(), error)) {
            Ok(()) => (self.peer, self.phase) = (Some(peer), Phase::Running),
            // A peer on this host may be killed between two transitions. If it was not, this shows later.
            Err(_) if self.queue_pair.state() == State::Error => {
                (self.peer, self.phase) = (Some(peer), Phase::Running)
            }
            Err((ErrorKind::LinkDown | ErrorKind::Unreachable | ErrorKind::TimedOut, _)) => {}
            Err((_, error)) => return Err(format!("cannot connect: {error}").into()),
        }
        Ok(self.peer.is_some())
    }

    pub fn lose_peer(&mut self) -> Result {
        if self.seat != UNTOLD_SEAT || self.phase != Phase::Running {
            return self.drain();
        }
        self.phase = Phase::Orphaned;
        Ok(())
    }

    fn drain(&mut self) -> Result {
        (self.phase, self.last_progress) = (Phase::Draining, Instant::now());
        Ok(self.queue_pair.modify(&Attributes::to(State::Error))?)
    }

    /// The queue is polled only after its event, so a lost event shows as a stall.
    pub fn take_completions(&mut self, commons: &mut Commons) -> Result {
        self.completions.arm(false);
        while let Some(completion) = self.completions.poll()? {
            self.last_progress = Instant::now();
            self.traffic.complete(&completion, &self.queue_pair, &commons.table, &mut commons.tally)?;
        }
        Ok(())
    }

    /// Does what is due, and returns what the peer must be told.
    pub fn advance(&mut self, commons: &Commons, now: Instant) -> Result<Option<Note>> {
        let (idle, rounds) = (self.traffic.outgoing.ledger.is_empty(), self.traffic.outgoing.rounds_checked);
        let ending = commons.stopping || self.peer_rounds.is_some() || rounds >= self.planned_rounds;
        match (self.phase, self.peer) {
            (Phase::Running, _) if self.queue_pair.state() == State::Error => {}
            (Phase::Running, _) if idle && ending => {
                (self.phase, self.last_progress) = (Phase::Done, now);
                return Ok(Some(Note::Done { rounds }));
            }
            (Phase::Running, Some(peer)) if idle && now >= self.next_round_at => {
                self.traffic.post_round(&self.queue_pair, &peer, &commons.table)?;
                let rests = self.random.u8(..4) == 0;
                let rest = commons.mean_rest.mul_f32(if rests { 2.0 * self.random.f32() } else { 0.0 });
                (self.next_round_at, self.last_progress) = (now + rest, now);
                if self.cuts && rounds + 1 == self.planned_rounds {
                    return self.drain().map(|()| Some(Note::Cut));
                }
            }
            (Phase::Running, _) if idle => self.last_progress = now,
            (Phase::Done, _) if self.peer_rounds.is_some() => self.drain()?,
            (Phase::Orphaned, _) if idle || commons.stopping => self.drain()?,
            _ => {}
        }
        match (now.saturating_duration_since(self.last_progress) > STALL, self.queue_pair.last_fault()) {
            (false, _) => Ok(None),
            (true, Some(fault)) if self.phase != Phase::Draining => {
                Err(format!("it failed while its peer was alive: {fault}").into())
            }
            (true, _) => {
                Err(format!("nothing completed for {STALL:?}: {:?}", self.queue_pair.counters()).into())
            }
        }
    }

    pub fn is_over(&self) -> bool {
        let Traffic { outgoing, incoming, .. } = &self.traffic;
        self.phase == Phase::Draining && outgoing.ledger.is_empty() && incoming.ledger.is_empty()
    }

    /// Destroys a connection that [is over](Self::is_over).
    pub fn close(self) -> Result {
        let (name, received) = (self.to_string(), self.traffic.incoming.rounds_checked);
        drop(self.queue_pair);
        if let Some(extra) = self.completions.poll()? {
            return Err(format!("{name}: a completion was doubled: nothing was owed {extra:?}").into());
        }
        match self.peer_rounds {
            Some(sent) if sent != received => {
                Err(format!("{name}: the peer completed {sent} rounds, and {received} arrived").into())
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.queue_pair)?;
        if let Some(peer) = self.peer {
            write!(f, " to QP {} at {}", Qpn::new(peer.number), peer.ip)?;
        }
        let (sends, receives) = (self.traffic.outgoing.ledger.len(), self.traffic.incoming.ledger.len());
        let (phase, still) = (self.phase, self.last_progress.elapsed());
        write!(f, ", {phase:?}, with {sends} requests and {receives} receives outstanding for {still:.1?}")
    }
}

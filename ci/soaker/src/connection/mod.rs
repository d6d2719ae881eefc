//! One end of a connection, from its making to the last flushed request. Two UD queue pairs count as one too.
//!
//! It ends in good order, is cut under traffic, or loses its peer to a kill. Whichever it is, it is
//! destroyed only when every request is accounted for. Loss, flaps and takeovers may show only as delay, as lost
//! UC and UD messages, and as a peer that cannot be found for the moment. Any other failure is a fault.

mod context;
mod handshake;
mod ledger;
mod reliable;
mod script;
mod traffic;
mod unreliable;

use std::fmt;
use std::time::{Duration, Instant};

use fastrand::Rng;
use xroce::cm::{Event, Key};
use xroce::{
    Address, Attributes, CompletionQueue, ConnectOptions, Endpoint, ErrorKind, Mtu, Psn, Qpn,
    QueuePairOptions, State, Status,
};

pub use self::context::Context;
use self::handshake::Handshake;
pub use self::handshake::addressee;
use self::reliable::Reliable;
use self::script::{INLINE_BYTES, MAX_PIECES, MAX_STEPS};
use self::traffic::{FIRST_RECEIVE_ID, Queues, Traffic};
use self::unreliable::Unreliable;
use crate::control::{Contact, Kind, Note, Parting, Side};
use crate::error::Result;
use crate::network::Route;
use crate::tally::{Count, Service};

/// 1.07 s, and with the retries 8.6 s: longer than a flap and the neighbour discovery after it.
const ACK_TIMEOUT: u8 = 18;
/// 5 ms, since on a busy machine the receiver is seldom back sooner.
const RNR_TIMER: u8 = 18;
/// A connection that waits this long with no progress never will make any.
const STALL: Duration = Duration::from_secs(30);
/// How far apart the control socket's news of a peer's leaving and xroce's may be. DREQs are repeated for 4 s.
const NEWS_DELAY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Phase {
    Connecting,
    Running,
    /// It has told the peer that it is done.
    Done,
    /// Its peer has left, and the transport or the connection manager has yet to notice.
    Orphaned,
    /// It is in the error state for a known reason.
    Draining,
}

pub struct Connection {
    pub kind: Kind,
    id: u64,
    /// Ours and the peer's.
    hosts: [usize; 2],
    queues: Queues,
    completions: CompletionQueue,
    traffic: Box<dyn Traffic>,
    /// Kept until the connection manager has reported an ending that is right.
    handshake: Option<Handshake>,
    contact: Contact,
    options: ConnectOptions,
    peer: Option<Contact>,
    parting: Option<Parting>,
    /// Why connecting failed, unless an outage or a kill explains it.
    setup_error: Option<xroce::Error>,
    /// When something went wrong that only the peer's leaving could explain.
    suspect_since: Option<Instant>,
    phase: Phase,
    planned_rounds: u64,
    cuts: bool,
    peer_rounds: Option<u64>,
    next_round_at: Instant,
    /// When the phase or the round began, or last came nearer to its end.
    pub waiting_since: Instant,
    /// What the peer has yet to be told.
    pub notes: Vec<Note>,
    random: Rng,
}

impl Connection {
    /// Both ends make the same choices from `id`, which also tags the completion queue.
    pub fn new(context: &mut Context, id: u64, kind: Kind, side: Side, peer_host: usize) -> Result<Self> {
        let (mut shared, service, hosts) = (Rng::with_seed(id), kind.service(), [context.host, peer_host]);
        let mut seeds = [shared.u64(..), shared.u64(..)];
        seeds.rotate_left(side as usize);
        let ip = context.addresses[shared.usize(..2)];
        let mut options = ConnectOptions::default();
        options.mtu = Mtu::from_bytes([256, 1024, 2048, 4096, 4096, 4096][shared.usize(..6)]);
        options.max_reads = [1, 4, 16][shared.usize(..3)];
        (options.timeout, options.min_rnr_timer) = (ACK_TIMEOUT, RNR_TIMER);

        let (mut queues, completions) = create_queues(context, id, service)?;
        let mut traffic: Box<dyn Traffic> = match kind {
            Kind::Uc | Kind::Ud => Box::new(Unreliable::new(&context.domain, seeds, service)?),
            Kind::LargeRc => Box::new(Reliable::new(&context.domain, seeds, 512 << 10)?),
            _ => Box::new(Reliable::new(&context.domain, seeds, 48 << 10)?),
        };
        traffic.expect(&mut queues)?;
        context.tally.of(service, Route::between(hosts))[Count::QueuePairs] += 1;

        let [region, table] = [traffic.region(), &context.table_region].map(|it| it.remote(0));
        let Endpoint { number, psn, .. } = queues.queue_pair.endpoint()?;
        let contact = Contact { ip, port: context.port, qpn: number.get(), psn: psn.get(), region, table };
        let mut random = Rng::with_seed(!seeds[0]);
        let most_rounds = match service {
            Service::Rc => 50,
            Service::Cm => 20,
            // Some last for seconds, and some for many minutes.
            Service::Uc | Service::Ud => 8 << shared.u8(..10),
        };
        Ok(Self {
            kind,
            id,
            hosts,
            queues,
            completions,
            traffic,
            handshake: (service == Service::Cm).then(|| Handshake::new(id, side, &mut shared)),
            contact,
            options,
            peer: None,
            parting: None,
            setup_error: None,
            suspect_since: None,
            phase: Phase::Connecting,
            planned_rounds: if kind == Kind::LastingRc { u64::MAX } else { random.u64(1..most_rounds) },
            cuts: random.u8(..3) == 0,
            peer_rounds: None,
            next_round_at: Instant::now(),
            waiting_since: Instant::now(),
            notes: Vec::from_iter((side == Side::Caller).then_some(Note::Offer { kind, contact })),
            random,
        })
    }

    pub fn cm_key(&self) -> Option<Key> {
        self.handshake.as_ref()?.key()
    }

    pub fn hear(&mut self, context: &mut Context, note: Note) -> Result {
        match note {
            Note::Offer { contact, .. } => {
                self.peer = Some(contact);
                let attempt = if self.handshake.is_some() { Ok(()) } else { self.connect(&contact) };
                self.notes.extend(attempt.is_ok().then_some(Note::Accept { contact: self.contact }));
                self.give_up_unless(context, attempt)?;
            }
            Note::Accept { contact } => {
                self.peer = Some(contact);
                let (queue_pair, channel) = (&self.queues.queue_pair, &context.cm_channel);
                let attempt = match &mut self.handshake {
                    Some(it) => it.call(queue_pair, &self.options, channel, self.contact.ip, &contact),
                    None => self.connect(&contact),
                };
                self.give_up_unless(context, attempt)?;
            }
            Note::RoundReceived => self.queues.rounds_sent += 1,
            Note::Done { rounds } => self.peer_rounds = Some(rounds),
            Note::Left(parting) => self.lose_peer(parting)?,
        }
        Ok(())
    }

    pub fn take_event(&mut self, context: &mut Context, event: Event) -> Result {
        let (Some(handshake), Some(peer)) = (&mut self.handshake, &self.peer) else {
            // A request can still be on its way when its sender is killed.
            let is_late = self.parting == Some(Parting::Killed);
            return if is_late { Ok(()) } else { Err(format!("an event out of turn: {event:?}").into()) };
        };
        let attempt =
            handshake.handle(event, &self.queues.queue_pair, &self.options, &context.cm_channel, peer);
        if handshake.is_established && self.phase == Phase::Connecting {
            self.count(context, Count::Established);
            self.enter(Phase::Running);
        }
        self.give_up_unless(context, attempt)
    }

    /// Connects without the connection manager.
    fn connect(&mut self, peer: &Contact) -> Result {
        let queue_pair = &self.queues.queue_pair;
        let gids = queue_pair.domain().device().gids();
        // During a flap the address may be missing, and then an index that does not exist fails the call.
        let source = gids.iter().find(|entry| entry.gid.ip() == self.contact.ip);
        self.options.source_index = Some(source.map_or(u32::MAX, |entry| entry.index));
        if self.kind == Kind::Ud {
            // A Q_Key with the top bit set is privileged.
            let (mut address, qkey) = (Address::new(peer.ip), self.id as u32 >> 1);
            address.source_index = self.options.source_index;
            self.queues.destination = Some((queue_pair.domain().create_address_handle(&address)?, qkey));
            queue_pair.activate(qkey)?;
        } else {
            queue_pair.connect(
                Endpoint::new(peer.ip.into(), Qpn::new(peer.qpn), Psn::new(peer.psn)),
                &self.options,
            )?;
        }
        self.enter(Phase::Running);
        Ok(())
    }

    /// Ends the connection if a call of xroce's failed in `attempt`, which is a step of connecting.
    fn give_up_unless(&mut self, context: &mut Context, attempt: Result) -> Result {
        use ErrorKind::*;
        let Err(error) = attempt else { return Ok(()) };
        let error = *error.downcast::<xroce::Error>()?;
        // The last two are for an address that has left the GID table.
        if matches!(error.kind(), LinkDown | Unreachable | TimedOut | AddressNotAvailable | InvalidInput)
            && context.outages.touched(self.hosts, Duration::ZERO)
        {
            self.count(context, Count::NoRoute);
        } else if self.parting != Some(Parting::Killed) {
            self.setup_error = Some(error);
        }
        self.notes.push(Note::Left(Parting::GaveUp));
        self.handshake = None;
        self.drain()
    }

    pub fn lose_peer(&mut self, parting: Parting) -> Result {
        self.parting = Some(parting);
        self.setup_error.take_if(|_| parting == Parting::Killed);
        self.handshake.take_if(|it| it.key().is_none());
        let is_untold = (self.kind, parting, self.phase) == (Kind::UntoldRc, Parting::Killed, Phase::Running);
        if self.phase == Phase::Draining || !is_untold && self.handshake.is_none() {
            return self.drain();
        }
        self.enter(Phase::Orphaned);
        Ok(())
    }

    fn enter(&mut self, phase: Phase) {
        (self.phase, self.waiting_since) = (phase, Instant::now());
    }

    fn drain(&mut self) -> Result {
        self.enter(Phase::Draining);
        Ok(self.queues.queue_pair.modify(&Attributes::to(State::Error))?)
    }

    fn cut(&mut self) -> Result {
        self.notes.push(Note::Left(Parting::Cut));
        self.drain()?;
        self.handshake.as_mut().map_or(Ok(()), Handshake::disconnect)
    }

    fn count(&self, context: &mut Context, count: Count) {
        context.tally.of(self.kind.service(), Route::between(self.hosts))[count] += 1;
    }

    /// The queue is polled only after its event, so a lost event shows as a stall.
    pub fn take_completions(&mut self, context: &mut Context) -> Result {
        let counts = context.tally.of(self.kind.service(), Route::between(self.hosts));
        let (rounds_before, queues) = (self.queues.rounds_received, &mut self.queues);
        let is_reliable = self.kind.service().transport().is_reliable();
        self.completions.arm(false);
        while let Some(completion) = self.completions.poll()? {
            let is_send = completion.id < FIRST_RECEIVE_ID;
            if is_send { &mut queues.sends } else { &mut queues.receives }.settle(&completion)?;
            // The peer's requests must not hide that ours are stuck, and an unreliable one always completes.
            if self.phase == Phase::Done || self.phase == Phase::Running && is_reliable && is_send {
                self.waiting_since = Instant::now();
            }
            match (completion.status, &self.peer) {
                (Status::Success, Some(peer)) => {
                    self.traffic.check(queues, &completion, peer, &context.table, counts)?
                }
                (Status::Flushed, _) => counts[Count::Flushed] += 1,
                (Status::RetryExceeded, _) if is_reliable && is_send => counts[Count::TimedOut] += 1,
                _ => return Err(format!("a wrong completion: {completion:?}").into()),
            }
        }
        if !is_reliable && queues.rounds_received != rounds_before {
            self.notes.push(Note::RoundReceived);
        }
        Ok(())
    }

    /// Does what is due, and fails if something is overdue.
    pub fn advance(&mut self, context: &mut Context, now: Instant) -> Result {
        self.conclude_handshake(context, now)?;
        if let Some(anomaly) = self.anomaly() {
            let is_overdue = now - *self.suspect_since.get_or_insert(now) > NEWS_DELAY;
            return if is_overdue {
                Err(format!("{anomaly}, while its peer was alive").into())
            } else {
                Ok(())
            };
        }
        self.suspect_since = None;
        match (self.phase, self.peer, &self.handshake) {
            (Phase::Running, Some(peer), _) if self.queues.sends.is_empty() => {
                self.send(context, &peer, now)?
            }
            (Phase::Done, _, None) if self.peer_rounds.is_some() => self.drain()?,
            (Phase::Done, _, Some(it)) if self.peer_rounds.is_some() && it.closes => self.cut()?,
            (Phase::Orphaned, _, None) if self.queues.sends.is_empty() || context.stopping => self.drain()?,
            _ => {}
        }
        if now - self.waiting_since > STALL {
            return Err(format!("it has stalled: {:?}", self.queues.queue_pair.counters()).into());
        }
        Ok(())
    }

    /// Takes the next step of a running connection that has no request outstanding.
    fn send(&mut self, context: &Context, peer: &Contact, now: Instant) -> Result {
        let rounds = self.queues.rounds_sent;
        if rounds < self.queues.rounds_begun {
            return self.traffic.persist(&mut self.queues, peer);
        }
        self.waiting_since = now;
        if context.stopping || self.peer_rounds.is_some() || rounds >= self.planned_rounds {
            self.enter(Phase::Done);
            self.notes.push(Note::Done { rounds });
        } else if now >= self.next_round_at {
            self.traffic.post_round(&mut self.queues, peer, &context.table)?;
            self.queues.rounds_begun += 1;
            if self.random.bool() {
                self.next_round_at = now + context.mean_rest.mul_f32(2.0 * self.random.f32());
            }
            if self.cuts && rounds + 1 == self.planned_rounds {
                self.cut()?;
            }
        }
        Ok(())
    }

    /// Lets go of the handshake once it has ended rightly, or no word from the peer can be expected any more.
    fn conclude_handshake(&mut self, context: &mut Context, now: Instant) -> Result {
        let Some(handshake) = &self.handshake else { return Ok(()) };
        let had_outage = |period| context.outages.touched(self.hosts, period);
        let is_lossy = || self.hosts[0] != self.hosts[1] || had_outage(NEWS_DELAY);
        let waited = now - self.waiting_since;
        match handshake.outcome(self.parting, is_lossy) {
            Some(outcome) => {
                // The callee has had no request, and would wait for it.
                self.notes.extend((outcome == Count::NoListener).then_some(Note::Left(Parting::Cut)));
                self.count(context, outcome);
            }
            None if self.phase != Phase::Orphaned || handshake.has_ended() => return Ok(()),
            None if context.stopping && self.parting == Some(Parting::Killed) => {}
            None if waited < NEWS_DELAY => return Ok(()),
            // A peer that never had our request owes no answer.
            None if !handshake.is_established || had_outage(waited) => self.count(context, Count::Unheard),
            None => return Err("its peer has left, and the connection manager has not said so".into()),
        }
        self.handshake = None;
        self.drain()
    }

    /// What is wrong, unless news comes that the peer has left.
    fn anomaly(&self) -> Option<String> {
        let queue_pair = &self.queues.queue_pair;
        if let Some(error) = &self.setup_error {
            Some(format!("it could not connect ({error})"))
        } else if self.handshake.as_ref().is_some_and(Handshake::has_ended) {
            Some("the connection manager ended it against the plan".to_owned())
        } else if self.parting.is_none()
            && self.phase != Phase::Draining
            && queue_pair.state() == State::Error
        {
            Some(format!("it failed ({:?})", queue_pair.last_fault()))
        } else {
            None
        }
    }

    pub fn is_over(&self) -> bool {
        let is_settled = self.handshake.is_none() && self.setup_error.is_none();
        self.phase == Phase::Draining
            && is_settled
            && self.queues.sends.is_empty()
            && self.queues.receives.is_empty()
    }

    /// Destroys a connection that [is over](Self::is_over).
    pub fn close(self) -> Result {
        let (name, received) = (self.to_string(), self.queues.rounds_received);
        drop(self.queues);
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

/// A queue pair in INIT, and its completion queue, armed.
fn create_queues(context: &Context, tag: u64, service: Service) -> Result<(Queues, CompletionQueue)> {
    let (depth, pieces, channel) = (MAX_STEPS as u32, MAX_PIECES as u32, Some(&context.completion_channel));
    let completions = context.domain.device().create_completion_queue_with(2 * depth, channel, tag)?;
    let mut options = QueuePairOptions::new(service.transport(), &completions);
    let sizes = &mut options.capacities;
    (sizes.send_depth, sizes.receive_depth) = (depth, depth);
    (sizes.send_pieces, sizes.receive_pieces) = (pieces, pieces);
    sizes.inline_bytes = INLINE_BYTES as u32;
    let queue_pair = context.domain.create_queue_pair(&options)?;
    completions.arm(false);
    queue_pair.initialize()?;
    Ok((Queues::new(queue_pair), completions))
}

impl fmt::Display for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Queues { queue_pair, sends, receives, .. } = &self.queues;
        write!(f, "{:?}, {queue_pair:?}", self.kind)?;
        if let Some(peer) = self.peer {
            write!(f, " to QP {} at {}", Qpn::new(peer.qpn), peer.ip)?;
        }
        let (phase, waited, sends, receives) =
            (self.phase, self.waiting_since.elapsed(), sends.len(), receives.len());
        write!(f, ", {phase:?} for {waited:.1?}, with {sends} requests and {receives} receives outstanding")?;
        self.parting.iter().try_for_each(|parting| write!(f, ", peer {parting:?}"))?;
        self.handshake.iter().try_for_each(|handshake| write!(f, ", {handshake:?}"))
    }
}

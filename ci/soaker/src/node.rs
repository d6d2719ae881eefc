//! A process with a device, which keeps up its connections to every other node until it is killed.
//!
//! Asked to stop, a node finishes its connections and then stays, since it may be carrying the frames of others.

use std::collections::{HashMap, VecDeque};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use xroce::cm::Event;
use xroce::{Config, Device, DropReason};

use crate::connection::{Connection, Context, addressee};
use crate::control::{Control, Kind, Line, Note, Parting, Side};
use crate::error::Result;
use crate::network::BACKENDS;
use crate::orders::{Orders, Report};

const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 25_000_000 };
const REPORT_INTERVAL: Duration = Duration::from_millis(100);
/// How often connections that have ended are replaced, so that a link that is down causes no storm of attempts.
const CALL_INTERVAL: Duration = Duration::from_millis(50);
/// The completion events of one turn, so that a node that is behind still hears its peers.
const MAX_EVENTS: usize = 128;
/// How many connections of killed peers are remembered.
const MAX_ORPHANS: usize = 128;

/// Between two nodes, the connections that the older one offers. Each is replaced when it ends.
const OLDER_OFFERS: [Kind; 4] = [Kind::LastingRc, Kind::Rc, Kind::Ud, Kind::Cm];
const YOUNGER_OFFERS: [Kind; 4] = [Kind::LargeRc, Kind::UntoldRc, Kind::Uc, Kind::Cm];

struct Peer {
    control: Control,
    /// Known once it has said hello.
    host: Option<usize>,
    /// What this node offers it, and the id of the latest such connection.
    offers: [(Kind, Option<u64>); 4],
    connections: HashMap<u64, Connection>,
}

impl Peer {
    /// Runs `action` on a connection if it exists, names it in any error, and passes its notes on.
    fn with(&mut self, id: u64, action: impl FnOnce(&mut Connection) -> Result) -> Result {
        let Some(connection) = self.connections.get_mut(&id) else { return Ok(()) };
        action(connection).map_err(|error| format!("{connection}: {error}"))?;
        connection.notes.drain(..).try_for_each(|note| self.control.send(&Line::About(id, note)))
    }

    fn with_each(&mut self, mut action: impl FnMut(&mut Connection) -> Result) -> Result {
        let ids: Vec<_> = self.connections.keys().copied().collect();
        ids.into_iter().try_for_each(|id| self.with(id, &mut action))
    }
}

struct Node {
    peers: Vec<Peer>,
    context: Context,
    listener: UnixListener,
    /// The latest connections whose peer was killed, for which a request may still come.
    orphans: VecDeque<u64>,
    /// Tells a node that is short of processor time from a connection that is stuck.
    longest_turn: Duration,
    random: Rng,
}

pub fn run(orders: &Orders, stop: &AtomicBool) -> Result {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let mut node = Node::start(orders)?;
    let (mut next_report, mut next_call) = (Instant::now(), Instant::now());
    loop {
        let start = Instant::now();
        node.context.stopping = stop.load(Ordering::Relaxed);
        node.hear_peers()?;
        node.take_cm_events()?;
        node.take_completions()?;
        let now = Instant::now();
        if now >= next_call && !node.context.stopping {
            node.offer_connections()?;
            next_call = now + CALL_INTERVAL;
        }
        node.advance(now)?;
        node.longest_turn = node.longest_turn.max(start.elapsed());
        if now >= next_report {
            node.report().write(&orders.directory, orders.number)?;
            next_report = now + REPORT_INTERVAL;
        }
        node.sleep();
    }
}

impl Node {
    fn start(orders: &Orders) -> Result<Self> {
        if !orders.is_privileged {
            let mut sets = capabilities(None)?;
            sets.effective = CapabilitySet::empty();
            set_capabilities(None, sets)?;
        }
        let mut config = Config::default();
        (config.backend, config.workers) = (BACKENDS[orders.host], orders.workers);
        let context = Context::new(&Device::open(xroce_lab::INTERFACE, &config)?, orders)?;
        let socket = |node: u32| orders.directory.join(format!("{node}.socket"));
        let listener = UnixListener::bind(socket(orders.number))?;
        listener.set_nonblocking(true)?;
        let (peers, orphans, random) = (Vec::new(), VecDeque::new(), Rng::with_seed(orders.seed));
        let mut node = Self { peers, context, listener, orphans, longest_turn: Duration::ZERO, random };
        for &older in &orders.peers {
            node.add_peer(UnixStream::connect(socket(older))?, YOUNGER_OFFERS)?;
        }
        Ok(node)
    }

    fn add_peer(&mut self, stream: UnixStream, offers: [Kind; 4]) -> Result {
        let (control, offers) = (Control::new(stream)?, offers.map(|kind| (kind, None)));
        control.send(&Line::Hello { host: self.context.host })?;
        self.peers.push(Peer { control, host: None, offers, connections: HashMap::new() });
        Ok(())
    }

    fn hear_peers(&mut self) -> Result {
        while let Ok((stream, _)) = self.listener.accept() {
            self.add_peer(stream, OLDER_OFFERS)?;
        }
        for peer in self.peers.iter_mut().filter(|peer| !peer.control.is_closed()) {
            while let Some(line) = peer.control.receive()? {
                match line {
                    Line::Hello { host } => peer.host = Some(host),
                    Line::About(id, note) => {
                        if let (Note::Offer { kind, .. }, Some(host)) = (note, peer.host) {
                            let connection =
                                Connection::new(&mut self.context, id, kind, Side::Callee, host)?;
                            peer.connections.insert(id, connection);
                        }
                        peer.with(id, |it| it.hear(&mut self.context, note))?;
                    }
                }
            }
            if peer.control.is_closed() {
                peer.with_each(|it| it.lose_peer(Parting::Killed))?;
                self.orphans.extend(peer.connections.keys());
                self.orphans.drain(..self.orphans.len().saturating_sub(MAX_ORPHANS));
            }
        }
        Ok(())
    }

    fn take_cm_events(&mut self) -> Result {
        while let Some((key, event)) = self.context.cm_channel.take() {
            let mut connections = self.peers.iter().flat_map(|peer| &peer.connections);
            let id = match &event {
                Event::Requested(_, request) => addressee(request),
                _ => connections.find(|(_, it)| it.cm_key() == Some(key)).map(|(&id, _)| id),
            };
            match id.and_then(|id| Some((id, holder(&mut self.peers, id)?))) {
                Some((id, peer)) => peer.with(id, |it| it.take_event(&mut self.context, event))?,
                None if id.is_some_and(|id| self.orphans.contains(&id)) => {}
                None => return Err(format!("an event for no connection that exists: {event:?}").into()),
            }
        }
        Ok(())
    }

    fn take_completions(&mut self) -> Result {
        for _ in 0..MAX_EVENTS {
            let Some(id) = self.context.completion_channel.next_event(Some(Duration::ZERO)) else { break };
            let peer =
                holder(&mut self.peers, id).ok_or("an event for a completion queue that was destroyed")?;
            peer.with(id, |it| it.take_completions(&mut self.context))?;
        }
        Ok(())
    }

    fn offer_connections(&mut self) -> Result {
        for peer in self.peers.iter_mut().filter(|peer| !peer.control.is_closed()) {
            let Some(host) = peer.host else { continue };
            for (kind, latest) in &mut peer.offers {
                if !latest.is_some_and(|id| peer.connections.contains_key(&id)) {
                    let id = *latest.insert(self.random.u64(..));
                    peer.connections
                        .insert(id, Connection::new(&mut self.context, id, *kind, Side::Caller, host)?);
                }
            }
        }
        Ok(())
    }

    fn advance(&mut self, now: Instant) -> Result {
        for peer in &mut self.peers {
            peer.with_each(|it| it.advance(&mut self.context, now))?;
            peer.connections.extract_if(|_, it| it.is_over()).try_for_each(|(_, it)| it.close())?;
        }
        self.peers.retain(|peer| !(peer.control.is_closed() && peer.connections.is_empty()));
        Ok(())
    }

    fn report(&self) -> Report {
        let (device, mut tally) = (self.context.domain.device(), self.context.tally);
        // The port's events are of no interest, but unread ones would look like a leak.
        while device.next_event(Some(Duration::ZERO)).is_some() {}
        let counters = device.counters();
        tally.retransmitted_packets = counters.retransmitted_packets;
        let drops = DropReason::ALL.iter().map(|&reason| (reason.name(), counters.drops.get(reason)));
        let drops: Vec<_> = drops.filter(|&(_, count)| count != 0).collect();
        let connections = self.peers.iter().flat_map(|peer| peer.connections.values());
        let slowest = connections.min_by_key(|connection| connection.waiting_since);
        let slowest = slowest.map_or("none".to_owned(), Connection::to_string);
        Report {
            owns_interface: device.path_report().owner_process.is_none(),
            stopping: self.context.stopping,
            queue_pairs: self.peers.iter().map(|peer| peer.connections.len()).sum(),
            tally,
            condition: format!(
                "longest turn {:.1?}; dropped {drops:?}; slowest connection: {slowest}",
                self.longest_turn
            ),
        }
    }

    fn sleep(&self) {
        let controls = self.peers.iter().map(|peer| &peer.control).filter(|control| !control.is_closed());
        let mut watched: Vec<_> = controls.map(|control| PollFd::new(control, PollFlags::IN)).collect();
        watched.push(PollFd::new(&self.context.completion_channel, PollFlags::IN));
        watched.push(PollFd::new(&self.context.cm_channel, PollFlags::IN));
        // An interruption only means an early turn.
        let _ = poll(&mut watched, Some(&TICK));
    }
}

fn holder(peers: &mut [Peer], connection: u64) -> Option<&mut Peer> {
    peers.iter_mut().find(|peer| peer.connections.contains_key(&connection))
}

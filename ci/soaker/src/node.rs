//! A process with a device, which keeps up its connections to every other node until it is killed.
//!
//! Of two nodes the younger is the caller, and fills their empty seats. Asked to stop, a node finishes
//! its connections and then stays, since it may be carrying the frames of others.

use std::collections::HashMap;
use std::net::IpAddr;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use fastrand::Rng;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use serde::{Deserialize, Serialize};
use xroce::{Access, Config, Device, DropReason};

use crate::connection::{Commons, Connection, SEATS};
use crate::control::{Control, Note};
use crate::tally::Report;
use crate::{Result, script};

const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };
const REPORT_INTERVAL: Duration = Duration::from_millis(250);
/// How often empty seats are filled, so that a link that is down causes no storm of attempts.
const CALL_INTERVAL: Duration = Duration::from_millis(50);

/// What the conductor starts a node with.
#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub table_seed: u64,
    pub seed: u64,
    pub rest_ms: u16,
    pub workers: u32,
    pub may_own: bool,
    pub addresses: [IpAddr; 2],
    pub socket: PathBuf,
    pub elders: Vec<PathBuf>,
}

struct Peer {
    control: Control,
    we_call: bool,
    connections: HashMap<u64, Connection>,
}

struct Node {
    peers: Vec<Peer>,
    commons: Commons,
    listener: UnixListener,
    random: Rng,
}

pub fn run(orders: Orders, stop: &AtomicBool) -> Result {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let mut node = Node::start(orders)?;
    let (mut next_report, mut next_call) = (Instant::now(), Instant::now());
    loop {
        node.commons.stopping = stop.load(Ordering::Relaxed);
        node.hear_peers()?;
        node.take_completions()?;
        let now = Instant::now();
        if now >= next_call && !node.commons.stopping {
            node.fill_seats()?;
            next_call = now + CALL_INTERVAL;
        }
        node.advance(now)?;
        if now >= next_report {
            println!("{}", serde_json::to_string(&node.report())?);
            next_report = now + REPORT_INTERVAL;
        }
        node.sleep();
    }
}

impl Node {
    fn start(orders: Orders) -> Result<Self> {
        if !orders.may_own {
            let mut sets = capabilities(None)?;
            sets.effective = CapabilitySet::empty();
            set_capabilities(None, sets)?;
        }
        let mut config = Config::default();
        config.workers = orders.workers;
        let device = Device::open(xroce_lab::INTERFACE, &config)?;
        let (domain, table) = (device.create_domain()?, script::table(orders.table_seed));
        let commons = Commons {
            channel: device.create_completion_channel()?,
            table_region: domain.register(table.clone(), Access::REMOTE_READ)?,
            domain,
            table,
            addresses: orders.addresses,
            mean_rest: Duration::from_millis(orders.rest_ms.into()),
            stopping: false,
            tally: Default::default(),
        };
        let listener = UnixListener::bind(&orders.socket)?;
        listener.set_nonblocking(true)?;
        let mut node = Self { peers: Vec::new(), commons, listener, random: Rng::with_seed(orders.seed) };
        orders.elders.iter().try_for_each(|elder| node.add_peer(UnixStream::connect(elder)?, true))?;
        Ok(node)
    }

    fn add_peer(&mut self, stream: UnixStream, we_call: bool) -> Result {
        self.peers.push(Peer { control: Control::new(stream)?, we_call, connections: HashMap::new() });
        Ok(())
    }

    fn hear_peers(&mut self) -> Result {
        while let Ok((stream, _)) = self.listener.accept() {
            self.add_peer(stream, false)?;
        }
        for peer in self.peers.iter_mut().filter(|peer| !peer.control.is_closed()) {
            while let Some((id, message)) = peer.control.receive()? {
                if let Note::Offer { seat, .. } = message {
                    peer.connections.insert(id, Connection::new(&mut self.commons, id, seat, false)?);
                }
                if let Some(connection) = peer.connections.get_mut(&id)
                    && let Some(answer) = blame(connection, |it| it.hear(message))?
                {
                    peer.control.send(id, answer)?;
                }
            }
            if peer.control.is_closed() {
                peer.connections.values_mut().try_for_each(|it| blame(it, Connection::lose_peer))?;
            }
        }
        Ok(())
    }

    fn take_completions(&mut self) -> Result {
        // Bounded, so that a node that is behind still hears its peers.
        for _ in 0..SEATS {
            let Some(id) = self.commons.channel.next_event(Some(Duration::ZERO)) else { break };
            let connection = self.peers.iter_mut().find_map(|peer| peer.connections.get_mut(&id));
            let connection = connection.ok_or("an event came for a completion queue that was destroyed")?;
            blame(connection, |it| it.take_completions(&mut self.commons))?;
        }
        Ok(())
    }

    fn fill_seats(&mut self) -> Result {
        for peer in self.peers.iter_mut().filter(|peer| peer.we_call && !peer.control.is_closed()) {
            for seat in 0..SEATS {
                if peer.connections.values().all(|connection| connection.seat != seat) {
                    let id = self.random.u64(..);
                    let connection = Connection::new(&mut self.commons, id, seat, true)?;
                    peer.control.send(id, Note::Offer { seat, card: connection.card() })?;
                    peer.connections.insert(id, connection);
                }
            }
        }
        Ok(())
    }

    fn advance(&mut self, now: Instant) -> Result {
        for peer in &mut self.peers {
            for (&id, connection) in &mut peer.connections {
                if let Some(message) = blame(connection, |it| it.advance(&self.commons, now))? {
                    peer.control.send(id, message)?;
                }
            }
            peer.connections.extract_if(|_, it| it.is_over()).try_for_each(|(_, it)| it.close())?;
        }
        self.peers.retain(|peer| !(peer.control.is_closed() && peer.connections.is_empty()));
        Ok(())
    }

    fn report(&self) -> Report {
        let (device, mut tally) = (self.commons.domain.device(), self.commons.tally);
        // The port's events are of no interest, but unread ones would look like a leak.
        while device.next_event(Some(Duration::ZERO)).is_some() {}
        let counters = device.counters();
        tally.retransmitted_packets = counters.retransmitted_packets;
        let drops = DropReason::ALL.iter().map(|&reason| (reason.name(), counters.drops.get(reason)));
        let drops: Vec<_> = drops.filter(|&(_, count)| count != 0).collect();
        let connections = self.peers.iter().flat_map(|peer| peer.connections.values());
        let slowest = connections.min_by_key(|connection| connection.last_progress);
        let slowest = slowest.map_or("none".to_owned(), Connection::to_string);
        Report {
            owns_interface: device.path_report().owner_process.is_none(),
            stopping: self.commons.stopping,
            queue_pairs: self.peers.iter().map(|peer| peer.connections.len()).sum(),
            tally,
            condition: format!("dropped {drops:?}; slowest connection: {slowest}"),
        }
    }

    fn sleep(&self) {
        let controls = self.peers.iter().map(|peer| &peer.control).filter(|control| !control.is_closed());
        let mut watched: Vec<_> = controls.map(|control| PollFd::new(control, PollFlags::IN)).collect();
        watched.push(PollFd::new(&self.commons.channel, PollFlags::IN));
        // An interruption only means an early turn.
        let _ = poll(&mut watched, Some(&TICK));
    }
}

/// Names the connection in any error of `action`.
fn blame<T>(connection: &mut Connection, action: impl FnOnce(&mut Connection) -> Result<T>) -> Result<T> {
    action(connection).map_err(|error| format!("{connection}: {error}").into())
}

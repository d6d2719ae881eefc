//! A device's connection manager at work: the protocol, queue pair 1, and a thread that sleeps until
//! a datagram or a deadline needs it.
//!
//! Callers drive the protocol themselves under the one lock, so their messages leave at once. Nothing
//! done under that lock waits for the network or for the application.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use xroce_datapath::netdev::NextHop;
use xroce_datapath::sync::Mutex;
use xroce_datapath::transport::SharedState;

use super::inbox::{Inbox, Key};
use super::mailbox::Mailbox;
use super::ports::Ports;
use super::protocol::{Binding, CommunicationId, Manager, Notice, Path};
use super::{Event, Failure, Id};
use crate::error::Explain;
use crate::events::EventQueue;
use crate::signal::{Signal, sleep_until};
use crate::{AsyncEvent, CompletionChannel, Device, Result};

/// How often a neighbour that is being resolved is looked at.
const NEIGHBOUR_INTERVAL: Duration = Duration::from_millis(2);
/// How often an accepted queue pair is checked for packets while the confirmation is overdue.
const FIRST_PACKET_INTERVAL: Duration = Duration::from_millis(20);
/// How long a device that is closing waits for a confirmation: enough to repeat a DREQ once.
const LINGER: Duration = Duration::from_millis(300);
/// The DREQs that it has unconfirmed at most: half of the receives that Linux has on QP 1.
const HANG_UP_WINDOW: usize = 256;

pub(crate) struct Service {
    shared: Arc<Shared>,
    pub(super) ports: Ports,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    core: Mutex<Core>,
    /// A handle that does not keep this service alive, and whose events are ours alone.
    device: Device,
    channel: CompletionChannel,
    alarm: Signal,
    /// The blocks of processes on this host that have ended.
    departures: Arc<EventQueue<u8>>,
}

pub(super) struct Core {
    pub manager: Manager,
    pub owners: HashMap<CommunicationId, Owner>,
    pub listeners: HashMap<Binding, Listener>,
    /// The ids whose address is this device's.
    pub tied: HashMap<Key, Arc<Inbox<Event>>>,
    pub resolutions: Vec<Resolution>,
    /// Accepted queue pairs, in the order in which they are next looked at.
    watched: VecDeque<(Instant, CommunicationId, Arc<SharedState>)>,
    mailbox: Mailbox,
    /// When the thread will wake by itself.
    alarm_at: Option<Instant>,
    stopping: bool,
}

pub(super) struct Owner {
    pub inbox: Arc<Inbox<Event>>,
    pub peer: SocketAddr,
    /// Whether an injected fault has kept its request from leaving.
    pub is_injected: bool,
    /// Runs when the connection ends, before the owner hears of it.
    pub on_end: Option<Box<dyn FnOnce() + Send>>,
}

pub(super) struct Listener {
    pub inbox: Arc<Inbox<Event>>,
    pub device: Device,
    pub is_everywhere: bool,
    pub on_removal: Option<fn()>,
}

/// An id that waits for a neighbour.
pub(super) struct Resolution {
    pub inbox: Arc<Inbox<Event>>,
    pub next_hop: Arc<NextHop>,
    pub deadline: Instant,
}

impl Device {
    pub(super) fn connection_manager(&self) -> &Service {
        self.service().expect("the connection manager keeps its own handle to itself")
    }
}

impl Service {
    /// Opens queue pair 1 of `device`, and answers on it until dropped.
    pub(crate) fn start(device: Device) -> Result<Self> {
        let (port, channel) = (device.port(), device.create_completion_channel()?);
        let core = Mutex::new(Core {
            manager: Manager::new(port.guid(), device.engine().block(), port.mtu, xroce_datapath::secret()),
            owners: HashMap::new(),
            listeners: HashMap::new(),
            tied: HashMap::new(),
            resolutions: Vec::new(),
            watched: VecDeque::new(),
            mailbox: Mailbox::open(&device, &channel)?,
            alarm_at: None,
            stopping: false,
        });
        let ports = Ports::new(device.adapter.link.share().cloned());
        let departures = device.adapter.link.departures()?;
        let shared = Arc::new(Shared { core, device, channel, alarm: Signal::new()?, departures });
        let theirs = Arc::clone(&shared);
        let thread = xroce_datapath::thread::spawn("xroce-cm".into(), move || theirs.run())
            .map_err(Explain::explain)?;
        Ok(Self { shared, ports, thread: Some(thread) })
    }

    /// Runs `change`, then sends what it made the protocol say and reports what it made happen.
    pub(super) fn with<T>(&self, change: impl FnOnce(&mut Core, Instant) -> T) -> T {
        let (mut core, now) = (self.shared.core.lock(), Instant::now());
        let outcome = change(&mut core, now);
        core.flush(now);
        let deadline = core.next_deadline(now);
        if deadline.is_some_and(|deadline| core.alarm_at.is_none_or(|alarm| deadline < alarm)) {
            core.alarm_at = deadline;
            self.shared.alarm.raise();
        }
        outcome
    }

    /// Ends every connection, no faster than the peers confirm, and for as long as they do. What is left
    /// unconfirmed stays in the journal.
    pub(super) fn hang_up(&self) {
        let (mut left, mut awaited) = (self.with(|core, _| core.manager.shut()), Vec::new());
        let mut deadline = Instant::now() + LINGER;
        while self.with(|core, now| {
            awaited.retain(|&id| core.manager.awaits_answer(id));
            let room = if now < deadline { HANG_UP_WINDOW - awaited.len() } else { left.len() };
            let goes_on =
                now < deadline && (!left.is_empty() || !awaited.is_empty() || core.mailbox.is_busy());
            for id in left.drain(left.len().saturating_sub(room)..) {
                core.manager.hang_up(now, id);
                awaited.push(id);
                deadline = now + LINGER;
            }
            goes_on
        }) {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if self.shared.device.is_inherited() {
            // The thread exists only in the parent, and may have held the lock at the fork.
            return std::mem::forget((self.thread.take(), Arc::clone(&self.shared)));
        }
        self.hang_up();
        self.shared.core.lock().stopping = true;
        self.shared.alarm.raise();
        // A thread that panicked has said so itself.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    fn run(&self) {
        loop {
            self.alarm.lower();
            while self.channel.next_event(Some(Duration::ZERO)).is_some() {}
            let (mut core, now) = (self.core.lock(), Instant::now());
            if core.stopping {
                return;
            }
            while let Some(AsyncEvent { event, .. }) = self.device.next_event(Some(Duration::ZERO)) {
                if event == crate::Event::DeviceFatal {
                    core.report_removal();
                }
            }
            // A process's last messages are in by the time that its departure is, and are heard first.
            let departed: Vec<_> = std::iter::from_fn(|| self.departures.pop()).collect();
            core.step(now);
            departed.into_iter().for_each(|block| core.report_departure(now, block));
            let deadline = core.next_deadline(now);
            core.alarm_at = deadline;
            drop(core);
            sleep_until(
                [
                    self.alarm.as_fd(),
                    self.channel.as_fd(),
                    self.device.event_descriptor(),
                    self.departures.as_fd(),
                ],
                deadline,
            );
        }
    }
}

impl Core {
    fn step(&mut self, now: Instant) {
        self.mailbox.receive(now, |path, mtu, bytes| {
            self.manager.set_largest_mtu(mtu);
            self.manager.handle_datagram(now, path, bytes);
        });
        if let Some((Path { local, remote, .. }, asked, largest)) = self.manager.poll_refused_mtu() {
            crate::diagnostics::say(format_args!(
                "{remote} asked {local} for path MTU {asked}, where {largest} is the most, and unless it runs xroce will \
                 not ask again; give this interface an MTU of {}, or the peer's one of {}",
                asked.link_mtu_bytes(),
                largest.link_mtu_bytes().max(1500)
            ));
        }
        while self.watched.front().is_some_and(|&(due, ..)| due <= now)
            && let Some((_, id, queue_pair)) = self.watched.pop_front()
        {
            self.watch(now, id, queue_pair);
        }
        self.manager.handle_timeout(now);
        self.resolutions.retain(|resolution| !resolution.conclude(now));
        self.flush(now);
    }

    /// Returns the listener, which holds a device, so that it is dropped outside the lock.
    pub fn stop_listening(&mut self, now: Instant, binding: Binding) -> Option<Listener> {
        self.manager.stop_listening(now, binding);
        self.listeners.remove(&binding)
    }

    /// Establishes an accepted connection if its queue pair has had a packet, or else looks again later.
    pub fn watch(&mut self, now: Instant, id: CommunicationId, queue_pair: Arc<SharedState>) {
        if queue_pair.has_heard() {
            self.manager.handle_first_packet(id);
        } else if self.manager.is_unconfirmed(id) {
            self.watched.push_back((now + FIRST_PACKET_INTERVAL, id, queue_pair));
        }
    }

    fn report_departure(&mut self, now: Instant, block: u8) {
        let gids = self.mailbox.device().gids();
        self.manager
            .handle_departure(now, block, |ip| ip.is_loopback() || gids.iter().any(|own| own.gid.ip() == ip));
        self.flush(now);
    }

    fn report_removal(&self) {
        self.tied.values().for_each(|inbox| inbox.post(Event::DeviceRemoved));
        for Listener { inbox, on_removal, .. } in self.listeners.values().filter(|it| it.is_everywhere) {
            on_removal.map_or_else(|| inbox.post(Event::DeviceRemoved), |on_removal| on_removal());
        }
    }

    fn flush(&mut self, now: Instant) {
        while let Some((id, last_word)) = self.manager.poll_last_word() {
            self.mailbox.journal(now, id, last_word);
        }
        // Messages go before notices: an application that hears of the end may exit at once.
        self.mailbox.send(now, std::iter::from_fn(|| self.manager.poll_transmit()));
        while let Some((id, notice)) = self.manager.poll_notice() {
            self.report(id, notice);
        }
    }

    fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let resolving = !self.resolutions.is_empty() || self.mailbox.is_holding();
        let next_look = self.watched.front().map(|&(due, ..)| due);
        [self.manager.next_deadline(), resolving.then(|| now + NEIGHBOUR_INTERVAL), next_look]
            .into_iter()
            .flatten()
            .min()
    }

    fn report(&mut self, id: CommunicationId, notice: Notice) {
        if let Notice::Requested { listener, path, remote_port, offer } = notice {
            let Listener { inbox, device, .. } = &self.listeners[&listener];
            let requested = Id::requested(device, listener, path, remote_port, id);
            let peer = (path.remote, remote_port).into();
            let owner = Owner { inbox: Arc::clone(&requested.inbox), peer, is_injected: false, on_end: None };
            self.owners.insert(id, owner);
            self.tied.insert(requested.key(), Arc::clone(&requested.inbox));
            return inbox.post(Event::Requested(requested, offer));
        }
        let Some(Owner { inbox, peer, is_injected, on_end }) = self.owners.get_mut(&id) else { return };
        let (peer, is_injected, adapter) = (*peer, *is_injected, &self.mailbox.device().adapter);
        let event = match notice {
            Notice::Requested { .. } => return,
            Notice::Replied(offer) => Event::Accepted(offer),
            Notice::Established => Event::Established,
            Notice::Rejected { reason, private_data } => {
                Event::Failed(Failure::Rejected { peer, reason, private_data, is_injected })
            }
            Notice::TimedOut => {
                Event::Failed(Failure::NoAnswer { peer, outage: adapter.link.outage().cause(), is_injected })
            }
            Notice::Disconnected => Event::Disconnected,
            Notice::Drained => Event::TimewaitOver,
            Notice::Found { queue_pair, qkey, private_data } => {
                Event::Found { queue_pair, qkey, private_data }
            }
            Notice::NotFound { status, private_data } => {
                Event::Failed(Failure::NotFound { peer, status, private_data })
            }
        };
        if let Event::Failed(failure) = &event {
            adapter.history.note_failure(failure);
        }
        if let Some(on_end) = on_end.take_if(|_| matches!(event, Event::Disconnected | Event::Failed(_))) {
            on_end();
        }
        inbox.post(event);
    }
}

impl Resolution {
    /// Reports the outcome if there is one yet, and returns whether there was.
    pub fn conclude(&self, now: Instant) -> bool {
        let event = match self.next_hop.mac() {
            Some(_) => Event::AddressResolved,
            None if now < self.deadline && !self.next_hop.failed() => return false,
            None => Event::AddressFailed(self.next_hop.absent().explain()),
        };
        self.inbox.post(event);
        true
    }
}

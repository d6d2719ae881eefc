//! Events on their way from the service thread to the application.
//!
//! A channel's descriptor is readable exactly while it holds an event. An id's events keep their order
//! wherever it reports to, and dropping or moving them costs only as much as there are of them.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use xroce_datapath::sync::Mutex;
use xroce_datapath::wire::Qpn;

use super::{Failure, Id, Offer};
use crate::signal::Signal;
use crate::{Error, Result};

/// Tells an [`Id`] from every other that this process ever had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(u64);

/// Something that happened to an [`Id`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// The peer, or the gateway to it, answered.
    AddressResolved,
    /// It did not.
    AddressFailed(Error),
    /// The id is ready to connect.
    RouteResolved,
    /// A peer asks this listener for a connection. The request counts against the backlog, and the new
    /// id keeps its events to itself, until it is told where to [report](Id::report_to).
    Requested(Id, Offer),
    /// The peer accepted. Ready the queue pair, then call [`Id::establish`].
    Accepted(Offer),
    /// The peer has confirmed the connection that this side accepted.
    Established,
    /// The datagram service that was looked up.
    #[non_exhaustive]
    Found {
        /// Where to send.
        queue_pair: Qpn,
        /// The Q_Key to send with.
        qkey: u32,
        /// What the peer's program added, padded with zeros.
        private_data: Vec<u8>,
    },
    /// The connection or lookup came to nothing.
    Failed(Failure),
    /// The connection is over. Its queue pair is as the application left it.
    Disconnected,
    /// No more packets are expected for the disconnected queue pair, so it can be used again.
    TimewaitOver,
    /// Datagrams can be sent to this group, and queue pairs attached to it.
    Joined(IpAddr),
    /// The id's interface is gone.
    DeviceRemoved,
}

/// A queue of [`Event`]s from any number of ids, with a descriptor to wait on.
#[derive(Clone, Debug)]
pub struct Channel(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    ready: Signal,
    queue: Mutex<Queue>,
}

#[derive(Debug, Default)]
struct Queue {
    in_order: BTreeMap<u64, (Key, Event)>,
    places: HashMap<Key, VecDeque<u64>>,
    pushed: u64,
}

impl Channel {
    /// An empty channel.
    pub fn new() -> Result<Self> {
        Ok(Self(Arc::new(Shared { ready: Signal::new()?, queue: Mutex::default() })))
    }

    /// The oldest event and whose it is, if there is one.
    pub fn take(&self) -> Option<(Key, Event)> {
        self.change(|queue| {
            let (_, (key, event)) = queue.in_order.pop_first()?;
            if queue
                .places
                .get_mut(&key)
                .is_some_and(|places| places.pop_front().is_some() && places.is_empty())
            {
                queue.places.remove(&key);
            }
            Some((key, event))
        })
    }

    /// Waits for an event, until `deadline` if there is one.
    pub fn wait(&self, deadline: Option<Instant>) -> Option<(Key, Event)> {
        self.0.ready.wait(deadline, || self.take())
    }

    fn push(&self, key: Key, event: Event) {
        self.change(|queue| {
            queue.pushed += 1;
            queue.in_order.insert(queue.pushed, (key, event));
            queue.places.entry(key).or_default().push_back(queue.pushed);
        });
    }

    fn withdraw(&self, key: Key) -> Vec<Event> {
        self.change(|queue| {
            let places = queue.places.remove(&key).unwrap_or_default();
            places.iter().filter_map(|place| queue.in_order.remove(place)).map(|(_, event)| event).collect()
        })
    }

    fn change<T>(&self, change: impl FnOnce(&mut Queue) -> T) -> T {
        let mut queue = self.0.queue.lock();
        let outcome = change(&mut queue);
        self.0.ready.set(!queue.in_order.is_empty());
        outcome
    }
}

impl AsFd for Channel {
    /// Readable while there is an event. A thread may wait by reading it, if it calls [`take`](Self::take) next.
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.ready.as_fd()
    }
}

/// Where one id's events go.
#[derive(Debug)]
pub(super) struct Inbox {
    pub key: Key,
    destination: Mutex<Destination>,
}

#[derive(Debug)]
enum Destination {
    Held(Vec<Event>),
    Channel(Channel),
}

impl Inbox {
    pub fn new() -> Arc<Self> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let key = Key(MADE.fetch_add(1, Ordering::Relaxed));
        Arc::new(Self { key, destination: Mutex::new(Destination::Held(Vec::new())) })
    }

    pub fn post(&self, event: Event) {
        match &mut *self.destination.lock() {
            Destination::Held(events) => events.push(event),
            Destination::Channel(channel) => channel.push(self.key, event),
        }
    }

    /// Sends the events that have not been taken, and all later ones, to `channel`.
    pub fn redirect(&self, channel: &Channel) {
        let mut destination = self.destination.lock();
        let old = std::mem::replace(&mut *destination, Destination::Channel(channel.clone()));
        self.untaken(old).into_iter().for_each(|event| channel.push(self.key, event));
    }

    /// Discards the events that have not been taken, which refuses the requests among them.
    pub fn clear(&self) {
        let old = std::mem::replace(&mut *self.destination.lock(), Destination::Held(Vec::new()));
        drop(self.untaken(old));
    }

    fn untaken(&self, destination: Destination) -> Vec<Event> {
        match destination {
            Destination::Held(events) => events,
            Destination::Channel(channel) => channel.withdraw(self.key),
        }
    }
}

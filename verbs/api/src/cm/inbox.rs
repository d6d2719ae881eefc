//! Events on their way from the service thread to the application.
//!
//! A queue's descriptor is readable exactly while it holds an event. An id's events keep their order
//! wherever it reports to, and dropping or moving them costs only as much as there are of them.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use xroce_datapath::sync::Mutex;

use crate::Result;
use crate::signal::Signal;

/// Tells an [`Id`](super::Id) from every other that this process ever had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(u64);

#[derive(Debug)]
pub(super) struct Queue<E> {
    pub ready: Signal,
    untaken: Mutex<Untaken<E>>,
}

#[derive(Debug)]
struct Untaken<E> {
    in_order: BTreeMap<u64, (Key, E)>,
    places: HashMap<Key, VecDeque<u64>>,
    pushed: u64,
    /// Whether events wait elsewhere that the descriptor also stands for.
    has_others: bool,
}

impl<E> Queue<E> {
    pub fn new() -> Result<Arc<Self>> {
        let untaken =
            Untaken { in_order: BTreeMap::new(), places: HashMap::new(), pushed: 0, has_others: false };
        Ok(Arc::new(Self { ready: Signal::new()?, untaken: Mutex::new(untaken) }))
    }

    pub fn take(&self) -> Option<(Key, E)> {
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

    pub fn note_others(&self, has_others: bool) {
        self.change(|queue| queue.has_others = has_others);
    }

    fn push(&self, key: Key, event: E) {
        self.change(|queue| {
            queue.pushed += 1;
            queue.in_order.insert(queue.pushed, (key, event));
            queue.places.entry(key).or_default().push_back(queue.pushed);
        });
    }

    fn withdraw(&self, key: Key) -> Vec<E> {
        self.change(|queue| {
            let places = queue.places.remove(&key).unwrap_or_default();
            places.iter().filter_map(|place| queue.in_order.remove(place)).map(|(_, event)| event).collect()
        })
    }

    fn change<T>(&self, change: impl FnOnce(&mut Untaken<E>) -> T) -> T {
        let mut queue = self.untaken.lock();
        let outcome = change(&mut queue);
        self.ready.set(queue.has_others || !queue.in_order.is_empty());
        outcome
    }
}

/// Where one id's events go.
#[derive(Debug)]
pub(super) struct Inbox<E> {
    pub key: Key,
    destination: Mutex<Destination<E>>,
}

#[derive(Debug)]
enum Destination<E> {
    Held(Vec<E>),
    Channel(Arc<Queue<E>>),
}

impl<E> Inbox<E> {
    pub fn new() -> Arc<Self> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let key = Key(MADE.fetch_add(1, Ordering::Relaxed));
        Arc::new(Self { key, destination: Mutex::new(Destination::Held(Vec::new())) })
    }

    pub fn post(&self, event: E) {
        match &mut *self.destination.lock() {
            Destination::Held(events) => events.push(event),
            Destination::Channel(channel) => channel.push(self.key, event),
        }
    }

    /// Sends the events that have not been taken, and all later ones, to `channel`.
    pub fn redirect(&self, channel: &Arc<Queue<E>>) {
        let mut destination = self.destination.lock();
        let old = std::mem::replace(&mut *destination, Destination::Channel(Arc::clone(channel)));
        self.untaken(old).into_iter().for_each(|event| channel.push(self.key, event));
    }

    /// Discards the latest such event that has not been taken.
    pub fn withdraw_latest(&self, is_meant: impl Fn(&E) -> bool) {
        match &mut *self.destination.lock() {
            Destination::Held(events) => {
                _ = events.iter().rposition(is_meant).map(|place| events.remove(place))
            }
            Destination::Channel(channel) => channel.change(|Untaken { in_order, places, .. }| {
                let Some(own) = places.get_mut(&self.key) else { return };
                let found = own.iter().rposition(|place| is_meant(&in_order[place].1));
                if let Some(place) = found.and_then(|index| own.remove(index)) {
                    in_order.remove(&place);
                }
            }),
        }
    }

    /// Discards the events that have not been taken, which refuses the requests among them.
    pub fn clear(&self) {
        let old = std::mem::replace(&mut *self.destination.lock(), Destination::Held(Vec::new()));
        drop(self.untaken(old));
    }

    fn untaken(&self, destination: Destination<E>) -> Vec<E> {
        match destination {
            Destination::Held(events) => events,
            Destination::Channel(channel) => channel.withdraw(self.key),
        }
    }
}

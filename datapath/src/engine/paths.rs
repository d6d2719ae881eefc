//! The paths that a worker's reliable queue pairs use, and the line of those that wait for each.
//!
//! Workers share nothing here. Two that send to one peer divide its link as two hosts would.

use rustc_hash::FxHashMap;

use super::numbering::{SLOTS, Slot};
use crate::pages::{LockError, PageLock};
use crate::transport::{PathState, QueuePair, Standing};
use crate::wire::{Gid, block_of};

/// No queue pair has this slot.
const NOBODY: Slot = 0;

/// What decides the queues that a packet meets on its way.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    peer: Gid,
    traffic_class: u8,
    vlan: Option<(u16, u8)>,
    /// On this host, each process has a ring of its own.
    process: Option<u8>,
}

impl Key {
    fn of(queue_pair: &QueuePair) -> Option<Self> {
        let settings = queue_pair.settings();
        let path = settings.path.as_ref().filter(|_| queue_pair.service().is_reliable())?;
        let addressing = path.envelope.addressing();
        Some(Self {
            peer: addressing.destination,
            traffic_class: addressing.traffic_class,
            vlan: addressing.vlan.map(|vlan| (vlan.id, vlan.priority)),
            process: path.local.then(|| block_of(settings.peer)),
        })
    }
}

/// A place in [`Paths`]. The default is for queue pairs that obey no window, and stays empty.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct PathId(u16);

#[derive(Default)]
struct Entry {
    state: PathState,
    /// The head of its line.
    first: Slot,
    members: u32,
    key: Option<Key>,
}

pub(super) struct Paths {
    entries: Vec<Entry>,
    unused: Vec<PathId>,
    ids: FxHashMap<Key, PathId>,
    /// Each line is a ring through these: the slots ahead of and behind one that waits.
    links: Box<[[Slot; 2]]>,
}

impl Paths {
    pub fn new() -> Self {
        Self {
            entries: vec![Entry::default()],
            unused: Vec::new(),
            ids: FxHashMap::default(),
            links: vec![[NOBODY; 2]; SLOTS].into(),
        }
    }

    pub fn lock_pages(&self, lock: &mut PageLock) -> Result<(), LockError> {
        lock.add(&self.links)
    }

    #[inline]
    fn entry(&mut self, id: PathId) -> &mut Entry {
        &mut self.entries[usize::from(id.0)]
    }

    #[inline]
    pub fn state(&mut self, id: PathId) -> &mut PathState {
        &mut self.entry(id).state
    }

    /// Whether this is the path that the queue pair's settings name.
    pub fn suits(&mut self, id: PathId, queue_pair: &QueuePair) -> bool {
        self.entry(id).key == Key::of(queue_pair)
    }

    /// Finds or makes the queue pair's path, which lasts until every member has [left](Self::leave).
    pub fn join(&mut self, queue_pair: &QueuePair) -> PathId {
        let Some(key) = Key::of(queue_pair) else { return PathId::default() };
        let id = *self.ids.entry(key).or_insert_with(|| {
            self.unused.pop().unwrap_or_else(|| {
                self.entries.push(Entry::default());
                PathId(self.entries.len() as u16 - 1)
            })
        });
        let entry = self.entry(id);
        if entry.members == 0 && key.process.is_some() {
            entry.state.window.open_wide();
        }
        (entry.key, entry.members) = (Some(key), entry.members + 1);
        id
    }

    pub fn leave(&mut self, id: PathId, slot: Slot) {
        self.stop_waiting(id, slot);
        let entry = self.entry(id);
        let Some(key) = entry.key else { return };
        entry.members -= 1;
        if entry.members == 0 {
            *entry = Entry::default();
            self.ids.remove(&key);
            self.unused.push(id);
        }
    }

    #[inline]
    pub fn standing(&mut self, id: PathId, slot: Slot) -> Standing {
        let first = self.entry(id).first;
        match first {
            NOBODY => Standing::Alone,
            _ if first != slot => Standing::Behind,
            _ if self.links[usize::from(slot)] == [slot; 2] => Standing::Alone,
            _ => Standing::First,
        }
    }

    /// The head of the line, if the window has room for it.
    #[inline]
    pub fn next_to_send(&mut self, id: PathId) -> Option<Slot> {
        let entry = self.entry(id);
        (entry.first != NOBODY && entry.state.window.has_room()).then_some(entry.first)
    }

    /// Puts a slot at the end of the line, unless it has a place already.
    pub fn wait(&mut self, id: PathId, slot: Slot) {
        if self.links[usize::from(slot)][0] != NOBODY {
            return;
        }
        let first = self.entry(id).first;
        if first == NOBODY {
            (self.entry(id).first, self.links[usize::from(slot)]) = (slot, [slot; 2]);
        } else {
            let last = std::mem::replace(&mut self.links[usize::from(first)][0], slot);
            self.links[usize::from(last)][1] = slot;
            self.links[usize::from(slot)] = [last, first];
        }
    }

    pub fn wait_at_head(&mut self, id: PathId, slot: Slot) {
        self.stop_waiting(id, slot);
        self.wait(id, slot);
        self.entry(id).first = slot;
    }

    #[inline]
    pub fn stop_waiting(&mut self, id: PathId, slot: Slot) {
        let first = self.entry(id).first;
        if first == NOBODY || self.links[usize::from(slot)][0] == NOBODY {
            return;
        }
        let [ahead, behind] = std::mem::take(&mut self.links[usize::from(slot)]);
        if behind != slot {
            self.links[usize::from(ahead)][1] = behind;
            self.links[usize::from(behind)][0] = ahead;
        }
        if first == slot {
            self.entry(id).first = if behind == slot { NOBODY } else { behind };
        }
    }
}

//! What a context owns, and how many events the program holds of each.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar};

use xroce_datapath::sync::Mutex;

use crate::check::{await_acknowledgement, note_event};

struct Entry {
    object: Arc<dyn Send + Sync>,
    unacknowledged_events: u32,
}

/// The objects of one context, by tag.
#[derive(Default)]
pub(crate) struct Objects {
    entries: Mutex<HashMap<u64, Entry>>,
    acknowledged: Condvar,
    next_tag: AtomicU64,
}

impl Objects {
    pub(super) fn next_tag(&self) -> u64 {
        self.next_tag.fetch_add(1, Ordering::Relaxed)
    }

    pub(super) fn insert(&self, tag: u64, object: Arc<dyn Send + Sync>) {
        self.entries.lock().insert(tag, Entry { object, unacknowledged_events: 0 });
    }

    /// Counts an event for the object with this tag, and returns its C struct if it is still there.
    pub(super) fn deliver<C>(&self, tag: u64) -> Option<*mut C> {
        let mut entries = self.entries.lock();
        let entry = entries.get_mut(&tag)?;
        entry.unacknowledged_events = entry.unacknowledged_events.saturating_add(1);
        note_event();
        Some(Arc::as_ptr(&entry.object).cast::<C>().cast_mut())
    }

    /// Some programs acknowledge more events than they took.
    pub(super) fn acknowledge(&self, tag: u64, count: u32) {
        if let Some(entry) = self.entries.lock().get_mut(&tag) {
            entry.unacknowledged_events = entry.unacknowledged_events.saturating_sub(count);
        }
        self.acknowledged.notify_all();
    }

    pub(super) fn remove(&self, tag: u64) {
        let held = |entries: &mut HashMap<u64, Entry>| {
            entries.get(&tag).is_some_and(|entry| entry.unacknowledged_events != 0)
        };
        let entry = await_acknowledgement(&self.acknowledged, self.entries.lock(), held).remove(&tag);
        // Outside the lock, since it waits for the workers.
        drop(entry);
    }

    /// Destroys them all, the newest first, so that queue pairs stop before their memory goes.
    pub(super) fn clear(&self) {
        let mut entries: Vec<_> = self.entries.lock().drain().collect();
        entries.sort_unstable_by_key(|(tag, _)| std::cmp::Reverse(*tag));
        drop(entries);
    }
}

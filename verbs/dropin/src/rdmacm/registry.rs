//! The way from an event to its id.
//!
//! An event points to its id, so an id outlives every event of its that has not been acknowledged.
//! A connection request counts as the listener's event.

use std::collections::HashMap;
use std::sync::Condvar;

use xroce::cm::{Channel, Event, Key};
use xroce_datapath::sync::{Mutex, MutexGuard};

use crate::abi::sys::rdma_cm_id;
use crate::abi::{Argument, GONE, Result};
use crate::check;
use crate::per_process::PerProcess;

/// The ids that events may be about, each with the number of its events that the program holds.
#[derive(Default)]
struct Registry {
    ids: Mutex<HashMap<Key, Registered>>,
    acknowledged: Condvar,
    keys: Mutex<HashMap<usize, Key>>,
}

static REGISTRY: PerProcess<Registry> = PerProcess::new();

struct Registered {
    /// The id's address, or `None` once it is being destroyed.
    id: Option<usize>,
    held_events: usize,
}

fn ids() -> MutexGuard<'static, HashMap<Key, Registered>> {
    REGISTRY.get().ids.lock()
}

pub(super) fn register(key: Key, id: *mut rdma_cm_id) {
    ids().insert(key, Registered { id: Some(id.expose_provenance()), held_events: 0 });
    REGISTRY.get().keys.lock().insert(id.addr(), key);
    check::note_creation(id, std::ptr::null_mut());
}

/// Stops the id's events, and waits for those that the program holds.
pub(super) fn unregister(key: Key, id: *mut rdma_cm_id) {
    check::note_destruction(id);
    REGISTRY.get().keys.lock().remove(&id.addr());
    ids().entry(key).and_modify(|registered| registered.id = None);
    when_acknowledged(key, || ());
    ids().remove(&key);
}

/// Waits until the program holds no event of an id, and lets it take none while `action` runs.
pub(super) fn when_acknowledged(key: Key, action: impl FnOnce()) {
    let _ids = check::await_acknowledgement(&REGISTRY.get().acknowledged, ids(), |ids| {
        ids.get(&key).is_some_and(|it| it.held_events > 0)
    });
    action();
}

/// The channel's next event whose id still exists, with a hold on that id.
pub(super) fn take(channel: &Channel) -> Option<(Hold, Event)> {
    loop {
        let mut ids = ids();
        let (key, event) = channel.take()?;
        if let Some(hold) = hold_in(&mut ids, key) {
            check::note_event();
            return Some((hold, event));
        }
    }
}

/// `None` if the id has gone.
pub(super) fn hold(key: Key) -> Option<Hold> {
    hold_in(&mut ids(), key)
}

fn hold_in(ids: &mut HashMap<Key, Registered>, key: Key) -> Option<Hold> {
    let Registered { id: Some(address), held_events } = ids.get_mut(&key)? else { return None };
    *held_events += 1;
    Some(Hold { key, id: std::ptr::with_exposed_provenance(*address) })
}

/// Keeps an id alive, since [`unregister`] waits for it.
pub(crate) struct Hold {
    key: Key,
    pub id: *const rdma_cm_id,
}

/// For a call that waits, during which another thread may destroy the id.
impl Argument for Hold {
    type Raw = *mut rdma_cm_id;

    unsafe fn from_c(id: Self::Raw) -> Result<Self> {
        let key = REGISTRY.get().keys.lock().get(&id.addr()).copied();
        key.and_then(hold).ok_or(GONE)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        ids().entry(self.key).and_modify(|registered| registered.held_events -= 1);
        REGISTRY.get().acknowledged.notify_all();
    }
}

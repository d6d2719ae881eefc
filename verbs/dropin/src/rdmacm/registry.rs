//! The way from an event to its id.
//!
//! An event points to its id, so an id outlives every event of its that has not been acknowledged.
//! A connection request counts as the listener's event.

use std::collections::HashMap;
use std::sync::Condvar;

use xroce::cm::{Channel, Event, Key};
use xroce_datapath::sync::{Mutex, MutexGuard};

use super::id::CmId;
use crate::abi::Pointee;
use crate::process::PerProcess;

/// The ids that events may be about, each with the number of its events that the program holds.
#[derive(Default)]
struct Registry {
    ids: Mutex<HashMap<Key, Registered>>,
    acknowledged: Condvar,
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

pub(super) fn register(id: &CmId) {
    ids().insert(id.id.key(), Registered { id: Some(id.as_c().expose_provenance()), held_events: 0 });
}

/// Stops the id's events, and waits for those that the program holds.
pub(super) fn unregister(id: &CmId) {
    let key = id.id.key();
    ids().entry(key).and_modify(|registered| registered.id = None);
    when_acknowledged(id, || ());
    ids().remove(&key);
}

/// Waits until the program holds no event of `id`, and lets it take none while `action` runs.
pub(super) fn when_acknowledged(id: &CmId, action: impl FnOnce()) {
    let key = id.id.key();
    let _ids = REGISTRY
        .get()
        .acknowledged
        .wait_while(ids(), |ids| ids.get(&key).is_some_and(|it| it.held_events > 0));
    action();
}

/// The channel's next event whose id still exists, with a hold on that id.
pub(super) fn take(channel: &Channel) -> Option<(Hold, Event)> {
    loop {
        let mut ids = ids();
        let (key, event) = channel.take()?;
        if let Some(Registered { id: Some(address), held_events }) = ids.get_mut(&key) {
            *held_events += 1;
            return Some((Hold(std::ptr::with_exposed_provenance(*address)), event));
        }
    }
}

/// Keeps an id alive.
pub(super) struct Hold(*const CmId);

impl Hold {
    pub fn id(&self) -> &CmId {
        // SAFETY: `unregister` waits for every hold before the id is freed.
        unsafe { &*self.0 }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        ids().entry(self.id().id.key()).and_modify(|registered| registered.held_events -= 1);
        REGISTRY.get().acknowledged.notify_all();
    }
}

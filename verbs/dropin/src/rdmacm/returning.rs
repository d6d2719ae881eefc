//! An id that listens on every address is tied to no device. It hears nothing of one's removal, and goes on listening
//! there when the interface returns.

use std::time::Duration;

use xroce::cm::Key;
use xroce_datapath::sync::Mutex;

use super::{devices, registry};
use crate::per_process::PerProcess;

/// How often a missing interface is looked for.
const INTERVAL: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Listeners {
    keys: Vec<Key>,
    has_thread: bool,
}

static LISTENERS: PerProcess<Mutex<Listeners>> = PerProcess::new();

pub(super) fn note_listener(key: Key) {
    let keys = &mut LISTENERS.get().lock().keys;
    keys.retain(|&known| known != key && registry::hold(known).is_some());
    keys.push(key);
}

/// From the first removal on, a thread keeps the listeners on every device that there is, until they have all gone.
pub(super) fn note_removal() {
    let has_thread = &mut LISTENERS.get().lock().has_thread;
    let follow = || while follow_devices() {};
    *has_thread = *has_thread
        || xroce_datapath::thread::spawn("xroce-return".into(), follow)
            .inspect_err(|error| {
                xroce::diagnostics::say(format_args!(
                    "listeners will not notice an interface's return: {error}"
                ));
            })
            .is_ok();
}

fn follow_devices() -> bool {
    std::thread::sleep(INTERVAL);
    let present = devices::present();
    let mut listeners = LISTENERS.get().lock();
    let holds: Vec<_> = listeners.keys.iter().filter_map(|&key| registry::hold(key)).collect();
    listeners.has_thread = !holds.is_empty();
    drop(listeners);
    for (hold, opened) in holds.iter().flat_map(|hold| present.iter().map(move |opened| (hold, opened))) {
        // Another process may have the port there, for now.
        let _ = hold.id().id.add_device(&opened.context.device);
    }
    !holds.is_empty()
}

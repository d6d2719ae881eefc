//! An id that listens on every address is tied to no device. It hears nothing of one's removal, and goes on listening
//! there when the interface returns.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use xroce::cm::Key;
use xroce_datapath::sync::{Mutex, MutexGuard};

use super::{devices, registry};
use crate::per_process::PerProcess;
use crate::process;

/// How often a missing interface is looked for.
const INTERVAL: Duration = Duration::from_millis(200);

static LISTENERS: PerProcess<Mutex<Vec<Key>>> = PerProcess::new();
static HAS_THREAD: PerProcess<AtomicBool> = PerProcess::new();

/// Forgets those that have been destroyed.
fn listeners() -> MutexGuard<'static, Vec<Key>> {
    let mut keys = LISTENERS.get().lock();
    keys.retain(|&key| registry::hold(key).is_some());
    keys
}

pub(super) fn note_listener(key: Key) {
    listeners().push(key);
    if devices::present().len() < process::interfaces().len() {
        follow_devices();
    }
}

/// From the first time that a device is missing, a thread keeps the listeners on every device that there is. This
/// takes no lock, since the connection manager calls it under its own.
pub(super) fn follow_devices() {
    let follow = || loop {
        std::thread::sleep(INTERVAL);
        let keys = listeners().clone();
        let present = if keys.is_empty() { Vec::new() } else { devices::present() };
        for hold in keys.into_iter().filter_map(registry::hold) {
            // Another process may have the port there, for now.
            present.iter().for_each(|opened| _ = hold.id().id.add_device(&opened.context.device));
        }
    };
    if !HAS_THREAD.get().swap(true, Ordering::Relaxed)
        && let Err(error) = xroce_datapath::thread::spawn("xroce-return".into(), follow)
    {
        xroce::diagnostics::say(format_args!("listeners will not notice an interface's return: {error}"));
        HAS_THREAD.get().store(false, Ordering::Relaxed);
    }
}

//! Pinned mode's thread, which holds one worker for good and spins on it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::shared::Shared;
use crate::primitives::atomic::Ordering;
use crate::primitives::{JoinHandle, one_shot, spin_loop, thread};
use crate::time::Instant;

/// Between the steps of a worker that has only failures left to report.
const NAP: Duration = Duration::from_millis(10);

pub(super) fn spawn(name: String, shared: Arc<Shared>, id: usize, core: usize) -> io::Result<JoinHandle<()>> {
    let (report, pinned) = one_shot();
    let thread = thread::spawn(name, move || {
        let mut worker = shared.workers[id].lock();
        let is_pinned = thread::pin(core);
        worker.localize();
        report.send(is_pinned);
        while is_pinned && !shared.stopping.load(Ordering::Relaxed) {
            let now = Instant::now();
            if worker.step(now).frames != 0 {
                continue;
            }
            if shared.is_abandoned.load(Ordering::Relaxed) {
                std::thread::sleep(NAP);
            } else {
                worker.time_kept_waiting(now).map_or_else(spin_loop, thread::give_way);
            }
        }
    })?;
    if pinned.recv() == Some(true) {
        return Ok(thread);
    }
    let message = format!(
        "core {core} does not exist or is not allowed to this process; pick one that `taskset -cp $$` lists"
    );
    Err(io::Error::new(io::ErrorKind::InvalidInput, message))
}

//! Breaking one line of the checked code, to show that a model notices. On that line every ordering
//! is `Relaxed`, and fences and wake-ups do nothing.

use std::panic::Location;
use std::path::Path;
use std::sync::OnceLock;

static TARGET: OnceLock<(String, u32)> = OnceLock::new();

/// Chooses the line, for the rest of the process.
pub fn aim(file: String, line: u32) {
    TARGET.set((file, line)).expect("one line at a time");
}

/// Whether the caller is on that line.
#[track_caller]
pub fn strikes() -> bool {
    let caller = Location::caller();
    TARGET
        .get()
        .is_some_and(|(file, line)| caller.line() == *line && Path::new(caller.file()).ends_with(file))
}

//! Memory that is not atomic.
#![allow(unsafe_code)]

/// Loom fails the model if a write to it is not ordered with every other access.
#[derive(Default)]
pub struct Memory(loom::cell::Cell<u32>);

// SAFETY: loom runs one thread at a time.
unsafe impl Sync for Memory {}

impl Memory {
    pub fn read(&self) -> u32 {
        self.0.get()
    }

    pub fn write(&self, value: u32) {
        self.0.set(value);
    }
}

//! Running out of memory without ending the process.
//!
//! Rust aborts when an allocation fails, and no list of the places that allocate would stay complete. So
//! the question is asked beforehand. A call that makes something first takes a [`Claim`], for what the call
//! needs and for what the object may need later: a larger table, an event, a message when it is destroyed.
//! That is the only step that can fail, and there it is an ordinary error.
//!
//! With the [`Allocator`], all that is claimed is set aside, untouched, and whichever allocation the system
//! refuses is served from it. Without, a claim only sees that so much is free, and the program may take it.

mod allocator;
mod thread;

use std::io;

pub use self::allocator::Allocator;
use self::allocator::is_short;
pub use self::thread::start_thread;

/// The right to allocate so many bytes, until it is dropped.
#[derive(Debug, Default)]
#[must_use]
pub struct Claim(usize);

impl Claim {
    /// Fails with `ENOMEM` unless the process can have `bytes` beside all other claims.
    pub fn new(bytes: usize) -> io::Result<Self> {
        if !is_short() && allocator::claim(bytes) {
            Ok(Self(bytes))
        } else {
            Err(rustix::io::Errno::NOMEM.into())
        }
    }

    /// For a call that needs no more than is set aside in any case.
    pub fn check() -> io::Result<()> {
        Self::new(0).map(drop)
    }

    /// Makes it a claim for `bytes`. Only growing can fail, and then it stays as it was.
    pub fn resize(&mut self, bytes: usize) -> io::Result<()> {
        if bytes > self.0 {
            std::mem::forget(Self::new(bytes - self.0)?);
        } else if bytes < self.0 {
            drop(Self(self.0 - bytes));
        }
        self.0 = bytes;
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if self.0 != 0 {
            allocator::release(self.0);
        }
    }
}

//! Where a worker's own memory lies, and keeping it there.
//!
//! A page comes from the NUMA node of the thread that first touches it. So a pinned worker makes its
//! tables itself, and locks them itself, since locking touches them.

use super::migration::Adoption;
use super::scheduler::Scheduler;
use super::{Engine, Worker};
use crate::pages::{LockError, PageLock};
use crate::transport::ReorderBuffer;

impl Worker {
    /// Makes the tables anew on the calling thread. It must come before the first step.
    pub(super) fn localize(&mut self) {
        let core = &mut self.core;
        (core.scheduler, core.adoption, core.cx.reorder) =
            (Scheduler::new(), Adoption::new(), ReorderBuffer::default());
    }

    fn lock_tables(&self) -> Result<PageLock, LockError> {
        let mut lock = PageLock::default();
        lock.add(std::slice::from_ref(self))?;
        self.core.scheduler.lock_pages(&mut lock)?;
        self.core.adoption.lock_pages(&mut lock)?;
        self.core.cx.reorder.lock_pages(&mut lock)?;
        Ok(lock)
    }
}

impl Engine {
    /// Faults in and locks the workers' tables, stacks and code for as long as the engine lives. It
    /// must come before the first queue pair.
    pub fn lock_memory(&self) -> Result<(), LockError> {
        let mut locks =
            self.call_each(|worker| worker.lock_tables()).into_iter().collect::<Result<Vec<_>, _>>()?;
        let mut shared = PageLock::default();
        self.threads.iter().try_for_each(|thread| shared.add_stack(thread))?;
        self.shared.board.lock_pages(&mut shared)?;
        shared.add_code()?;
        locks.push(shared);
        *self.locks.lock() = locks;
        Ok(())
    }
}

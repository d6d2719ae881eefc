//! Keeping the workers' own memory resident. Each locks its own tables, since locking touches them.

use super::handle::Engine;
use super::worker::Worker;
use crate::pages::{LockError, PageLock};

impl Worker {
    fn lock_tables(&self) -> Result<PageLock, LockError> {
        let mut lock = PageLock::default();
        lock.add(std::slice::from_ref(self))?;
        self.dispatcher.scheduler.lock_pages(&mut lock)?;
        self.dispatcher.adoption.lock_pages(&mut lock)?;
        self.dispatcher.cx.reorder.lock_pages(&mut lock)?;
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
        self.shared.mailboxes.lock_pages(&mut shared)?;
        shared.add_code()?;
        locks.push(shared);
        *self.locks.lock() = locks;
        Ok(())
    }
}

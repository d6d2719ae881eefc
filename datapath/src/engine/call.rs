//! Running a command on a worker, between two of its steps, and waiting for it.
//!
//! When a command has returned, the worker has finished every step that began before it. So once a
//! key is revoked or a queue pair destroyed, its memory is never touched again.

use super::{Engine, Mode, Worker};

impl Engine {
    /// Runs `command` on a worker. It must not be called from one.
    pub fn call<R: Send + 'static>(
        &self,
        worker: usize,
        command: impl FnOnce(&mut Worker) -> R + Send + 'static,
    ) -> R {
        assert!(!self.is_inherited(), "a forked child cannot use its parent's device; open the device again");
        let (lock, mailbox) = (&self.shared.workers[worker], &self.shared.board.mailboxes[worker]);
        if let Some(mut guard) = if self.mode == Mode::Manual { Some(lock.lock()) } else { lock.try_lock() } {
            let result = command(&mut guard);
            if guard.core.scheduler.has_work() && self.mode == Mode::Inline {
                self.step_for_caller(worker, &mut guard);
            }
            return result;
        }
        let (reply, result) = crate::sync::one_shot();
        let command = Box::new(move |worker: &mut Worker| reply.send(command(worker)));
        mailbox.deposit(|| mailbox.commands.0.send(command)).expect("the mailbox holds the receiver");
        mailbox.waker.wake();
        result.recv().expect("a worker panicked")
    }

    /// Runs `command` on each worker in turn.
    pub fn call_each<R: Send + 'static>(
        &self,
        command: impl Fn(&mut Worker) -> R + Clone + Send + 'static,
    ) -> Vec<R> {
        (0..self.workers()).map(|worker| self.call(worker, command.clone())).collect()
    }
}

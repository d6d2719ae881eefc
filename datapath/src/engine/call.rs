//! Running a command on a worker, between two of its steps, and waiting for it.
//!
//! When a command has returned, the worker has finished every step that began before it. So once a
//! key is revoked or a queue pair destroyed, its memory is never touched again.

use std::any::Any;

use super::handle::{Engine, Mode};
use super::worker::Worker;
use crate::link::{Link, Sink};
use crate::primitives::one_shot;
use crate::time::Instant;

impl Engine {
    /// Runs `command` on a worker. It must not be called from one.
    pub fn call<R: Send + 'static>(
        &self,
        worker: usize,
        command: impl FnOnce(&mut Worker) -> R + Send + 'static,
    ) -> R {
        assert!(!self.is_inherited(), "a forked child cannot use its parent's device; open the device again");
        let (lock, mailbox) = (&self.shared.workers[worker], &self.shared.mailboxes[worker]);
        if let Some(mut guard) = if self.mode == Mode::Manual { Some(lock.lock()) } else { lock.try_lock() } {
            let result = command(&mut guard);
            if guard.dispatcher.scheduler.has_work() && self.mode == Mode::Inline {
                self.run_for_caller(worker, |now| guard.step(now));
            }
            self.leave(worker, guard);
            return result;
        }
        let (reply, result) = one_shot();
        let command = Box::new(move |worker: &mut Worker| reply.send(command(worker)));
        mailbox
            .deposit(|| self.shared.commands[worker].send(command))
            .expect("the worker holds the receiver");
        mailbox.waker.wake();
        result.recv().expect("a worker panicked")
    }

    /// Runs `command` on a worker's link, which is an `L`, with the sink for any runs that it receives meanwhile.
    pub fn with_link<L: Link + Any, R: Send + 'static>(
        &self,
        worker: usize,
        command: impl FnOnce(&mut L, &mut dyn Sink) -> R + Send + 'static,
    ) -> R {
        let result = self.call(worker, |worker| {
            worker.dispatcher.cx.now = Instant::now();
            worker.with_bare_link(|link, sink| {
                command(link.downcast_mut().expect("the link is as it was given"), sink)
            })
        });
        // Its thread may be asleep on descriptors that the link no longer has.
        self.shared.mailboxes[worker].waker.wake();
        result
    }

    /// Runs `command` on each worker in turn.
    pub fn call_each<R: Send + 'static>(
        &self,
        command: impl Fn(&mut Worker) -> R + Clone + Send + 'static,
    ) -> Vec<R> {
        (0..self.workers()).map(|worker| self.call(worker, command.clone())).collect()
    }
}

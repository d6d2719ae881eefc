//! The control path: changing keys, queue pairs and groups, each by a [call](Engine::call) on the workers.

use std::sync::Arc;

use super::numbering::slot_of;
use super::scheduler::Scheduled;
use super::{Doorbell, Engine, Worker};
use crate::counters::Counters;
use crate::memory::{Region, Window};
use crate::transport::{Dcqcn, Parts, QueuePair};
use crate::wire::{Gid, Qpn};

impl Engine {
    /// Makes a region reachable by its key.
    pub fn add_region(&self, region: &Arc<Region>) {
        let region = Arc::clone(region);
        self.call_each(move |worker| worker.core.cx.keys.add_region(Arc::clone(&region)));
    }

    /// Makes a window reachable by its key.
    pub fn add_window(&self, window: &Arc<Window>) {
        let window = Arc::clone(window);
        self.call_each(move |worker| worker.core.cx.keys.add_window(Arc::clone(&window)));
    }

    /// Revokes a region's key or a window's base key.
    pub fn revoke(&self, key: u32) {
        self.call_each(move |worker| worker.core.cx.keys.remove(key));
    }

    /// Creates a queue pair on the given worker, or on each in rotation. `None` if there are too many.
    pub fn create_queue_pair(
        &self,
        parts: Parts,
        doorbell: &Arc<Doorbell>,
        worker: Option<usize>,
    ) -> Option<Qpn> {
        let (number, earlier) = self.numbers.lock().take()?;
        self.install(number, parts, doorbell, worker.unwrap_or(earlier % self.workers()));
        Some(number)
    }

    /// Creates QP 1, of which there must be one at most.
    pub fn create_management_queue_pair(&self, parts: Parts, doorbell: &Arc<Doorbell>) -> Qpn {
        self.install(Qpn::MANAGEMENT, parts, doorbell, 0);
        Qpn::MANAGEMENT
    }

    fn install(&self, number: Qpn, parts: Parts, doorbell: &Arc<Doorbell>, worker: usize) {
        let doorbell = Arc::clone(doorbell);
        self.shared.board.set_home(number, worker);
        self.call(worker, move |worker| {
            worker.core.scheduler.admit(Scheduled::new(QueuePair::new(number, parts), doorbell))
        });
    }

    /// Runs `command` on a queue pair that exists, wherever it lives. An ACK that it holds leaves
    /// first, since the command may end the connection.
    pub fn with_queue_pair<R: Send + 'static>(
        &self,
        number: Qpn,
        command: impl FnOnce(&mut QueuePair) -> R + Send + 'static,
    ) -> R {
        self.at_home(number, |worker, number| {
            let result = worker.settle(number).map(command).expect("it is at home");
            worker.core.scheduler.review_path(number);
            result
        })
    }

    /// Destroys a queue pair that exists, once what was posted has left. Its outstanding requests never complete.
    pub fn destroy_queue_pair(&self, number: Qpn) {
        self.drain_queue_pair(number);
        let scheduled = self.at_home(number, |worker, number| {
            worker.settle(number);
            worker.core.scheduler.remove(number)
        });
        drop(scheduled);
        self.strike_ack(number);
        self.numbers.lock().give_back(number);
    }

    /// The worker that a queue pair lives on at the moment.
    pub fn home_of(&self, number: Qpn) -> usize {
        self.shared.board.home(slot_of(number))
    }

    fn at_home<R, F>(&self, number: Qpn, mut command: F) -> R
    where
        R: Send + 'static,
        F: FnOnce(&mut Worker, Qpn) -> R + Send + 'static,
    {
        loop {
            let outcome = self.call(self.home_of(number), move |worker| {
                if worker.core.scheduler.touch(number).is_some() {
                    return Ok(command(worker, number));
                }
                // It is on its way here, and we may be the only thread that runs this worker.
                worker.core.read_mail();
                Err(command)
            });
            match outcome {
                Ok(result) => return result,
                Err(unused) => command = unused,
            }
            std::thread::yield_now();
        }
    }

    /// Runs `visit` on every queue pair but those that are just moving, and collects the results.
    pub fn with_each_queue_pair<R: Send + 'static>(
        &self,
        visit: impl Fn(usize, &mut QueuePair) -> R + Clone + Send + 'static,
    ) -> Vec<R> {
        let each = self.call_each(move |worker| {
            let (id, numbers) = (worker.core.id, worker.core.scheduler.numbers());
            numbers
                .into_iter()
                .filter_map(|number| Some(visit(id, worker.settle(number)?)))
                .collect::<Vec<_>>()
        });
        each.into_iter().flatten().collect()
    }

    /// Sets the queue pairs that get a multicast group's datagrams.
    pub fn set_group(&self, group: Gid, members: &[Qpn]) {
        let members: Arc<[Qpn]> = members.into();
        self.call_each(move |worker| match members.is_empty() {
            true => worker.core.groups.remove(&group),
            false => worker.core.groups.insert(group, Arc::clone(&members)),
        });
    }

    /// Turns congestion control on with these parameters, or off.
    pub fn set_dcqcn(&self, dcqcn: Option<Dcqcn>) {
        self.call_each(move |worker| worker.core.cx.dcqcn = dcqcn);
    }

    /// Each worker's counters.
    pub fn counters(&self) -> Vec<Counters> {
        self.call_each(|worker| worker.counters())
    }
}

impl Worker {
    /// Sends a queue pair's held ACK, and returns the queue pair.
    pub(super) fn settle(&mut self, number: Qpn) -> Option<&mut QueuePair> {
        let queue_pair = &mut self.core.scheduler.touch(number)?.queue_pair;
        queue_pair.flush_acknowledgement(&mut self.core.cx, &mut self.links);
        self.links.flush();
        Some(queue_pair)
    }
}

//! The control path: changing keys, queue pairs and groups, each by a [call](Engine::call) on the workers.

use std::sync::Arc;

use super::doorbell::Doorbell;
use super::handle::Engine;
use super::numbering::{Numbers, slot_of};
use super::scheduler::Scheduled;
use super::worker::Worker;
use crate::counters::Counters;
use crate::link::{PacketFaults, Tap};
use crate::memory::{Region, Window};
use crate::primitives::atomic::Ordering::Relaxed;
use crate::primitives::yield_now;
use crate::queue::XrcSrq;
use crate::transport::{Dcqcn, Parts, QueuePair};
use crate::wire::{Gid, Qpn};

impl Engine {
    /// Makes a region reachable by its key.
    pub fn add_region(&self, region: &Arc<Region>) {
        let region = Arc::clone(region);
        self.call_each(move |worker| worker.dispatcher.cx.keys.add_region(Arc::clone(&region)));
    }

    /// The region that has a key.
    pub fn region(&self, key: u32) -> Option<Arc<Region>> {
        self.call(0, move |worker| worker.dispatcher.cx.keys.region(key).cloned())
    }

    /// Makes a window reachable by its key.
    pub fn add_window(&self, window: &Arc<Window>) {
        let window = Arc::clone(window);
        self.call_each(move |worker| worker.dispatcher.cx.keys.add_window(Arc::clone(&window)));
    }

    /// Revokes a region's key or a window's base key.
    pub fn revoke(&self, key: u32) {
        self.call_each(move |worker| worker.dispatcher.cx.keys.remove(key));
    }

    /// Makes a shared receive queue reachable by XRC, and returns its number. `None` if there are too many.
    pub fn add_xrc_srq(&self, srq: Arc<XrcSrq>) -> Option<u32> {
        let number =
            self.srq_numbers.lock().get_or_insert_with(|| Numbers::new(self.block())).take()?.0.get();
        self.call_each(move |worker| worker.dispatcher.cx.xrc_srqs.add(number, Arc::clone(&srq)));
        Some(number)
    }

    /// Once this returns, none of its receives completes.
    pub fn remove_xrc_srq(&self, number: u32) {
        self.call_each(move |worker| worker.dispatcher.cx.xrc_srqs.remove(number));
        self.srq_numbers.lock().iter_mut().for_each(|numbers| numbers.give_back(Qpn::new(number)));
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
        self.shared.mailboxes.set_home(number, worker);
        self.call(worker, move |worker| {
            worker.dispatcher.scheduler.admit(Scheduled::new(QueuePair::new(number, parts), doorbell))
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
            worker.dispatcher.scheduler.review_path(number);
            result
        })
    }

    /// The worker that a queue pair lives on at the moment.
    pub fn home_of(&self, number: Qpn) -> usize {
        self.shared.mailboxes.home(slot_of(number))
    }

    pub(super) fn at_home<R, F>(&self, number: Qpn, mut command: F) -> R
    where
        R: Send + 'static,
        F: FnOnce(&mut Worker, Qpn) -> R + Send + 'static,
    {
        loop {
            let outcome = self.call(self.home_of(number), move |worker| {
                if worker.dispatcher.scheduler.touch(number).is_some() {
                    return Ok(command(worker, number));
                }
                // It is on its way here, and we may be the only thread that runs this worker.
                worker.dispatcher.read_mail();
                Err(command)
            });
            match outcome {
                Ok(result) => return result,
                Err(unused) => command = unused,
            }
            yield_now();
        }
    }

    /// Runs `visit` on every queue pair but those that are just moving, and collects the results.
    pub fn with_each_queue_pair<R: Send + 'static>(
        &self,
        visit: impl Fn(usize, &mut QueuePair) -> R + Clone + Send + 'static,
    ) -> Vec<R> {
        let each = self.call_each(move |worker| {
            let (id, numbers) = (worker.dispatcher.id, worker.dispatcher.scheduler.numbers());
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
            true => worker.dispatcher.groups.remove(&group),
            false => worker.dispatcher.groups.insert(group, Arc::clone(&members)),
        });
    }

    /// Turns congestion control on with these parameters, or off.
    pub fn set_dcqcn(&self, dcqcn: Option<Dcqcn>) {
        self.call_each(move |worker| worker.dispatcher.cx.dcqcn = dcqcn);
    }

    /// Tells the links whether the interface has a carrier.
    pub fn set_link_up(&self, up: bool) {
        self.call_each(move |worker| worker.link.set_carrier(up));
    }

    /// Has pinned workers stop spinning for good, since the interface is gone.
    pub fn give_up_cores(&self) {
        self.shared.is_abandoned.store(true, Relaxed);
    }

    /// Has every worker copy its frames to `tap`, or with `None`, stop.
    pub fn set_tap(&self, tap: Option<Arc<Tap>>) {
        self.call_each(move |worker| worker.rewrap(|wrappers| wrappers.tap = tap.clone()));
    }

    /// Has the packets of each worker in turn meet the faults that `make` returns. They go by the system's clock.
    pub fn inject(&self, mut make: impl FnMut() -> PacketFaults) {
        for id in 0..self.workers() {
            let faults = make();
            self.call(id, |worker| worker.rewrap(|wrappers| wrappers.faults = Some(faults)));
        }
    }

    /// Counts something that happened outside the workers.
    pub fn count(&self, count: fn(&mut Counters)) {
        self.call(0, move |worker| count(&mut worker.dispatcher.cx.counters));
    }

    /// Leaves every packet to the general paths, for a test that holds the fast ones to them.
    pub fn forgo_fast_paths(&self) {
        self.call_each(|worker| worker.dispatcher.cx.is_fast = false);
    }

    /// Each worker's counters, with what its link has dropped. It may make system calls.
    pub fn counters(&self) -> Vec<Counters> {
        self.call_each(|worker| worker.counters())
    }
}

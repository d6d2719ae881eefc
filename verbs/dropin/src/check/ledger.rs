//! The objects that the program has, by their addresses, and the room that is left in its completion queues.
//!
//! A worker is never waited for under the ledger's lock, since the program may hold a send queue's when it comes here.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use xroce_datapath::sync::{Mutex, MutexGuard};

use super::buffers::{Receiver, Suspicion};
use super::finding::Finding;
use super::queues::{SendInFlight, WorkQueues};
use super::trace::Trace;
use crate::per_process::PerProcess;

static LEDGER: PerProcess<Mutex<Ledger>> = PerProcess::new();

struct Object {
    /// The name of its C struct.
    kind: &'static str,
    context: usize,
    serial: u64,
    trace: Trace,
}

#[derive(Default)]
struct Room {
    entries: usize,
    promised: usize,
}

/// What a completion tells of its queue pair.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct QpId {
    pub number: u32,
    pub context: usize,
}

#[derive(Default)]
pub(super) struct Ledger {
    objects: HashMap<usize, Object>,
    serials: u64,
    rooms: HashMap<usize, Room>,
    queues: BTreeMap<QpId, WorkQueues>,
    ids: HashMap<usize, QpId>,
    /// The receive completions that the program has polled.
    receives: u64,
    /// Where it has posted last, until its next call.
    pub latest: Option<QpId>,
}

pub(super) fn lock() -> MutexGuard<'static, Ledger> {
    LEDGER.get().lock()
}

/// Gives up after a tenth of a second, since a thread that exits from a signal's handler may have the lock itself.
pub(super) fn lock_at_exit() -> Option<MutexGuard<'static, Ledger>> {
    let ledger = LEDGER.peek()?;
    for _ in 0..100 {
        match ledger.try_lock() {
            None => std::thread::sleep(Duration::from_millis(1)),
            locked => return locked,
        }
    }
    None
}

impl Ledger {
    pub fn add_object(&mut self, address: usize, kind: &'static str, context: usize, trace: Trace) {
        self.serials += 1;
        self.objects.insert(address, Object { kind, context, serial: self.serials, trace });
    }

    pub fn size_completion_queue(&mut self, address: usize, entries: usize) {
        self.rooms.entry(address).or_default().entries = entries;
    }

    pub fn add_queue_pair(&mut self, address: usize, qp: QpId, queues: WorkQueues) {
        self.ids.insert(address, qp);
        self.queues.insert(qp, queues);
    }

    /// Works on a queue pair's requests, and keeps the account of its completion queues.
    pub fn edit<R>(&mut self, qp: QpId, work: impl FnOnce(&mut WorkQueues) -> R) -> Option<R> {
        let queues = self.queues.get_mut(&qp)?;
        let before = queues.promised();
        let outcome = work(queues);
        if queues.has_failed {
            queues.forget_requests();
        }
        for ((cq, before), after) in queues.completion_queues.iter().zip(before).zip(queues.promised()) {
            self.rooms.entry(*cq).and_modify(|room| room.promised = room.promised + after - before);
        }
        Some(outcome)
    }

    /// After a post that was accepted.
    pub fn check_room(&self, qp: QpId) {
        let rooms = self.queues.get(&qp).into_iter().flat_map(|it| it.completion_queues);
        if let Some(Room { entries, promised }) =
            rooms.filter_map(|cq| self.rooms.get(&cq)).find(|room| room.promised > room.entries)
        {
            Finding::SmallCompletionQueue.report_here(format_args!(
                "{promised} requests in flight may each complete into a completion queue of {entries}, which would overrun; \
                 create it with room for all of its queues"
            ));
        }
    }

    pub fn note_receive(&mut self, qp: QpId) {
        self.receives += 1;
        self.edit(qp, |queues| queues.retire_receives(1));
    }

    /// With the number of receive completions that the program has polled.
    pub fn receiver_of_answers(&self, qp: QpId) -> Option<(Receiver, u64)> {
        let queues = self.queues.get(&qp)?;
        let is_in_this_process = |number| {
            self.queues
                .range(QpId { number, context: 0 }..=QpId { number, context: usize::MAX })
                .next()
                .is_some()
        };
        let receiver = match queues.local_peer.is_some_and(is_in_this_process) {
            true => Receiver::QueuePair(queues.pair.clone()),
            false => Receiver::Device(queues.device.clone()),
        };
        Some((receiver, self.receives))
    }

    pub fn suspect(&self, qp: QpId, send: &SendInFlight) -> Option<Suspicion> {
        let answers = send.buffer.as_ref()?.changed_since(&send.request.pieces, self.receives)?;
        Some(Suspicion { qp_number: qp.number, trace: send.trace.clone(), answers })
    }

    pub fn suspect_latest(&mut self) -> Option<Suspicion> {
        let qp = self.latest.take()?;
        self.suspect(qp, self.queues.get(&qp)?.latest()?)
    }

    /// What it returns is to be dropped without the lock.
    pub fn remove(&mut self, address: usize) -> Option<WorkQueues> {
        self.objects.remove(&address);
        self.rooms.remove(&address);
        let qp = self.ids.remove(&address)?;
        self.edit(qp, WorkQueues::forget_requests);
        self.queues.remove(&qp).inspect(WorkQueues::report_excess)
    }

    /// The same for a context and all that is left in it.
    pub fn remove_context(&mut self, context: usize) -> Vec<WorkQueues> {
        self.remove(context);
        self.report_left("as their context is closed", |object| object.context == context);
        let left = self.objects.iter().filter(|(_, object)| object.context == context);
        let addresses: Vec<_> = left.map(|(&address, _)| address).collect();
        addresses.into_iter().filter_map(|address| self.remove(address)).collect()
    }

    pub fn report_at_exit(&mut self) {
        for queues in self.queues.values_mut() {
            queues.report_excess();
            queues.card = None;
        }
        // After that finding, the checker itself has cut the program short.
        if !Finding::UnacknowledgedEvent.is_reported() {
            self.report_left("at exit", |_| true);
        }
    }

    fn report_left(&self, when: &str, is_left: impl Fn(&Object) -> bool) {
        let left = || self.objects.values().filter(|object| is_left(object));
        let Some(newest) = left().max_by_key(|object| object.serial) else { return };
        let mut counts = BTreeMap::<_, usize>::new();
        left().for_each(|object| *counts.entry(object.kind).or_default() += 1);
        let counts: Vec<_> = counts.iter().map(|(kind, count)| format!("{count} {kind}")).collect();
        Finding::LeftObjects.report(
            &newest.trace,
            format_args!(
                "left {when}: {}; destroy what you create, such as this {}",
                counts.join(", "),
                newest.kind
            ),
        );
    }
}

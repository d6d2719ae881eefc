//! The objects that the program has, by their addresses, and the room that is left in its completion queues.
//!
//! A worker is never waited for under the ledger's lock, since the program may hold a send queue's when it comes here.

use std::collections::{BTreeMap, HashMap};

use xroce::{Device, QueuePair};
use xroce_datapath::sync::{Mutex, MutexGuard};

use super::cards::Card;
use super::finding::Finding;
use super::queues::{Flight, Occasion, Queues};
use super::trace::Trace;
use super::{is_on, tables};
use crate::abi::Pointee;
use crate::abi::sys::*;
use crate::ibverbs::completion::Cq;
use crate::ibverbs::qp::Qp;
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

/// A queue pair's context and number, which is what a completion tells of it.
pub(super) type Key = (usize, u32);

#[derive(Default)]
pub(super) struct Ledger {
    objects: HashMap<usize, Object>,
    serials: u64,
    rooms: HashMap<usize, Room>,
    queues: HashMap<Key, Queues>,
    keys: HashMap<usize, Key>,
    /// The receive completions that the program has polled.
    receives: u64,
    /// Where it has posted last, until its next call.
    pub latest: Option<Key>,
}

pub(super) fn lock() -> MutexGuard<'static, Ledger> {
    LEDGER.get().lock()
}

pub(super) fn key(qp: &Qp) -> Key {
    (qp.context.as_c().addr(), qp.pair.number().get())
}

/// The payload that has reached a queue pair, and its device. This waits for the workers.
pub(super) fn received_bytes(pair: &QueuePair, device: &Device) -> [u64; 2] {
    [pair.counters().received_bytes, device.counters().received_bytes]
}

/// A buffer that has changed in flight. That is no fault if the peer has answered since, for then it has been read.
#[must_use]
pub(super) struct Suspicion {
    pair: QueuePair,
    device: Device,
    occasion: Occasion,
    /// Then the device receives the request itself, and only the queue pair's own count tells of an answer.
    is_peer_here: bool,
}

impl Suspicion {
    pub fn settle(self) {
        let Self { pair, device, occasion, is_peer_here } = self;
        let ([own, all], [own_then, all_then]) = (received_bytes(&pair, &device), occasion.received_bytes);
        if own == own_then && (is_peer_here || all == all_then) {
            Finding::ChangedBuffer.report(&occasion.trace, format_args!(
                "the buffer of this request of queue pair {} was changed before its completion was polled; an adapter may \
                 read it until then, so wait, use another buffer, or send it inline",
                pair.number().get()
            ));
        }
    }
}

impl Ledger {
    /// Works on a queue pair's requests, and keeps the account of its completion queues.
    pub fn edit<R>(&mut self, key: Key, work: impl FnOnce(&mut Queues) -> R) -> Option<R> {
        let queues = self.queues.get_mut(&key)?;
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
    pub fn check_room(&self, key: Key) {
        let rooms = self.queues.get(&key).into_iter().flat_map(|it| it.completion_queues);
        if let Some(Room { entries, promised }) =
            rooms.filter_map(|cq| self.rooms.get(&cq)).find(|room| room.promised > room.entries)
        {
            Finding::SmallCompletionQueue.report_here(format_args!(
                "{promised} requests in flight may each complete into a completion queue of {entries}, which would overrun; \
                 create it with room for all of its queues"
            ));
        }
    }

    pub fn occasion(&self, trace: Trace, received_bytes: [u64; 2]) -> Occasion {
        Occasion { trace, received_bytes, receives: self.receives }
    }

    pub fn note_receive(&mut self, key: Key) {
        self.receives += 1;
        self.edit(key, |queues| queues.retire_receives(1));
    }

    pub fn suspect(&self, key: Key, flight: &Flight) -> Option<Suspicion> {
        let is_changed = flight.occasion.receives == self.receives && flight.has_changed();
        let queues = self.queues.get(&key).filter(|_| is_changed)?;
        let is_peer_here = self.queues.keys().any(|&(_, number)| Some(number) == queues.peer);
        Some(Suspicion {
            pair: queues.pair.clone(),
            device: queues.device.clone(),
            occasion: flight.occasion.clone(),
            is_peer_here,
        })
    }

    /// Looks at the request that was posted last, which a loop that reuses one buffer has just overwritten.
    pub fn suspect_latest(&mut self) -> Option<Suspicion> {
        let key = self.latest.take()?;
        self.suspect(key, self.queues.get(&key)?.latest()?)
    }

    /// What it returns is to be dropped without the lock.
    fn remove(&mut self, address: usize) -> Option<Queues> {
        self.objects.remove(&address);
        self.rooms.remove(&address);
        let key = self.keys.remove(&address)?;
        self.edit(key, Queues::forget_requests);
        self.queues.remove(&key).inspect(Queues::report_excess)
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

/// `context` is null for an object that outlives contexts.
pub(crate) fn note_creation<C>(object: *mut C, context: *mut ibv_context) {
    if is_on() {
        let name = std::any::type_name::<C>();
        let (kind, trace) = (name.rsplit(':').next().unwrap_or(name).trim_end_matches("_ex"), Trace::here());
        let ledger = &mut *lock();
        ledger.serials += 1;
        ledger
            .objects
            .insert(object.addr(), Object { kind, context: context.addr(), serial: ledger.serials, trace });
    }
}

/// Or it is not the program's to destroy.
pub(crate) fn note_destruction<C>(object: *const C) {
    if is_on() {
        let queues = lock().remove(object.addr());
        drop(queues);
    }
}

pub(crate) fn note_closing(context: *mut ibv_context) {
    if is_on() {
        let mut ledger = lock();
        ledger.remove(context.addr());
        ledger.report_left("as their context is closed", |object| object.context == context.addr());
        let left = ledger.objects.iter().filter(|(_, object)| object.context == context.addr());
        let addresses: Vec<_> = left.map(|(&address, _)| address).collect();
        let _queues: Vec<_> = addresses.into_iter().filter_map(|address| ledger.remove(address)).collect();
        drop(ledger);
    }
}

/// The exiting thread may have the lock itself, if it exits from a signal's handler.
pub(super) fn note_exit() {
    let lock_soon = |ledger: &'static Mutex<Ledger>| {
        (0..100).find_map(|_| {
            ledger.try_lock().or_else(|| {
                std::thread::sleep(std::time::Duration::from_millis(1));
                None
            })
        })
    };
    if let Some(mut ledger) = LEDGER.peek().and_then(lock_soon) {
        for queues in ledger.queues.values_mut() {
            queues.report_excess();
            queues.card = None;
        }
        // Then the checker has cut the program short.
        ledger.report_left("at exit", |_| !Finding::UnacknowledgedEvent.is_reported());
    }
}

/// After it is created or resized. The program is told that it has just what it asked for, as an adapter may tell it.
pub(crate) fn note_completion_queue(cq: &Cq, entries: u32) {
    if is_on() {
        cq.write(|c| {
            c.cqe = entries as _;
            tables::wrap_polling(c);
        });
        lock().rooms.entry(cq.as_c().addr()).or_default().entries = entries as usize;
    }
}

pub(crate) fn note_queue_pair(qp: &Qp, asked: ibv_qp_cap) {
    if is_on() {
        qp.write(tables::wrap_builder);
        let completion_queues = qp.read(|c| [c.qp_base.send_cq.addr(), c.qp_base.recv_cq.addr()]);
        let ledger = &mut *lock();
        ledger.keys.insert(qp.as_c().addr(), key(qp));
        ledger.queues.insert(
            key(qp),
            Queues::new(qp.pair.clone(), qp.context.device.clone(), asked, completion_queues),
        );
    }
}

/// What the program is told that a queue pair has.
pub(crate) fn asked_capacities(qp: &Qp) -> Option<ibv_qp_cap> {
    is_on().then(|| lock().edit(key(qp), |queues| queues.asked)).flatten()
}

/// After a modification that has succeeded.
pub(crate) fn note_modification(qp: &Qp, wanted: &ibv_qp_attr, mask: ibv_qp_attr_mask) {
    if !is_on() {
        return;
    }
    let state = (mask & IBV_QP_STATE != 0).then_some(wanted.qp_state);
    let card = (state == Some(IBV_QPS_RTR)).then(|| Card::leave(qp)).flatten();
    lock().edit(key(qp), |queues| {
        if mask & IBV_QP_MAX_QP_RD_ATOMIC != 0 {
            queues.max_reads = wanted.max_rd_atomic.into();
        }
        match state {
            Some(IBV_QPS_RTR) => (queues.card, queues.peer) = (card, Some(wanted.dest_qp_num)),
            Some(IBV_QPS_ERR) => (queues.card, queues.has_failed) = (None, true),
            Some(IBV_QPS_RESET) => {
                (queues.card, queues.has_failed) = (None, false);
                queues.forget_requests();
            }
            _ => {}
        }
    });
}

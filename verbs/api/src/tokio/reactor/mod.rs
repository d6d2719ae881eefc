//! The completion queue of a host's connections, and the task that hands its entries to them.
//!
//! Waking from sleep takes several times a round trip, so the task polls for as long as completions keep coming.
//! Between two processes on one host, even a switch of tasks is a good part of a round trip. So when the task wakes only
//! one connection it lends that the rest of its slice, in which a reader that expects an answer polls for itself.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use xroce_datapath::sync::Mutex;

use super::queues::{Queues, RECEIVE_DEPTH, TICKETED_DEPTH, UNTICKETED_DEPTH, serial_of};
use super::readable::Readable;
use crate::{
    Completion, CompletionChannel, CompletionQueue, Error, ErrorKind, ProtectionDomain, QueuePair,
    QueuePairOptions, Result,
};

/// Longer than a round trip between two hosts that both sleep, or they would never get to poll.
const DEFAULT_SPIN: Duration = Duration::from_micros(200);
/// The longest that the runtime's other tasks wait for this one. Each turn of theirs costs a system call.
const SLICE: Duration = Duration::from_micros(10);
const BATCH: usize = 64;

const SEND_DEPTH: u32 = (TICKETED_DEPTH + UNTICKETED_DEPTH) as u32;
const ENTRIES_PER_CONNECTION: u32 = SEND_DEPTH + RECEIVE_DEPTH as u32;

pub(super) struct Reactor {
    completions: CompletionQueue,
    /// Whoever polls holds this, so completions are handled in order.
    poller: Mutex<Poller>,
    table: Mutex<Table>,
    spin_nanos: AtomicU64,
    /// A hint only, since the completion queue is armed while the task sleeps.
    is_asleep: AtomicBool,
    posted: Notify,
}

#[derive(Default)]
struct Poller {
    /// Completions wait here, since handling one may destroy a queue pair, which a poll must not.
    batch: Vec<Completion>,
    /// A connection's serial number, and the end of the slice. No loan stands while the task sleeps, so what a reader
    /// leaves in the batch is always dispatched.
    loan: Option<(u64, Instant)>,
}

#[derive(Default)]
struct Table {
    connections: BTreeMap<u64, Weak<Mutex<Queues>>>,
    next_serial: u64,
    /// Why the task has ended.
    end: Option<Error>,
}

/// A queue pair whose completions the reactor hands to it.
pub(super) struct Registered {
    pub queues: Arc<Mutex<Queues>>,
    _row: Row,
}

/// A connection's row in the table and its room in the completion queue. It must outlive the queue pair.
struct Row {
    reactor: Arc<Reactor>,
    serial: u64,
}

impl Reactor {
    /// Returns the task too, to be spawned.
    pub fn new(domain: &ProtectionDomain) -> Result<(Arc<Self>, impl Future<Output = ()> + use<>)> {
        let channel = domain.device().create_completion_channel()?;
        let completions =
            domain.device().create_completion_queue_with(ENTRIES_PER_CONNECTION, Some(&channel), 0)?;
        let (poller, table, spin_nanos, is_asleep, posted) = Default::default();
        let reactor = Arc::new(Self { completions, poller, table, spin_nanos, is_asleep, posted });
        reactor.set_spin(DEFAULT_SPIN);
        let task = Task { reactor: Arc::clone(&reactor), channel: Readable::new(channel)? };
        Ok((reactor, task.run()))
    }

    pub fn set_spin(&self, spin: Duration) {
        self.spin_nanos.store(spin.as_nanos().try_into().unwrap_or(u64::MAX), Relaxed);
    }

    /// Makes a queue pair in INIT whose completions come here.
    pub fn add(self: &Arc<Self>, domain: &ProtectionDomain) -> Result<(Registered, QueuePair)> {
        let mut options = QueuePairOptions::reliable(&self.completions);
        (options.capacities.send_depth, options.capacities.receive_depth) =
            (SEND_DEPTH, RECEIVE_DEPTH as u32);
        options.purges_on_drop = true;
        let queue_pair = domain.create_queue_pair(&options)?;
        queue_pair.initialize()?;

        let mut table = self.table.lock();
        table.end.clone().map_or(Ok(()), Err)?;
        let entries = (table.connections.len() as u32 + 1) * ENTRIES_PER_CONNECTION;
        if entries > self.completions.capacity() {
            self.completions.resize(entries.next_power_of_two()).map_err(|error| match error.kind() {
                ErrorKind::TooLarge => Error::new(
                    ErrorKind::Exhausted,
                    format!(
                        "the host has its {} connections; end some, or make another",
                        table.connections.len()
                    ),
                ),
                _ => error,
            })?;
        }
        let serial = table.next_serial;
        table.next_serial += 1;
        let queues = Arc::new(Mutex::new(Queues::new(queue_pair.clone(), serial)));
        table.connections.insert(serial, Arc::downgrade(&queues));
        Ok((Registered { queues, _row: Row { reactor: Arc::clone(self), serial } }, queue_pair))
    }

    /// Has the task poll for the completion of a request that was just posted.
    pub fn note_post(&self) {
        if self.is_asleep.load(Relaxed) {
            self.posted.notify_one();
        }
    }

    /// If `queues` has the loan, polls until something that it awaits completes. Another connection's completion ends
    /// that, as does a poll that fails, and the task sees to either.
    pub fn poll_for(&self, queues: &mut Queues) {
        let Some(mut poller) = self.poller.try_lock() else { return };
        let Some((serial, end)) = poller.loan.filter(|&(serial, _)| serial == queues.serial) else { return };
        let (Poller { batch, .. }, mut is_awaited) = (&mut *poller, false);
        while !is_awaited && batch.is_empty() && Instant::now() < end && self.fill(batch).is_ok() {
            let own = batch.iter().take_while(|completion| serial_of(completion) == serial).count();
            batch.drain(..own).for_each(|completion| is_awaited |= queues.handle_completion(completion));
        }
    }

    fn fill(&self, batch: &mut Vec<Completion>) -> Result<usize> {
        self.completions.poll_each(BATCH - batch.len(), |completion| batch.push(completion))
    }

    /// Hands a batch of completions to their connections. If all are one connection's, that is lent the rest of the slice.
    fn dispatch(&self, poller: &mut Poller, slice_end: Option<Instant>) -> Result<Dispatched> {
        poller.loan = None;
        self.fill(&mut poller.batch)?;
        let Some(first) = poller.batch.first().map(serial_of) else { return Ok(Dispatched::Nothing) };
        if poller.batch.iter().all(|completion| serial_of(completion) == first) {
            poller.loan = Some(first).zip(slice_end);
        }
        let (table, mut has_woken) = (self.table.lock(), false);
        for completion in poller.batch.drain(..) {
            if let Some(queues) = table.connections.get(&serial_of(&completion)).and_then(Weak::upgrade) {
                has_woken |= queues.lock().handle_completion(completion);
            }
        }
        Ok(if has_woken { Dispatched::Woken } else { Dispatched::Unawaited })
    }

    fn stop(&self, error: &Error) {
        let mut table = self.table.lock();
        table.end.get_or_insert_with(|| error.clone());
        for queues in table.connections.values().filter_map(Weak::upgrade) {
            queues.lock().fail(error.clone());
        }
    }
}

impl Drop for Row {
    fn drop(&mut self) {
        self.reactor.table.lock().connections.remove(&self.serial);
    }
}

#[derive(PartialEq)]
enum Dispatched {
    Nothing,
    /// Only completions that no task waits for.
    Unawaited,
    Woken,
}

struct Task {
    reactor: Arc<Reactor>,
    channel: Readable<CompletionChannel>,
}

impl Task {
    async fn run(self) {
        let Err(error) = self.serve().await;
        self.reactor.stop(&error);
    }

    async fn serve(&self) -> Result<std::convert::Infallible> {
        loop {
            self.spin().await?;
            self.sleep().await?;
        }
    }

    /// Polls until nothing has completed for the time of a spin.
    async fn spin(&self) -> Result<()> {
        let mut quiet_since = None;
        loop {
            let (start, spin) = (Instant::now(), Duration::from_nanos(self.reactor.spin_nanos.load(Relaxed)));
            if start - *quiet_since.get_or_insert(start) > spin {
                return Ok(());
            }
            let has_completed = self.run_slice(start + SLICE.min(spin))?;
            quiet_since.take_if(|_| has_completed);
            tokio::task::yield_now().await;
        }
    }

    /// Polls until `end`, or until a task is woken. Returns whether anything completed.
    fn run_slice(&self, end: Instant) -> Result<bool> {
        let (mut poller, mut has_completed) = (self.reactor.poller.lock(), false);
        loop {
            let outcome = self.reactor.dispatch(&mut poller, Some(end))?;
            has_completed |= outcome != Dispatched::Nothing;
            if outcome == Dispatched::Woken || Instant::now() >= end {
                return Ok(has_completed);
            }
        }
    }

    async fn sleep(&self) -> Result<()> {
        self.reactor.completions.arm(false);
        if self.reactor.dispatch(&mut self.reactor.poller.lock(), None)? == Dispatched::Nothing {
            let Self { reactor, channel } = self;
            reactor.is_asleep.store(true, Relaxed);
            let mut posted = pin!(reactor.posted.notified());
            poll_fn(|cx| match posted.as_mut().poll(cx) {
                Poll::Ready(()) => Poll::Ready(Ok(())),
                Poll::Pending => channel.poll_take(cx, |it| it.next_event(Some(Duration::ZERO)).map(drop)),
            })
            .await?;
            reactor.is_asleep.store(false, Relaxed);
        }
        self.reactor.completions.disarm();
        Ok(())
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        let message = "the runtime that the host was made on has shut down; make the host on one that lasts";
        self.reactor.stop(&Error::new(ErrorKind::System, message));
    }
}

#[cfg(test)]
mod tests;

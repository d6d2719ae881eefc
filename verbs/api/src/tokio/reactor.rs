//! The completion queue of a host's connections, and the task that hands its entries to them.
//!
//! Waking from sleep takes several times a round trip, so the task polls for as long as completions keep coming.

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
    table: Mutex<Table>,
    spin_nanos: AtomicU64,
    /// A hint only, since the completion queue is armed while the task sleeps.
    is_asleep: AtomicBool,
    posted: Notify,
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
    _place: Place,
}

/// A connection's row in the table and its room in the completion queue. It must outlive the queue pair.
struct Place {
    reactor: Arc<Reactor>,
    serial: u64,
}

impl Reactor {
    /// Returns the task too, to be spawned.
    pub fn new(domain: &ProtectionDomain) -> Result<(Arc<Self>, impl Future<Output = ()> + use<>)> {
        let channel = domain.device().create_completion_channel()?;
        let completions =
            domain.device().create_completion_queue_with(ENTRIES_PER_CONNECTION, Some(&channel), 0)?;
        let (table, spin_nanos, is_asleep, posted) = Default::default();
        let reactor = Arc::new(Self { completions, table, spin_nanos, is_asleep, posted });
        reactor.set_spin(DEFAULT_SPIN);
        let task =
            Task { reactor: Arc::clone(&reactor), channel: Readable::new(channel)?, batch: Vec::new() };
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
        Ok((Registered { queues, _place: Place { reactor: Arc::clone(self), serial } }, queue_pair))
    }

    /// Has the task poll for the completion of a request that was just posted.
    pub fn note_post(&self) {
        if self.is_asleep.load(Relaxed) {
            self.posted.notify_one();
        }
    }

    fn stop(&self, error: &Error) {
        let mut table = self.table.lock();
        table.end.get_or_insert_with(|| error.clone());
        for queues in table.connections.values().filter_map(Weak::upgrade) {
            queues.lock().fail(error.clone());
        }
    }
}

impl Drop for Place {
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
    /// Completions wait here, since handling one may destroy a queue pair, which a poll must not.
    batch: Vec<Completion>,
}

impl Task {
    async fn run(mut self) {
        let Err(error) = self.serve().await;
        self.reactor.stop(&error);
    }

    async fn serve(&mut self) -> Result<std::convert::Infallible> {
        loop {
            self.spin().await?;
            self.sleep().await?;
        }
    }

    /// Polls until nothing has completed for the time of a spin.
    async fn spin(&mut self) -> Result<()> {
        let mut quiet_since = None;
        loop {
            let (start, spin) = (Instant::now(), Duration::from_nanos(self.reactor.spin_nanos.load(Relaxed)));
            if start - *quiet_since.get_or_insert(start) > spin {
                return Ok(());
            }
            loop {
                let outcome = self.dispatch()?;
                quiet_since.take_if(|_| outcome != Dispatched::Nothing);
                if outcome == Dispatched::Woken || start.elapsed() >= SLICE.min(spin) {
                    break;
                }
            }
            tokio::task::yield_now().await;
        }
    }

    async fn sleep(&mut self) -> Result<()> {
        self.reactor.completions.arm(false);
        if self.dispatch()? == Dispatched::Nothing {
            let Self { reactor, channel, .. } = &*self;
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

    fn dispatch(&mut self) -> Result<Dispatched> {
        if self.reactor.completions.poll_each(BATCH, |completion| self.batch.push(completion))? == 0 {
            return Ok(Dispatched::Nothing);
        }
        let (table, mut has_woken) = (self.reactor.table.lock(), false);
        for completion in self.batch.drain(..) {
            if let Some(queues) = table.connections.get(&serial_of(&completion)).and_then(Weak::upgrade) {
                has_woken |= queues.lock().handle_completion(completion);
            }
        }
        Ok(if has_woken { Dispatched::Woken } else { Dispatched::Unawaited })
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        let message = "the runtime that the host was made on has shut down; make the host on one that lasts";
        self.reactor.stop(&Error::new(ErrorKind::System, message));
    }
}

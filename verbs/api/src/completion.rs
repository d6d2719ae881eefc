//! Completion queues, and channels for sleeping until one has something.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use xroce_datapath::queue::{self, Completion, Event, Notice, Sharing};
use xroce_datapath::reserve::Claim;
use xroce_datapath::time::Nanos;

use crate::device::{Period, QuotaGuard};
use crate::events::{EventQueue, Pushed};
use crate::limits::{Resource, claim_memory};
use crate::{AsyncEvent, Device, Error, ErrorKind, Limits, Result, Source, diagnostics};

const OVERRUN: &str =
    "a completion queue overran and takes no more; poll more often, signal fewer requests or make it larger";

const CHANNEL_OVERRUN: &str =
    "a completion channel overran and lost events; take each event before arming its queue again";

/// Where armed completion queues announce an entry. Clones are the same channel.
#[derive(Clone)]
pub struct CompletionChannel {
    events: Arc<EventQueue<u64>>,
    /// Counts the handles and completion queues, which the queue above cannot.
    users: Arc<()>,
}

impl CompletionChannel {
    /// The tag of the next queue to announce an entry, waiting for up to `timeout`, or without end
    /// if there is none. That queue must be [armed](CompletionQueue::arm) again.
    ///
    /// A channel that is never read overruns, which its queues report as [`Event::EventOverrun`].
    #[doc(alias = "ibv_get_cq_event")]
    pub fn next_event(&self, timeout: Option<Duration>) -> Option<u64> {
        self.events.wait(timeout)
    }

    /// Whether another handle, or a completion queue that uses it, is alive.
    #[doc(hidden)]
    pub fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.users) > 1
    }
}

/// Readable while [`next_event`](Self::next_event) has something.
impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}

impl std::fmt::Debug for CompletionChannel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("CompletionChannel").field(&self.as_fd()).finish()
    }
}

/// The outcomes of work requests, in order for each work queue. Clones are the same queue.
#[derive(Clone)]
pub struct CompletionQueue(Arc<Inner>);

struct Inner {
    queue: Arc<queue::CompletionQueue>,
    device: Device,
    channel: Option<CompletionChannel>,
    period: Arc<Period>,
    quota: QuotaGuard,
}

fn check_capacity(entries: u32) -> Result<Claim> {
    if entries == 0 {
        return Err(Error::invalid("a completion queue needs at least one entry"));
    }
    Error::check_limit("completion queue entries", entries, Limits::DEVICE.completions)?;
    claim_memory("the completion queue", entries.next_power_of_two() as usize * size_of::<Completion>())
}

impl Device {
    /// Creates a completion channel.
    #[doc(alias = "ibv_create_comp_channel")]
    pub fn create_completion_channel(&self) -> Result<CompletionChannel> {
        Ok(CompletionChannel { events: EventQueue::new()?, users: Arc::default() })
    }

    /// Creates a completion queue, to be polled.
    #[doc(alias = "ibv_create_cq")]
    pub fn create_completion_queue(&self, entries: u32) -> Result<CompletionQueue> {
        self.create_completion_queue_with(entries, None, 0)
    }

    /// Creates a completion queue that can announce entries on `channel`. Events name it by `tag`.
    pub fn create_completion_queue_with(
        &self,
        entries: u32,
        channel: Option<&CompletionChannel>,
        tag: u64,
    ) -> Result<CompletionQueue> {
        self.create_completion_queue_as(Resource::CompletionQueue, entries, channel, tag)
    }

    /// The same, with a [timestamp](Completion::timestamp) in each success.
    #[doc(hidden)]
    pub fn create_timed_completion_queue(
        &self,
        entries: u32,
        channel: Option<&CompletionChannel>,
        tag: u64,
    ) -> Result<CompletionQueue> {
        self.add_completion_queue(Resource::CompletionQueue, entries, channel, tag, true)
    }

    pub(crate) fn create_completion_queue_as(
        &self,
        resource: Resource,
        entries: u32,
        channel: Option<&CompletionChannel>,
        tag: u64,
    ) -> Result<CompletionQueue> {
        self.add_completion_queue(resource, entries, channel, tag, false)
    }

    fn add_completion_queue(
        &self,
        resource: Resource,
        entries: u32,
        channel: Option<&CompletionChannel>,
        tag: u64,
        has_timestamps: bool,
    ) -> Result<CompletionQueue> {
        let _memory = check_capacity(entries)?;
        let quota = self.adapter.quotas.take(resource)?;
        let (events, owner) = (channel.map(|channel| Arc::clone(&channel.events)), quota.serial);
        let (device_events, source) = (Arc::clone(&self.events), Source::CompletionQueue(tag));
        let period = Arc::<Period>::default();
        let timer = Arc::clone(&period);
        let observer = self.observer(&quota, source, move |notice| match (notice, &events) {
            (Notice::Completion, Some(events)) => {
                let pushed = events.push(owner, tag);
                if pushed == Pushed::FirstDropped {
                    diagnostics::say(CHANNEL_OVERRUN);
                    device_events.post(owner, AsyncEvent { event: Event::EventOverrun, source });
                }
            }
            (Notice::Held, _) => timer.start(),
            (Notice::Event(Event::CompletionOverrun), _) => diagnostics::say(OVERRUN),
            _ => {}
        });
        let sharing = Sharing {
            has_several_writers: self.engine().workers() > 1,
            has_channel: channel.is_some(),
            has_timestamps,
        };
        let queue = Arc::new(queue::CompletionQueue::new(entries, sharing, observer));
        Ok(CompletionQueue(Arc::new(Inner {
            queue,
            device: self.clone(),
            channel: channel.cloned(),
            period,
            quota,
        })))
    }
}

impl CompletionQueue {
    /// Hands up to `limit` completions to `each`, which must not use this queue, and returns how
    /// many. With inline workers, finding none moves packets and looks again. Fails only once the
    /// queue has overrun and is empty. A send's completion frees its place in the send queue, and
    /// those of the requests before it.
    #[inline]
    #[doc(alias = "ibv_poll_cq")]
    pub fn poll_each(&self, limit: usize, each: impl FnMut(Completion)) -> Result<usize> {
        if limit == 0 {
            self.0.device.engine().poll_as(|| self.0.queue.is_armed());
            return Ok(0);
        }
        Ok(if self.has_entries()? { self.0.queue.drain(limit, each) } else { 0 })
    }

    /// The first half of a poll, which takes none of the queue's locks.
    #[doc(hidden)]
    #[inline]
    pub fn has_entries(&self) -> Result<bool> {
        let (queue, engine) = (&self.0.queue, self.0.device.engine());
        if queue.is_empty() {
            engine.poll_as(|| queue.is_armed());
            let has_overrun = queue.has_overrun();
            if queue.is_empty() {
                return if has_overrun { Err(Error::new(ErrorKind::WorkFailed, OVERRUN)) } else { Ok(false) };
            }
        }
        engine.note_satisfied();
        Ok(true)
    }

    /// The next completion, if there is one.
    #[inline]
    pub fn poll(&self) -> Result<Option<Completion>> {
        let mut next = None;
        self.poll_each(1, |completion| next = Some(completion))?;
        Ok(next)
    }

    /// Spins until the next completion. One that failed becomes an error that says why.
    pub fn wait(&self, timeout: Duration) -> Result<Completion> {
        let start = Instant::now();
        loop {
            if let Some(completion) = self.poll()? {
                return Ok(completion.ok()?);
            }
            if start.elapsed() >= timeout {
                let message = format!(
                    "nothing completed in {timeout:?}; check that a request was posted, and signalled"
                );
                return Err(Error::new(ErrorKind::TimedOut, message));
            }
        }
    }

    /// Has the channel announce the next entry, once. With `solicited_only`, that is the next
    /// failure, or the next receive whose sender asked for it. An entry that waits already counts only
    /// if it came after the last announcement, so poll after each.
    #[doc(alias = "ibv_req_notify_cq")]
    pub fn arm(&self, solicited_only: bool) {
        self.0.queue.arm(solicited_only);
        if self.0.channel.is_some() {
            self.0.device.engine().hand_back();
        }
    }

    /// Takes [`arm`](Self::arm) back, for a caller that polls again.
    #[cfg(feature = "tokio")]
    pub(crate) fn disarm(&self) {
        self.0.queue.disarm();
    }

    /// Has each announcement wait until there are `entries`, or the first is `period` old. One entry, or no
    /// time, ends that. Polling is not affected.
    #[doc(hidden)]
    pub fn moderate(&self, entries: u32, period: Duration) -> Result<()> {
        let Inner { queue, device, channel, period: timer, .. } = &*self.0;
        let is_moderated = entries > 1 && !period.is_zero() && channel.is_some();
        if is_moderated {
            device.adapter.moderator.keep(queue, timer)?;
            timer.set(Nanos(period.as_nanos().try_into().unwrap_or(u64::MAX)));
        }
        queue.moderate(if is_moderated { entries } else { 0 });
        queue.release();
        Ok(())
    }

    /// How many entries fit.
    pub fn capacity(&self) -> u32 {
        self.0.queue.capacity()
    }

    /// Changes how many entries fit, keeping those that are there, while traffic goes on.
    #[doc(alias = "ibv_resize_cq")]
    pub fn resize(&self, entries: u32) -> Result<()> {
        let _memory = check_capacity(entries)?;
        self.0.queue.resize(entries, |swap| self.0.device.engine().call(0, |_| swap())).map_err(|waiting| {
            Error::invalid(format!(
                "{waiting} completions are waiting, which {entries} entries cannot hold; poll first"
            ))
        })
    }

    /// Whether another handle, or a queue pair that uses it, is alive.
    #[doc(hidden)]
    pub fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub(crate) fn purge(&self, queue_pair: crate::Qpn) {
        self.0.queue.purge(queue_pair);
    }

    pub(crate) fn forget_send_queue(&self, serial: u32) {
        self.0.queue.forget_send_queue(serial);
    }

    pub(crate) fn queue(&self, device: &Device) -> Result<&Arc<queue::CompletionQueue>> {
        if !Arc::ptr_eq(&self.0.device.adapter, &device.adapter) {
            return Err(Error::invalid(
                "the completion queue belongs to another device; create it on the queue pair's own",
            ));
        }
        Ok(&self.0.queue)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if !self.device.is_inherited() {
            self.device.adapter.moderator.forget(&self.queue);
            self.device.events.forget(self.quota.serial);
            self.channel.iter().for_each(|channel| channel.events.forget(self.quota.serial));
        }
    }
}

impl std::fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("CompletionQueue").field(&self.0.quota.serial).finish()
    }
}

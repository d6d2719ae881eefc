//! One end's hold on its peer: the side channel, and the watch that makes every wait finite.
//!
//! Whatever an end waits for, its device keeps answering, because the peer may still be retransmitting. Once the queue
//! pairs are connected each wait is given their endpoint, whose packets show that the peer is alive.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use xroce::{Device, QueuePair};

use crate::conductor::Conductor;
use crate::endpoint::Endpoint;
use crate::error::{Cause, Error, Result, ensure};
use crate::exchange::{Channel, Note, Peer};
use crate::task::pause;
use crate::tuning::Tuning;
use crate::workload::Role;

/// A spinning loop reads the clock only this often.
const STEPS_PER_CLOCK_READING: u32 = 32;
/// ...and the side channel only this often.
const TICK: Duration = Duration::from_millis(1);
/// The same while round trips are timed, which keeps the system call out of their 99th percentile.
const LATENCY_TICK: Duration = Duration::from_millis(20);
/// A loop with nothing to do for this long offers its core to others, such as the other end.
const IDLE_BEFORE_YIELD: Duration = Duration::from_micros(100);
/// The longest that an end sleeps before it looks at its timers.
pub const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 10_000_000 };
/// How long the peer may be silent beyond the queue pairs' own retries.
const PATIENCE: Duration = Duration::from_secs(10);
/// Before traffic starts, the peer may be filling gigabytes.
const SET_UP_PATIENCE: Duration = Duration::from_secs(30);
/// A peer's last packets may arrive after the end of its stream.
const LAST_PACKETS: Duration = Duration::from_millis(200);
/// How long a peer has to end a round that this end has asked it to.
const STOPPING_PATIENCE: Duration = Duration::from_secs(2);

/// What an end does while it has nothing to do.
#[derive(Clone, Copy, PartialEq)]
pub enum Idling {
    /// It drives its device, and lets the other end have the thread.
    TakesTurns,
    /// It drives its device.
    Spins,
    Sleeps,
}

pub struct Session<'a> {
    pub device: &'a Device,
    pub channel: Channel,
    pub role: Role,
    pub conductor: &'a dyn Conductor,
    /// Taken for perftest until the versions have been swapped.
    pub peer: Peer,
    pub idling: Idling,
    /// Whether a long wait sleeps instead of spinning, since no traffic is due yet.
    dozes: bool,
    /// Since when the conductor has wanted the run to end.
    stopping: Option<Instant>,
    /// The packets of all queue pairs, when the first had last been silent for too long.
    all_packets: u64,
    patience: Duration,
    steps_to_clock: u32,
    worked: bool,
    last_work: Instant,
    tick: Duration,
    last_tick: Instant,
    /// A count that grows with every sign of life, and when it last did.
    activity: (u64, Instant),
    last_activity_check: Instant,
}

impl<'a> Session<'a> {
    pub fn new(
        device: &'a Device,
        channel: Channel,
        role: Role,
        conductor: &'a dyn Conductor,
        idling: Idling,
    ) -> Self {
        let now = Instant::now();
        Self {
            device,
            channel,
            role,
            conductor,
            peer: Peer::Perftest,
            idling,
            dozes: idling == Idling::Spins,
            stopping: None,
            all_packets: 0,
            patience: SET_UP_PATIENCE,
            steps_to_clock: 0,
            worked: false,
            last_work: now,
            tick: TICK,
            last_tick: now,
            activity: (0, now),
            last_activity_check: now,
        }
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.is_some()
    }

    pub fn expect_traffic(&mut self, tuning: &Tuning) {
        self.dozes = false;
        self.patience = PATIENCE + tuning.retry_budget();
        self.activity.1 = Instant::now();
    }

    /// Says whether round trips are being timed.
    pub fn set_timing(&mut self, timing: bool) {
        self.tick = if timing { LATENCY_TICK } else { TICK };
    }

    /// Call on every step of a loop. Now and then, or at once if `eager`, it reads the side channel and
    /// returns the time.
    #[inline]
    pub fn tick(
        &mut self,
        endpoint: Option<&Endpoint>,
        worked: bool,
        eager: bool,
    ) -> Result<Option<Instant>> {
        self.worked |= worked;
        if !eager && self.steps_to_clock > 0 {
            self.steps_to_clock -= 1;
            return Ok(None);
        }
        self.look(endpoint, eager)
    }

    fn look(&mut self, endpoint: Option<&Endpoint>, eager: bool) -> Result<Option<Instant>> {
        self.steps_to_clock = STEPS_PER_CLOCK_READING;
        let now = Instant::now();
        // Packets may be moving though nothing completes, and then this is no time to yield the core.
        if std::mem::take(&mut self.worked) || self.idling != Idling::Sleeps && self.device.progress() {
            self.last_work = now;
        } else if now - self.last_work > IDLE_BEFORE_YIELD {
            std::thread::yield_now();
        }
        if !eager && now - self.last_tick < self.tick {
            return Ok(None);
        }
        self.last_tick = now;
        // Judged before reading on, so that what came with the end of the stream gets its turn.
        if self.channel.closed_for().is_some_and(|time| time > LAST_PACKETS) {
            return Err(Error::secondhand(
                "the peer went away before the end of the test; see what it printed, and give both ends the same test and options",
            ));
        }
        self.channel.pump()?;
        if self.stopping.is_some() || self.conductor.wants_stop() {
            // Only an xroce peer in the midst of its rounds can be asked to stop.
            let has_time = now - *self.stopping.get_or_insert(now) < STOPPING_PATIENCE;
            if !has_time || self.peer == Peer::Perftest || endpoint.is_none() {
                return Err(Error::interrupted());
            }
        }
        if now - self.last_activity_check > Duration::from_secs(1) {
            self.check_activity(endpoint, now)?;
        }
        Ok(Some(now))
    }

    /// Catches what closes no socket: a frozen process, a dead host, a cut cable.
    fn check_activity(&mut self, endpoint: Option<&Endpoint>, now: Instant) -> Result<()> {
        self.last_activity_check = now;
        let packets = |queue_pair: &QueuePair| {
            let counters = queue_pair.counters();
            counters.sent_packets + counters.received_packets
        };
        let mut queue_pairs = endpoint.into_iter().flat_map(Endpoint::queue_pairs);
        let activity = queue_pairs.next().map_or(0, packets) + self.channel.taken_items();
        // Asking thousands of queue pairs takes time, so the others are a last resort.
        let others_moved = now - self.activity.1 >= self.patience && {
            // The device may have other peers, so its own count serves only where this thread may be waiting for others.
            let all = if endpoint.is_some_and(|it| it.workload().threads > 1) {
                self.device.counters().received_packets
            } else {
                queue_pairs.map(packets).sum()
            };
            std::mem::replace(&mut self.all_packets, all) != all
        };
        if activity != self.activity.0 || others_moved {
            self.activity = (activity, now);
        }
        ensure!(
            now - self.activity.1 < self.patience,
            "the peer has been silent for {} s; check that it still runs, with the same test and options, and that the link is up and loses no UC or UD messages",
            self.patience.as_secs()
        );
        Ok(())
    }

    /// Sleeps until the peer writes, or for one [`NAP`].
    pub fn nap(&self) {
        // Any way of waking early will do.
        let _ = poll(&mut [PollFd::new(&self.channel, PollFlags::IN)], Some(&NAP));
    }

    /// Keeps the watch until `take` gives something.
    pub async fn wait<T>(
        &mut self,
        endpoint: Option<&Endpoint>,
        mut take: impl FnMut(&mut Channel) -> Result<Option<T>>,
    ) -> Result<T> {
        let start = Instant::now();
        // A short wait is a barrier, and both ends should leave it together. A long one is the test.
        let mut eager = true;
        loop {
            if let Some(item) = take(&mut self.channel)? {
                // Or an exchange of thousands of records would give the core away at each one.
                self.worked = true;
                return Ok(item);
            }
            let sleeps = self.idling == Idling::Sleeps || self.dozes && !eager;
            let worked = if sleeps {
                self.nap();
                true
            } else {
                self.device.progress()
            };
            if let Some(now) = self.tick(endpoint, worked, eager || sleeps)? {
                eager = now - start < 10 * TICK;
            }
            pause().await;
        }
    }

    /// One step of perftest's exchange: the client writes, then the server answers in kind.
    pub async fn swap<const N: usize>(
        &mut self,
        endpoint: Option<&Endpoint>,
        ours: [u8; N],
    ) -> Result<[u8; N]> {
        if self.role == Role::Client {
            self.channel.send(&ours);
        }
        let theirs = self.wait(endpoint, |channel| Ok(channel.take())).await?;
        if self.role == Role::Server {
            self.channel.send(&ours);
        }
        Ok(theirs)
    }

    pub async fn next_note(&mut self, endpoint: Option<&Endpoint>) -> Result<Note> {
        self.wait(endpoint, Channel::take_note).await
    }

    /// Tells an xroce peer why this end fails, and waits for it to leave. Queue pairs that ended sooner would fail the
    /// peer's requests, and it would report that instead.
    pub async fn fail(&mut self, error: Error) -> Result<()> {
        if self.peer == Peer::Xroce && error.cause != Cause::Peer {
            self.channel.say_farewell(&error);
            self.linger().await;
        }
        Err(error)
    }

    /// Keeps the device answering until the peer leaves, or for a second.
    pub async fn linger(&mut self) {
        let start = Instant::now();
        let over = |channel: &mut Channel| {
            channel.closed_for().is_some() || start.elapsed() > Duration::from_secs(1)
        };
        // The outcome is settled, whatever becomes of the peer now.
        let _ = self.wait(None, |channel| Ok(over(channel).then_some(()))).await;
    }
}

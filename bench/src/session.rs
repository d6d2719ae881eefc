//! One end's hold on its peer: the side channel, and the watch that makes every wait finite.
//!
//! Whatever an end waits for, its device keeps answering, because the peer may still be retransmitting.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use xroce::{Device, QueuePair};

use crate::conductor::Conductor;
use crate::error::{Error, Result, ensure};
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

pub struct Session<'a> {
    pub device: &'a Device,
    pub channel: Channel,
    pub role: Role,
    pub conductor: &'a dyn Conductor,
    /// Taken for perftest until the versions have been swapped.
    pub peer: Peer,
    /// Whether waits sleep instead of driving the device.
    sleeps: bool,
    /// Whether a long wait sleeps all the same, since no traffic is due yet.
    dozes: bool,
    /// Since when the conductor has wanted the run to end.
    stopping: Option<Instant>,
    /// Their packets are signs of life. The device's would not do, since it may have other peers.
    queue_pairs: Vec<QueuePair>,
    /// Other threads run the same test, and this one may be waiting for them. So the device's packets count after all.
    has_siblings: bool,
    /// The packets of all of those, when the first had last been silent for too long.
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
    pub fn new(device: &'a Device, channel: Channel, role: Role, conductor: &'a dyn Conductor) -> Self {
        let now = Instant::now();
        Self {
            device,
            channel,
            role,
            conductor,
            peer: Peer::Perftest,
            sleeps: false,
            dozes: false,
            stopping: None,
            queue_pairs: Vec::new(),
            has_siblings: false,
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

    pub fn choose_waits(&mut self, sleeps: bool, has_own_thread: bool) {
        (self.sleeps, self.dozes) = (sleeps, has_own_thread);
    }

    pub fn watch(&mut self, queue_pairs: Vec<QueuePair>, has_siblings: bool) {
        (self.queue_pairs, self.has_siblings) = (queue_pairs, has_siblings);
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
    pub fn tick(&mut self, worked: bool, eager: bool) -> Result<Option<Instant>> {
        self.worked |= worked;
        if !eager && self.steps_to_clock > 0 {
            self.steps_to_clock -= 1;
            return Ok(None);
        }
        self.look(eager)
    }

    fn look(&mut self, eager: bool) -> Result<Option<Instant>> {
        self.steps_to_clock = STEPS_PER_CLOCK_READING;
        let now = Instant::now();
        // Packets may be moving though nothing completes, and then this is no time to yield the core.
        if std::mem::take(&mut self.worked) || !self.sleeps && self.device.progress() {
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
            if !has_time || self.peer == Peer::Perftest || self.queue_pairs.is_empty() {
                return Err(Error::interrupted());
            }
        }
        if now - self.last_activity_check > Duration::from_secs(1) {
            self.check_activity(now)?;
        }
        Ok(Some(now))
    }

    /// Catches what closes no socket: a frozen process, a dead host, a cut cable.
    fn check_activity(&mut self, now: Instant) -> Result<()> {
        self.last_activity_check = now;
        let packets = |queue_pair: &QueuePair| {
            let counters = queue_pair.counters();
            counters.sent_packets + counters.received_packets
        };
        let activity = self.queue_pairs.first().map_or(0, packets) + self.channel.taken_items();
        // Asking thousands of queue pairs takes time, so the others are a last resort.
        let others_moved = now - self.activity.1 >= self.patience && {
            let all = if self.has_siblings {
                self.device.counters().received_packets
            } else {
                self.queue_pairs.iter().skip(1).map(packets).sum()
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

    pub fn sleeps(&self) -> bool {
        self.sleeps
    }

    /// Keeps the watch until `take` gives something.
    pub async fn wait<T>(&mut self, mut take: impl FnMut(&mut Channel) -> Result<Option<T>>) -> Result<T> {
        let start = Instant::now();
        // A short wait is a barrier, and both ends should leave it together. A long one is the test.
        let mut eager = true;
        loop {
            if let Some(item) = take(&mut self.channel)? {
                // Or an exchange of thousands of records would give the core away at each one.
                self.worked = true;
                return Ok(item);
            }
            let sleeps = self.sleeps || self.dozes && !eager;
            let worked = if sleeps {
                self.nap();
                true
            } else {
                self.device.progress()
            };
            if let Some(now) = self.tick(worked, eager || sleeps)? {
                eager = now - start < 10 * TICK;
            }
            pause().await;
        }
    }

    /// One step of perftest's exchange: the client writes, then the server answers in kind.
    pub async fn swap<const N: usize>(&mut self, ours: [u8; N]) -> Result<[u8; N]> {
        if self.role == Role::Client {
            self.channel.send(&ours);
        }
        let theirs = self.wait(|channel| Ok(channel.take())).await?;
        if self.role == Role::Server {
            self.channel.send(&ours);
        }
        Ok(theirs)
    }

    pub async fn next_note(&mut self) -> Result<Note> {
        self.wait(Channel::take_note).await
    }

    /// Stays for a moment, or until the peer leaves: an acknowledgement that it needs may have been lost.
    pub async fn linger(&mut self) {
        let start = Instant::now();
        let over = |channel: &mut Channel| {
            channel.closed_for().is_some() || start.elapsed() > Duration::from_secs(1)
        };
        // The test is complete, whatever becomes of the peer now.
        let _ = self.wait(|channel| Ok(over(channel).then_some(()))).await;
    }
}

//! The ends of queue pairs and of processes, before which what was posted must leave.

use std::time::Duration;

use super::handle::{Engine, Mode};
use super::worker::{BATCHES_PER_COMMAND, Worker};
use crate::time::{Instant, Nanos};
use crate::transport::Wait;
use crate::wire::{Qpn, Service};

/// The longest that posted requests hold up the end of a queue pair or a process.
const DRAIN_LIMIT: Nanos = Nanos::millis(1000);
/// A window that stays shut this long has a peer that is gone or not ready, and an adapter would not wait either.
const WINDOW_PATIENCE: Nanos = Nanos::millis(20);
const DRAIN_INTERVAL: Duration = Duration::from_micros(100);

/// What keeps a queue pair's requests from leaving.
#[derive(Clone, Copy, PartialEq)]
enum Obstacle {
    None,
    /// This host: a full lane or NIC, or a process that has yet to pull.
    Link,
    /// The peer, while the worker has received this many packets. Answers to other queue pairs count,
    /// since this one may be in line behind them.
    Window(u64),
    /// The peer, while the queue pair itself has received this many. It has all that it may in flight.
    Answers(u64),
}

impl Engine {
    /// Returns once all that was posted has left, but for what a peer holds up.
    pub fn drain(&self) {
        let deadline = Instant::now() + DRAIN_LIMIT;
        for id in 0..self.workers() {
            for number in self.call(id, |worker| worker.dispatcher.scheduler.numbers()) {
                self.drain_queue_pair_until(number, deadline);
            }
        }
        while self.call_each(|worker| worker.link.flush()).contains(&true) && Instant::now() < deadline {
            std::thread::sleep(DRAIN_INTERVAL);
        }
    }

    /// Destroys a queue pair that exists, once what was posted has left. Its outstanding requests never complete.
    pub fn destroy_queue_pair(&self, number: Qpn) {
        if self.mode != Mode::Manual {
            self.drain_queue_pair_until(number, Instant::now() + DRAIN_LIMIT);
        }
        let scheduled = self.at_home(number, |worker, number| {
            worker.settle(number);
            worker.dispatcher.scheduler.remove(number)
        });
        drop(scheduled);
        self.strike_ack(number);
        self.numbers.lock().give_back(number);
    }

    /// Returns once the peer has pulled what a queue pair has offered, which ending its connection would recall.
    pub fn await_pulls(&self, number: Qpn) {
        if self.with_queue_pair(number, |it| it.has_offers_out()) {
            self.drain_queue_pair_until(number, Instant::now() + DRAIN_LIMIT);
        }
    }

    fn drain_queue_pair_until(&self, number: Qpn, deadline: Instant) {
        let (mut last, mut since) = (Obstacle::None, Instant(0));
        loop {
            let obstacle = self.call(self.home_of(number), move |worker| worker.send_posted(number));
            let now = Instant::now();
            if std::mem::replace(&mut last, obstacle) != obstacle {
                since = now;
            }
            match obstacle {
                Obstacle::None => return,
                Obstacle::Window(_) | Obstacle::Answers(_) if now - since > WINDOW_PATIENCE => return,
                _ if now > deadline => return,
                _ => std::thread::sleep(DRAIN_INTERVAL),
            }
            self.poll();
        }
    }
}

impl Worker {
    fn send_posted(&mut self, number: Qpn) -> Obstacle {
        self.settle(number);
        let _ = (0..BATCHES_PER_COMMAND)
            .all(|_| self.transmit(Instant::now()).frames != 0 && self.dispatcher.scheduler.is_ready(number));
        let is_ready = self.dispatcher.scheduler.is_ready(number);
        let Some(queue_pair) = self.dispatcher.scheduler.touch(number).map(|it| &mut it.queue_pair) else {
            return Obstacle::None;
        };
        let is_held = queue_pair.service() == Service::UnreliableDatagram && self.link.is_holding();
        match queue_pair.waits_for() {
            _ if is_ready || is_held || queue_pair.has_offers_out() => Obstacle::Link,
            Wait::Window | Wait::WindowUrgently => {
                Obstacle::Window(self.dispatcher.cx.counters.received_packets)
            }
            _ if queue_pair.sends_more_when_answered() => {
                Obstacle::Answers(queue_pair.counters().received_packets)
            }
            Wait::Nothing | Wait::Link => Obstacle::None,
        }
    }
}

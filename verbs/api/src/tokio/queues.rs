//! A queue pair with the buffers of all that is posted to it, and the tasks that wait for those requests.
//!
//! A buffer leaves here only after its completion, or once the queue pair is in the error state and touches no
//! memory. Each work queue completes in order, so a completion need only say which of the two it is from.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use slab::Slab;
use tokio::sync::OwnedSemaphorePermit;

use super::pool::{Buffer, Pool};
use crate::cm::connection::flush;
use crate::{Completion, CompletionKind, Data, Error, ErrorKind, QueuePair, Result, SendRequest, Status};

/// The most requests of each kind that are outstanding.
pub(super) const TICKETED_DEPTH: usize = 64;
pub(super) const UNTICKETED_DEPTH: usize = 64;
pub(super) const RECEIVE_DEPTH: usize = 64;

/// The low bit of a request's id. The rest is its connection's serial number.
const RECEIVE: u64 = 1;

pub(super) fn serial_of(completion: &Completion) -> u64 {
    completion.id >> 1
}

/// A message from the peer.
pub(super) struct Arrival {
    /// The whole buffer that was posted.
    pub buffer: Buffer,
    pub bytes: usize,
    pub immediate: Option<u32>,
}

/// Names the outcome of a request on the send queue.
#[derive(Clone, Copy)]
pub(super) struct Ticket(usize);

enum Outcome {
    Pending(Waker),
    Ready(Result<Buffer>),
    Unwanted,
}

struct Posted {
    buffer: Option<Buffer>,
    ticket: Option<(Ticket, OwnedSemaphorePermit)>,
}

/// Each direction has one waiting task at most. An arrival wakes both, since it may bring credits.
#[derive(Clone, Copy)]
pub(super) enum Direction {
    Receiving,
    Sending,
}

pub(super) struct Queues {
    pub queue_pair: QueuePair,
    pub serial: u64,
    sends: VecDeque<Posted>,
    receives: VecDeque<Buffer>,
    arrivals: VecDeque<Arrival>,
    outcomes: Slab<Outcome>,
    wakers: [Option<Waker>; 2],
    /// The requests without a ticket that have been posted, and how many of them have succeeded.
    pub unticketed: u64,
    pub delivered: u64,
    end: Option<Error>,
}

impl Queues {
    pub fn new(queue_pair: QueuePair, serial: u64) -> Self {
        let (sends, receives, arrivals, outcomes, wakers, unticketed, delivered, end) = Default::default();
        Self { queue_pair, serial, sends, receives, arrivals, outcomes, wakers, unticketed, delivered, end }
    }

    /// Fails once the connection is over. Whatever succeeded before that has been delivered by then.
    pub fn check(&self) -> Result<()> {
        self.end.clone().map_or(Ok(()), Err)
    }

    pub fn post_receive(&mut self, buffer: Buffer) -> Result<()> {
        self.queue_pair.post_receive(self.serial << 1 | RECEIVE, &[buffer.slice()])?;
        self.receives.push_back(buffer);
        Ok(())
    }

    /// The receives that are posted, or whose messages have not been taken.
    pub fn untaken_receives(&self) -> usize {
        self.receives.len() + self.arrivals.len()
    }

    pub fn take_arrival(&mut self) -> Option<Arrival> {
        self.arrivals.pop_front()
    }

    pub fn has_unticketed_room(&self) -> bool {
        self.unticketed - self.delivered < UNTICKETED_DEPTH as u64
    }

    /// Posts a SEND of a copy of `data`, whose outcome is only counted.
    pub fn post_unticketed(&mut self, pool: &Arc<Pool>, data: &[u8], immediate: u32) -> Result<()> {
        let is_inline = data.len() <= self.queue_pair.options().capacities.inline_bytes as usize;
        let mut buffer = (!is_inline).then(|| pool.take(data.len())).transpose()?;
        buffer.iter_mut().for_each(|buffer| buffer.copy_from_slice(data));
        let data = buffer.as_ref().map_or(Data::Inline(data), |buffer| buffer.slice().into());
        self.post(SendRequest::send_with_immediate(data, immediate), Posted { buffer, ticket: None })?;
        self.unticketed += 1;
        Ok(())
    }

    /// Posts a request that names `buffer`, and keeps `place` until it completes. The ticket must be redeemed or forfeited.
    pub fn post_ticketed(
        &mut self,
        request: SendRequest<'_>,
        buffer: Buffer,
        place: OwnedSemaphorePermit,
    ) -> Result<Ticket> {
        let ticket = Ticket(self.outcomes.vacant_key());
        self.post(request, Posted { buffer: Some(buffer), ticket: Some((ticket, place)) })?;
        self.outcomes.insert(Outcome::Pending(Waker::noop().clone()));
        Ok(ticket)
    }

    fn post(&mut self, request: SendRequest<'_>, posted: Posted) -> Result<()> {
        self.queue_pair.post_send(request.id(self.serial << 1).signaled())?;
        self.sends.push_back(posted);
        Ok(())
    }

    pub fn poll_redeem(&mut self, Ticket(key): Ticket, cx: &mut Context<'_>) -> Poll<Result<Buffer>> {
        if let Outcome::Pending(waker) = &mut self.outcomes[key] {
            waker.clone_from(cx.waker());
            return Poll::Pending;
        }
        let Outcome::Ready(outcome) = self.outcomes.remove(key) else {
            unreachable!("a ticket is used once")
        };
        Poll::Ready(outcome)
    }

    pub fn forfeit(&mut self, Ticket(key): Ticket) {
        if let Outcome::Ready(_) = std::mem::replace(&mut self.outcomes[key], Outcome::Unwanted) {
            self.outcomes.remove(key);
        }
    }

    pub fn wait<T>(&mut self, direction: Direction, cx: &mut Context<'_>) -> Poll<T> {
        self.wakers[direction as usize] = Some(cx.waker().clone());
        Poll::Pending
    }

    /// Returns whether a task may have something to do now.
    pub fn handle_completion(&mut self, completion: Completion) -> bool {
        if self.end.is_some() {
            return false;
        }
        let is_flushed = completion.status == Status::Flushed;
        match completion.ok() {
            Ok(completion) if completion.id & RECEIVE != 0 => self.handle_arrival(&completion),
            Ok(_) => return self.handle_delivery(),
            Err(_) if is_flushed => self.fail(self.queue_pair.last_fault().unwrap_or_else(disconnected)),
            Err(error) => self.fail(error.into()),
        }
        true
    }

    fn handle_arrival(&mut self, completion: &Completion) {
        // A WRITE with immediate data reports its length, but leaves the buffer alone.
        let bytes = if completion.kind == CompletionKind::Receive { completion.bytes as usize } else { 0 };
        let arrival = |buffer| Arrival { buffer, bytes, immediate: completion.immediate() };
        self.arrivals.extend(self.receives.pop_front().map(arrival));
        self.wake();
    }

    fn handle_delivery(&mut self) -> bool {
        if let Some(Posted { buffer: Some(buffer), ticket: Some((ticket, _)) }) = self.sends.pop_front() {
            self.settle(ticket, Ok(buffer));
            return true;
        }
        // A reader waits for the send queue only when that had no room for its credits.
        let is_awaited = !self.has_unticketed_room() || self.wakers[Direction::Sending as usize].is_some();
        self.delivered += 1;
        if is_awaited {
            self.wake();
        }
        is_awaited
    }

    /// Ends the connection, unless it is over.
    pub fn fail(&mut self, error: Error) {
        flush(&self.queue_pair);
        let error = self.end.get_or_insert(error).clone();
        self.wake();
        self.receives.clear();
        for (ticket, _) in std::mem::take(&mut self.sends).into_iter().filter_map(|posted| posted.ticket) {
            self.settle(ticket, Err(error.clone()));
        }
    }

    fn settle(&mut self, Ticket(key): Ticket, outcome: Result<Buffer>) {
        match std::mem::replace(&mut self.outcomes[key], Outcome::Ready(outcome)) {
            Outcome::Pending(waker) => waker.wake(),
            _ => drop(self.outcomes.remove(key)),
        }
    }

    fn wake(&mut self) {
        self.wakers.iter_mut().filter_map(Option::take).for_each(Waker::wake);
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        if !self.queue_pair.domain().device().is_inherited() {
            self.fail(disconnected());
        }
    }
}

fn disconnected() -> Error {
    Error::new(ErrorKind::Disconnected, "the peer has disconnected; connect again")
}

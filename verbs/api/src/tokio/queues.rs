//! A queue pair with the buffers of all that is posted to it, and the tasks that wait for those requests.
//!
//! A buffer leaves here only after its completion, or once the queue pair is in the error state and touches no
//! memory. Each work queue completes in order, so a completion need only say which of the two it is from.

use std::collections::VecDeque;
use std::task::{Context, Poll, Waker};

use slab::Slab;
use tokio::sync::OwnedSemaphorePermit;

use super::pool::Buffer;
use crate::{
    Attributes, Completion, CompletionKind, Data, Error, ErrorKind, QueuePair, Result, SendRequest, State,
    Status,
};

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

/// Each direction has one waiting task at most, which every completion wakes.
#[derive(Clone, Copy)]
pub(super) enum Direction {
    Receiving,
    Sending,
}

pub(super) struct Queues {
    pub queue_pair: QueuePair,
    serial: u64,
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

    /// Posts a SEND whose outcome is only counted.
    pub fn post_unticketed(&mut self, buffer: Option<Buffer>, immediate: u32) -> Result<()> {
        let data = buffer.as_ref().map_or(Data::Inline(&[]), |buffer| buffer.slice().into());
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

    pub fn handle_completion(&mut self, completion: Completion) {
        if self.end.is_some() {
            return;
        }
        self.wake();
        let is_flushed = completion.status == Status::Flushed;
        let completion = match completion.ok() {
            Ok(completion) => completion,
            Err(_) if is_flushed => {
                return self.fail(self.queue_pair.last_fault().unwrap_or_else(disconnected));
            }
            Err(error) => return self.fail(error.into()),
        };
        if completion.id & RECEIVE != 0 {
            // A WRITE with immediate data reports its length, but leaves the buffer alone.
            let bytes =
                if completion.kind == CompletionKind::Receive { completion.bytes as usize } else { 0 };
            let arrival = |buffer| Arrival { buffer, bytes, immediate: completion.immediate() };
            return self.arrivals.extend(self.receives.pop_front().map(arrival));
        }
        match self.sends.pop_front() {
            Some(Posted { buffer: Some(buffer), ticket: Some((ticket, _)) }) => {
                self.settle(ticket, Ok(buffer))
            }
            _ => self.delivered += 1,
        }
    }

    /// Ends the connection, unless it is over.
    pub fn fail(&mut self, error: Error) {
        // Every state leads to this one, so it cannot fail.
        let _ = self.queue_pair.modify(&Attributes::to(State::Error));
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
        self.fail(disconnected());
    }
}

fn disconnected() -> Error {
    Error::new(ErrorKind::Disconnected, "the peer has disconnected; connect again")
}

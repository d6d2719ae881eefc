//! The protocol of channels and streams: fragments under credit-based flow control.
//!
//! Each end keeps [`WINDOW`] receives posted for the other's fragments, and a sender spends a credit on each. A receiver
//! returns the credit once the application has taken the fragment: with its own next one, or else half a window at a
//! time. So a slow reader stops its peer's messages with no RNR NAK, and holds up no READ, WRITE or atomic.
//!
//! Every SEND has its header in the immediate data:
//!
//! | Bits | Field |
//! |---|---|
//! | 31 to 27 | Credits returned |
//! | 26 and 25 | [`Kind`] |
//! | 24 to 0 | In a first fragment, the length of the message |

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use xroce_datapath::sync::{Mutex, MutexGuard};

use super::connection::Connection;
use super::pool::Buffer;
use super::queues::{Arrival, Direction, Queues, RECEIVE_DEPTH};
use crate::{Error, ErrorKind, Result};

pub(super) const MAX_MESSAGE_BYTES: usize = 16 << 20;
pub(super) const FRAGMENT_BYTES: usize = 8 << 10;
pub(super) const WINDOW: u32 = 32;
/// What comes without a credit: the end, and credits. Those return half a window each, so two at most are unread. One
/// more stands in for the buffer that is spent.
const SPARE_RECEIVES: u32 = 4;
const _: () = assert!(WINDOW + SPARE_RECEIVES <= RECEIVE_DEPTH as u32);

/// How long an end that was dropped waits for the peer to have all that it sent.
const LINGER: Duration = Duration::from_secs(30);

const KIND_SHIFT: u32 = 25;
const CREDITS_SHIFT: u32 = 27;
const MAX_CREDITS: u32 = u32::MAX >> CREDITS_SHIFT;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// Begins a message. If the last one is incomplete, its sender gave it up.
    First,
    Next,
    Credits,
    /// No fragment follows.
    End,
}

pub(super) struct Fragment {
    /// The length of the message that it begins, if it does.
    pub begins: Option<usize>,
    buffer: Buffer,
    unread: std::ops::Range<usize>,
}

impl Fragment {
    pub fn unread(&self) -> &[u8] {
        &self.buffer[self.unread.clone()]
    }
}

#[derive(Default)]
struct State {
    credits: u32,
    /// Credits to return.
    owed: u32,
    inbox: VecDeque<Fragment>,
    /// The buffer of the last fragment taken. It is posted again at the next read, so as not to delay an answer.
    spent: Option<Buffer>,
    /// The [task](task_of) that sent last, unless this end has read since.
    asker: Option<usize>,
    has_peer_ended: bool,
    /// Whether this end sends no more fragments.
    is_ending: bool,
    /// How many SENDs had been posted with the last fragment, and with the end.
    last_fragment: u64,
    end: Option<u64>,
}

/// One end. Dropping it tells the peer of the end, and disconnects when the peer has that.
pub(super) struct Flow(Arc<Inner>);

struct Inner {
    connection: Connection,
    state: Mutex<State>,
}

impl Flow {
    pub fn new(mut connection: Connection) -> Result<Self> {
        let mut queues = connection.queues();
        if queues.untaken_receives() != 0 {
            return Err(Error::invalid(
                "the connection still has a receive that was dropped; finish it before making a channel or stream",
            ));
        }
        for _ in 0..WINDOW + SPARE_RECEIVES {
            queues.post_receive(connection.host.pool.take(FRAGMENT_BYTES)?)?;
        }
        drop(queues);
        connection.is_framed = true;
        let state = Mutex::new(State { credits: WINDOW, ..State::default() });
        Ok(Self(Arc::new(Inner { connection, state })))
    }

    pub fn connection(&self) -> &Connection {
        &self.0.connection
    }

    pub fn lock(&self) -> Locked<'_> {
        self.0.lock()
    }

    /// Locks for a reader. One that has just sent first [polls](super::reactor::Reactor::poll_for) for the answer.
    pub fn lock_to_read(&self, cx: &Context<'_>) -> Result<Locked<'_>> {
        let mut locked = self.lock();
        locked.replace_spent(None)?;
        if locked.state.asker.take() == Some(task_of(cx)) && locked.fragment().is_none() {
            locked.connection.host.reactor.poll_for(&mut locked.queues);
            locked.handle_arrivals();
        }
        Ok(locked)
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        let (inner, host) = (Arc::clone(&self.0), &self.connection().host);
        if !host.domain.device().is_inherited() && inner.lock().try_end().is_none() {
            host.runtime.spawn(async move {
                tokio::time::timeout(LINGER, std::future::poll_fn(|cx| inner.lock().poll_end(cx))).await
            });
        }
    }
}

impl Inner {
    fn lock(&self) -> Locked<'_> {
        let Self { connection, state } = self;
        let mut locked = Locked { state: state.lock(), queues: connection.queues(), connection };
        locked.handle_arrivals();
        locked
    }
}

/// An end that has heard all that has arrived.
pub(super) struct Locked<'a> {
    state: MutexGuard<'a, State>,
    queues: MutexGuard<'a, Queues>,
    connection: &'a Connection,
}

impl Locked<'_> {
    fn handle_arrivals(&mut self) {
        while let Some(arrival) = self.queues.take_arrival() {
            if let Err(error) = self.handle_arrival(arrival) {
                self.fail(error);
            }
        }
    }

    fn handle_arrival(&mut self, Arrival { buffer, bytes, immediate }: Arrival) -> Result<()> {
        let header = immediate.ok_or_else(foreign_peer)?;
        let kind = [Kind::First, Kind::Next, Kind::Credits, Kind::End][(header >> KIND_SHIFT & 3) as usize];
        let length = (header & ((1 << KIND_SHIFT) - 1)) as usize;
        self.state.credits += header >> CREDITS_SHIFT;
        if self.state.credits > WINDOW || length > MAX_MESSAGE_BYTES {
            return Err(foreign_peer());
        }
        if let Kind::Credits | Kind::End = kind {
            self.state.has_peer_ended |= kind == Kind::End;
            return self.queues.post_receive(buffer);
        }
        let begins = (kind == Kind::First).then_some(length);
        self.state.inbox.push_back(Fragment { begins, buffer, unread: 0..bytes });
        Ok(())
    }

    /// Ends the connection, and forgets what has come behind the cause.
    pub fn fail(&mut self, error: Error) {
        self.queues.fail(error);
        while self.queues.take_arrival().is_some() {}
    }

    pub fn fragment(&self) -> Option<&Fragment> {
        self.state.inbox.front()
    }

    /// Takes bytes of the first fragment. The last of them earns the peer a credit.
    pub fn consume(&mut self, bytes: usize) -> Result<()> {
        let Some(fragment) = self.state.inbox.front_mut() else { return Ok(()) };
        fragment.unread.start += bytes;
        if fragment.unread.is_empty()
            && let Some(Fragment { buffer, .. }) = self.state.inbox.pop_front()
        {
            self.replace_spent(Some(buffer))?;
            self.state.owed += 1;
        }
        self.return_credits()
    }

    fn replace_spent(&mut self, next: Option<Buffer>) -> Result<()> {
        std::mem::replace(&mut self.state.spent, next)
            .map_or(Ok(()), |buffer| self.queues.post_receive(buffer))
    }

    fn return_credits(&mut self) -> Result<()> {
        if self.state.owed >= WINDOW / 2 && self.queues.has_unticketed_room() && self.queues.check().is_ok() {
            self.post(Kind::Credits, 0, &[])?;
        }
        Ok(())
    }

    /// For a reader that found no fragment. It is ready if the peer will send no more.
    pub fn poll_peer_end(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        if self.state.has_peer_ended {
            return Poll::Ready(Ok(()));
        }
        self.queues.check()?;
        self.return_credits()?;
        self.queues.wait(Direction::Receiving, cx)
    }

    /// Sends as much of `data` as one fragment holds, and returns how much. `length` is for the header.
    pub fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        kind: Kind,
        length: usize,
        data: &[u8],
    ) -> Poll<Result<usize>> {
        self.queues.check()?;
        if self.state.is_ending {
            let message = "this end has shut down, and sends no more; use another connection";
            return Poll::Ready(Err(Error::new(ErrorKind::Disconnected, message).with_errno(libc::EPIPE)));
        }
        // Credits can come back before the ACKs of what they paid for, so they do not vouch for the send queue.
        if self.state.credits == 0 || !self.queues.has_unticketed_room() {
            return self.queues.wait(Direction::Sending, cx);
        }
        let data = &data[..data.len().min(FRAGMENT_BYTES)];
        self.post(kind, length, data)?;
        (self.state.credits, self.state.last_fragment) = (self.state.credits - 1, self.queues.unticketed);
        self.state.asker = Some(task_of(cx));
        Poll::Ready(Ok(data.len()))
    }

    /// Sends the end, and is ready when the peer has it.
    pub fn poll_end(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.try_end().map_or_else(|| self.queues.wait(Direction::Sending, cx), Poll::Ready)
    }

    fn try_end(&mut self) -> Option<Result<()>> {
        self.state.is_ending = true;
        if let Err(error) = self.queues.check() {
            // A peer that has taken everything and left needs no telling.
            let has_left = error.kind() == ErrorKind::Disconnected;
            let needed = if has_left { Some(self.state.last_fragment) } else { self.state.end };
            return Some(needed.filter(|&needed| self.queues.delivered >= needed).map(drop).ok_or(error));
        }
        if self.state.end.is_none() && self.queues.has_unticketed_room() {
            if let Err(error) = self.post(Kind::End, 0, &[]) {
                return Some(Err(error));
            }
            self.state.end = Some(self.queues.unticketed);
        }
        (self.queues.delivered >= self.state.end?).then_some(Ok(()))
    }

    fn post(&mut self, kind: Kind, length: usize, data: &[u8]) -> Result<()> {
        let credits = self.state.owed.min(MAX_CREDITS);
        let header = credits << CREDITS_SHIFT | (kind as u32) << KIND_SHIFT | length as u32;
        self.queues.post_unticketed(&self.connection.host.pool, data, header)?;
        self.state.owed -= credits;
        self.connection.host.reactor.note_post();
        Ok(())
    }
}

/// Tells tasks apart, and with them `block_on`, which has no task id. A wrong guess costs only time.
fn task_of(cx: &Context<'_>) -> usize {
    cx.waker().data().addr()
}

pub(super) fn foreign_peer() -> Error {
    Error::invalid("the peer's messages are not those of a channel or stream; make one at both ends")
}

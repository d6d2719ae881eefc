//! Posting: the checks that need no worker, a copy into the ring, and one doorbell for a batch.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use xroce_datapath::limits::MAX_MESSAGE_BYTES;
use xroce_datapath::memory::Slice;
use xroce_datapath::queue::{Destination, Operation, Producer, Wqe};
use xroce_datapath::sync::MutexGuard;
use xroce_datapath::transport::State;
use xroce_datapath::wire::Service;
use zerocopy::IntoBytes;

use super::{Data, Inner, QueuePair, SendRequest};
use crate::{Error, ErrorKind, FrameBuffer, Result, shared_receive};

const WORD_BYTES: u64 = 8;

impl QueuePair {
    /// Posts one request to the send queue.
    #[inline]
    pub fn post_send(&self, request: SendRequest<'_>) -> Result<()> {
        self.send_batch().push(request)
    }

    /// Starts a batch of requests that share one doorbell. Other posters wait until it ends.
    #[inline]
    pub fn send_batch(&self) -> SendBatch<'_> {
        SendBatch { owner: &self.0, state: self.state(), queue: self.0.sends.lock() }
    }

    /// Posts a receive for the peer's next SEND, or WRITE with immediate data.
    #[inline]
    pub fn post_receive(&self, id: u64, pieces: &[Slice]) -> Result<()> {
        if self.0.options.shared_receives.is_some() {
            return Err(Error::invalid(
                "the queue pair takes its receives from a shared receive queue; post them there",
            ));
        }
        if self.state() == State::Reset {
            return Err(Error::invalid(
                "receives cannot be posted in RESET; move the queue pair to INIT first",
            ));
        }
        shared_receive::post(&self.0.receives, id, pieces)?;
        // Pairs with the fence before a flush: either that sees this receive, or this sees the state.
        fence(Ordering::SeqCst);
        if self.state() == State::Error {
            self.device().engine().ring(self.number(), &self.0.doorbell, || 0);
        }
        Ok(())
    }
}

/// Requests on their way into a send queue. They start when it is dropped.
pub struct SendBatch<'a> {
    owner: &'a Inner,
    state: State,
    queue: MutexGuard<'a, Producer<Wqe>>,
}

impl SendBatch<'_> {
    /// Adds a request. If it is refused, those before it stand.
    #[inline(always)]
    pub fn push(&mut self, request: SendRequest<'_>) -> Result<()> {
        let (options, operation) = (&self.owner.options, &request.operation);
        if matches!(self.state, State::Reset | State::Init | State::ReadyToReceive)
            || !operation.suits(options.service)
        {
            return Err(self.refuse(operation));
        }
        let (pieces, contents): (Option<&[Slice]>, &[u8]) = match &request.data {
            Data::Piece(piece) => (Some(std::slice::from_ref(piece)), piece.as_bytes()),
            Data::Pieces(pieces) => (Some(pieces), pieces.as_bytes()),
            Data::Inline(bytes) => (None, bytes),
            Data::Word(word) => (None, word.as_bytes()),
            Data::Frames(buffer) => return self.push_frames(&request, buffer),
        };
        let bytes = pieces
            .map_or(contents.len() as u64, |pieces| pieces.iter().map(|piece| u64::from(piece.length)).sum());
        let fits = match pieces {
            Some(pieces) => {
                pieces.len() <= options.capacities.send_pieces as usize && bytes <= MAX_MESSAGE_BYTES.into()
            }
            None => {
                !operation.fetches()
                    && (bytes <= options.capacities.inline_bytes.into()
                        || matches!(request.data, Data::Word(_)))
            }
        };
        if !fits
            || bytes != WORD_BYTES
                && matches!(operation, Operation::CompareSwap { .. } | Operation::FetchAdd { .. })
        {
            return Err(self.refuse_data(operation.fetches(), pieces.map(<[Slice]>::len), bytes));
        }
        let is_datagram = options.service == Service::UnreliableDatagram;
        let to = if is_datagram { Some(self.destination(&request)?) } else { None };
        // Field by field, since a whole entry would be built on the stack and copied twice.
        let (entry, spare) = self.queue.stage_in_place().ok_or_else(queue_full)?;
        let Wqe { id, operation, destination, frames, bytes: size, sges: count, signaled, solicited, fenced } =
            entry;
        (*destination, *frames) = (to, None);
        (*id, *operation, *size) = (request.id, request.operation, bytes as u32);
        *count = pieces.map(|pieces| pieces.len() as u8);
        (*signaled, *solicited, *fenced) =
            (request.signaled || options.signal_all, request.solicited, request.fenced);
        match request.data {
            Data::Piece(piece) => spare[..size_of::<Slice>()].copy_from_slice(piece.as_bytes()),
            _ => spare[..contents.len()].copy_from_slice(contents),
        }
        Ok(())
    }

    #[inline]
    fn push_frames(&mut self, request: &SendRequest<'_>, buffer: &FrameBuffer) -> Result<()> {
        let options = &self.owner.options;
        if options.service == Service::UnreliableDatagram {
            return Err(Error::invalid(
                "a datagram cannot be sent from a frame buffer; use registered memory",
            ));
        }
        let entry = Wqe {
            id: request.id,
            operation: request.operation,
            destination: None,
            frames: Some(buffer.post(&request.operation)?),
            bytes: buffer.len() as u32,
            sges: Some(0),
            signaled: request.signaled || options.signal_all,
            solicited: request.solicited,
            fenced: request.fenced,
        };
        self.queue.stage(entry).map(drop).ok_or_else(queue_full)
    }

    /// Forgets every request that was added.
    pub fn abort(mut self) {
        self.queue.discard();
    }

    fn destination(&self, request: &SendRequest<'_>) -> Result<Destination> {
        match request.destination {
            Some((address, queue_pair, queue_key)) if address.domain == self.owner.domain => {
                Ok(Destination { path: Arc::clone(&address.path), queue_pair, queue_key })
            }
            Some(_) => Err(Error::invalid(
                "the address handle belongs to another protection domain; create it in the queue pair's own",
            )),
            None => Err(Error::invalid("a datagram needs a destination; give it an address handle")),
        }
    }

    #[cold]
    fn refuse(&self, operation: &Operation) -> Error {
        let service = self.owner.options.service;
        Error::invalid(match operation.suits(service) {
            true => format!("requests cannot be posted in {}; move the queue pair to RTS first", self.state),
            false => {
                format!("a {service} queue pair has no {:?} operation of this form; use RC", operation.kind())
            }
        })
    }

    #[cold]
    fn refuse_data(&self, fetches: bool, pieces: Option<usize>, bytes: u64) -> Error {
        let sizes = self.owner.options.capacities;
        Error::invalid(match pieces {
            None if fetches => {
                "a READ or atomic cannot be inline; give it registered memory for the result".to_owned()
            }
            None => format!(
                "{bytes} inline bytes are more than the queue pair's {}; create it with more, or use registered memory",
                sizes.inline_bytes
            ),
            Some(pieces) if pieces > sizes.send_pieces as usize => {
                format!(
                    "a request of {pieces} pieces is more than the queue pair's {}; create it with more",
                    sizes.send_pieces
                )
            }
            Some(_) if bytes > MAX_MESSAGE_BYTES.into() => {
                format!("a message of {bytes} bytes is longer than 2 GiB; split it")
            }
            Some(_) => format!("an atomic needs exactly 8 bytes for its result, not {bytes}"),
        })
    }
}

fn queue_full() -> Error {
    Error::new(ErrorKind::QueueFull, "the send queue is full; wait for a completion, or make it deeper")
}

impl Drop for SendBatch<'_> {
    #[inline]
    fn drop(&mut self) {
        let posted = self.queue.publish();
        if posted != 0 {
            // Only a reliable request's ACK promises another step.
            let reliable = self.owner.options.service == Service::ReliableConnected;
            let ahead = || if reliable { self.queue.outstanding().saturating_sub(posted) } else { 0 };
            self.owner.domain.device().engine().ring(self.owner.number, &self.owner.doorbell, ahead);
        }
    }
}

impl std::fmt::Debug for SendBatch<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("SendBatch").field(&self.owner.number).finish()
    }
}

//! Posting: the checks that need no worker, a WQE compiled in its slot, and one doorbell for a batch.

use std::sync::Arc;

use xroce_datapath::limits::MAX_MESSAGE_BYTES;
use xroce_datapath::memory::Slice;
use xroce_datapath::queue::{Attachment, Flags, Operation, Payload, Request, Wqe};
use xroce_datapath::sync::MutexGuard;
use xroce_datapath::transport::State;
use xroce_datapath::wire::{Kind, Service};
use zerocopy::IntoBytes;

use super::{Data, Inner, QueuePair, SendQueue, SendRequest};
use crate::error::Explain;
use crate::{CompletionKind, Error, ErrorKind, Result, shared_receive};

const WORD_BYTES: u64 = 8;

impl QueuePair {
    /// Starts a request, and returns at once. Leave its memory alone until it, or a later one, has completed.
    ///
    /// Fails with [`ErrorKind::QueueFull`] while the send queue is full. Only polling the completion of a
    /// [signalled](SendRequest::signaled) request makes room.
    #[doc(alias = "ibv_post_send")]
    #[inline]
    pub fn post_send(&self, request: SendRequest<'_>) -> Result<()> {
        self.send_batch().push(request)
    }

    /// Starts a batch of requests that share one doorbell. Other posters wait until it ends, and so does a
    /// [transition](Self::modify) to RESET or RTR.
    #[inline]
    #[doc(alias = "ibv_wr_start")]
    pub fn send_batch(&self) -> SendBatch<'_> {
        SendBatch { owner: &self.0, queue: self.0.sends.lock() }
    }

    /// Posts a receive for the peer's next SEND, or WRITE with immediate data. A SEND fills `pieces` in order, and the
    /// completion carries `id`.
    #[inline(always)]
    #[doc(alias("ibv_post_recv", "ibv_recv_wr"))]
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
        shared_receive::post(&self.0.receives, id, pieces).map_err(|error| match self.0.options.service {
            Service::XrcInitiator => {
                Error::invalid("an XRC_SEND queue pair receives nothing; post to an XRC SRQ")
            }
            _ => error,
        })?;
        self.device().engine().note_use(self.number());
        // A flush takes the queue's lock too, so either it sees this receive, or this sees the state.
        if self.state() == State::Error {
            self.device().engine().ring(self.number(), &self.0.doorbell, || 0);
        }
        Ok(())
    }
}

/// Requests on their way into a send queue. They start when it is dropped.
pub struct SendBatch<'a> {
    owner: &'a Inner,
    queue: MutexGuard<'a, SendQueue>,
}

impl SendBatch<'_> {
    /// Adds a request. If it is refused, those before it stand.
    #[inline(always)]
    pub fn push(&mut self, request: SendRequest<'_>) -> Result<()> {
        if self.push_usual(&request) { Ok(()) } else { self.push_any(request) }
    }

    /// Adds a SEND, WRITE or READ of one piece on a reliable connection, and returns whether it did.
    /// Inlined, it writes the WQE straight from the caller's values.
    #[doc(hidden)]
    #[inline(always)]
    pub fn push_usual(&mut self, request: &SendRequest<'_>) -> bool {
        let (SendRequest { id, ref operation, flags, data, .. }, options) = (*request, &self.owner.options);
        let (kind, sizes) = (operation.kind, &options.capacities);
        if !self.owner.state.is_ready_to_send()
            || options.service != Service::ReliableConnected
            || !matches!(kind, CompletionKind::Send | CompletionKind::Write | CompletionKind::Read)
        {
            return false;
        }
        let (flags, mtu) = (if options.signal_all { flags | Flags::SIGNALED } else { flags }, self.queue.mtu);
        match data {
            Data::Piece(sge) | Data::Pieces(&[sge])
                if sizes.send_pieces != 0 && sge.length <= MAX_MESSAGE_BYTES =>
            {
                let Some((wqe, spare)) = self.stage() else { return false };
                wqe.compile(
                    spare,
                    Request { id, operation, flags, payload: Payload::Sges(&[sge]), bytes: sge.length },
                    mtu,
                );
            }
            Data::Inline(data)
                if kind != CompletionKind::Read && data.len() <= sizes.inline_bytes as usize =>
            {
                let Some((wqe, spare)) = self.stage() else { return false };
                let (payload, bytes) = (Payload::Inline(data), data.len() as u32);
                wqe.compile(spare, Request { id, operation, flags, payload, bytes }, mtu);
            }
            _ => return false,
        }
        true
    }

    #[inline]
    fn stage(&mut self) -> Option<(&mut Wqe, &mut [u8])> {
        let ring = &mut self.queue.ring;
        let has_room = ring.next_index().wrapping_sub(self.owner.polled.get()) < ring.capacity();
        if has_room { ring.stage_in_place() } else { None }
    }

    #[inline(never)]
    fn push_any(&mut self, request: SendRequest<'_>) -> Result<()> {
        let (options, operation) = (&self.owner.options, &request.operation);
        let state = self.owner.state.get();
        if matches!(state, State::Reset | State::Init | State::ReadyToReceive)
            || !operation.suits(options.service)
        {
            return Err(self.refuse(operation, state));
        }
        let (kind, sizes) = (operation.opcode.kind, &options.capacities);
        let (payload, bytes, fits) = match &request.data {
            Data::Piece(sge) => {
                (Payload::Sges(std::slice::from_ref(sge)), sge.length.into(), sizes.send_pieces != 0)
            }
            Data::Pieces(sges) => {
                let bytes = sges.iter().map(|sge| u64::from(sge.length)).sum();
                (Payload::Sges(sges), bytes, sges.len() <= sizes.send_pieces as usize)
            }
            Data::Inline(data) => (
                Payload::Inline(data),
                data.len() as u64,
                !kind.fetches() && data.len() <= sizes.inline_bytes as usize,
            ),
            Data::Word(word) => (Payload::Inline(word.as_bytes()), WORD_BYTES, !kind.fetches()),
            Data::Frames(buffer) => (Payload::Sges(&[]), buffer.len() as u64, true),
        };
        let is_attached =
            options.service == Service::UnreliableDatagram || matches!(request.data, Data::Frames(_));
        let attachment = if is_attached { self.attachment(&request)? } else { None };
        let is_atomic = matches!(kind, Kind::CompareSwap | Kind::FetchAdd);
        if !fits || bytes > MAX_MESSAGE_BYTES.into() || is_atomic && bytes < WORD_BYTES {
            return Err(self.refuse_data(kind.fetches(), payload, bytes));
        }
        let bytes = if is_atomic { WORD_BYTES } else { bytes };
        let flags = if options.signal_all { request.flags | Flags::SIGNALED } else { request.flags };
        let mtu = self.queue.mtu;
        let (wqe, spare) = self.stage().ok_or_else(queue_full)?;
        wqe.compile(spare, Request { id: request.id, operation, flags, payload, bytes: bytes as u32 }, mtu);
        wqe.srq = request.srq;
        attachment.into_iter().for_each(|attachment| wqe.attach(attachment));
        Ok(())
    }

    /// Forgets every request that was added.
    #[doc(alias = "ibv_wr_abort")]
    pub fn abort(mut self) {
        self.queue.ring.discard();
    }

    /// A datagram whose address handle is of another domain gets none, and fails in its turn.
    #[inline]
    fn attachment(&self, request: &SendRequest<'_>) -> Result<Option<Attachment>> {
        if let Data::Frames(buffer) = request.data {
            if matches!(self.owner.options.service, Service::UnreliableDatagram | Service::XrcInitiator) {
                return Err(Error::invalid(
                    "an XRC request or a datagram cannot be sent from a frame buffer; use registered memory",
                ));
            }
            return buffer.post(&request.operation).map(Attachment::Frames).map(Some);
        }
        match request.destination {
            Some((address, queue_pair, queue_key)) if address.domain == self.owner.domain => {
                let message = if let Data::Inline(message) = request.data { message } else { &[] };
                let share = self.owner.domain.device().adapter.link.share();
                let own =
                    share.map_or(Ok(None), |it| it.prepare_datagram(&address.path, queue_pair, message));
                let path = own.map_err(Explain::explain)?.map_or_else(|| Arc::clone(&address.path), Arc::new);
                Ok(Some(Attachment::Destination { path, queue_pair, queue_key }))
            }
            Some(_) => Ok(None),
            None => Err(Error::invalid("a datagram needs a destination; give it an address handle")),
        }
    }

    #[cold]
    fn refuse(&self, operation: &Operation, state: State) -> Error {
        let service = self.owner.options.service;
        Error::invalid(match operation.suits(service) {
            true => format!("requests cannot be posted in {state}; move the queue pair to RTS first"),
            false if service == Service::XrcTarget => {
                format!("an {service} queue pair only responds; post to an XRC_SEND one")
            }
            false => {
                format!("a {service} queue pair has no {:?} operation of this form; use RC", operation.kind)
            }
        })
    }

    #[cold]
    fn refuse_data(&self, fetches: bool, payload: Payload<'_>, bytes: u64) -> Error {
        let pieces = if let Payload::Sges(sges) = payload { Some(sges.len()) } else { None };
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
            Some(_) => format!("an atomic needs 8 bytes for its result, not {bytes}"),
        })
    }
}

fn queue_full() -> Error {
    Error::new(
        ErrorKind::QueueFull,
        "the send queue is full; poll the completion of a signalled request, or make it deeper",
    )
}

impl Drop for SendBatch<'_> {
    #[inline]
    fn drop(&mut self) {
        let posted = self.queue.ring.publish();
        if posted != 0 {
            // Only a reliable request's ACK promises another step.
            let reliable = self.owner.options.service.is_reliable();
            let ahead = || if reliable { self.queue.ring.outstanding().saturating_sub(posted) } else { 0 };
            let (engine, Inner { number, doorbell, .. }) = (self.owner.domain.device().engine(), self.owner);
            match self.queue.is_on_lane {
                true => engine.ring_for_lane(*number, doorbell, self.queue.ring.next_index(), ahead),
                false => engine.ring(*number, doorbell, ahead),
            }
        }
    }
}

impl std::fmt::Debug for SendBatch<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("SendBatch").field(&self.owner.number).finish()
    }
}

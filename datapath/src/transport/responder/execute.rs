//! SENDs, WRITEs and datagrams: every check in order, then the one copy into place.

use std::sync::Arc;

use super::rejection::Rejected;
use crate::counters::DropReason;
use crate::limits::MAX_MESSAGE_BYTES;
use crate::memory::{Access, AccessError, Accessor, Domain, Grant, Keys, OpenRegion, Source};
use crate::port::Frame;
use crate::queue::{
    Cause, Completion, CompletionKind, CompletionWriter, Fault, Overrun, Receive, ReceiveQueue, Status,
    XrcSrq, XrcSrqs,
};
use crate::transport::endpoint::Endpoint;
use crate::transport::span;
use crate::wire::{Framing, GRH_BYTES, Header, Kind, Nak, Network, Opcode, Qpn, Remote, Trailer};

/// The message whose first packet has come and whose last has not.
#[derive(Clone, Copy)]
struct OpenMessage {
    kind: Kind,
    placed_bytes: u32,
    /// For a WRITE, its target and size.
    remote: Remote,
    total_bytes: u32,
}

pub(super) struct Executor {
    /// That of the keys that requests name. On XRC, this and the two queues are those of `xrc_srq`.
    domain: Domain,
    /// The one that the latest request named.
    xrc_srq: Option<Arc<XrcSrq>>,
    receives: Arc<ReceiveQueue>,
    completions: CompletionWriter,
    receive: Receive,
    /// Whether `receive` is a request that has yet to complete. On UC it outlives a lost message.
    holds_receive: bool,
    message: Option<OpenMessage>,
}

/// Checks the queue pair's own rights, and then the key's.
#[inline]
pub(super) fn authorize<'a>(
    endpoint: &Endpoint,
    (keys, domain): (&'a Keys, Domain),
    at: Remote,
    bytes: u32,
    right: Access,
) -> Result<Option<Grant<'a>>, Rejected> {
    if !endpoint.settings.access.contains(right) {
        return Err(Rejected::fatal(Nak::InvalidRequest, Cause::NotEnabled(right), None));
    }
    // With no bytes there is nothing to protect, and the key is not looked at (IBA 9.3.3.1).
    (bytes != 0)
        .then(|| keys.remote(Accessor { domain, ..endpoint.identity }, at, bytes.into(), right))
        .transpose()
        .map_err(denied)
}

#[cold]
pub(super) fn denied(error: AccessError) -> Rejected {
    match error {
        AccessError::NotPulled => Rejected::Dropped(DropReason::NotPulled),
        _ => Rejected::fatal(Nak::RemoteAccess, Cause::Denied(error), None),
    }
}

impl Executor {
    /// An XRC target starts with an empty shared queue, which has as many SGEs as any that it will serve.
    pub fn new(domain: Domain, receives: Arc<ReceiveQueue>, completions: CompletionWriter) -> Self {
        let receive = receives.empty_receive();
        Self { domain, xrc_srq: None, receive, receives, completions, holds_receive: false, message: None }
    }

    #[inline]
    pub fn domain(&self) -> Domain {
        self.domain
    }

    /// Turns to the shared receive queue that a packet of an XRC request names.
    #[inline(never)]
    pub fn select_srq(&mut self, endpoint: &Endpoint, srqs: &XrcSrqs, number: u32) -> Result<(), Rejected> {
        self.drop_destroyed_receive();
        let named = srqs.find(number, endpoint.identity.domain);
        let named = named.map_err(|cause| Rejected::fatal(Nak::InvalidRequest, cause, None))?;
        if self.xrc_srq.as_ref().is_some_and(|current| Arc::ptr_eq(current, named)) {
            return Ok(());
        }
        if self.message.is_some() {
            return Err(Rejected::invalid("its packets name different shared receive queues"));
        }
        (self.domain, self.receives) = (named.receives.domain, Arc::clone(&named.receives));
        (self.completions, self.xrc_srq) = (named.completions.writer(), Some(Arc::clone(named)));
        Ok(())
    }

    pub fn drop_destroyed_receive(&mut self) {
        self.holds_receive &= !self.xrc_srq.as_ref().is_some_and(|srq| srq.is_destroyed());
    }

    #[inline]
    pub fn is_slept_on(&self) -> bool {
        self.completions.is_slept_on()
    }

    pub fn shares_receives(&self) -> bool {
        self.receives.is_shared()
    }

    pub fn reset(&mut self) {
        (self.holds_receive, self.message) = (false, None);
        while !self.shares_receives() && self.receives.take(&mut self.receive) {}
    }

    pub fn flush(&mut self, endpoint: &Endpoint, fault: &Option<Arc<Fault>>) {
        self.receives.order_with_posts();
        self.drop_destroyed_receive();
        while self.holds_receive || !self.shares_receives() && self.claim_receive().is_ok() {
            self.fail_receive(endpoint, Status::Flushed, fault.clone());
        }
    }

    pub fn holds_receive(&self) -> bool {
        self.holds_receive
    }

    /// Takes a receive, if there is one, for a packet that was refused before it came to that.
    #[cold]
    pub fn claim_receive_for(&mut self, opcode: Opcode) {
        if opcode.kind == Kind::Send || opcode.trailer == Trailer::Immediate {
            let _ = self.claim_receive();
        }
    }

    /// An unreliable message that is too long costs neither the queue pair nor the receive. A shared receive cannot
    /// wait for the next message, which may be another queue pair's, so that fails (IBA 9.9.3.1.4 and 5).
    #[cold]
    pub fn drop_long_message(&mut self, endpoint: &Endpoint, cause: Cause) -> Rejected {
        let fault = endpoint.report(cause);
        if self.shares_receives() {
            self.fail_receive(endpoint, Status::LocalLength, Some(fault));
        }
        Rejected::Dropped(DropReason::Invalid)
    }

    pub fn abandon_message(&mut self) {
        self.message = None;
    }

    pub fn fail_receive(&mut self, endpoint: &Endpoint, status: Status, fault: Option<Arc<Fault>>) {
        (self.holds_receive, self.message) = (false, None);
        let completion = Completion::failure(
            self.receive.id,
            CompletionKind::Receive,
            endpoint.identity.queue_pair,
            status,
            fault,
        );
        // An overrun raises its own event, and this receive has failed either way.
        let _ = self.completions.push(false, || completion);
    }

    /// A message starts only between messages, and goes on only as what it began as (IBA 9.7.4.1.3).
    #[inline]
    pub fn is_in_order(&self, opcode: Opcode) -> bool {
        self.message.map_or(opcode.position.starts(), |message| {
            !opcode.position.starts() && opcode.kind == message.kind
        })
    }

    #[inline]
    pub fn check_order(&self, opcode: Opcode) -> Result<(), Rejected> {
        if self.is_in_order(opcode) {
            Ok(())
        } else {
            Err(Rejected::invalid("its opcode does not follow from the packet before"))
        }
    }

    /// Where a message of this kind that is under way goes on: its region, its first byte's address, the bytes
    /// that it has, and how many more its middle packets may bring.
    #[inline]
    pub fn open_message<'a>(
        &self,
        endpoint: &Endpoint,
        keys: &'a Keys,
        kind: Kind,
    ) -> Option<(OpenRegion<'a>, u64, u32, u32)> {
        let OpenMessage { placed_bytes, remote, total_bytes, .. } =
            self.message.filter(|it| it.kind == kind)?;
        let (region, address, end) = if kind == Kind::Write {
            let is_allowed = endpoint.settings.access.contains(Access::REMOTE_WRITE);
            let region = keys.open(endpoint.identity.domain, remote.key, Access::REMOTE_WRITE);
            (region.filter(|_| is_allowed)?, remote.address, total_bytes - 1)
        } else {
            let sge = self.receive.sges.first()?;
            let region = keys.open(self.receives.domain, sge.key, Access::LOCAL_WRITE)?;
            (region, sge.address, sge.length.min(MAX_MESSAGE_BYTES))
        };
        Some((region, address, placed_bytes, end.saturating_sub(placed_bytes)))
    }

    /// Puts a whole message into the first SGE of the next receive, if that is possible.
    #[inline]
    pub fn receive_whole(&mut self, keys: &Keys, payload: Frame<'_>) -> Option<()> {
        self.claim_receive().ok()?;
        let sge = self.receive.sges.first().filter(|sge| payload.len() <= sge.length as usize)?;
        let region = keys.open(self.receives.domain, sge.key, Access::LOCAL_WRITE)?;
        region.write(sge.address, payload, 0)
    }

    /// Completes that receive.
    #[inline]
    pub fn complete_whole(
        &mut self,
        endpoint: &Endpoint,
        trailer: (Trailer, u32),
        bytes: u32,
        solicited: bool,
    ) -> Result<(), Overrun> {
        let completion = self.finish_receive(endpoint, trailer, CompletionKind::Receive, bytes);
        self.completions.push(solicited, completion)
    }

    /// That message has got `bytes` more.
    #[inline]
    pub fn note_placed(&mut self, bytes: u32) {
        self.message.iter_mut().for_each(|message| message.placed_bytes += bytes);
    }

    /// Takes a packet or a span of a SEND or WRITE that is in order. After an error that is not fatal, the same
    /// can come again. `delivered` runs once a message is whole, before it completes.
    #[inline]
    pub fn place(
        &mut self,
        endpoint: &Endpoint,
        keys: &Keys,
        header: &Header,
        payload: impl Source,
        delivered: impl FnOnce(),
    ) -> Result<(), Rejected> {
        let (opcode, mtu) = (header.opcode, endpoint.settings.mtu);
        let ends = opcode.position.ends();
        let (bytes, full_bytes) = (payload.bytes(), (span::packets_of(&payload, mtu) * mtu.bytes()) as usize);
        if bytes > full_bytes || !ends && bytes != full_bytes {
            return Err(Rejected::fatal(Nak::InvalidRequest, Cause::UnequalMtu { bytes, mtu }, None));
        }
        let mut message = self.message.unwrap_or(OpenMessage {
            kind: opcode.kind,
            placed_bytes: 0,
            remote: header.remote,
            total_bytes: header.message_bytes,
        });
        let offset = message.placed_bytes;
        message.placed_bytes += bytes as u32;
        if message.placed_bytes.max(message.total_bytes) > MAX_MESSAGE_BYTES {
            return Err(Rejected::invalid("its message is longer than 2 GiB"));
        }

        let kind = if opcode.kind == Kind::Write {
            self.write(endpoint, keys, opcode, &message, offset, payload)?;
            CompletionKind::ReceiveWrite
        } else {
            self.send(endpoint, keys, header, offset, payload)?;
            CompletionKind::Receive
        };
        self.message = (!ends).then_some(message);
        if ends {
            delivered();
        }
        if ends && (opcode.kind == Kind::Send || opcode.trailer == Trailer::Immediate) {
            let completion =
                self.finish_receive(endpoint, (opcode.trailer, header.trailer), kind, message.placed_bytes);
            self.completions.push(header.solicited, completion)?;
        }
        Ok(())
    }

    #[inline]
    fn write(
        &mut self,
        endpoint: &Endpoint,
        keys: &Keys,
        opcode: Opcode,
        message: &OpenMessage,
        offset: u32,
        payload: impl Source,
    ) -> Result<(), Rejected> {
        let ends = opcode.position.ends();
        if message.placed_bytes > message.total_bytes || ends != (message.placed_bytes == message.total_bytes)
        {
            return Err(Rejected::invalid(
                "its packets do not add up to the length that the WRITE announced",
            ));
        }
        if offset == 0 && !ends {
            // A WRITE that would be refused at its end must not begin.
            authorize(
                endpoint,
                (keys, self.domain),
                message.remote,
                message.total_bytes,
                Access::REMOTE_WRITE,
            )?;
        }
        let at = message.remote.offset(offset.into());
        let target =
            authorize(endpoint, (keys, self.domain), at, payload.bytes() as u32, Access::REMOTE_WRITE)?;
        if opcode.trailer == Trailer::Immediate {
            self.claim_receive()?;
        }
        target.map_or(Ok(()), |target| payload.fill(keys, target, offset).map_err(denied))
    }

    #[inline]
    fn send(
        &mut self,
        endpoint: &Endpoint,
        keys: &Keys,
        header: &Header,
        offset: u32,
        payload: impl Source,
    ) -> Result<(), Rejected> {
        self.claim_receive()?;
        self.check_room(u64::from(offset) + payload.bytes() as u64)
            .map_err(|cause| Rejected::fatal(Nak::InvalidRequest, cause, Some(Status::LocalLength)))?;
        if header.opcode.trailer == Trailer::Invalidate {
            keys.invalidate(Accessor { domain: self.domain, ..endpoint.identity }, header.trailer)
                .map_err(denied)?;
        }
        keys.scatter(self.receives.domain, &self.receive.sges, offset, payload).map_err(bad_receive)
    }

    /// A datagram goes behind 40 bytes that tell where it came from (IBA 11.4.1.2).
    pub fn datagram(
        &mut self,
        endpoint: &Endpoint,
        keys: &Keys,
        network: &Network<'_>,
        header: &Header,
        payload: Frame<'_>,
    ) -> Result<(), Rejected> {
        if header.opcode.kind != Kind::Send {
            return Err(Rejected::Dropped(DropReason::Invalid));
        }
        if header.queue_key != endpoint.settings.queue_key {
            return Err(Rejected::Dropped(DropReason::WrongQueueKey));
        }
        if (header.destination, header.source) == (Qpn::MULTICAST, endpoint.identity.queue_pair)
            && endpoint.blocked_source == Some(network.source())
        {
            return Ok(());
        }
        self.claim_receive()?;
        let bytes = GRH_BYTES + payload.len();
        self.check_room(bytes as u64).map_err(|cause| self.drop_long_message(endpoint, cause))?;
        let (domain, sges) = (self.receives.domain, &self.receive.sges);
        keys.scatter(domain, sges, 0, Frame::from(&network.grh()[..])).map_err(bad_receive)?;
        keys.scatter(domain, sges, GRH_BYTES as u32, payload).map_err(bad_receive)?;
        let priority = network.vlan().map_or(0, |vlan| vlan.priority);
        let (trailer, over_ipv4) =
            ((header.opcode.trailer, header.trailer), network.framing == Framing::Ipv4);
        let completion = self.finish_receive(endpoint, trailer, CompletionKind::Receive, bytes as u32);
        Ok(self
            .completions
            .push(header.solicited, || completion().of_datagram(header.source, priority, over_ipv4))?)
    }

    #[inline]
    fn claim_receive(&mut self) -> Result<(), Rejected> {
        self.holds_receive = self.holds_receive || self.receives.take(&mut self.receive);
        if self.holds_receive { Ok(()) } else { Err(Rejected::Dropped(DropReason::NoReceive)) }
    }

    #[inline]
    fn check_room(&self, bytes: u64) -> Result<(), Cause> {
        let capacity = self.receive.capacity_bytes;
        if bytes <= capacity { Ok(()) } else { Err(Cause::ReceiveTooSmall { bytes, capacity }) }
    }

    #[inline]
    fn finish_receive(
        &mut self,
        endpoint: &Endpoint,
        trailer: (Trailer, u32),
        kind: CompletionKind,
        bytes: u32,
    ) -> impl FnOnce() -> Completion + use<> {
        self.holds_receive = false;
        let (id, number) = (self.receive.id, endpoint.identity.queue_pair);
        move || Completion::success(id, kind, number, bytes).with_trailer(trailer)
    }
}

#[cold]
fn bad_receive(error: AccessError) -> Rejected {
    match error {
        AccessError::NotPulled => Rejected::Dropped(DropReason::NotPulled),
        _ => Rejected::fatal(Nak::RemoteOperation, Cause::Local(error), Some(Status::LocalProtection)),
    }
}

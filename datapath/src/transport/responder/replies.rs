//! READs, atomics and FLUSH: the requests that get a response of their own, and get it again if they ask again.
//!
//! An atomic runs once, on arrival, and its result is remembered. A READ runs as its packets leave,
//! and a repeated one simply reads again (IBA 9.7.5.1.4).

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{Ordering, fence};

use super::execute::{authorize, denied};
use super::rejection::Rejected;
use crate::counters::DropReason;
use crate::limits::{MAX_MESSAGE_BYTES, MAX_READS};
use crate::link::{Link, Welcome};
use crate::memory::{Access, AccessError, Accessor, Domain, Grant, Keys};
use crate::port::{Frame, Handover};
use crate::queue::Cause;
use crate::time::{Instant, Nanos};
use crate::transport::endpoint::Endpoint;
use crate::transport::middles::Middles;
use crate::transport::span::{Offers, SpanPlan};
use crate::transport::window::MAX_FLIGHT_PACKETS;
use crate::transport::{Backlog, Context, Turn};
use crate::wire::{Aeth, Feth, Header, Kind, Nak, Opcode, Position, Psn, Remote, Syndrome, Trailer};

const WORD_BYTES: u32 = 8;

/// A READ repeated from this far behind what was sent has overrun its requester, which keeps no
/// window of ours.
const OVERRUN_PACKETS: u64 = MAX_FLIGHT_PACKETS as u64;
/// Paced packets may catch up on this much lost time, since timers are coarser than the gaps.
const PACING_SLACK: Nanos = Nanos::millis(2);

/// A requester may ask again for a gap in the reply that is leaving, beside all that it has outstanding.
const MAX_QUEUED: usize = MAX_READS as usize + 1;

#[derive(Clone, Copy)]
enum Content {
    /// What remains of a READ. An ATOMIC WRITE or a FLUSH is answered like a READ of nothing.
    Memory { at: Remote, bytes: u32 },
    /// What an atomic found.
    Word(u64),
    /// That the memory of a READ has gone since it was offered. It ends nothing here, since the requester may
    /// have asked again only out of impatience.
    Recalled,
}

#[derive(Clone, Copy)]
struct Reply {
    content: Content,
    /// The protection domain that its key must be of.
    domain: Domain,
    /// The number of its next packet.
    sequence: u64,
    msn: u32,
    started: bool,
    replayed: bool,
}

/// Its two lists get their room with the first READ or atomic, which most queue pairs never see.
#[derive(Default)]
pub(super) struct Replies {
    queue: VecDeque<Reply>,
    /// The latest atomics' numbers and results.
    results: VecDeque<(u64, u64)>,
    /// The end of the reply packets sent so far.
    sent_until: u64,
    /// The first packet of the latest reply, and when it left.
    began: (u64, Instant),
    /// The pause after each packet: none, until a requester is overrun.
    gap: Nanos,
    next_at: Instant,
    paused: bool,
    offers: Offers,
}

impl Replies {
    #[inline]
    pub fn make_room(&mut self) {
        if self.queue.capacity() == 0 {
            self.queue.reserve_exact(MAX_QUEUED);
            self.results.reserve_exact(MAX_READS.into());
        }
    }

    pub fn reset(&mut self) {
        self.queue.clear();
        self.results.clear();
        (self.sent_until, self.gap, self.paused) = (0, Nanos(0), false);
        self.offers = Offers::default();
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    #[inline]
    pub fn next_deadline(&self) -> Instant {
        if self.paused { self.next_at } else { Instant::NEVER }
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        self.paused &= now < self.next_at;
    }

    /// Takes a new request with the number `sequence`, and returns how many PSNs it spans.
    pub fn execute(
        &mut self,
        endpoint: &Endpoint,
        keys @ (_, domain): (&Keys, Domain),
        header: &Header,
        payload: Frame<'_>,
        sequence: u64,
        msn: u32,
    ) -> Result<u32, Rejected> {
        self.make_room();
        let kind = header.opcode.kind;
        let well_formed = match kind {
            Kind::Read => payload.is_empty() && header.message_bytes <= MAX_MESSAGE_BYTES,
            Kind::CompareSwap | Kind::FetchAdd | Kind::Flush => payload.is_empty(),
            Kind::AtomicWrite => payload.len() == WORD_BYTES as usize && header.message_bytes == WORD_BYTES,
            _ => return Err(Rejected::invalid("its opcode is not supported")),
        };
        if !well_formed {
            return Err(Rejected::invalid("its length is wrong for a READ or an atomic"));
        }
        if endpoint.settings.max_peer_reads == 0 {
            return Err(Rejected::invalid(
                "it is a READ or an atomic, and the queue pair has no resources for those; raise max_dest_rd_atomic, or responder_resources when connecting",
            ));
        }
        // Stale replays may fill the queue through no fault of the requester, which will ask again.
        if self.queue.len() >= usize::from(MAX_READS) {
            return Err(Rejected::Dropped(DropReason::TooManyReads));
        }
        let (content, span) = if kind == Kind::Read {
            authorize(endpoint, keys, header.remote, header.message_bytes, Access::REMOTE_READ)?;
            (
                Content::Memory { at: header.remote, bytes: header.message_bytes },
                endpoint.settings.mtu.packets(header.message_bytes),
            )
        } else if kind == Kind::Flush {
            (run_flush(endpoint, keys, header)?, 1)
        } else {
            (self.run_atomic(endpoint, keys, header, payload, sequence)?, 1)
        };
        // So short a reply overruns nobody, and would take long to wear down a gap that a stall had caused.
        if u64::from(span) <= OVERRUN_PACKETS {
            self.gap = Nanos(0);
        }
        self.queue.push_back(Reply { content, domain, sequence, msn, started: false, replayed: false });
        Ok(span)
    }

    fn run_atomic(
        &mut self,
        endpoint: &Endpoint,
        keys: (&Keys, Domain),
        header: &Header,
        payload: Frame<'_>,
        sequence: u64,
    ) -> Result<Content, Rejected> {
        let kind = header.opcode.kind;
        let address = header.remote.address;
        let misaligned =
            || Rejected::fatal(Nak::InvalidRequest, Cause::Denied(AccessError::Misaligned { address }), None);
        if !address.is_multiple_of(WORD_BYTES.into()) {
            return Err(misaligned());
        }
        let right = if kind == Kind::AtomicWrite { Access::REMOTE_WRITE } else { Access::REMOTE_ATOMIC };
        let target = authorize(endpoint, keys, header.remote, WORD_BYTES, right)?;
        let word = target.filter(Grant::is_word).ok_or_else(misaligned)?;
        let original = match kind {
            Kind::FetchAdd => word.fetch_add(header.operand).map_err(denied)?,
            Kind::CompareSwap => word.compare_swap(header.compare, header.operand).map_err(denied)?,
            _ => {
                word.write(payload, 0).map_err(denied)?;
                return Ok(Content::Memory { at: header.remote, bytes: 0 });
            }
        };
        if self.results.len() == usize::from(MAX_READS) {
            self.results.pop_front();
        }
        self.results.push_back((sequence, original));
        Ok(Content::Word(original))
    }

    /// Answers a duplicate again. `past` runs from its number to the next new request's.
    pub fn replay(
        &mut self,
        endpoint: &Endpoint,
        cx: &Context,
        header: &Header,
        past: Range<u64>,
        msn: u32,
    ) -> Result<(), Rejected> {
        const STALE: Rejected = Rejected::Dropped(DropReason::Stale);
        let (sequence, at, bytes) = (past.start, header.remote, header.message_bytes);
        self.offers.note_missing(cx.now, sequence);
        // With its SRQ gone, it is left with the XRC domain, which has no keys.
        let srq =
            header.opcode.has_xrceth().then(|| cx.xrc_srqs.find(header.srq, endpoint.identity.domain).ok());
        let domain = srq.flatten().map_or(endpoint.identity.domain, |srq| srq.receives.domain);
        let content = match header.opcode.kind {
            // A READ is not remembered, so an old PSN is no proof that it was ever allowed.
            _ if endpoint.settings.max_peer_reads == 0 => return Err(STALE),
            // A copy that the network delayed may name a key that has since gone. That is no fault.
            Kind::Read
                if sequence + u64::from(endpoint.settings.mtu.packets(bytes)) <= past.end
                    && authorize(endpoint, (&cx.keys, domain), at, bytes, Access::REMOTE_READ).is_ok() =>
            {
                Content::Memory { at, bytes }
            }
            Kind::Read if sequence < self.offers.until => Content::Recalled,
            Kind::CompareSwap | Kind::FetchAdd => {
                Content::Word(self.results.iter().find(|(done, _)| *done == sequence).ok_or(STALE)?.1)
            }
            Kind::AtomicWrite | Kind::Flush => Content::Memory { at, bytes: 0 },
            _ => return Err(STALE),
        };
        let current = self.queue.front().map_or(self.sent_until, |reply| reply.sequence);
        if current > sequence + OVERRUN_PACKETS && sequence > self.began.0 {
            // Slow to the rate at which packets got through.
            self.gap = Nanos((cx.now - self.began.1).0 / (sequence - self.began.0)).min(Nanos::micros(200));
        }
        // A requester that kept what followed a gap still wants the other replies. One that goes back
        // repeats each of them, in order, and each repetition replaces what is left of its reply.
        let end = |reply: &Reply| match reply.content {
            Content::Memory { bytes, .. } => reply.sequence + u64::from(endpoint.settings.mtu.packets(bytes)),
            Content::Word(_) | Content::Recalled => reply.sequence + 1,
        };
        let replay = Reply { content, domain, sequence, msn, started: false, replayed: true };
        // None keeps that much, and waiting behind it could use up a requester's retries.
        let goes_back = self.queue.iter().any(|reply| end(reply) > sequence + OVERRUN_PACKETS);
        let overlaps = |reply: &Reply| sequence < end(reply) && (goes_back || reply.sequence < end(&replay));
        let first = self.queue.iter().position(overlaps);
        self.queue.retain(|reply| !overlaps(reply));
        if self.queue.len() == MAX_QUEUED {
            return Err(Rejected::Dropped(DropReason::TooManyReads));
        }
        let behind_earlier = self.queue.iter().rposition(|it| it.sequence < sequence).map_or(0, |it| it + 1);
        self.queue.insert(first.map_or(self.queue.len(), |first| first.max(behind_earlier)), replay);
        Ok(())
    }

    /// Sends up to `most` packets of the oldest reply. Fails, with the next packet's number, if its memory
    /// has gone.
    #[inline]
    pub fn transmit(
        &mut self,
        endpoint: &mut Endpoint,
        cx: &mut Context,
        link: &mut dyn Link,
        most: u32,
    ) -> Result<Turn, (u64, AccessError)> {
        let welcome = match self.queue.front() {
            Some(&Reply { content: Content::Memory { bytes, .. }, replayed: false, .. }) => {
                endpoint.welcome(link, bytes)
            }
            _ => Welcome::empty(),
        };
        if cx.is_fast
            && welcome.is_empty()
            && let Some(turn) = self.transmit_middles(endpoint, cx, link, most)
        {
            return Ok(turn);
        }
        self.paused = self.gap != Nanos(0) && cx.now < self.next_at;
        let Some(reply) = self.queue.front_mut().filter(|_| !self.paused && endpoint.pacer.admits(cx.now))
        else {
            return Ok(Turn::waiting(Backlog::None));
        };
        let (kind, at, left, operand) = match reply.content {
            Content::Memory { at, bytes } => (Kind::ReadResponse, at, bytes, 0),
            Content::Word(original) => (Kind::AtomicAcknowledge, Remote::default(), 0, original),
            Content::Recalled => (Kind::Acknowledge, Remote::default(), 0, 0),
        };
        let mut plan = SpanPlan::ONE_PACKET;
        if !welcome.is_empty() {
            let offer = |bytes| cx.keys.offer(reply.domain, at, bytes, Access::REMOTE_READ, None);
            plan = self.offers.plan((endpoint, cx.now, welcome), left, offer);
        }
        let bytes = left.min(plan.packets * endpoint.settings.mtu.bytes());
        let syndrome =
            if kind == Kind::Acknowledge { Syndrome::Nak(Nak::RemoteAccess) } else { Syndrome::Ack };
        let opcode =
            Opcode::new(endpoint.service, kind, Position::new(!reply.started, bytes == left), Trailer::None);
        let header = Header {
            aeth: Aeth { syndrome, msn: reply.msn },
            operand,
            ..Header::new(opcode, endpoint.settings.peer, Psn::of(reply.sequence))
        };
        let emitted = plan.emit((endpoint, link), &header, bytes as usize, |target, icrc| {
            cx.keys
                .remote(
                    Accessor { domain: reply.domain, ..endpoint.identity },
                    at,
                    bytes.into(),
                    Access::REMOTE_READ,
                )?
                .read(target, icrc)
        });
        match emitted {
            Ok(Handover::Copied | Handover::InPlace) => {}
            Ok(Handover::Full) => return Ok(Turn::waiting(Backlog::Soon)),
            Err(_) if reply.replayed => {
                self.queue.pop_front();
                return Ok(Turn::waiting(Backlog::More));
            }
            Err(error) => {
                let sequence = reply.sequence;
                self.queue.clear();
                return Err((sequence, error));
            }
        }
        cx.counters.copied_bytes += if plan.offer.is_none() { bytes.into() } else { 0 };
        endpoint.pacer.charge(cx.now, 1, bytes as usize, &cx.dcqcn);
        endpoint.count_sent(cx, plan.packets, bytes as usize, reply.sequence < self.sent_until);
        if !std::mem::replace(&mut reply.started, true) {
            self.began = (reply.sequence, cx.now);
        }
        reply.sequence += u64::from(plan.packets);
        if plan.offer.is_some() {
            self.offers.until = reply.sequence;
        }
        self.sent_until = self.sent_until.max(reply.sequence);
        reply.content = Content::Memory { at: at.offset(bytes.into()), bytes: left - bytes };
        if bytes == left {
            self.queue.pop_front();
        }
        self.pace(cx.now);
        Ok(Turn::sent(plan.packets))
    }

    /// The fast path: a READ's new middle responses as one run.
    #[inline]
    fn transmit_middles(
        &mut self,
        endpoint: &mut Endpoint,
        cx: &mut Context,
        link: &mut dyn Link,
        most: u32,
    ) -> Option<Turn> {
        let reply = self.queue.front_mut().filter(|it| it.started && it.sequence >= self.sent_until)?;
        let (Content::Memory { at, bytes }, mtu) = (reply.content, endpoint.settings.mtu) else {
            return None;
        };
        let packets = most.min(mtu.packets(bytes) - 1);
        if packets == 0 || self.gap != Nanos(0) || !endpoint.pacer.is_unlimited(cx.now) {
            return None;
        }
        let region = cx.keys.open(reply.domain, at.key, Access::REMOTE_READ)?;
        let (kind, address, sequence) = (Kind::ReadResponse, at.address, reply.sequence);
        let run = Middles { kind, region, address, sequence, packets, ack_requests: 0 };
        let turn = Turn::of_run(packets, run.send(endpoint, link))?;
        if turn.sent != 0 {
            let done = turn.sent * mtu.bytes();
            endpoint.note_copied(cx, turn.sent, mtu.bytes() as usize, false);
            reply.sequence += u64::from(turn.sent);
            reply.content = Content::Memory { at: at.offset(done.into()), bytes: bytes - done };
        }
        (self.sent_until, self.paused) = (reply.sequence, false);
        Some(turn)
    }

    /// The gap shrinks a little with each packet, so the rate creeps back up.
    #[inline]
    fn pace(&mut self, now: Instant) {
        if self.gap != Nanos(0) {
            self.next_at = self.next_at.max(Instant(now.0.saturating_sub(PACING_SLACK.0))) + self.gap;
            self.gap.0 -= self.gap.0.div_ceil(4096);
        }
    }
}

/// Every earlier WRITE has been copied into place, so only this core's store buffer is left to drain.
fn run_flush(
    endpoint: &Endpoint,
    (keys, domain): (&Keys, Domain),
    header: &Header,
) -> Result<Content, Rejected> {
    let Header { feth, remote: at, message_bytes, .. } = *header;
    if !feth.is_valid() {
        return Err(Rejected::invalid("it is a FLUSH whose placement or selectivity is reserved"));
    }
    if feth.has(Feth::PERSISTENT) {
        return Err(denied(AccessError::NotPersistent { key: at.key }));
    }
    if feth.has(Feth::WHOLE_REGION) {
        authorize(endpoint, (keys, domain), at, 0, Access::REMOTE_FLUSH)?;
        keys.check_key(Accessor { domain, ..endpoint.identity }, at.key, Access::REMOTE_FLUSH)
            .map_err(denied)?;
    } else {
        authorize(endpoint, (keys, domain), at, message_bytes, Access::REMOTE_FLUSH)?;
    }
    fence(Ordering::SeqCst);
    Ok(Content::Memory { at, bytes: 0 })
}

//! Spans: within one host a message is not cut at the MTU. One packet stands for several, and takes their PSNs.
//!
//! Only what is sent for the first time goes so, and only a span that is next in order is taken. Any other
//! counts as lost, and comes again as ordinary packets. So does one that cannot be pulled.

use zerocopy::IntoBytes;

use super::endpoint::{Endpoint, emit};
use crate::link::{Form, Link, Span, Welcome};
use crate::memory::{AccessError, MAX_PULL_BYTES, Offer, Pull, Source, Uncut};
use crate::port::shm::MAX_SPAN_BYTES;
use crate::port::{Frame, FrameMut, Handover};
use crate::time::{Instant, Nanos};
use crate::transport::window::MAX_FLIGHT_PACKETS;
use crate::wire::{Header, Icrc, Kind, Mtu, Service, block_of, copy_summing};

/// A message is pulled while this much of it is left. Two cores copy through the ring faster than the kernel does
/// on one, but the ring holds only two of these, and then the sender would have to keep copying.
pub(super) const MIN_PULL_BYTES: u32 = 256 << 10;
/// So that one can be pulled while the ACK of another is on its way.
const MAX_SPAN_PACKETS: u32 = MAX_FLIGHT_PACKETS / 2;
/// How long a role makes no offers after one may have failed. The kernel can start to refuse at any time.
const OFFER_PAUSE: Nanos = Nanos::millis(1000);

/// What a role remembers of its offers.
#[derive(Default)]
pub(super) struct Offers {
    /// The end of the packets that they stand for.
    pub until: u64,
    resume_at: Instant,
}

impl Offers {
    /// The peer has asked again for packet `sequence`.
    pub fn note_missing(&mut self, now: Instant, sequence: u64) {
        if sequence < self.until {
            self.resume_at = now + OFFER_PAUSE;
        }
    }

    /// Decides how the next packets go, of `left_bytes` that may go as one. `offer` is asked for a part of those,
    /// and gives as much as lies in one piece.
    pub fn plan(
        &self,
        (endpoint, now, welcome): (&Endpoint, Instant, Welcome),
        left_bytes: u32,
        offer: impl FnOnce(u32) -> Option<Offer>,
    ) -> SpanPlan {
        let mtu = endpoint.settings.mtu;
        let most = left_bytes.min(MAX_SPAN_PACKETS * mtu.bytes());
        if welcome.contains(Welcome::OFFERS)
            && left_bytes >= MIN_PULL_BYTES
            && now >= self.resume_at
            && let Some(offer) = offer(most.min(MAX_PULL_BYTES))
            && let bytes = offer.bytes()
            && let bytes = if bytes == left_bytes { bytes } else { bytes - bytes % mtu.bytes() }
            && bytes >= MAX_SPAN_BYTES
        {
            return SpanPlan { packets: mtu.packets(bytes), offer: Some(offer.first(bytes)) };
        }
        let is_welcome = welcome.contains(Welcome::SPANS);
        SpanPlan { packets: if is_welcome { mtu.packets(most.min(MAX_SPAN_BYTES)) } else { 1 }, offer: None }
    }
}

/// How many packets go as one, and the offer of their payload if that stays where it is.
#[derive(Clone, Copy)]
pub(super) struct SpanPlan {
    pub packets: u32,
    pub offer: Option<Offer>,
}

impl SpanPlan {
    pub const ONE_PACKET: Self = Self { packets: 1, offer: None };

    /// Sends it, with a payload of `bytes` that `fill` provides unless it is offered.
    #[inline]
    pub fn emit(
        &self,
        (endpoint, link): (&Endpoint, &mut dyn Link),
        header: &Header,
        bytes: usize,
        fill: impl Fn(FrameMut<'_>, Option<&mut Icrc>) -> Result<(), AccessError>,
    ) -> Result<Handover, AccessError> {
        let (path, mtu) = (endpoint.path(), endpoint.settings.mtu);
        let Some(offer) = &self.offer else {
            let form = if self.packets == 1 { Form::Packet } else { Form::Span(mtu) };
            return emit(link, (path, form), header, bytes, fill);
        };
        emit(link, (path, Form::Offer(mtu)), header, size_of::<Offer>(), |target, icrc| {
            copy_summing(offer.as_bytes().into(), target, icrc);
            Ok(())
        })
    }
}

impl Endpoint {
    /// Whether its peer is another process on this host.
    pub fn is_on_lane(&self) -> bool {
        self.path().local && block_of(self.settings.peer) != block_of(self.identity.queue_pair)
    }

    /// How the peer takes `left_bytes` of a message uncut just now. A paced sender makes no spans.
    #[inline]
    pub fn welcome(&self, link: &dyn Link, left_bytes: u32) -> Welcome {
        match &self.settings.path {
            Some(path) if path.local && self.is_rc() && self.pacer.has_no_rate() => {
                let offers = if left_bytes >= MIN_PULL_BYTES { Welcome::OFFERS } else { Welcome::empty() };
                link.welcome(self.settings.peer) & (Welcome::SPANS | offers)
            }
            _ => Welcome::empty(),
        }
    }
}

/// The payload of a span that has arrived, if a queue pair with this MTU can take it as one.
pub(super) fn open<'a>(span: Span, mtu: Mtu, header: &Header, payload: Frame<'a>) -> Option<Uncut<'a>> {
    let has_payload = matches!(header.opcode.kind, Kind::Send | Kind::Write | Kind::ReadResponse);
    if span.mtu != mtu || !has_payload || !header.opcode.belongs_to(Service::ReliableConnected) {
        return None;
    }
    match span.holder {
        Some(holder) => Pull::new(holder, payload.head).map(Uncut::Offered),
        None => Some(Uncut::Copied(payload.head)),
    }
}

/// How many PSNs a payload takes.
#[inline]
pub(super) fn packets_of(payload: &impl Source, mtu: Mtu) -> u32 {
    if payload.packet().is_some() { 1 } else { mtu.packets(payload.bytes() as u32) }
}

//! Requests whose payload lies in lent frames: sending them in place, and completing them late.
//!
//! An ACK can overtake the driver's word that it is done with a frame. The protocol goes on
//! regardless, and the request *lingers* between the send queue's tail and `oldest`, with all that
//! are acknowledged behind it, until its frames are back.

use super::packetizer::RequestPacket;
use super::{Requester, SendFailure};
use crate::counters::Counters;
use crate::memory::PostedFrames;
use crate::port::Handover;
use crate::queue::{Completion, Overrun};
use crate::transport::endpoint::Endpoint;
use crate::transport::{Backlog, Outlet};

/// The frames were cut for another MTU or other headers than the connection has.
pub(super) struct Misfit;

/// Writes one packet's headers and ICRC around its payload, and sends it. Returns `false` if the
/// link is full, or the driver still has the frame from an earlier attempt.
#[inline(never)]
pub(super) fn emit(
    outlet: &mut impl Outlet,
    counters: &mut Counters,
    endpoint: &Endpoint,
    frames: &PostedFrames,
    message_bytes: u32,
    packet: &RequestPacket,
) -> Result<bool, Misfit> {
    let (path, mtu, header) = (endpoint.path(), endpoint.settings.mtu, &packet.header);
    let (envelope, index) = (&path.envelope, packet.offset / mtu.bytes());
    if !frames.suits(mtu, index, message_bytes, envelope.payload_offset(header)) {
        return Err(Misfit);
    }
    let Some(mut frame) = frames.claim(index, envelope.frame_bytes(header, packet.payload_bytes)) else {
        return Ok(false);
    };
    let next_hop = path.next_hop.mac().unwrap_or_default();
    envelope.seal(&mut frame.frame_mut(), next_hop, header, packet.payload_bytes);
    let handover = outlet.send_lent(path, header.destination, frame);
    if handover == Handover::Copied {
        counters.copied_bytes += packet.payload_bytes as u64;
    }
    Ok(handover != Handover::Full)
}

impl Requester {
    #[inline]
    pub fn is_lingering(&self) -> bool {
        self.queue.tail() != self.oldest.index
    }

    /// Ends a turn of a queue pair that lingers. Nothing announces a frame's return, so it asks for
    /// another turn, in which a request that waited to fail also can.
    #[inline(never)]
    pub fn linger(&mut self, endpoint: &Endpoint, backlog: Backlog) -> Result<Backlog, SendFailure> {
        self.complete_lingering(endpoint)?;
        Ok(backlog.max(Backlog::Soon))
    }

    /// Completes acknowledged requests, up to the first whose frames are not back.
    #[inline(never)]
    pub(super) fn complete_lingering(&mut self, endpoint: &Endpoint) -> Result<(), Overrun> {
        while self.is_lingering()
            && let Some((wqe, _)) = self.queue.get(self.queue.tail())
            && !wqe.frames.as_ref().is_some_and(PostedFrames::is_with_driver)
        {
            let (kind, number) = (wqe.operation.kind(), endpoint.identity.queue_pair);
            let completion = wqe.signaled.then(|| Completion::success(wqe.id, kind, number, wqe.bytes));
            self.queue.discard_oldest();
            if let Some(completion) = completion {
                self.completions.push(completion, false)?;
            }
        }
        Ok(())
    }
}

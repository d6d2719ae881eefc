//! Requests whose payload lies in lent frames: sending them in place, and completing them late.
//!
//! An ACK can overtake the driver's word that it is done with a frame. The protocol goes on
//! regardless, and the request *lingers* between the send queue's tail and `oldest`, with all that
//! are acknowledged behind it, until its frames are back.

use super::packetizer::RequestPacket;
use super::{Requester, SendFailure};
use crate::link::Link;
use crate::memory::PostedFrames;
use crate::port::Handover;
use crate::queue::{Completion, Overrun};
use crate::transport::Backlog;
use crate::transport::endpoint::Endpoint;
use crate::wire::Header;

/// The frames were cut for another MTU or other headers than the connection has.
pub(super) struct Misfit;

/// Sends one packet around its payload. The link also counts as full while the driver still has the frame
/// from an earlier attempt.
#[inline(never)]
pub(super) fn emit(
    link: &mut dyn Link,
    endpoint: &Endpoint,
    frames: &PostedFrames,
    message_bytes: u32,
    packet: &RequestPacket,
    header: &Header,
) -> Result<Handover, Misfit> {
    let (path, mtu, bytes) = (endpoint.path(), endpoint.settings.mtu, packet.payload_bytes());
    let index = packet.offset / mtu.bytes();
    if !frames.suits(mtu, index, message_bytes, path.envelope.payload_offset(header)) {
        return Err(Misfit);
    }
    let frame = frames.claim(index, path.envelope.frame_bytes(header, bytes));
    Ok(frame.map_or(Handover::Full, |frame| link.send_lent(path, header, bytes, frame)))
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
            && !wqe.frames().is_some_and(PostedFrames::is_with_driver)
        {
            let (kind, number) = (wqe.kind, endpoint.identity.queue_pair);
            let completion = wqe.is_signaled().then(|| Completion::success(wqe.id, kind, number, wqe.bytes));
            self.queue.discard_oldest();
            if let Some(completion) = completion {
                self.completions.push_send(self.queue.tail(), || completion)?;
            }
        }
        Ok(())
    }
}

//! Cutting a long READ into several requests, so that its responses obey the window.
//!
//! Each cut is remembered until its request is answered, because a retry must lie within one request
//! that the responder has seen. And however READs are cut, the responder gets no more requests at once
//! than the program has posted, since that may be all that it has resources for.

use super::Requester;
use crate::queue::Flags;
use crate::transport::Context;
use crate::transport::endpoint::Endpoint;
use crate::transport::window::{MAX_FLIGHT_PACKETS, TURN_PACKETS};

impl Requester {
    /// How many of the `left` responses of the current READ or atomic to ask for, given `room` in the
    /// window. `None` if that must wait for earlier responses.
    #[inline]
    pub(super) fn responses_to_ask_for(
        &self,
        endpoint: &Endpoint,
        cx: &Context,
        piece: u32,
        left: u32,
        room: u32,
    ) -> Option<u32> {
        let mut most = endpoint.settings.max_reads.max(1);
        if left > TURN_PACKETS || !self.cuts.is_empty() {
            most = self.posted_reads(most);
        }
        if self.reads >= most {
            return None;
        }
        let (span, needed) = if self.next < self.sent {
            let ends_at =
                |end| self.cuts.contains(end - 1) || cx.reorder.find(self.gaps.place(end)).is_some();
            let span = (1..left).find(|&span| ends_at(self.next + u64::from(span)));
            (span.unwrap_or(left), span.unwrap_or(left))
        } else {
            // With few requests allowed at once, each is longer.
            (left.min(piece.max(MAX_FLIGHT_PACKETS / u32::from(most))).min(room.max(1)), left.min(piece))
        };
        (needed <= room || self.next == self.acknowledged).then_some(span)
    }

    /// The READs and atomics among the oldest `most` requests that would be outstanding if none were cut.
    fn posted_reads(&self, most: u8) -> u8 {
        let started = self.unstarted.wrapping_sub(self.oldest.index);
        let wqes = (0..u32::from(most)).map_while(|offset| {
            let (wqe, _) = self.queue.get(self.oldest.index.wrapping_add(offset))?;
            (offset < started.max(1) || !wqe.flags.contains(Flags::FENCED)).then_some(wqe)
        });
        wqes.filter(|wqe| wqe.needs_response()).count().max(1) as u8
    }
}

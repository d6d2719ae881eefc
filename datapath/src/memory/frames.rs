//! Frame-backed regions: a message that lies in lent frames, cut into packets before it is filled.
//!
//! A frame always starts at the same place in its chunk, so a packet's payload starts right behind
//! its headers, and those depend on the path, the operation and the packet's place in the message.

use std::ops::Range;
use std::sync::Arc;

use crate::port::{FramePool, Lease, LentFrame, Posted};
use crate::wire::{Envelope, Header, ICRC_BYTES, Kind, Mtu, Opcode, Position, Psn, Qpn, Service, Trailer};

/// Where a message's bytes lie in its frames. It holds for a message of any length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameLayout {
    mtu: Mtu,
    /// Where the payload starts in a frame, by [`Position`].
    payload_offsets: [u8; 4],
}

impl FrameLayout {
    /// The layout of a SEND or WRITE on a connection, whose headers are the same for RC and UC.
    pub fn new(envelope: &Envelope, mtu: Mtu, kind: Kind, trailer: Trailer) -> Self {
        let mut payload_offsets = [0; 4];
        for position in [Position::First, Position::Middle, Position::Last, Position::Only] {
            let trailer = if position.ends() { trailer } else { Trailer::None };
            let opcode = Opcode::new(Service::ReliableConnected, kind, position, trailer);
            let header = Header::new(opcode, Qpn::default(), Psn::default());
            payload_offsets[position as usize] = envelope.payload_offset(&header) as u8;
        }
        Self { mtu, payload_offsets }
    }

    /// The chunks that hold a message of `bytes`, or any shorter one.
    pub fn chunks(&self, bytes: u32) -> usize {
        let last = self.mtu.packets(bytes) - 1;
        let payload = self.payload(last, bytes);
        let frame_bytes = payload.start + payload.len().next_multiple_of(4) + ICRC_BYTES;
        last as usize * self.chunks_per_packet() + frame_bytes.div_ceil(FramePool::SEGMENT_BYTES)
    }

    #[inline]
    fn chunks_per_packet(&self) -> usize {
        if self.mtu.bytes() as usize > FramePool::SEGMENT_BYTES { 2 } else { 1 }
    }

    /// The place in its frame of one packet's share of a message of `bytes`.
    #[inline]
    fn payload(&self, packet: u32, bytes: u32) -> Range<usize> {
        let position = Position::new(packet == 0, packet + 1 == self.mtu.packets(bytes));
        let start = usize::from(self.payload_offsets[position as usize]);
        start..start + (bytes - packet * self.mtu.bytes()).min(self.mtu.bytes()) as usize
    }
}

/// The application's side of a frame-backed message.
pub struct FrameRegion(Lease<FrameLayout>);

impl FrameRegion {
    /// Borrows the chunks for up to `bytes`. If too few are free, returns how many are.
    pub fn new(pool: &Arc<FramePool>, layout: FrameLayout, bytes: u32) -> Result<Self, usize> {
        pool.lend(layout.chunks(bytes), layout).map(Self)
    }

    /// Whether neither a worker nor a driver has it.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.0.is_idle()
    }

    /// The pieces of a message of `bytes`, in order and none empty, if the region is idle.
    #[inline]
    pub fn parts_mut(&mut self, bytes: u32) -> Option<impl Iterator<Item = &mut [u8]>> {
        let layout = *self.0.label();
        let (segments, per_packet) = (self.0.segments_mut()?, layout.chunks_per_packet());
        Some(segments.take(layout.chunks(bytes)).enumerate().filter_map(move |(position, segment)| {
            let payload = layout.payload((position / per_packet) as u32, bytes);
            let before = position % per_packet * segment.len();
            let [start, end] =
                [payload.start, payload.end].map(|at| at.saturating_sub(before).min(segment.len()));
            (start < end).then(|| &mut segment[start..end])
        }))
    }

    /// Puts it out of reach until the result is dropped. `None` if it already is.
    #[inline]
    pub fn post(&self) -> Option<PostedFrames> {
        self.0.post().map(PostedFrames)
    }
}

/// A work request's side of a frame-backed message.
#[derive(Debug)]
pub struct PostedFrames(Posted<FrameLayout>);

impl PostedFrames {
    /// Whether a packet of a message of `bytes` lies where a connection with this MTU, and headers
    /// that end at `payload_offset`, needs it.
    #[inline]
    pub fn suits(&self, mtu: Mtu, packet: u32, bytes: u32, payload_offset: usize) -> bool {
        let layout = self.0.label();
        layout.mtu == mtu && layout.payload(packet, bytes).start == payload_offset
    }

    /// The frame of a packet that [suits](Self::suits), unless a driver has it.
    #[inline]
    pub fn claim(&self, packet: u32, frame_bytes: usize) -> Option<LentFrame<'_>> {
        self.0.claim(packet as usize * self.0.label().chunks_per_packet(), frame_bytes)
    }

    /// Whether any of its frames has yet to come back from a driver.
    #[inline]
    pub fn is_with_driver(&self) -> bool {
        self.0.is_with_driver()
    }
}

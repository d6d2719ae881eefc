//! Reading a socket, as far as each batch needs.

use std::ops::Range;
use std::sync::Arc;

use arrayvec::ArrayVec;
use zerocopy::FromZeros;

use super::socket::{Arrival, BUFFER_BYTES, CALL_TRAINS, Socket};
use super::split::Splitter;
use super::table::View;
use crate::port::{Frame, MAX_FRAME_BYTES};

pub(super) struct Receiver {
    pub socket: Arc<Socket>,
    pub splitter: Splitter,
    table: View,
    buffers: Box<[[u8; BUFFER_BYTES]; CALL_TRAINS]>,
    /// What the last call brought, each with the part of the buffers that is yet to be taken.
    arrivals: ArrayVec<(Arrival, Range<usize>), CALL_TRAINS>,
    taken: usize,
    /// The socket may have served an earlier port.
    earlier_overflows: u32,
}

impl Receiver {
    pub fn new(socket: Arc<Socket>, splitter: Splitter, table: View) -> std::io::Result<Self> {
        let buffers = FromZeros::new_box_zeroed().map_err(|_| std::io::ErrorKind::OutOfMemory)?;
        let earlier_overflows = socket.backlog().overflows;
        Ok(Self { socket, splitter, table, buffers, arrivals: ArrayVec::new(), taken: 0, earlier_overflows })
    }

    /// Whether datagrams wait that the socket no longer has.
    #[inline]
    pub fn has_more(&self) -> bool {
        self.taken < self.arrivals.len()
    }

    #[inline]
    pub fn receive(&mut self, limit: usize) -> usize {
        if !self.has_more() {
            self.read_socket();
        }
        self.splitter.clear();
        while let Some((arrival, left)) = self.arrivals.get_mut(self.taken)
            && self.splitter.take(self.table.get(), arrival, (self.buffers.as_flattened(), left), limit)
        {
            self.taken += 1;
        }
        self.splitter.frames()
    }

    /// Only a stream of short arrivals is worth asking for several. After silence that would delay the first,
    /// and long trains would push each other out of the cache.
    fn read_socket(&mut self) {
        let is_short = |(arrival, _): &(Arrival, _)| arrival.bytes <= MAX_FRAME_BYTES;
        let count = if self.arrivals.last().is_some_and(is_short) {
            CALL_TRAINS.min(2 * self.arrivals.len())
        } else {
            1
        };
        self.arrivals.clear();
        self.taken = 0;
        self.socket.receive(&mut self.buffers[..count], |arrival| {
            let start = self.arrivals.len() * BUFFER_BYTES;
            self.arrivals.push((arrival, start..start + arrival.bytes));
        });
    }

    #[inline]
    pub fn frame(&self, index: usize) -> Frame<'_> {
        self.splitter.frame(self.buffers.as_flattened(), index)
    }

    /// How many datagrams or trains the kernel has dropped.
    pub fn overflows(&self) -> u64 {
        self.socket.backlog().overflows.wrapping_sub(self.earlier_overflows).into()
    }
}

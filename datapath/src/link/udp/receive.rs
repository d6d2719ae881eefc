//! Reading a socket, as far as each batch needs.

use std::ops::Range;
use std::sync::Arc;

use arrayvec::ArrayVec;
use zerocopy::FromZeros;

use super::socket::{Arrival, BUFFER_BYTES, CALL_TRAINS, Socket};
use super::split::Splitter;
use super::table::View;
use crate::link::{Intake, Sink};
use crate::port::{Frame, MAX_FRAME_BYTES};

/// So many datagrams are a stream, and one ACK may as well cover what else has come. Fewer should not wait for a call.
const STREAM_DATAGRAMS: usize = 8;

pub(super) struct Receiver {
    pub socket: Arc<Socket>,
    pub splitter: Splitter,
    table: View,
    buffers: Box<[[u8; BUFFER_BYTES]; CALL_TRAINS]>,
    /// What the last call brought, each with the part of the buffers that is yet to be taken.
    arrivals: ArrayVec<(Arrival, Range<usize>), CALL_TRAINS>,
    taken: usize,
    /// Whether the last delivery ended at its limit.
    is_behind: bool,
    /// The socket may have served an earlier port.
    earlier_overflows: u32,
}

impl Receiver {
    pub fn new(socket: Arc<Socket>, splitter: Splitter, table: View) -> std::io::Result<Self> {
        let buffers = FromZeros::new_box_zeroed().map_err(|_| std::io::ErrorKind::OutOfMemory)?;
        let earlier_overflows = socket.backlog().overflows;
        Ok(Self {
            socket,
            splitter,
            table,
            buffers,
            arrivals: ArrayVec::new(),
            taken: 0,
            is_behind: false,
            earlier_overflows,
        })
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

    /// Gives `sink` a batch of runs, and returns how many datagrams it took.
    #[inline]
    pub fn deliver(&mut self, intake: &mut Intake, sink: &mut dyn Sink) -> usize {
        let crowded = self.is_behind && intake.is_falling_behind(self.socket.backlog().occupancy);
        let (limit, mut datagrams) = (2 * intake.batch_frames(), 0);
        while datagrams < limit {
            if !self.has_more() && !(1..STREAM_DATAGRAMS).contains(&datagrams) {
                self.read_socket();
            }
            let Some((arrival, left)) = self.arrivals.get_mut(self.taken) else { break };
            let (table, memory) = (self.table.get(), self.buffers.as_flattened());
            datagrams +=
                self.splitter.take_run(table, arrival, (memory, left), (sink, &mut intake.drops), crowded);
            self.taken += usize::from(left.start == left.end);
        }
        self.is_behind = datagrams >= limit;
        datagrams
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

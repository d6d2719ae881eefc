//! Turning frames into trains.
//!
//! The datagrams of a train lie end to end, so each frame is built with its outer headers over the end of the
//! last, which is put back afterwards. Its ICRC is then corrected for the source port of its socket, and for the
//! IPv4 identification that the kernel will give it: its place in the train.

use std::collections::VecDeque;
use std::sync::Arc;

use rustix::io::Errno;

use super::socket::{Departure, Socket};
use super::table::View;
use crate::port::MAX_FRAME_BYTES;
use crate::time::{Instant, Nanos};
use crate::wire::{
    Addressing, Framing, ICRC_BYTES, MAX_OUTER_BYTES, OpenedFrame, identification_effect, source_port_effect,
};

/// How many source ports a device has, for switches and receive queues to spread its flows by.
pub(super) const SOURCE_PORTS: usize = 8;
/// What every kernel takes in one train.
const TRAIN_DATAGRAMS: u16 = 64;
const TRAIN_BYTES: usize = 65_507;
/// With this much queued, it leaves as soon as a train ends, while it is still in the cache.
const EAGER_BYTES: usize = 32 << 10;
const BUFFER_BYTES: usize = MAX_OUTER_BYTES + EAGER_BYTES + TRAIN_BYTES + 2 * MAX_FRAME_BYTES;
const MAX_DATAGRAMS: usize = 256;
/// A socket that takes nothing for this long is waiting for a dead neighbour, and must not hold up the others.
const PATIENCE: Nanos = Nanos::millis(50);

/// The sockets that send, with their ports.
pub(super) type Outlets = [(Socket, u16); SOURCE_PORTS];

/// Where the datagrams behind some outer headers go.
#[derive(Clone, Copy, PartialEq)]
struct Way {
    /// With no source port, since the outlet stands for that.
    flow: Addressing,
    outlet: usize,
    ifindex: u32,
}

/// The last frame's outer headers, which the next most likely has too.
struct Known {
    headers: [u8; MAX_OUTER_BYTES],
    frame_bytes: usize,
    way: Way,
    /// What its ICRC needed, but for its place in a train.
    correction: u32,
}

#[derive(Clone, Copy)]
struct Train {
    way: Way,
    start: usize,
    bytes: usize,
    segment_bytes: usize,
    datagrams: u16,
}

impl Train {
    /// Only its last datagram may be shorter than the others.
    #[inline]
    fn has_room(&self, bytes: usize) -> bool {
        self.bytes == self.segment_bytes * usize::from(self.datagrams)
            && bytes <= self.segment_bytes
            && self.bytes + bytes <= TRAIN_BYTES
            && self.datagrams < TRAIN_DATAGRAMS
    }
}

pub(super) struct Sender {
    pub failed_packets: u64,
    outlets: Arc<Outlets>,
    table: View,
    has_trains: bool,
    has_flow_labels: bool,
    buffer: Box<[u8]>,
    /// Where the next datagram goes.
    end: usize,
    /// The length of the frame that is being built, and what lay just before `end`.
    reserved: Option<usize>,
    covered: [u8; MAX_OUTER_BYTES],
    /// The size of the last frame's outer headers.
    outer_bytes: usize,
    known: Option<Known>,
    trains: VecDeque<Train>,
    datagrams: usize,
    full_since: [Option<Instant>; SOURCE_PORTS],
}

impl Sender {
    pub fn new(outlets: Arc<Outlets>, table: View, has_trains: bool) -> Self {
        Self {
            failed_packets: 0,
            outlets,
            table,
            has_trains,
            has_flow_labels: true,
            buffer: vec![0; BUFFER_BYTES].into(),
            end: MAX_OUTER_BYTES,
            reserved: None,
            covered: [0; _],
            outer_bytes: 0,
            known: None,
            trains: VecDeque::with_capacity(MAX_DATAGRAMS),
            datagrams: 0,
            full_since: [None; _],
        }
    }

    #[inline]
    pub fn reserve(&mut self, bytes: usize) -> Option<&mut [u8]> {
        if self.reserved.is_none() {
            let has_ended = |last: &Train| !last.has_room(bytes.saturating_sub(self.outer_bytes));
            if self.is_full() || self.end > EAGER_BYTES && self.trains.back().is_some_and(has_ended) {
                self.send();
            }
            if self.is_full() {
                return None;
            }
            self.covered.copy_from_slice(&self.buffer[self.end - MAX_OUTER_BYTES..self.end]);
        }
        self.reserved = Some(bytes);
        Some(&mut self.buffer[self.end - self.outer_bytes..][..bytes])
    }

    #[inline]
    fn is_full(&self) -> bool {
        self.end + MAX_FRAME_BYTES > BUFFER_BYTES || self.datagrams == MAX_DATAGRAMS
    }

    /// Ends a reservation.
    #[inline]
    fn uncover(&mut self) {
        if self.reserved.take().is_some() {
            self.buffer[self.end - MAX_OUTER_BYTES..self.end].copy_from_slice(&self.covered);
        }
    }

    /// A frame that `is_alike` has the outer headers of the last.
    #[inline]
    pub fn commit(&mut self, is_alike: bool) {
        let Some(frame_bytes) = self.reserved else { return };
        let (end, outer_bytes) = (self.end, self.outer_bytes);
        let headers = &self.buffer[end - outer_bytes..end];
        let is_known = self.known.as_ref().is_some_and(|it| {
            is_alike || it.frame_bytes == frame_bytes && it.headers[..outer_bytes] == *headers
        });
        if !is_known {
            self.known = self.learn(frame_bytes);
        }
        self.uncover();
        let Some(Known { way, correction, .. }) = &self.known else {
            self.failed_packets += 1;
            return;
        };
        let bytes = frame_bytes - self.outer_bytes;
        let is_open =
            |last: &&mut Train| self.has_trains && last.has_room(bytes) && (is_known || last.way == *way);
        let place = match self.trains.back_mut().filter(is_open) {
            Some(last) => {
                (last.bytes, last.datagrams) = (last.bytes + bytes, last.datagrams + 1);
                last.datagrams - 1
            }
            None => {
                self.trains.push_back(Train {
                    way: *way,
                    start: end,
                    bytes,
                    segment_bytes: bytes,
                    datagrams: 1,
                });
                0
            }
        };
        correct(&mut self.buffer[end..end + bytes], way, place, *correction);
        (self.end, self.datagrams) = (end + bytes, self.datagrams + 1);
    }

    /// Reads the headers of the frame that was built, and moves its datagram to `end` if that is not where it is.
    /// `None` for RoCEv1, or a source address that the device no longer has.
    #[inline(never)]
    fn learn(&mut self, frame_bytes: usize) -> Option<Known> {
        let start = self.end - self.outer_bytes;
        let frame = &self.buffer[start..start + frame_bytes];
        let opened = OpenedFrame::new(frame.into()).ok()?;
        let ((flow, identification), packet) = (opened.network.flow(frame)?, opened.packet_range());
        let ifindex = *self.table.get().own.get(&(flow.source, flow.vlan.map(|vlan| vlan.id)))?;
        if packet.end + ICRC_BYTES != frame_bytes {
            return None;
        }
        let (outlet, bytes) = (usize::from(flow.source_port) % SOURCE_PORTS, frame_bytes - packet.start);
        let correction = source_port_effect(bytes, flow.source_port ^ self.outlets[outlet].1)
            ^ identification_effect(bytes, identification);
        let mut headers = [0; MAX_OUTER_BYTES];
        headers[..packet.start].copy_from_slice(&frame[..packet.start]);
        if std::mem::replace(&mut self.outer_bytes, packet.start) != packet.start {
            self.buffer.copy_within(start + packet.start..start + frame_bytes, self.end);
        }
        Some(Known {
            headers,
            frame_bytes,
            way: Way { flow: Addressing { source_port: 0, ..flow }, outlet, ifindex },
            correction,
        })
    }

    /// Returns whether anything is left.
    #[inline]
    pub fn flush(&mut self) -> bool {
        if !self.trains.is_empty() {
            self.send();
        }
        !self.trains.is_empty()
    }

    #[inline(never)]
    fn send(&mut self) {
        self.uncover();
        while let Some(&Train { way: Way { outlet, flow, .. }, datagrams, .. }) = self.trains.front() {
            let alike = self.trains.iter().take_while(|train| train.way.outlet == outlet);
            let sent = self.outlets[outlet].0.send(alike.map(|train| Departure {
                flow: &train.way.flow,
                ifindex: train.way.ifindex,
                is_labelled: self.has_flow_labels,
                bytes: &self.buffer[train.start..][..train.bytes],
                segment_bytes: train.segment_bytes,
            }));
            match sent {
                Ok(trains) => {
                    self.trains.drain(..trains);
                    self.full_since[outlet] = None;
                }
                Err(Errno::AGAIN) if self.may_wait_for(outlet) => return,
                // The kernel cannot cut trains for this device or route.
                Err(Errno::IO) if datagrams > 1 => self.give_up_trains(),
                // Once anyone has leased a flow label, the kernel takes no others. The ICRC leaves them out.
                Err(Errno::INVAL) if flow.flow_label != 0 && self.has_flow_labels => {
                    self.has_flow_labels = false
                }
                Err(_) => {
                    self.trains.pop_front();
                    self.failed_packets += u64::from(datagrams);
                }
            }
        }
        (self.end, self.datagrams) = (MAX_OUTER_BYTES, 0);
    }

    fn may_wait_for(&mut self, outlet: usize) -> bool {
        let now = Instant::now();
        now - *self.full_since[outlet].get_or_insert(now) < PATIENCE
    }

    /// From now on every datagram goes alone, and so do those that wait.
    #[cold]
    pub(super) fn give_up_trains(&mut self) {
        self.has_trains = false;
        for _ in 0..self.trains.len() {
            let Some(train) = self.trains.pop_front() else { return };
            let datagrams = self.buffer[train.start..][..train.bytes].chunks_mut(train.segment_bytes);
            for (place, datagram) in (0..).zip(datagrams) {
                correct(datagram, &train.way, place, 0);
                let (start, bytes) = (train.start + usize::from(place) * train.segment_bytes, datagram.len());
                self.trains.push_back(Train { start, bytes, segment_bytes: bytes, datagrams: 1, ..train });
            }
        }
    }
}

/// Changes a datagram's ICRC by `correction`, and to or from what it is at this place in a train.
#[inline]
fn correct(datagram: &mut [u8], way: &Way, place: u16, mut correction: u32) {
    if way.flow.framing == Framing::Ipv4 {
        correction ^= identification_effect(datagram.len(), place);
    }
    let icrc = datagram.last_chunk_mut().expect("it has an ICRC");
    *icrc = (u32::from_le_bytes(*icrc) ^ correction).to_le_bytes();
}

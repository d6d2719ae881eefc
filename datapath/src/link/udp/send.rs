//! Making trains, whose datagrams lie end to end.
//!
//! An ICRC covers the source port of the socket, and the IPv4 identification that the kernel will give the datagram:
//! its place in the train. A run is written in place with those. A whole frame is copied, and its ICRC corrected.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use arrayvec::ArrayVec;
use rustix::io::Errno;

use super::socket::{Departure, Socket};
use super::table::View;
use crate::link::Writer;
use crate::port::Frame;
use crate::time::{Instant, Nanos};
use crate::wire::{
    Addressing, Framing, ICRC_BYTES, MAX_OUTER_BYTES, OpenedFrame, Preamble, Template, identification_effect,
    source_port_effect,
};

/// How many source ports a device has, for switches and receive queues to spread its flows by.
pub(super) const SOURCE_PORTS: usize = 8;
/// What every kernel takes in one train.
const TRAIN_DATAGRAMS: u16 = 64;
const TRAIN_BYTES: usize = 65_507;
/// With this much queued, it leaves as soon as a train ends, while it is still in the second-level cache.
const EAGER_BYTES: usize = 128 << 10;
const EAGER_DATAGRAMS: usize = 192;
/// Where the first datagram goes.
const START: usize = 64;
/// A socket that takes nothing for this long is waiting for a dead neighbour, and must not hold up the others.
const PATIENCE: Nanos = Nanos::millis(50);

/// The sockets that send, with their ports.
pub(super) type Outlets = [(Socket, u16); SOURCE_PORTS];

/// Where a flow's datagrams go.
#[derive(Clone, Copy, PartialEq)]
struct Route {
    /// With no source port, since the outlet stands for that.
    flow: Addressing,
    outlet: usize,
    ifindex: u32,
}

/// The last frame's outer headers, which the next most likely has too.
struct LastFrame {
    headers: ArrayVec<u8, MAX_OUTER_BYTES>,
    frame_bytes: usize,
    route: Route,
    /// What its ICRC needed, but for its place in a train.
    correction: u32,
}

#[derive(Clone, Copy)]
struct Train {
    route: Route,
    start: usize,
    bytes: usize,
    segment_bytes: usize,
    datagrams: u16,
}

/// How many more datagrams of `bytes` each a train has room for.
#[inline]
fn vacancies(train: &Train, bytes: usize) -> u16 {
    let most = (TRAIN_DATAGRAMS - train.datagrams).min(((TRAIN_BYTES - train.bytes) / bytes) as u16);
    // Only its last datagram may be shorter than the others.
    match train.bytes == train.segment_bytes * usize::from(train.datagrams) {
        true if bytes == train.segment_bytes => most,
        true if bytes < train.segment_bytes => most.min(1),
        _ => 0,
    }
}

pub(super) struct Sender {
    pub failed_packets: u64,
    outlets: Arc<Outlets>,
    table: View,
    pub has_trains: bool,
    has_flow_labels: bool,
    buffer: Box<[u8]>,
    /// Where the next datagram goes.
    end: usize,
    known: Option<LastFrame>,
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
            buffer: vec![0; EAGER_BYTES + TRAIN_BYTES].into(),
            end: START,
            known: None,
            trains: VecDeque::with_capacity(EAGER_DATAGRAMS + usize::from(TRAIN_DATAGRAMS)),
            datagrams: 0,
            full_since: [None; _],
        }
    }

    /// As [`Link::send`](crate::link::Link::send), for packets of `flow` behind `template`. `None`, with nothing
    /// written, if the flow has no route.
    #[inline]
    pub fn send_run(
        &mut self,
        (flow, template): (Addressing, &Template),
        (packets, bytes): (u32, usize),
        write: &mut Writer<'_>,
    ) -> Option<u32> {
        let (route, mut sent) = (self.route_of(flow)?, 0);
        let preamble = Preamble::new(template, flow.framing, flow.source_port ^ self.outlets[route.outlet].1);
        while sent < packets {
            let places = self.places(&route, bytes);
            let (first, wanted, mut start) =
                (places.start, places.len().min((packets - sent) as usize), self.end);
            let is_written = |&(index, place): &(u32, u16)| {
                start += bytes;
                write(index, &mut preamble.begin(&mut self.buffer[..start], start - bytes, place))
            };
            let written = (sent..packets).zip(places).take_while(is_written).count();
            if written != 0 {
                self.append(&route, bytes, first..first + written as u16);
            }
            sent += written as u32;
            if written < wanted.max(1) {
                break;
            }
        }
        Some(sent)
    }

    /// Whether it takes a datagram of any flow and size, if need be once it has sent what it has.
    #[inline]
    pub fn make_room(&mut self) -> bool {
        let is_due = |it: &Self| it.end > EAGER_BYTES || it.datagrams > EAGER_DATAGRAMS;
        if is_due(self) {
            self.send();
        }
        !is_due(self)
    }

    /// Returns whether there was room. One that has no route is counted and dropped.
    pub fn send_frame(&mut self, frame: Frame<'_>) -> bool {
        let is_known = |it: &LastFrame| it.frame_bytes == frame.len() && frame.head.starts_with(&it.headers);
        if !self.known.as_ref().is_some_and(is_known) {
            self.known = self.learn(frame);
        }
        let Some(&LastFrame { ref headers, route, correction, .. }) = self.known.as_ref() else {
            self.failed_packets += 1;
            return true;
        };
        let datagram = frame.slice(headers.len()..frame.len());
        let Some(place) = self.places(&route, datagram.len()).next() else { return false };
        let room = &mut self.buffer[self.end..][..datagram.len()];
        datagram.copy_to(room);
        correct(room, &route, place, correction);
        self.append(&route, datagram.len(), place..place + 1);
        true
    }

    #[inline(never)]
    fn learn(&mut self, frame: Frame<'_>) -> Option<LastFrame> {
        let opened = OpenedFrame::new(frame).ok()?;
        let ((flow, identification), packet) = (opened.network.flow(frame.head)?, opened.packet_range());
        let route = self.route_of(flow).filter(|_| packet.end + ICRC_BYTES == frame.len())?;
        let bytes = frame.len() - packet.start;
        let correction = source_port_effect(bytes, flow.source_port ^ self.outlets[route.outlet].1)
            ^ identification_effect(bytes, identification);
        Some(LastFrame {
            headers: frame.head[..packet.start].try_into().ok()?,
            frame_bytes: frame.len(),
            route,
            correction,
        })
    }

    /// `None` for RoCEv1, or a source address that the device no longer has.
    #[inline]
    fn route_of(&mut self, flow: Addressing) -> Option<Route> {
        let ifindex = *self.table.get().own.get(&(flow.source, flow.vlan.map(|vlan| vlan.id)))?;
        let outlet = usize::from(flow.source_port) % SOURCE_PORTS;
        (flow.framing != Framing::Grh).then_some(Route {
            flow: Addressing { source_port: 0, ..flow },
            outlet,
            ifindex,
        })
    }

    /// The places that the next datagrams of `bytes` may take: in the last train, or from 0 in a new one. There are
    /// none while the kernel takes nothing.
    #[inline]
    fn places(&mut self, route: &Route, bytes: usize) -> Range<u16> {
        let last = self.trains.back().filter(|last| self.has_trains && last.route == *route);
        match last.map(|last| last.datagrams..last.datagrams + vacancies(last, bytes)) {
            Some(places) if !places.is_empty() => places,
            _ if !self.make_room() => 0..0,
            _ if !self.has_trains => 0..1,
            _ => 0..TRAIN_DATAGRAMS.min((TRAIN_BYTES / bytes) as u16),
        }
    }

    /// Takes datagrams that were written at the end, in these places.
    #[inline]
    fn append(&mut self, route: &Route, segment_bytes: usize, places: Range<u16>) {
        let (start, bytes) = (self.end, places.len() * segment_bytes);
        match self.trains.back_mut().filter(|_| places.start != 0) {
            Some(last) => (last.bytes, last.datagrams) = (last.bytes + bytes, places.end),
            None => self.trains.push_back(Train {
                route: *route,
                start,
                bytes,
                segment_bytes,
                datagrams: places.end,
            }),
        }
        (self.end, self.datagrams) = (start + bytes, self.datagrams + places.len());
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
        while let Some(&Train { route: Route { outlet, flow, .. }, datagrams, .. }) = self.trains.front() {
            let alike = self.trains.iter().take_while(|train| train.route.outlet == outlet);
            let sent = self.outlets[outlet].0.send(alike.map(|train| Departure {
                flow: &train.route.flow,
                ifindex: train.route.ifindex,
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
        (self.end, self.datagrams) = (START, 0);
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
                correct(datagram, &train.route, place, 0);
                let (start, bytes) = (train.start + usize::from(place) * train.segment_bytes, datagram.len());
                self.trains.push_back(Train { start, bytes, segment_bytes: bytes, datagrams: 1, ..train });
            }
        }
    }
}

/// Changes a datagram's ICRC by `correction`, and to or from what it is at this place in a train.
#[inline]
fn correct(datagram: &mut [u8], route: &Route, place: u16, mut correction: u32) {
    if route.flow.framing == Framing::Ipv4 {
        correction ^= identification_effect(datagram.len(), place);
    }
    let icrc = datagram.last_chunk_mut().expect("it has an ICRC");
    *icrc = (u32::from_le_bytes(*icrc) ^ correction).to_le_bytes();
}

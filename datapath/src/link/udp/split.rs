//! Cutting trains into datagrams, and making a frame of each, or only of the first of each run.
//!
//! A frame's head is made here: its outer headers, and a copy of the datagram's start. Its tail stays where the
//! kernel put it.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::socket::Arrival;
use super::table::{Holder, Table};
use crate::counters::{DropReason, Drops};
use crate::link::ethernet::{BATCH_FRAMES, run_packets};
use crate::link::{Origin, Run, Sink};
use crate::port::{Frame, MAX_FRAME_BYTES, MIN_HEAD_BYTES, PortDrops};
use crate::wire::{Addressing, Bth, Envelope, Framing, ICRC_BYTES, OpenedFrame, Preamble, Template, Vlan};

/// How much of a datagram goes into the head. It cuts the payload of a middle packet between cache lines.
const FRONT_BYTES: usize = size_of::<Bth>() + MIN_HEAD_BYTES;

struct MadeFrame {
    head_bytes: usize,
    tail: Range<usize>,
    is_intact: bool,
}

/// A batch of frames, and what was dropped on the way to it.
pub struct Splitter {
    /// What was too long, forged, or not for the device.
    pub drops: PortDrops,
    holder: Holder,
    udp_port: u16,
    heads: Box<[[u8; 256]; BATCH_FRAMES]>,
    frames: ArrayVec<MadeFrame, BATCH_FRAMES>,
    /// The last flow, and the headers of its last size.
    envelope: Option<Envelope>,
    template: Option<Template>,
    identification: u16,
}

impl Splitter {
    /// For what comes to this port of this interface.
    pub fn new(holder: Holder, udp_port: u16) -> Self {
        let (drops, frames, envelope, template, identification) = Default::default();
        let heads = Box::new([[0; _]; _]);
        Self { drops, holder, udp_port, heads, frames, envelope, template, identification }
    }

    /// Starts a new batch.
    #[inline]
    pub fn clear(&mut self) {
        self.frames.clear();
    }

    /// How many frames the batch has.
    #[inline]
    pub fn frames(&self) -> usize {
        self.frames.len()
    }

    /// Takes datagrams from the part of an arrival that is `left` in `memory`, until the batch has `limit` frames.
    /// Returns whether it took the last.
    pub fn take(
        &mut self,
        table: &Table,
        arrival: &Arrival,
        (memory, left): (&[u8], &mut Range<usize>),
        limit: usize,
    ) -> bool {
        let segment_bytes = if arrival.segment_bytes == 0 { usize::MAX } else { arrival.segment_bytes };
        if let Some(count) = self.refusal(table, arrival) {
            *count += left.len().div_ceil(segment_bytes).max(1) as u64;
            left.start = left.end;
            return true;
        }
        let flow = self.flow(arrival);
        if self.envelope.as_ref().is_none_or(|envelope| *envelope.addressing() != flow) {
            (self.envelope, self.template) = (Some(Envelope::new(flow)), None);
        }
        while self.frames.len() < limit.min(BATCH_FRAMES) {
            let datagram = left.start..left.start + left.len().min(segment_bytes);
            left.start = datagram.end;
            self.add(memory, datagram);
            if left.start == left.end {
                return true;
            }
        }
        false
    }

    /// Gives `sink` the run with which the rest of an arrival starts, or counts a drop. Returns how many datagrams it
    /// took, and at least one. It ends any batch.
    pub fn take_run(
        &mut self,
        table: &Table,
        arrival: &Arrival,
        (memory, left): (&[u8], &mut Range<usize>),
        (sink, drops): (&mut dyn Sink, &mut Drops),
        crowded: bool,
    ) -> usize {
        self.clear();
        self.take(table, arrival, (memory, left), 1);
        let (Some(made), Some(template)) = (self.frames.first(), &self.template) else { return 1 };
        let frame = Frame { head: &self.heads[0][..made.head_bytes], tail: &memory[made.tail.clone()] };
        let opened = OpenedFrame::new(frame).map_err(DropReason::from);
        let opened = match opened.and_then(|it| made.is_intact.then_some(it).ok_or(DropReason::BadIcrc)) {
            Ok(opened) => opened,
            Err(reason) => {
                drops.count(reason);
                return 1;
            }
        };
        let bytes = opened.packet().len() + ICRC_BYTES;
        let (first, mut packets) =
            (&memory[left.start - bytes..left.start], ArrayVec::<_, BATCH_FRAMES>::new());
        packets.push(Frame::from(&first[..bytes - ICRC_BYTES]));
        let most = if opened.leads_a_run() { run_packets(bytes) } else { 1 };
        let preamble = Preamble::new(template, opened.network.framing, 0);
        while packets.len() < most
            && let Some(next) = memory[left.clone()].get(..bytes)
            && next.first_chunk::<8>() == first.first_chunk()
            && let Some(identification) = preamble.identify(next, self.identification.wrapping_add(1))
        {
            (self.identification, left.start) = (identification, left.start + bytes);
            packets.push(next[..bytes - ICRC_BYTES].into());
        }
        let origin = Origin::Network(opened.network);
        sink.take(&Run {
            origin,
            to: opened.to(),
            packets: &packets,
            crowded,
            looped: false,
            lend: &|_| None,
        });
        packets.len()
    }

    /// The counter of its reason, if an arrival is one that the XDP program would not have steered here.
    fn refusal(&mut self, table: &Table, Arrival { source, destination, .. }: &Arrival) -> Option<&mut u64> {
        if table.host.contains(source) || source.ip().is_loopback() {
            return Some(&mut self.drops.forged_source);
        }
        let is_ours =
            destination.ip().is_multicast() || table.own.contains_key(&(*destination, self.holder.vlan));
        let is_one_family = source.ip().is_ipv4() == destination.ip().is_ipv4();
        (!is_ours || !is_one_family).then_some(&mut self.drops.no_gid)
    }

    fn flow(&self, arrival: &Arrival) -> Addressing {
        let &Arrival { source, source_port, destination, traffic_class, flow_label, hop_limit, .. } = arrival;
        Addressing {
            framing: if source.ip().is_ipv4() { Framing::Ipv4 } else { Framing::Ipv6 },
            source_mac: [0; 6],
            vlan: self.holder.vlan.map(|id| Vlan { id, priority: 0 }),
            source,
            destination,
            traffic_class,
            flow_label,
            hop_limit,
            source_port,
            destination_port: self.udp_port,
        }
    }

    /// One that is malformed or damaged becomes a frame too, which is then captured and counted like any other.
    #[inline]
    fn add(&mut self, memory: &[u8], place: Range<usize>) {
        let (envelope, datagram) =
            (self.envelope.as_ref().expect("its flow is known"), &memory[place.clone()]);
        let outer_bytes = envelope.outer_bytes() - ICRC_BYTES;
        if outer_bytes + datagram.len() > MAX_FRAME_BYTES {
            self.drops.oversize += 1;
            return;
        }
        self.template.take_if(|template| template.frame_bytes() != outer_bytes + datagram.len());
        let packet_bytes = datagram.len().saturating_sub(ICRC_BYTES);
        let template = self.template.get_or_insert_with(|| envelope.template(self.holder.mac, packet_bytes));
        let (head, front_bytes) = (&mut self.heads[self.frames.len()], datagram.len().min(FRONT_BYTES));
        template.begin((&mut head[..]).into());
        match datagram.first_chunk::<FRONT_BYTES>() {
            Some(front) => head[outer_bytes..][..FRONT_BYTES].copy_from_slice(front),
            None => head[outer_bytes..][..front_bytes].copy_from_slice(datagram),
        }
        let (framing, likely) = (envelope.addressing().framing, self.identification.wrapping_add(1));
        let is_whole = packet_bytes >= size_of::<Bth>() && packet_bytes % 4 == 0;
        let identification =
            is_whole.then(|| Preamble::new(template, framing, 0).identify(datagram, likely)).flatten();
        self.identification = identification.unwrap_or(likely);
        if let Some(identification @ 1..) = identification {
            template.set_identification(head, identification);
        }
        let (head_bytes, tail) = (outer_bytes + front_bytes, place.start + front_bytes..place.end);
        self.frames.push(MadeFrame { head_bytes, tail, is_intact: identification.is_some() });
    }

    /// A frame of the batch, whose datagrams lay in `memory`.
    #[inline]
    pub fn frame<'a>(&'a self, memory: &'a [u8], index: usize) -> Frame<'a> {
        let MadeFrame { head_bytes, tail, .. } = &self.frames[index];
        Frame { head: &self.heads[index][..*head_bytes], tail: &memory[tail.clone()] }
    }

    /// Whether its ICRC was found right.
    #[inline]
    pub fn is_intact(&self, index: usize) -> bool {
        self.frames[index].is_intact
    }
}

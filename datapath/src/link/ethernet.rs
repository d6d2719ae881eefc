//! Runs as Ethernet frames on a port: the outer headers and the ICRC, each way.

use arrayvec::ArrayVec;

use super::origin::Origin;
use super::seam::{Filter, Outbound, Run, Sink, Sleeper, Writer};
use crate::counters::{DropReason, Drops};
use crate::port::shm::ShmPort;
use crate::port::sim::SimPort;
use crate::port::xsk::{RingPort, Rings};
use crate::port::{Frame, Port};
use crate::wire::{Framing, LinkLayer, OpenedFrame, Template};

/// The most frames that one step takes from a port.
pub(super) const BATCH_FRAMES: usize = 64;
/// A run is read twice, for its ICRCs and to be placed, so it must stay in the first-level cache.
const RUN_BYTES: usize = 12 << 10;
/// The share of a receive ring beyond which senders are told to slow down.
const CROWDED: f32 = 0.5;

/// What a worker remembers of the ports that it receives on.
#[derive(Default)]
pub struct Intake {
    /// The frames that were no packets, and what the ports that are gone had dropped.
    pub drops: Drops,
    /// How full the last ring that gave a whole batch was.
    occupancy: f32,
}

impl Intake {
    /// Behind a crowded ring steps are short, so that CNPs can follow each other closely enough to have an effect.
    #[inline]
    pub(super) fn batch_frames(&self) -> usize {
        if self.occupancy > CROWDED { BATCH_FRAMES / 4 } else { BATCH_FRAMES }
    }

    /// A full ring raises no pause frame, so senders are told to slow down well before that, but
    /// only while it is still filling: they would otherwise be cut again and again as it drains.
    pub(super) fn is_falling_behind(&mut self, occupancy: f32) -> bool {
        std::mem::replace(&mut self.occupancy, occupancy) <= occupancy && occupancy > CROWDED
    }
}

/// A port that carries runs, each by a loop that is compiled for it.
pub trait EthernetPort: Port {
    /// As [`Link::send`](super::Link::send), behind this template.
    fn send_run(&mut self, template: &Template, run: &Outbound<'_>, write: &mut Writer<'_>) -> u32 {
        if let Some(sent) = self.send_unframed(template, run, write) {
            return sent;
        }
        let packets = run.packets;
        for index in 0..packets {
            let frame = self.reserve(template.frame_bytes());
            if !frame.is_some_and(|frame| write(index, &mut template.begin(frame))) {
                return index;
            }
            self.commit();
        }
        packets
    }

    /// As [`Link::receive`](super::Link::receive).
    #[inline]
    fn receive_runs(
        &mut self,
        intake: &mut Intake,
        sink: &mut dyn Sink,
        filter: Option<&mut Filter<'_>>,
    ) -> usize {
        if filter.is_none()
            && let Some(packets) = self.receive_unframed(intake, sink)
        {
            return packets;
        }
        let limit = intake.batch_frames();
        let frames = self.receive(limit);
        if frames != 0 {
            let crowded = frames == limit && intake.is_falling_behind(self.occupancy());
            deliver(self, Batch { frames, crowded }, &mut intake.drops, sink, filter);
        }
        frames
    }

    /// Sends a run without making a frame of each packet. `None`, with nothing written, if the port cannot.
    #[inline]
    fn send_unframed(&mut self, _: &Template, _: &Outbound<'_>, _: &mut Writer<'_>) -> Option<u32> {
        None
    }

    /// The same for receiving, while nobody needs to see frames.
    #[inline]
    fn receive_unframed(&mut self, _: &mut Intake, _: &mut dyn Sink) -> Option<usize> {
        None
    }

    /// As [`Link::has_trains`](super::Link::has_trains).
    fn has_trains(&self) -> bool {
        false
    }

    /// As [`Link::watch`](super::Link::watch).
    fn watch_for(&mut self, sleeper: &mut Option<&mut Sleeper<'_>>) -> bool {
        if let (Some(sleeper), Some(descriptor)) = (&mut *sleeper, self.descriptor())
            && sleeper(descriptor)
        {
            self.silence();
        }
        self.watch(sleeper.is_some())
    }
}

impl<R: Rings> EthernetPort for RingPort<R> {}
impl EthernetPort for ShmPort {}
impl EthernetPort for SimPort {}

/// The most packets that one run has, if each takes so many bytes.
#[inline]
pub(super) fn run_packets(bytes: usize) -> usize {
    BATCH_FRAMES.min(RUN_BYTES.div_ceil(bytes))
}

/// The frames that a port has just taken, and what their runs will say of it.
#[derive(Clone, Copy)]
struct Batch {
    frames: usize,
    crowded: bool,
}

/// Cuts a batch into runs for `sink`, and releases it.
#[inline(never)]
fn deliver(
    port: &mut (impl Port + ?Sized),
    batch: Batch,
    drops: &mut Drops,
    sink: &mut dyn Sink,
    mut filter: Option<&mut Filter<'_>>,
) {
    let mut next = 0;
    while next < batch.frames {
        let (first, frame, filter) = (next, port.frame(next), &mut filter);
        next += 1;
        if filter.as_mut().is_some_and(|filter| !filter(frame)) {
            continue;
        }
        // The arms are alike, but each is compiled for its own framing.
        let start = (first, frame);
        let outcome = match LinkLayer::read(frame.head) {
            Ok(layer) if layer.framing == Framing::Ipv4 => take_run(port, batch, start, layer, sink, filter),
            Ok(layer) if layer.framing == Framing::Ipv6 => take_run(port, batch, start, layer, sink, filter),
            Ok(layer) => take_run(port, batch, start, layer, sink, filter),
            Err(malformed) => Err(malformed.into()),
        };
        match outcome {
            Ok(end) => next = end,
            Err(reason) => drops.count(reason),
        }
    }
    port.release();
}

/// Gives `sink` the run that starts with this frame of the batch, and returns where it ends.
#[inline(always)]
fn take_run(
    port: &(impl Port + ?Sized),
    Batch { frames, crowded }: Batch,
    (first, frame): (usize, Frame<'_>),
    layer: LinkLayer,
    sink: &mut dyn Sink,
    filter: &mut Option<&mut Filter<'_>>,
) -> Result<usize, DropReason> {
    let opened = OpenedFrame::behind(layer, frame)?;
    if !port.vouches_for(first) && !opened.is_intact() {
        return Err(DropReason::BadIcrc);
    }
    let mut packets = ArrayVec::<_, BATCH_FRAMES>::new();
    let mut next = first + 1;
    packets.push(opened.packet());
    if next < frames && opened.leads_a_run() {
        let end = frames.min(first + run_packets(frame.len()));
        while next < end
            && let frame = port.frame(next)
            && let Some(packet) = opened.follower(frame, port.vouches_for(next))
        {
            next += 1;
            if filter.as_mut().is_some_and(|filter| !filter(frame)) {
                break;
            }
            packets.push(packet);
        }
    }
    let range = opened.packet_range();
    let lend = &move |index| port.lend(first + index).map(|loan| loan.slice(range.clone()));
    let origin = Origin::Network(opened.network);
    sink.take(&Run { origin, to: opened.to(), packets: &packets, crowded, looped: false, lend });
    Ok(next)
}

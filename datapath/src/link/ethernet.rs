//! Runs as Ethernet frames on a port: the outer headers and the ICRC, each way.

use arrayvec::ArrayVec;

use super::seam::{Filter, Outbound, Run, Sink, Writer};
use crate::counters::{DropReason, Drops};
use crate::port::{Frame, Port};
use crate::wire::{OpenedFrame, Outer};

/// The most frames that one step takes from a port.
const BATCH_FRAMES: usize = 64;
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
    /// A full ring raises no pause frame, so senders are told to slow down well before that, but
    /// only while it is still filling: they would otherwise be cut again and again as it drains.
    fn is_falling_behind(&mut self, occupancy: f32) -> bool {
        std::mem::replace(&mut self.occupancy, occupancy) <= occupancy && occupancy > CROWDED
    }
}

/// A port that carries runs. Every port does, each by a loop that is compiled for it.
pub trait EthernetPort: Port {
    /// As [`Link::send`](super::Link::send).
    fn send_run(&mut self, run: &Outbound<'_>, write: &mut Writer<'_>) -> u32;

    /// As [`Link::receive`](super::Link::receive).
    fn receive_runs(
        &mut self,
        intake: &mut Intake,
        sink: &mut dyn Sink,
        filter: Option<&mut Filter<'_>>,
    ) -> usize;

    /// Queues a copy of `frame`, and returns whether there was room.
    fn send_frame(&mut self, frame: Frame<'_>) -> bool;
}

impl<P: Port> EthernetPort for P {
    fn send_run(&mut self, run: &Outbound<'_>, write: &mut Writer<'_>) -> u32 {
        let outer = outer(run);
        for index in 0..run.packets {
            if !self.reserve(outer.frame_bytes()).is_some_and(|frame| write(index, &mut outer.begin(frame))) {
                return index;
            }
            self.commit();
        }
        run.packets
    }

    #[inline]
    fn receive_runs(
        &mut self,
        intake: &mut Intake,
        sink: &mut dyn Sink,
        filter: Option<&mut Filter<'_>>,
    ) -> usize {
        // Short steps, so that CNPs can follow each other closely enough to have an effect.
        let limit = if intake.occupancy > CROWDED { BATCH_FRAMES / 4 } else { BATCH_FRAMES };
        let frames = self.receive(limit);
        if frames != 0 {
            let crowded = frames == limit && intake.is_falling_behind(self.occupancy());
            deliver(self, Batch { frames, crowded, looped: false }, &mut intake.drops, sink, filter);
        }
        frames
    }

    #[inline]
    fn send_frame(&mut self, frame: Frame<'_>) -> bool {
        self.reserve(frame.len()).map(|mut room| room.copy_from(frame)).map(|()| self.commit()).is_some()
    }
}

/// The outer headers that every frame of a run has.
#[inline]
pub(super) fn outer(run: &Outbound<'_>) -> Outer {
    let (envelope, next_hop) = (&run.path.envelope, run.path.next_hop.mac().unwrap_or_default());
    match run.traffic_class {
        None => envelope.outer(next_hop, run.bytes),
        Some(traffic_class) => envelope.with_traffic_class(traffic_class).outer(next_hop, run.bytes),
    }
}

/// The frames that a port has just taken, and what their runs will say of it.
pub(super) struct Batch {
    pub frames: usize,
    pub crowded: bool,
    pub looped: bool,
}

/// Cuts a batch into runs for `sink`, and releases it.
#[inline(never)]
pub(super) fn deliver(
    port: &mut impl Port,
    Batch { frames, crowded, looped }: Batch,
    drops: &mut Drops,
    sink: &mut dyn Sink,
    mut filter: Option<&mut Filter<'_>>,
) {
    let mut is_taken = |frame: Frame<'_>| filter.as_mut().is_none_or(|filter| filter(frame));
    let mut next = 0;
    while next < frames {
        let (port, first) = (&*port, next);
        let frame = port.frame(first);
        next += 1;
        let opened = match is_taken(frame).then(|| OpenedFrame::new(frame)) {
            Some(Ok(opened)) if opened.is_intact() => opened,
            refused => {
                refused.inspect(|it| drops.count(it.map_or_else(Into::into, |_| DropReason::BadIcrc)));
                continue;
            }
        };
        let mut packets = ArrayVec::<_, BATCH_FRAMES>::new();
        packets.push(opened.packet());
        let mut bytes = frame.len();
        while next < frames
            && bytes < RUN_BYTES
            && !packets.is_full()
            && let frame = port.frame(next)
            && let Some(packet) = opened.follower(frame)
        {
            next += 1;
            if !is_taken(frame) {
                break;
            }
            packets.push(packet);
            bytes += frame.len();
        }
        let lend = &|index| port.lend(first + index).map(|loan| loan.slice(opened.packet_range()));
        sink.take(&Run {
            network: &opened.network,
            to: opened.to(),
            packets: &packets,
            crowded,
            looped,
            lend,
        });
    }
    port.release();
}

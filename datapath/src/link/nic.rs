//! The link of a device with Ethernet ports. What it sends to itself goes round a lane.

use std::io;

use super::ethernet::{EthernetPort, Intake};
use super::lane::Lane;
use super::seam::{Filter, Link, Outbound, Sink, Sleeper, Writer, copy_lent};
use super::templates::Templates;
use crate::counters::{Counters, DropReason};
use crate::path::Path;
use crate::port::{Frame, Handover, LentFrame};
use crate::wire::{Header, Qpn};

/// One worker's ports, on the first of which it sends.
pub struct Nic {
    /// Queues of an interface, or rings to whoever has them.
    pub ports: Vec<Box<dyn EthernetPort>>,
    /// This and the next serve the ports of a link that wraps this one, too.
    pub intake: Intake,
    /// For frames that are sent.
    pub templates: Templates,
    has_carrier: bool,
    loop_in: Lane,
    loop_out: Lane,
    looping_frames: usize,
    pauses: u64,
}

impl Nic {
    /// A link on these ports, which may be none.
    pub fn new(ports: Vec<Box<dyn EthernetPort>>) -> io::Result<Self> {
        let ([loop_in, loop_out], (intake, templates)) = (Lane::pair()?, Default::default());
        Ok(Self {
            ports,
            intake,
            templates,
            has_carrier: true,
            loop_in,
            loop_out,
            looping_frames: 0,
            pauses: 0,
        })
    }

    /// The port to send on, while the network can be reached.
    #[inline]
    pub fn uplink(&mut self) -> Option<&mut (dyn EthernetPort + 'static)> {
        self.ports.first_mut().filter(|_| self.has_carrier).map(Box::as_mut)
    }

    /// Sends a run on that port, whatever its path says.
    #[inline]
    pub fn send_out(&mut self, run: &Outbound<'_>, write: &mut Writer<'_>) -> u32 {
        match self.ports.first_mut().filter(|_| self.has_carrier) {
            Some(port) => port.send_run(self.templates.of(run), run, write),
            None => self.discard(run, write, DropReason::LinkDown),
        }
    }

    /// Counts a run as sent and dropped. It is still written, since that is what checks its keys.
    #[cold]
    pub fn discard(&mut self, run: &Outbound<'_>, write: &mut Writer<'_>, reason: DropReason) -> u32 {
        let template = self.templates.of(run);
        let Some(frame) = self.loop_in.reserve_frame(template.frame_bytes()) else { return 0 };
        let room = &mut template.begin(frame.into());
        let packets = (0..run.packets).take_while(|&index| write(index, room)).count();
        self.intake.drops.add(reason, packets as u64);
        packets as u32
    }

    /// Sends one datagram whose recipients only its contents tell. A multicast one goes to the network.
    /// `is_ours` sees the frame, and says whether this device gets it.
    #[inline(never)]
    pub fn send_datagram(
        &mut self,
        run: &Outbound<'_>,
        write: &mut Writer<'_>,
        is_ours: impl FnOnce(Frame<'_>) -> bool,
    ) -> u32 {
        let template = self.templates.of(run);
        let Some(frame) = self.loop_in.reserve_frame(template.frame_bytes()) else { return 0 };
        let mut room = template.begin(frame.into());
        let mut network = self.ports.first_mut().filter(|_| self.has_carrier && run.to == Qpn::MULTICAST);
        if network.as_mut().is_some_and(|port| port.reserve(template.frame_bytes()).is_none())
            || !write(0, &mut room)
        {
            return 0;
        }
        network.map(|port| port.send_frame(room.frame()));
        if is_ours(room.frame()) {
            self.loop_in.commit();
            self.looping_frames += 1;
        }
        1
    }

    /// Has the device receive a frame that was taken from a port earlier. Returns whether there was room.
    pub fn loop_back(&mut self, frame: Frame<'_>) -> bool {
        let is_sent = self.loop_in.send_frame(frame);
        self.looping_frames += usize::from(is_sent);
        is_sent
    }

    /// Nothing that the device sends itself is lost: it stays in the ring until there is room for it.
    #[inline(never)]
    fn receive_looped(&mut self, sink: &mut dyn Sink) -> usize {
        let frames = self.loop_out.receive(sink.room(), &mut self.intake.drops, sink, None);
        self.pauses += u64::from(frames == 0);
        self.looping_frames -= frames;
        frames
    }
}

impl Link for Nic {
    #[inline]
    fn send(&mut self, run: &Outbound<'_>, write: &mut Writer<'_>) -> u32 {
        if run.to == Qpn::MULTICAST {
            self.send_datagram(run, write, |_| true)
        } else if run.path.local {
            let sent = self.loop_in.send(&mut self.templates, run, write);
            self.looping_frames += sent as usize;
            sent
        } else {
            self.send_out(run, write)
        }
    }

    fn send_lent(
        &mut self,
        path: &Path,
        header: &Header,
        bytes: usize,
        mut frame: LentFrame<'_>,
    ) -> Handover {
        let Some(port) = self.uplink().filter(|_| !path.local && header.destination != Qpn::MULTICAST) else {
            return copy_lent(self, path, header, bytes, &frame);
        };
        path.envelope.seal(&mut frame.frame_mut(), path.next_hop.mac().unwrap_or_default(), header, bytes);
        port.send_lent(frame)
    }

    fn has_trains(&self) -> bool {
        self.ports.first().is_some_and(|port| port.has_trains())
    }

    #[inline]
    fn flush(&mut self) -> bool {
        let is_looping = self.looping_frames != 0;
        if is_looping {
            self.loop_in.flush();
        }
        // Frames that a link or a bond's port took down with it may stay in their ring, and keep nobody awake.
        self.ports.iter_mut().skip(1).for_each(|port| _ = port.flush());
        self.ports.first_mut().is_some_and(|port| port.flush()) && self.has_carrier || is_looping
    }

    #[inline]
    fn receive(&mut self, sink: &mut dyn Sink, mut filter: Option<&mut Filter<'_>>) -> usize {
        let mut frames = if self.looping_frames == 0 { 0 } else { self.receive_looped(sink) };
        for port in &mut self.ports {
            frames += port.receive_runs(&mut self.intake, sink, filter.as_deref_mut());
        }
        frames
    }

    fn watch(&mut self, mut sleeper: Option<&mut Sleeper<'_>>) -> bool {
        let is_waiting = self.loop_out.watch(&mut sleeper);
        self.ports.iter_mut().fold(is_waiting, |is_waiting, port| port.watch_for(&mut sleeper) | is_waiting)
    }

    fn set_carrier(&mut self, has_carrier: bool) {
        self.has_carrier = has_carrier;
    }

    fn counters(&mut self) -> Counters {
        let mut drops = self.intake.drops;
        self.ports.iter().for_each(|port| drops.include(port.drops()));
        Counters { drops, receive_pauses: self.pauses, ..Counters::default() }
    }
}

//! What a link is, and what passes to and from it.

use std::os::fd::BorrowedFd;

use super::origin::Origin;
use crate::counters::Counters;
use crate::path::Path;
use crate::port::shm::Cursors;
use crate::port::{Frame, Handover, LentFrame, Loan};
use crate::time::Instant;
use crate::wire::{Header, Mtu, Qpn, Room, Service};

/// A run that is to be sent.
#[derive(Clone, Copy)]
pub struct Outbound<'a> {
    /// The way to its host.
    pub path: &'a Path,
    /// The queue pair there.
    pub to: Qpn,
    /// How many packets it has.
    pub packets: u32,
    /// The size of each, from the BTH through the padding.
    pub bytes: usize,
    /// How much of that is headers.
    pub header_bytes: usize,
    /// The traffic class and the VLAN priority, if they are not the path's.
    pub marking: Option<(u8, u8)>,
    /// What it is, to a lane. Any other link makes frames.
    pub form: Form,
}

/// What a lane carries for each packet of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// The packet from its BTH on, if that is [welcome](Welcome).
    Packet,
    /// The whole frame.
    Frame,
    /// A packet that stands for several of this MTU.
    Span(Mtu),
    /// The same, with an offer in place of the payload.
    Offer(Mtu),
}

bitflags::bitflags! {
    /// What a process on this host takes beside frames.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Welcome: u32 {
        /// Packets with nothing below their BTH: [`Form::Packet`].
        const BARE = 1;
        /// Payloads that are not cut at the MTU: [`Form::Span`].
        const SPANS = 1 << 1;
        /// Payloads that it must pull: [`Form::Offer`].
        const OFFERS = 1 << 2;
    }
}

impl<'a> Outbound<'a> {
    /// A run of just the packet that has this header.
    #[inline]
    pub fn one(path: &'a Path, header: &Header, payload_bytes: usize) -> Self {
        let bytes = header.opcode.packet_bytes(payload_bytes);
        let form =
            if header.opcode.belongs_to(Service::UnreliableDatagram) { Form::Frame } else { Form::Packet };
        Self {
            path,
            to: header.destination,
            packets: 1,
            bytes,
            header_bytes: header.opcode.header_bytes(),
            marking: None,
            form,
        }
    }
}

/// Writes and seals the packet with this index in its run. Returning `false` ends the run before it.
pub type Writer<'a> = dyn FnMut(u32, &mut Room<'_>) -> bool + 'a;

/// A run that has arrived intact. Its packets agree in the first eight bytes of their BTHs.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    /// What the transport needs of all that lay below the BTH.
    pub origin: Origin<'a>,
    /// The queue pair that it is for.
    pub to: Qpn,
    /// One at least, each from the BTH through the padding.
    pub packets: &'a [Frame<'a>],
    /// Whether the ring that it came from is filling up.
    pub crowded: bool,
    /// Whether this device sent it.
    pub looped: bool,
    /// Lets the packet with this index outlive the run uncopied, where the link can.
    pub lend: &'a dyn Fn(usize) -> Option<Loan>,
}

impl<'a> Run<'a> {
    /// A run of one packet that came from no ring.
    pub fn one(origin: Origin<'a>, to: Qpn, packet: &'a Frame<'a>) -> Self {
        let packets = std::slice::from_ref(packet);
        Self { origin, to, packets, crowded: false, looped: false, lend: &|_| None }
    }
}

/// Whoever takes a link's runs.
pub trait Sink {
    /// Deals with every packet of the run, if only by counting it as dropped.
    fn take(&mut self, run: &Run<'_>);

    /// How many packets it can take now without dropping any, for a link that can keep the rest.
    fn room(&self) -> usize;
}

/// Sees each frame from outside the device before any check, and says whether to take it.
pub type Filter<'a> = dyn FnMut(Frame<'_>) -> bool + 'a;

/// Is given each descriptor to sleep on, and says whether that one ended the last sleep.
pub type Sleeper<'a> = dyn FnMut(BorrowedFd<'_>) -> bool + 'a;

/// All the ways into and out of one worker. No method blocks or allocates.
pub trait Link: Send {
    /// Has `write` make the packets of a run in turn, for as long as there is room. Returns how many
    /// count as sent. A link that must drop them has them written all the same.
    fn send(&mut self, run: &Outbound<'_>, write: &mut Writer<'_>) -> u32;

    /// Sends a packet whose payload is in place at the end of a lent frame.
    fn send_lent(&mut self, path: &Path, header: &Header, bytes: usize, frame: LentFrame<'_>) -> Handover {
        copy_lent(self, path, header, bytes, &frame)
    }

    /// What the process on this host that has a queue pair takes just now.
    fn welcome(&self, _to: Qpn) -> Welcome {
        Welcome::empty()
    }

    /// How far the next process on the way to a queue pair has read, if that is on this host.
    fn cursors(&self, _path: &Path, _to: Qpn) -> Option<Cursors> {
        None
    }

    /// Whether it waits for a process on this host that should be running, and so may need this very core.
    fn awaits_process(&mut self, _now: Instant) -> bool {
        false
    }

    /// Whether it gathers packets into long buffers, and sends those by itself. A flush then cuts one short.
    fn has_trains(&self) -> bool {
        false
    }

    /// Lets go of what was sent. Returns whether it needs another step even if nothing arrives.
    fn flush(&mut self) -> bool;

    /// Whether a datagram that counts as sent still waits for one of its recipients.
    fn is_holding(&self) -> bool {
        false
    }

    /// Gives `sink` a bounded batch, and returns how many frames moved.
    fn receive(&mut self, sink: &mut dyn Sink, filter: Option<&mut Filter<'_>>) -> usize;

    /// Names the descriptors to a thread that is about to sleep on them, or says that none is asleep. Returns
    /// whether frames are waiting that no descriptor will announce.
    fn watch(&mut self, sleeper: Option<&mut Sleeper<'_>>) -> bool;

    /// Without a carrier, packets for the network are counted and dropped, so that timers keep running.
    fn set_carrier(&mut self, has_carrier: bool);

    /// What it has counted so far. May make a system call.
    fn counters(&mut self) -> Counters;
}

/// Sends a copy of a lent frame's payload, on a link that cannot send the frame itself.
pub fn copy_lent(
    link: &mut (impl Link + ?Sized),
    path: &Path,
    header: &Header,
    bytes: usize,
    frame: &LentFrame<'_>,
) -> Handover {
    let at = path.envelope.payload_offset(header);
    let payload = frame.frame().slice(at..at + bytes);
    let write = &mut |_, room: &mut Room<'_>| {
        room.write_copy(header, payload);
        true
    };
    Handover::of_copy(link.send(&Outbound::one(path, header, bytes), write) != 0)
}

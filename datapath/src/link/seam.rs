//! What a link is, and what passes to and from it.

use std::os::fd::BorrowedFd;

use crate::counters::Counters;
use crate::path::Path;
use crate::port::{Frame, Handover, LentFrame, Loan};
use crate::wire::{Header, Network, Qpn, Room};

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
    /// DSCP and ECN, if they are not the path's.
    pub traffic_class: Option<u8>,
}

impl<'a> Outbound<'a> {
    /// A run of just the packet that has this header.
    #[inline]
    pub fn one(path: &'a Path, header: &Header, payload_bytes: usize) -> Self {
        let bytes = header.opcode.packet_bytes(payload_bytes);
        Self { path, to: header.destination, packets: 1, bytes, traffic_class: None }
    }
}

/// Writes and seals the packet with this index in its run. Returning `false` ends the run before it.
pub type Writer<'a> = dyn FnMut(u32, &mut Room<'_>) -> bool + 'a;

/// A run that has arrived intact. Its packets agree in the first eight bytes of their BTHs.
#[derive(Clone, Copy)]
pub struct Run<'a> {
    /// What the transport needs of the outer headers.
    pub network: Network<'a>,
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
    pub fn one(network: Network<'a>, to: Qpn, packet: &'a Frame<'a>) -> Self {
        let packets = std::slice::from_ref(packet);
        Self { network, to, packets, crowded: false, looped: false, lend: &|_| None }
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

/// All the ways into and out of one worker. No method blocks or allocates.
pub trait Link: Send {
    /// Has `write` make the packets of a run in turn, for as long as there is room. Returns how many
    /// count as sent. A link that must drop them has them written all the same.
    fn send(&mut self, run: &Outbound<'_>, write: &mut Writer<'_>) -> u32;

    /// Sends a packet whose payload is in place at the end of a lent frame.
    fn send_lent(&mut self, path: &Path, header: &Header, bytes: usize, frame: LentFrame<'_>) -> Handover {
        copy_lent(self, path, header, bytes, &frame)
    }

    /// Lets go of what was sent. Returns whether it needs another step even if nothing arrives.
    fn flush(&mut self) -> bool;

    /// Whether a datagram that counts as sent still waits for one of its recipients.
    fn is_holding(&self) -> bool {
        false
    }

    /// Gives `sink` a bounded batch, and returns how many frames moved.
    fn receive(&mut self, sink: &mut dyn Sink, filter: Option<&mut Filter<'_>>) -> usize;

    /// Names the descriptors to a thread that is about to sleep on them, or says that none is asleep.
    fn watch(&mut self, sleeper: Option<&mut dyn FnMut(BorrowedFd<'_>)>);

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

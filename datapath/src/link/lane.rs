//! The same-host link: runs as records on a ring that two processes share, or that a device loops to itself.
//!
//! A record is a [`Label`], which says where the rest starts and what [form](Form) it has. A connected
//! packet goes bare: it has nothing below its BTH, and no ICRC. Only a datagram, whose receiver is shown its IP
//! header, and whatever a capture must see are whole frames.
//!
//! The other end can rewrite a record at any moment. Lengths and labels are read once, and a run reaches only
//! the queue pairs that are connected to the process at that end.

use std::io;

use arrayvec::ArrayVec;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::ethernet::EthernetPort;
use super::origin::{Origin, Sender, Span};
use super::seam::{Filter, Form, Outbound, Run, Sink, Sleeper, Welcome, Writer};
use super::templates::Templates;
use crate::counters::{DropReason, Drops};
use crate::port::shm::{Cursors, ShmPort, record_offset};
use crate::port::{Frame, MAX_FRAME_BYTES, Port, PortDrops};
use crate::wire::{Bth, Mtu, OpenedFrame, Qpn, Room, block_of, flow_digest};

/// The most records that one step takes, and the same after a span, which takes microseconds.
const BATCH_RECORDS: usize = 64;
const BATCH_SPANS: usize = 4;
/// From this size a payload starts on a cache line.
const ALIGNED_BYTES: usize = 256;
const LINE_BYTES: usize = 64;

/// A label of zeros is a frame's.
const PACKET: u8 = 0x10;
/// These two have the sender's MTU in their low bits.
const SPAN: u8 = 0x20;
const OFFER: u8 = 0x30;
const MTU_BITS: u8 = 0x0f;

#[derive(Clone, Copy, Default, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Label {
    form: u8,
    /// Bytes to pass over.
    gap: u8,
    /// Stands for a bare packet's two addresses.
    flow: [u8; 4],
}

impl Label {
    #[inline]
    fn split(record: &[u8]) -> Option<(Self, &[u8])> {
        let (label, rest) = Self::read_from_prefix(record).ok()?;
        Some((label, rest.get(label.gap.into()..)?))
    }
}

/// One end of a ring each way.
pub struct Lane {
    port: ShmPort,
    /// The block at the other end, unless that is this device.
    block: Option<u8>,
    /// Its process, if we may pull from that.
    holder: Option<u32>,
    welcome: Welcome,
    /// What the other end has been told of that. It is nothing while a capture is on.
    shown: Welcome,
    batch_records: usize,
}

impl Lane {
    /// A lane to the process that has `block`. Spans are welcome unless they may have to be handed to
    /// another worker, and offers if there is a `holder` to pull them from.
    pub fn new(port: ShmPort, block: u8, has_one_worker: bool, holder: Option<u32>) -> Self {
        let mut welcome = Welcome::BARE;
        welcome.set(Welcome::SPANS, has_one_worker);
        welcome.set(Welcome::OFFERS, holder.is_some());
        let (shown, batch_records) = (Welcome::empty(), BATCH_RECORDS);
        Self { port, block: Some(block), holder, welcome, shown, batch_records }
    }

    /// The sending and the receiving end of a device's loop. It takes no spans, which are written for another core.
    pub(super) fn pair() -> io::Result<[Self; 2]> {
        Ok(<[_; 2]>::from(ShmPort::pair()?).map(|port| {
            let mut lane = Self { block: None, ..Self::new(port, 0, false, None) };
            lane.show(lane.welcome);
            lane
        }))
    }

    /// What the other end takes.
    #[inline]
    pub fn welcome(&self) -> Welcome {
        Welcome::from_bits_truncate(self.port.their_word())
    }

    /// Tells the other end what this one takes, if that has changed.
    #[inline]
    fn show(&mut self, welcome: Welcome) {
        if self.shown != welcome {
            self.shown = welcome;
            self.port.set_word(welcome.bits());
        }
    }

    /// Whether there is room for this much from a BTH on, in any form.
    #[inline]
    pub fn has_room(&mut self, packet_bytes: usize) -> bool {
        self.port.has_room(packet_bytes + 2 * LINE_BYTES)
    }

    /// Room for a frame, which [`commit`](Self::commit) sends.
    #[inline]
    pub(super) fn reserve_frame(&mut self, bytes: usize) -> Option<&mut [u8]> {
        self.reserve(Label::default(), bytes)
    }

    #[inline]
    fn reserve(&mut self, label: Label, bytes: usize) -> Option<&mut [u8]> {
        let start = size_of::<Label>() + usize::from(label.gap);
        let record = self.port.reserve(start + bytes)?.head;
        label.write_to_prefix(record).ok()?;
        record.get_mut(start..)
    }

    #[inline]
    pub(super) fn commit(&mut self) {
        self.port.commit();
    }

    /// Queues a copy of `frame`, and returns whether there was room.
    pub fn send_frame(&mut self, frame: Frame<'_>) -> bool {
        let Some(room) = self.reserve_frame(frame.len()) else { return false };
        frame.copy_to(room);
        self.commit();
        true
    }

    /// As [`Link::send`](super::Link::send).
    #[inline]
    pub fn send(&mut self, templates: &mut Templates, run: &Outbound<'_>, write: &mut Writer<'_>) -> u32 {
        let form = match run.form {
            Form::Packet if self.welcome().contains(Welcome::BARE) => PACKET,
            Form::Span(mtu) => SPAN | mtu as u8,
            Form::Offer(mtu) => OFFER | mtu as u8,
            Form::Packet | Form::Frame => return self.send_frames(templates, run, write),
        };
        let payload_at = record_offset(size_of::<Label>() + run.header_bytes);
        let gap = if run.bytes < ALIGNED_BYTES { 0 } else { payload_at.wrapping_neg() % LINE_BYTES } as u8;
        let label = Label { form, gap, flow: run.path.envelope.digest().to_ne_bytes() };
        for index in 0..run.packets {
            if !self.reserve(label, run.bytes).is_some_and(|packet| write(index, &mut Room::bare(packet))) {
                return index;
            }
            self.commit();
        }
        if run.form != Form::Packet {
            // The other end starts on it while we make the next.
            self.flush();
        }
        run.packets
    }

    #[inline(never)]
    fn send_frames(&mut self, templates: &mut Templates, run: &Outbound<'_>, write: &mut Writer<'_>) -> u32 {
        let template = templates.of(run);
        let is_sent = |&index: &u32| {
            let frame = self.reserve_frame(template.frame_bytes());
            let is_written = frame.is_some_and(|frame| write(index, &mut template.begin(frame.into())));
            is_written.then(|| self.commit()).is_some()
        };
        (0..run.packets).take_while(is_sent).count() as u32
    }

    /// Lets go of what was sent.
    #[inline]
    pub fn flush(&mut self) {
        self.port.flush();
    }

    /// Gives `sink` up to `limit` records, and returns how many. The rest stay on the ring.
    #[inline]
    pub fn receive(
        &mut self,
        limit: usize,
        drops: &mut Drops,
        sink: &mut dyn Sink,
        filter: Option<&mut Filter<'_>>,
    ) -> usize {
        self.show(if filter.is_some() { Welcome::empty() } else { self.welcome });
        let records = self.port.receive(limit.min(self.batch_records));
        if records != 0 {
            self.deliver(records, drops, sink, filter);
        }
        records
    }

    #[inline(never)]
    fn deliver(
        &mut self,
        records: usize,
        drops: &mut Drops,
        sink: &mut dyn Sink,
        mut filter: Option<&mut Filter<'_>>,
    ) {
        let (mut next, mut batch_records) = (0, BATCH_RECORDS);
        while next < records {
            let record = Label::split(self.port.frame(next).head);
            next += 1;
            let outcome = match record {
                None => Err(DropReason::Truncated),
                Some((label, span)) if label.form >= SPAN => {
                    batch_records = BATCH_SPANS;
                    self.take_span(label, span, sink)
                }
                Some((_, contents)) if contents.len() > MAX_FRAME_BYTES => Err(DropReason::Oversize),
                Some((label, packet)) if label.form == PACKET => {
                    self.take_packets(label, packet, next..records, sink).map(|followers| next += followers)
                }
                Some((_, frame)) if filter.as_mut().is_some_and(|filter| !filter(frame.into())) => Ok(()),
                Some((_, frame)) => self.take_frame(frame, sink),
            };
            outcome.unwrap_or_else(|reason| drops.count(reason));
        }
        self.batch_records = batch_records;
        self.port.release();
    }

    /// Takes a bare packet, and those of the records `after` it that are alike. Returns how many they were.
    #[inline]
    fn take_packets(
        &self,
        label: Label,
        first: &[u8],
        after: std::ops::Range<usize>,
        sink: &mut dyn Sink,
    ) -> Result<usize, DropReason> {
        let bth = *Bth::of(first).ok_or(DropReason::Truncated)?;
        let mut packets = ArrayVec::<Frame<'_>, BATCH_RECORDS>::new();
        packets.push(first.into());
        for index in after {
            match Label::split(self.port.frame(index).head) {
                Some((theirs, packet))
                    if theirs == label
                        && packet.len() == first.len()
                        && packet.first_chunk::<8>() == bth.as_bytes().first_chunk() =>
                {
                    packets.push(packet.into())
                }
                _ => break,
            }
        }
        let sender = self.sender(bth.destination(), u32::from_ne_bytes(label.flow), None);
        self.hand_on(Origin::Process(sender, None), bth.destination(), &packets, sink);
        Ok(packets.len() - 1)
    }

    #[inline(never)]
    fn take_span(&self, label: Label, packet: &[u8], sink: &mut dyn Sink) -> Result<(), DropReason> {
        let to = Bth::of(packet).ok_or(DropReason::Truncated)?.destination();
        let mtu = Mtu::from_code((label.form & MTU_BITS).into()).ok_or(DropReason::Invalid)?;
        let holder = match label.form & !MTU_BITS {
            SPAN => None,
            OFFER => Some(self.holder.ok_or(DropReason::NotPulled)?),
            _ => return Err(DropReason::Invalid),
        };
        let sender = self.sender(to, u32::from_ne_bytes(label.flow), Some(Span { mtu, holder }));
        self.hand_on(Origin::Process(sender, None), to, &[packet.into()], sink);
        Ok(())
    }

    #[inline(never)]
    fn take_frame(&self, frame: &[u8], sink: &mut dyn Sink) -> Result<(), DropReason> {
        let frame = Some(OpenedFrame::new(frame.into())?).filter(OpenedFrame::is_intact);
        let frame @ OpenedFrame { network, .. } = frame.ok_or(DropReason::BadIcrc)?;
        let to = frame.to();
        let sender = self.sender(to, flow_digest(network.source(), network.destination()), None);
        self.hand_on(Origin::Process(sender, Some(network)), to, &[frame.packet()], sink);
        Ok(())
    }

    #[inline]
    fn sender(&self, to: Qpn, flow: u32, span: Option<Span>) -> Sender {
        Sender { block: self.block.unwrap_or(block_of(to)), flow, span }
    }

    #[inline]
    fn hand_on(&self, origin: Origin<'_>, to: Qpn, packets: &[Frame<'_>], sink: &mut dyn Sink) {
        sink.take(&Run {
            origin,
            to,
            packets,
            crowded: false,
            looped: self.block.is_none(),
            lend: &|_| None,
        });
    }

    /// How far the other end has read of what was sent.
    #[inline]
    pub fn cursors(&self) -> Cursors {
        self.port.cursors()
    }

    /// As [`Link::watch`](super::Link::watch).
    pub fn watch(&mut self, sleeper: &mut Option<&mut Sleeper<'_>>) -> bool {
        self.port.watch_for(sleeper)
    }

    /// A lane loses no record, so this counts only that its ring is broken.
    pub fn drops(&self) -> PortDrops {
        self.port.drops()
    }
}

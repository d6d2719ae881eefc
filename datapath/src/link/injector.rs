//! Injected faults, which lose, damage, repeat and delay what passes through a link.
//!
//! They see only their own device's packets, and not those that the device passes on for other processes. Each
//! but an outage acts in one direction, so a packet between two devices that both have it runs the risk once.

use super::delay::{self, DelayQueue};
use super::seam::{Filter, Form, Link, Outbound, Run, Sink, Writer};
use super::wrapped::Wrapper;
use crate::counters::{Counters, DropReason};
use crate::port::MAX_FRAME_BYTES;
use crate::time::{Instant, Nanos};
use crate::trigger::Trigger;
use crate::wire::Room;

/// How long a reordered packet waits for others to pass it.
const REORDER_LAG: Nanos = Nanos::micros(200);

/// What can be done to a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PacketFault {
    /// It arrives, and is dropped.
    Loss,
    /// It arrives twice.
    Duplication,
    /// It arrives a little late.
    Reordering,
    /// It arrives this late.
    Delay(Nanos),
    /// It counts as sent, and is dropped.
    SendLoss,
    /// It is sent with a wrong ICRC.
    Corruption,
    /// It is dropped, whichever way it goes.
    Outage,
}

impl PacketFault {
    /// The memory that a worker with this fault keeps packets in.
    pub fn memory_bytes(self) -> usize {
        let holds = matches!(self, Self::Reordering | Self::Delay(_));
        if holds { delay::CAPACITY * MAX_FRAME_BYTES } else { 0 }
    }
}

/// What becomes of a packet that is to be sent.
#[derive(Clone, Copy)]
enum Fate {
    Intact,
    Corrupted,
    Dropped(DropReason),
}

/// One worker's faults, and what they have done.
pub struct PacketFaults {
    triggers: Vec<(PacketFault, Trigger)>,
    start: Instant,
    delayed: DelayQueue,
    /// The choice for a packet that the link had no room for, so that trying again draws no other.
    next_fate: Option<Fate>,
    /// Where a packet that is dropped is written, since that is what checks its keys.
    scratch: Box<[u8]>,
    pub(crate) counters: Counters,
}

impl PacketFaults {
    /// The triggers' times count from `start`.
    pub fn new(triggers: Vec<(PacketFault, Trigger)>, start: Instant) -> Self {
        let holds = triggers.iter().any(|(fault, _)| fault.memory_bytes() != 0);
        Self {
            triggers,
            start,
            delayed: DelayQueue::new(if holds { delay::CAPACITY } else { 0 }),
            next_fate: None,
            scratch: vec![0; MAX_FRAME_BYTES].into(),
            counters: Counters::default(),
        }
    }

    /// When a packet that it keeps must next be received.
    pub(crate) fn next_deadline(&self) -> Instant {
        self.delayed.next_due()
    }

    fn is_on(&self, fault: PacketFault, at: Nanos) -> bool {
        self.triggers.iter().any(|(its, trigger)| *its == fault && trigger.is_on(at))
    }

    /// Every trigger of the fault sees the packet, so that none's count depends on another.
    fn strikes(&mut self, fault: PacketFault, at: Nanos) -> bool {
        let triggers = self.triggers.iter_mut().filter(|(its, _)| *its == fault);
        triggers.fold(false, |strikes, (_, trigger)| trigger.fires(at) | strikes)
    }

    fn choose_fate(&mut self, at: Nanos) -> Fate {
        if self.is_on(PacketFault::Outage, at) {
            return Fate::Dropped(DropReason::InjectedOutage);
        }
        self.next_fate.take().unwrap_or_else(|| match () {
            () if self.strikes(PacketFault::SendLoss, at) => Fate::Dropped(DropReason::InjectedLoss),
            () if self.strikes(PacketFault::Corruption, at) => Fate::Corrupted,
            () => Fate::Intact,
        })
    }

    /// Sends a run of one packet, and returns whether that counts as sent.
    fn send_packet(
        &mut self,
        link: &mut dyn Link,
        run: &Outbound<'_>,
        at: Nanos,
        write: &mut Writer<'_>,
    ) -> bool {
        let fate = self.choose_fate(at);
        let is_sent = match fate {
            Fate::Intact => link.send(run, write) != 0,
            Fate::Corrupted => {
                let frame = Outbound { form: Form::Frame, ..*run };
                link.send(&frame, &mut |index, room| write(index, room).then(|| room.spoil()).is_some()) != 0
            }
            Fate::Dropped(_) => write(0, &mut Room::bare(&mut self.scratch[..run.bytes])),
        };
        match (fate, is_sent) {
            (Fate::Intact, true) | (Fate::Dropped(DropReason::InjectedOutage), false) => {}
            (Fate::Corrupted, true) => self.counters.injected_corruptions += 1,
            (Fate::Dropped(reason), true) => self.counters.drops.count(reason),
            (_, false) => self.next_fate = Some(fate),
        }
        is_sent
    }

    /// How late a packet that has arrived is to be.
    fn choose_lateness(&mut self, at: Nanos) -> Nanos {
        let delay = |(fault, trigger): &(PacketFault, Trigger)| match fault {
            PacketFault::Delay(delay) if trigger.is_on(at) => delay.0,
            _ => 0,
        };
        let delay: u64 = self.triggers.iter().map(delay).sum();
        let is_reordered = self.strikes(PacketFault::Reordering, at);
        self.counters.injected_delays += u64::from(delay != 0);
        self.counters.injected_reorders += u64::from(is_reordered);
        Nanos(delay + if is_reordered { REORDER_LAG.0 } else { 0 })
    }

    /// Decides the fate of a run of one packet.
    fn arrive(&mut self, run: &Run<'_>, now: Instant, sink: &mut dyn Sink) {
        let at = now - self.start;
        if self.is_on(PacketFault::Outage, at) {
            return self.counters.drops.count(DropReason::InjectedOutage);
        }
        if self.strikes(PacketFault::Loss, at) {
            return self.counters.drops.count(DropReason::InjectedLoss);
        }
        let (lateness, is_repeated) = (self.choose_lateness(at), self.strikes(PacketFault::Duplication, at));
        self.counters.injected_duplicates += u64::from(is_repeated);
        // A frame can be lent only once.
        let duplicate = Run { lend: &|_| None, ..*run };
        for copy in [run].into_iter().chain(is_repeated.then_some(&duplicate)) {
            if lateness == Nanos(0) {
                sink.take(copy);
            } else if !self.delayed.hold(copy, copy.packets[0], now + lateness) {
                self.counters.drops.count(DropReason::InjectedQueueFull);
            }
        }
    }
}

/// A sink that gets only what the faults leave.
pub(crate) struct Arrivals<'a> {
    pub faults: &'a mut PacketFaults,
    pub sink: &'a mut dyn Sink,
}

impl Sink for Arrivals<'_> {
    fn take(&mut self, run: &Run<'_>) {
        // No span is welcome here. One that comes all the same is no packet, and cannot be kept.
        if run.origin.span().is_some() {
            return self.sink.take(run);
        }
        let now = Instant::now();
        for (index, packets) in run.packets.chunks(1).enumerate() {
            self.faults.arrive(&Run { packets, lend: &|_| (run.lend)(index), ..*run }, now, self.sink);
        }
    }

    fn room(&self) -> usize {
        self.sink.room()
    }
}

impl Wrapper for PacketFaults {
    fn send(&mut self, link: &mut dyn Link, run: &Outbound<'_>, write: &mut Writer<'_>) -> u32 {
        use PacketFault::{Corruption, Outage, SendLoss};
        let at = Instant::now() - self.start;
        if ![SendLoss, Corruption, Outage].into_iter().any(|fault| self.is_on(fault, at)) {
            return link.send(run, write);
        }
        let packet = Outbound { packets: 1, ..*run };
        let is_sent = |&index: &u32| self.send_packet(link, &packet, at, &mut |_, room| write(index, room));
        (0..run.packets).take_while(is_sent).count() as u32
    }

    fn receive(
        &mut self,
        link: &mut dyn Link,
        sink: &mut dyn Sink,
        mut filter: Option<&mut Filter<'_>>,
    ) -> usize {
        let released = self.delayed.release(Instant::now(), sink);
        // A filter of any kind has lanes ask for frames.
        let filter: &mut Filter<'_> = &mut |frame| filter.as_mut().is_none_or(|filter| filter(frame));
        released + link.receive(&mut Arrivals { faults: self, sink }, Some(filter))
    }
}

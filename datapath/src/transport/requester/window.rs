//! How many packets a requester may have in flight.
//!
//! Nothing on an AF_XDP path pushes back on a sender, so the window is what keeps the peer's ring
//! and the queues on the way from overflowing. It grows with progress and shrinks with loss.
//!
//! After a loss the requester first *probes*: it resends one packet and waits. The answer tells it
//! where to resume, which is far ahead if the responder kept what came after the gap.

const INITIAL_PACKETS: u32 = 32;
const MIN_PACKETS: u32 = 8;
const MAX_PACKETS: u32 = 256;
const MAX_ACK_INTERVAL: u32 = 32;

pub(super) struct Window {
    packets: u32,
    /// Up to here the window grows by a packet for each packet, and beyond by one for each window.
    threshold: u32,
    /// Progress towards the next packet of growth.
    credit: u32,
    probing: bool,
    /// Losses before this packet belong to a flight that has already shrunk the window.
    shrunk_until: u64,
}

impl Default for Window {
    fn default() -> Self {
        Self { packets: INITIAL_PACKETS, threshold: MAX_PACKETS, credit: 0, probing: false, shrunk_until: 0 }
    }
}

impl Window {
    #[inline]
    pub fn limit(&self) -> u32 {
        if self.probing { 1 } else { self.packets }
    }

    /// The most packets between requests for an ACK, so that the window never runs dry.
    #[inline]
    pub fn ack_interval(&self) -> u32 {
        (self.packets / 4).min(MAX_ACK_INTERVAL)
    }

    #[inline]
    pub fn note_progress(&mut self, packets: u32) {
        self.probing = false;
        if self.packets < self.threshold {
            self.packets = (self.packets + packets).min(self.threshold);
        } else if self.packets < MAX_PACKETS {
            self.credit += packets;
            if self.credit >= self.packets {
                (self.packets, self.credit) = (self.packets + 1, 0);
            }
        }
    }

    pub fn is_probing(&self) -> bool {
        self.probing
    }

    pub fn probe(&mut self) {
        self.probing = true;
    }

    /// Packet `missing` is lost, and further losses before `sent` are part of the same event.
    pub fn note_loss(&mut self, missing: u64, sent: u64) {
        self.probe();
        if missing >= self.shrunk_until {
            // The first loss ends a growth that doubled every round trip, so it overshot by more.
            let quarters = if self.shrunk_until == 0 { 2 } else { 3 };
            self.packets = (self.packets * quarters / 4).max(MIN_PACKETS);
            (self.threshold, self.credit, self.shrunk_until) = (self.packets, 0, sent);
        }
    }
}

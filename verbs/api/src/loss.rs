//! What one device can tell of loss, with no word from its peers.

use std::fmt;

use serde::{Deserialize, Serialize};

/// An estimate of loss from the gaps in both directions of RC: NAKs, and gaps in the responses to READs and atomics.
///
/// It falls short by lost ACKs, by packets that are lost side by side or at the end of a flight, and by those of UC and
/// UD. A packet that is only overtaken leaves a gap too. Retransmissions would say less: a peer that goes back resends
/// a whole window for one packet, and what the peer resends is not counted here at all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub struct LossSigns {
    /// One for each gap.
    pub lost_packets: u64,
    /// Those sent and those received.
    pub packets: u64,
    pub naks: u64,
    pub timeouts: u64,
    pub rnr_waits: u64,
    pub cnps: u64,
}

impl LossSigns {
    /// Reads them off counters that `count` gives by name.
    pub fn new(count: impl Fn(&str) -> u64) -> Self {
        let both_ways =
            |name: &str| count(&format!("sent_{name}")).saturating_add(count(&format!("received_{name}")));
        let naks = both_ways("naks");
        Self {
            lost_packets: naks.saturating_add(count("response_gaps")),
            packets: both_ways("packets"),
            naks,
            timeouts: count("timeouts"),
            rnr_waits: both_ways("rnr_naks"),
            cnps: both_ways("cnps"),
        }
    }

    /// The share of the packets that was lost.
    pub fn percent(&self) -> f64 {
        100.0 * self.lost_packets as f64 / self.packets.max(1) as f64
    }
}

/// The events, without the share.
impl fmt::Display for LossSigns {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { naks, timeouts, rnr_waits, cnps, .. } = self;
        write!(f, "{naks} NAKs, {timeouts} timeouts, {rnr_waits} RNR waits, {cnps} CNPs")
    }
}

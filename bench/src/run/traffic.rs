//! What the loop of a round asks of each kind of test.

use std::time::Instant;

use crate::endpoint::{Endpoint, Event};
use crate::error::Result;
use crate::exchange::{Channel, Note};
use crate::measure::{Findings, RoundTrips};

/// What an end does in a round.
pub trait Traffic {
    fn handle_event(&mut self, event: Event, endpoint: &mut Endpoint, channel: &mut Channel) -> Result<()>;
    fn handle_note(&mut self, note: Note) -> Result<()>;
    /// Called every 1 to 20 milliseconds, and on every step under `--verify`.
    fn handle_tick(&mut self, now: Instant, endpoint: &mut Endpoint, channel: &mut Channel) -> Result<()>;
    /// Posts what it can, and says whether that was anything.
    fn advance(&mut self, endpoint: &mut Endpoint, channel: &mut Channel) -> Result<bool>;
    /// Ends the round as if its time were up, where that is this end's to do.
    fn stop(&mut self, now: Instant);
    /// Those that this end has timed.
    fn round_trips(&self) -> Option<&RoundTrips>;
    /// Messages so far, where this end can tell.
    fn messages(&self) -> Option<u64>;
    /// The result, once there is nothing left to do.
    fn findings(&self) -> Option<Findings>;
}

//! Tests in which requests flow without an answer from the other application: all but the ping-pongs.

use std::time::Instant;

use super::requester::Requester;
use super::target::Target;
use super::traffic::Traffic;
use crate::endpoint::{Endpoint, Event};
use crate::error::{Error, Result};
use crate::exchange::{Channel, Note};
use crate::measure::{Findings, RoundTrips};
use crate::round::Round;
use crate::workload::Role;

/// The client's requester, the server's target, or under `-b` both.
pub struct Stream {
    role: Role,
    requester: Option<Requester>,
    target: Option<Target>,
}

impl Stream {
    pub fn new(round: Round) -> Self {
        let Round { workload, role, .. } = round;
        let target = workload.serves(role).then(|| Target::new(round));
        Self { role, target, requester: workload.requests(role).then(|| Requester::new(round)) }
    }
}

impl Traffic for Stream {
    fn handle_event(&mut self, event: Event, endpoint: &mut Endpoint, channel: &mut Channel) -> Result<()> {
        match (event, &mut self.requester, &mut self.target) {
            (Event::Sent { qp, count }, Some(requester), _) => {
                requester.handle_completion(qp, count, endpoint, channel)
            }
            (Event::Received(arrival), _, Some(target)) => target.handle_arrival(arrival, endpoint),
            _ => unreachable!("only a requester posts requests, and only a target receives"),
        }
    }

    fn handle_note(&mut self, note: Note) -> Result<()> {
        match (note, &mut self.requester, &mut self.target) {
            (Note::Credit { qp, limit }, Some(requester), _) => requester.handle_credit(qp, limit)?,
            (Note::Completed { qp, count }, _, Some(target)) => target.handle_completed(qp, count)?,
            (Note::Finished { messages }, _, Some(target)) => target.handle_finished(messages),
            _ => return Err(Error::new(Note::UNEXPECTED)),
        }
        Ok(())
    }

    fn handle_tick(&mut self, now: Instant, endpoint: &mut Endpoint, channel: &mut Channel) -> Result<()> {
        if let Some(requester) = &mut self.requester {
            requester.handle_tick(now, channel);
        }
        // A perftest client that is through starts the next barrier. A server gives no sign.
        let peer_is_through = match (self.role, &self.requester) {
            (Role::Client, Some(requester)) => requester.findings().is_some(),
            (Role::Client, None) => true,
            _ => channel.has_input(),
        };
        self.target
            .as_mut()
            .map_or(Ok(()), |target| target.handle_tick(now, peer_is_through, endpoint, channel))
    }

    fn advance(&mut self, endpoint: &mut Endpoint, _: &mut Channel) -> Result<bool> {
        self.requester.as_mut().map_or(Ok(false), |requester| requester.advance(endpoint))
    }

    fn stop(&mut self, now: Instant) {
        self.requester.iter_mut().for_each(|requester| requester.stop(now));
    }

    fn round_trips(&self) -> Option<&RoundTrips> {
        self.requester.as_ref()?.round_trips()
    }

    fn messages(&self) -> Option<u64> {
        self.requester.as_ref().map(Requester::completed).or_else(|| self.target.as_ref()?.received())
    }

    #[inline]
    fn findings(&self) -> Option<Findings> {
        let sent = self.requester.as_ref().map_or(Some(Findings::default()), Requester::findings)?;
        let served = self.target.as_ref().map_or(Some(Findings::default()), Target::findings)?;
        Some(sent.merge(served))
    }
}

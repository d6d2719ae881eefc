//! A link that shows a capture what passes through another.

use super::seam::{Filter, Form, Link, Outbound, Sink, Sleeper, Writer};
use super::tap::{Direction, Tap};
use crate::counters::Counters;
use crate::path::Path;
use crate::port::shm::Cursors;
use crate::wire::Qpn;

/// It has no way of its own for lent frames, so they are copied and seen like any other. Nor does it welcome
/// spans, and lanes carry frames both ways while it is on.
pub(crate) struct Capture<'a> {
    pub link: &'a mut dyn Link,
    pub tap: &'a Tap,
}

impl Link for Capture<'_> {
    fn send(&mut self, run: &Outbound<'_>, write: &mut Writer<'_>) -> u32 {
        self.link.send(&Outbound { form: Form::Frame, ..*run }, &mut |index, room| {
            write(index, room).then(|| self.tap.record(Direction::Sent, room.frame())).is_some()
        })
    }

    fn cursors(&self, path: &Path, to: Qpn) -> Option<Cursors> {
        self.link.cursors(path, to)
    }

    fn flush(&mut self) -> bool {
        self.link.flush()
    }

    fn is_holding(&self) -> bool {
        self.link.is_holding()
    }

    fn receive(&mut self, sink: &mut dyn Sink, mut filter: Option<&mut Filter<'_>>) -> usize {
        let record: &mut Filter<'_> = &mut |frame| {
            self.tap.record(Direction::Received, frame);
            filter.as_mut().is_none_or(|filter| filter(frame))
        };
        self.link.receive(sink, Some(record))
    }

    fn watch(&mut self, sleeper: Option<&mut Sleeper<'_>>) -> bool {
        self.link.watch(sleeper)
    }

    fn set_carrier(&mut self, has_carrier: bool) {
        self.link.set_carrier(has_carrier);
    }

    fn counters(&mut self) -> Counters {
        self.link.counters()
    }
}

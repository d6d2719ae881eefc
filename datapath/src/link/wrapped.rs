//! A link with something in front of it, which sees every packet as a frame.
//!
//! So lent frames are copied like any other, no span is welcome, and lanes carry frames both ways.

use super::seam::{Filter, Link, Outbound, Sink, Sleeper, Writer};
use crate::counters::Counters;
use crate::path::Path;
use crate::port::shm::Cursors;
use crate::wire::Qpn;

/// What a capture, or a set of injected faults, does in place of the link's own `send` and `receive`.
pub(crate) trait Wrapper: Send {
    fn send(&mut self, link: &mut dyn Link, run: &Outbound<'_>, write: &mut Writer<'_>) -> u32;

    fn receive(&mut self, link: &mut dyn Link, sink: &mut dyn Sink, filter: Option<&mut Filter<'_>>)
    -> usize;
}

pub(crate) struct Wrapped<'a, W> {
    pub link: &'a mut dyn Link,
    pub wrapper: &'a mut W,
}

impl<W: Wrapper> Link for Wrapped<'_, W> {
    fn send(&mut self, run: &Outbound<'_>, write: &mut Writer<'_>) -> u32 {
        self.wrapper.send(self.link, run, write)
    }

    fn receive(&mut self, sink: &mut dyn Sink, filter: Option<&mut Filter<'_>>) -> usize {
        self.wrapper.receive(self.link, sink, filter)
    }

    fn cursors(&self, path: &Path, to: Qpn) -> Option<Cursors> {
        self.link.cursors(path, to)
    }

    fn has_trains(&self) -> bool {
        self.link.has_trains()
    }

    fn flush(&mut self) -> bool {
        self.link.flush()
    }

    fn is_holding(&self) -> bool {
        self.link.is_holding()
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

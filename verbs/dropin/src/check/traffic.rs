//! Keeping the ledger in step with posts and completions.
//!
//! A request is entered before it is posted, since another thread may poll its completion at once, and is taken back if
//! it is refused.

use xroce::Device;

use super::buffers::{Answers, Suspicion};
use super::finding::Finding;
use super::ledger::{self, QpId};
use super::queues::{Excess, Kind, Occasion, Request};
use super::trace::Trace;
use crate::abi::sys::*;
use crate::abi::{Errno, Result};

/// How the real call ended.
pub(crate) struct Posted {
    pub outcome: Result<()>,
    /// How many of its last requests it has not taken.
    pub refused: usize,
}

impl Posted {
    pub fn all_or_none(outcome: Result<()>, requests: usize) -> Self {
        Self { outcome, refused: if outcome.is_ok() { 0 } else { requests } }
    }
}

/// Looks at the request that was posted last, which a loop that reuses one buffer has just overwritten.
pub(crate) fn check_latest_buffer() {
    let suspicion = ledger::lock().suspect_latest();
    suspicion.into_iter().for_each(Suspicion::settle);
}

/// This waits for a worker, so it is only for a post that may have a buffer to watch.
fn count_answers(qp: QpId) -> Option<Answers> {
    if Finding::ChangedBuffer.is_reported() {
        return None;
    }
    let (receiver, receives) = ledger::lock().receiver_of_answers(qp)?;
    Some(Answers::so_far(receiver, receives))
}

pub(crate) fn post_sends(qp: QpId, requests: Vec<Request>, post: impl FnOnce() -> Posted) -> Result<()> {
    check_latest_buffer();
    let answers = requests.iter().any(Request::lends_its_buffer).then(|| count_answers(qp)).flatten();
    enter_sends(qp, &Occasion { trace: Trace::here(), answers }, requests, post)
}

fn enter_sends(
    qp: QpId,
    occasion: &Occasion,
    requests: Vec<Request>,
    post: impl FnOnce() -> Posted,
) -> Result<()> {
    ledger::lock().edit(qp, |queues| requests.into_iter().for_each(|it| queues.post_send(it, occasion)));
    let Posted { outcome, refused } = post();
    let mut ledger = ledger::lock();
    ledger.edit(qp, |queues| {
        queues.withdraw_sends(refused);
        if outcome == Err(Errno(libc::ENOMEM)) {
            queues.excess_sends = Excess::Refused;
        }
    });
    ledger.check_room(qp);
    ledger.latest = Some(qp);
    outcome
}

/// `start` takes the send queue's lock, so answers are counted before it, whatever the batch comes to hold.
pub(crate) fn start_batch(qp: QpId, start: impl FnOnce()) {
    check_latest_buffer();
    let occasion = Occasion { trace: Trace::here(), answers: count_answers(qp) };
    start();
    ledger::lock().edit(qp, |queues| queues.batch = Some((occasion, Vec::new())));
}

pub(crate) fn edit_batch(qp: QpId, change: impl FnOnce(&mut Vec<Request>)) {
    ledger::lock().edit(qp, |queues| queues.batch.as_mut().map(|(_, requests)| change(requests)));
}

pub(crate) fn complete_batch(qp: QpId, complete: impl FnOnce() -> Result<()>) -> Result<()> {
    let batch = ledger::lock().edit(qp, |queues| queues.batch.take());
    let Some((occasion, requests)) = batch.flatten() else { return complete() };
    let count = requests.len();
    enter_sends(qp, &occasion, requests, || Posted::all_or_none(complete(), count))
}

/// Of each receive, only its number of SGEs matters.
pub(crate) fn post_receives(
    qp: QpId,
    receives: impl Iterator<Item = usize>,
    post: impl FnOnce() -> Posted,
) -> Result<()> {
    ledger::lock().edit(qp, |queues| receives.for_each(|pieces| queues.post_receive(pieces)));
    let Posted { outcome, refused } = post();
    let mut ledger = ledger::lock();
    ledger.edit(qp, |queues| {
        queues.retire_receives(refused);
        if outcome.is_err() {
            queues.excess_receives = Excess::Refused;
        }
    });
    ledger.check_room(qp);
    outcome
}

pub(crate) fn note_completion(qp: QpId, device: &Device, completion: &ibv_wc) {
    let mut ledger = ledger::lock();
    if completion.status != IBV_WC_SUCCESS {
        ledger.edit(qp, |queues| queues.has_failed = true);
    } else if completion.opcode & IBV_WC_RECV != 0 {
        ledger.note_receive(qp);
    } else {
        let sends = ledger.edit(qp, |queues| queues.retire_sends(completion.wr_id)).unwrap_or_default();
        let suspicion = sends.iter().find_map(|send| ledger.suspect(qp, send));
        drop(ledger);
        suspicion.into_iter().for_each(Suspicion::settle);
        if let Some(message) = sends.iter().find(|it| it.request.kind == Kind::Message)
            && !Finding::RnrWait.is_reported()
            && device.counters().received_rnr_naks != 0
        {
            Finding::RnrWait.report(
                &message.trace,
                "a message found no receive at its peer and had to wait, which fails once rnr_retry runs out; have the peer \
                 post its receives first",
            );
        }
    }
}

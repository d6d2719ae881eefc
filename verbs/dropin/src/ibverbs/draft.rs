//! The request that the `ibv_wr_*` calls are building, and its batch.

use std::cell::UnsafeCell;

use xroce::{Data, QueuePair, SendBatch, SendRequest, Service, Slice};

use crate::abi::sys::ibv_qp_cap;
use crate::abi::{Errno, Result};

pub(super) type Request = SendRequest<'static>;

pub(super) struct Builder(pub UnsafeCell<Draft>);

// SAFETY: only the thread that holds the send queue's lock touches the draft, and it is the one that lets go.
unsafe impl Send for Builder {}
// SAFETY: as above.
unsafe impl Sync for Builder {}

#[derive(Default)]
pub(super) struct Draft {
    pub batch: Option<SendBatch<'static>>,
    pub request: Option<Request>,
    /// A waiting request's data is in one of these. Inline data from several buffers is joined here too.
    pub pieces: Vec<Slice>,
    pub inline: Vec<u8>,
    pub error: Option<Errno>,
}

impl Builder {
    pub fn new(sizes: &ibv_qp_cap) -> Self {
        Self(UnsafeCell::new(Draft {
            pieces: Vec::with_capacity(sizes.max_send_sge as usize),
            inline: Vec::with_capacity(sizes.max_inline_data as usize),
            ..Draft::default()
        }))
    }
}

impl Draft {
    /// Writes the request that waits, if one does.
    #[inline]
    pub fn submit_waiting(&mut self) -> Result<()> {
        if self.request.is_some() { self.submit_kept() } else { Ok(()) }
    }

    #[inline(never)]
    fn submit_kept(&mut self) -> Result<()> {
        let data =
            if self.inline.is_empty() { Data::Pieces(&self.pieces) } else { Data::Inline(&self.inline) };
        let outcome = submit(&mut self.batch, &mut self.request, data);
        self.pieces.clear();
        self.inline.clear();
        outcome
    }

    /// Inlined, it knows the form of the data, which halves its cost.
    #[inline(always)]
    pub fn set_data(&mut self, pair: &QueuePair, data: Data<'_>) -> Result<()> {
        if let (Some(request), Some(batch)) = (&self.request, &mut self.batch)
            && batch.push_usual(&request.with_data(data))
        {
            self.request = None;
            return Ok(());
        }
        self.set_any_data(pair, data)
    }

    #[inline(never)]
    fn set_any_data(&mut self, pair: &QueuePair, data: Data<'_>) -> Result<()> {
        let needs_address =
            matches!(pair.options().service, Service::UnreliableDatagram | Service::XrcInitiator);
        if !needs_address || self.request.is_none() {
            return submit(&mut self.batch, &mut self.request, data);
        }
        self.pieces.clear();
        self.inline.clear();
        match data {
            Data::Inline(bytes) => return join(pair, &mut self.inline, bytes),
            Data::Pieces(pieces) => self.pieces.extend_from_slice(pieces),
            _ => {}
        }
        Ok(())
    }
}

fn submit(batch: &mut Option<SendBatch<'_>>, request: &mut Option<Request>, data: Data<'_>) -> Result<()> {
    let request = request.take().ok_or_else(no_operation)?;
    batch.as_mut().map_or(Ok(()), |batch| Ok(batch.push(request.with_data(data))?))
}

pub(super) fn no_operation() -> Errno {
    Errno::INVALID.because("an ibv_wr_set_* call has no operation to go with; call ibv_wr_send or the like before each request's data")
}

/// Adds `bytes` to the inline data of one request.
pub(super) fn join(pair: &QueuePair, joined: &mut Vec<u8>, bytes: &[u8]) -> Result<()> {
    let limit = pair.options().capacities.inline_bytes;
    if joined.len().saturating_add(bytes.len()) > limit as usize {
        return Err(Errno::INVALID.because(format_args!(
            "the inline data is more than the queue pair's {limit} bytes; \
             create it with more, or use registered memory"
        )));
    }
    joined.extend_from_slice(bytes);
    Ok(())
}

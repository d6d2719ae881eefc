//! The `ibv_wr_*` calls, which build a batch of work requests a field at a time.
//!
//! `ibv_wr_start` takes the send queue's lock, and the thread that holds it owns the draft. The call that
//! gives a request its data writes the WQE. Only a datagram or an XRC request, whose address may come later, and
//! a request with no data wait until the next begins.
//!
//! The calls between start and completion cannot fail, so the first
//! error is kept, and then the whole batch is dropped.

use std::ffi::c_void;

use xroce::{Data, Qpn, Remote, Service, Slice, WindowType};
use xroce_datapath::wire::Feth;

use super::address::Ah;
use super::draft::{Draft, Request, join, no_operation};
use super::memory::Mw;
use super::post;
use super::qp::Qp;
use crate::abi::sys::*;
use crate::abi::{Argument, Code, Errno, Result, slice};

const NO_DATA: Data<'static> = Data::Pieces(&[]);

/// The `IBV_QP_EX_WITH_*` flags of a service.
pub(super) fn operations(service: Service) -> u64 {
    const DATAGRAM: u32 = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;
    const CONNECTED: u32 = DATAGRAM
        | IBV_QP_EX_WITH_RDMA_WRITE
        | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM
        | IBV_QP_EX_WITH_BIND_MW
        | IBV_QP_EX_WITH_LOCAL_INV;
    const RELIABLE: u32 = CONNECTED
        | IBV_QP_EX_WITH_SEND_WITH_INV
        | IBV_QP_EX_WITH_RDMA_READ
        | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP
        | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD
        | IBV_QP_EX_WITH_ATOMIC_WRITE
        | IBV_QP_EX_WITH_FLUSH;
    u64::from(match service {
        _ if service.is_reliable() => RELIABLE,
        Service::UnreliableConnected => CONNECTED,
        _ => DATAGRAM,
    })
}

#[inline(always)]
fn with_draft<R>(qp: &Qp, body: impl FnOnce(&mut Draft) -> R) -> Result<R> {
    let builder = qp.builder.as_ref().ok_or(Errno::INVALID)?;
    // SAFETY: the calls that come here are made from `ibv_wr_start` to the batch's end, under the lock.
    Ok(body(unsafe { &mut *builder.0.get() }))
}

/// Makes a change, unless the batch has failed already.
#[inline]
fn edit(qp: &Qp, change: impl FnOnce(&mut Draft) -> Result<()>) -> Result<()> {
    with_draft(qp, |draft| draft.error = draft.error.or_else(|| change(draft).err()))
}

/// Begins a request, with the id and flags that the program has put in the queue pair.
#[inline]
fn begin(qp: &Qp, request: impl FnOnce() -> Result<Request>) -> Result<()> {
    edit(qp, |draft| {
        draft.submit_waiting()?;
        let (id, flags) = qp.read(|c| (c.wr_id, c.wr_flags));
        draft.request = Some(post::with_flags(request()?.id(id), flags));
        Ok(())
    })
}

#[inline]
fn set_pieces(qp: &Qp, pieces: Result<&[Slice]>) -> Result<()> {
    edit(qp, |draft| draft.set_data(&qp.pair, Data::Pieces(pieces?)))
}

/// # Safety
///
/// Each buffer must be readable.
#[inline]
unsafe fn set_inline(qp: &Qp, buffers: Result<&[ibv_data_buf]>) -> Result<()> {
    // SAFETY: as the caller promises.
    let bytes = |buffer: &ibv_data_buf| unsafe { slice(buffer.addr.cast::<u8>(), buffer.length) };
    edit(qp, |draft| match buffers? {
        [buffer] => draft.set_data(&qp.pair, Data::Inline(bytes(buffer)?)),
        buffers => {
            let mut joined = qp.joined.lock();
            joined.clear();
            buffers.iter().try_for_each(|buffer| join(&qp.pair, &mut joined, bytes(buffer)?))?;
            draft.set_data(&qp.pair, Data::Inline(&joined))
        }
    })
}

fn flush(remote: Remote, length: usize, placement: u8, level: u8) -> Result<Request> {
    let feth = Feth(placement | level << 4);
    if placement >= 1 << 4 || level >= 1 << 2 || !feth.is_valid() {
        return Err(Errno::INVALID.because(format_args!(
            "a FLUSH has no type {placement} with level {level}; use the IBV_FLUSH_* values"
        )));
    }
    let bytes = u32::try_from(if feth.has(Feth::WHOLE_REGION) { 0 } else { length }).map_err(|_| {
        Errno::INVALID.because("a FLUSH cannot name a range of 4 GiB or more; use IBV_FLUSH_MR")
    })?;
    Ok(Request::flush_as(remote, bytes, feth))
}

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    /// The batch's requests start, unless there has been an error.
    Complete,
    Abort,
}

#[inline]
fn finish(qp: &Qp, ending: Ending) -> Result<()> {
    if ending == Ending::Complete {
        edit(qp, Draft::submit_waiting)?;
    }
    // The lock goes with the batch, so the draft must be let go first.
    let (batch, error) = with_draft(qp, |draft| (draft.batch.take(), draft.error))?;
    match batch.ok_or_else(|| Errno::INVALID.because("no batch has begun; call ibv_wr_start first"))? {
        batch if ending == Ending::Complete && error.is_none() => drop(batch),
        batch => batch.abort(),
    }
    error.map_or(Ok(()), Err)
}

/// Defines the calls, and the table that holds them under the same names.
macro_rules! calls {
    ($(fn $name:ident $parameters:tt -> $convention:ty $body:block)*) => {
        callback! { $(pub(super) fn $name $parameters -> $convention $body)* }

        pub(super) fn table() -> ibv_qp_ex {
            ibv_qp_ex { $($name: Some($name),)* ..Default::default() }
        }
    };
}

calls! {
    fn wr_start(qp: &'static Qp) -> () {
        let batch = Some(qp.pair.send_batch());
        with_draft(qp, |draft| {
            (draft.batch, draft.request, draft.error) = (batch, None, None);
            draft.pieces.clear();
            draft.inline.clear();
        })
    }

    fn wr_complete(qp: &Qp) -> Code {
        finish(qp, Ending::Complete)
    }

    fn wr_abort(qp: &Qp) -> () {
        finish(qp, Ending::Abort)
    }

    fn wr_send(qp: &Qp) -> () {
        begin(qp, || Ok(Request::send(NO_DATA)))
    }

    fn wr_send_imm(qp: &Qp, immediate: u32) -> () {
        begin(qp, || Ok(Request::send_with_immediate(NO_DATA, u32::from_be(immediate))))
    }

    fn wr_send_inv(qp: &Qp, key: u32) -> () {
        begin(qp, || Ok(Request::send_with_invalidate(NO_DATA, key)))
    }

    fn wr_rdma_write(qp: &Qp, key: u32, address: u64) -> () {
        begin(qp, || Ok(Request::write(NO_DATA, Remote { address, key })))
    }

    fn wr_rdma_write_imm(qp: &Qp, key: u32, address: u64, immediate: u32) -> () {
        let remote = Remote { address, key };
        begin(qp, || Ok(Request::write_with_immediate(NO_DATA, remote, u32::from_be(immediate))))
    }

    fn wr_rdma_read(qp: &Qp, key: u32, address: u64) -> () {
        begin(qp, || Ok(Request::read(NO_DATA, Remote { address, key })))
    }

    fn wr_atomic_cmp_swp(qp: &Qp, key: u32, address: u64, compare: u64, swap: u64) -> () {
        begin(qp, || Ok(Request::compare_swap(NO_DATA, Remote { address, key }, compare, swap)))
    }

    fn wr_atomic_fetch_add(qp: &Qp, key: u32, address: u64, add: u64) -> () {
        begin(qp, || Ok(Request::fetch_add(NO_DATA, Remote { address, key }, add)))
    }

    fn wr_atomic_write(qp: &Qp, key: u32, address: u64, word: *const c_void) -> () {
        begin(qp, || {
            // SAFETY: the word is readable, or null.
            let word = unsafe { word.cast::<[u8; 8]>().as_ref() }.ok_or(Errno::INVALID)?;
            Ok(Request::atomic_write(u64::from_ne_bytes(*word), Remote { address, key }))
        })
    }

    fn wr_flush(qp: &Qp, key: u32, address: u64, length: usize, placement: u8, level: u8) -> () {
        begin(qp, || flush(Remote { address, key }, length, placement, level))
    }

    fn wr_local_inv(qp: &Qp, key: u32) -> () {
        begin(qp, || Ok(Request::invalidate(key)))
    }

    fn wr_bind_mw(qp: &Qp, mw: *mut ibv_mw, key: u32, range: *const ibv_mw_bind_info) -> () {
        // SAFETY: the pointers are null, or to a struct and to live objects.
        begin(qp, || unsafe {
            post::bind(<&Mw>::from_c(mw)?, WindowType::Two, key, &range.as_ref().copied().unwrap_or_default())
        })
    }

    fn wr_set_ud_addr(qp: &Qp, ah: *mut ibv_ah, number: u32, queue_key: u32) -> () {
        edit(qp, |draft| {
            // SAFETY: the program keeps the address handle until the batch is complete.
            let (ah, request) = (unsafe { Option::<&Ah>::from_c(ah) }?, draft.request.ok_or_else(no_operation)?);
            draft.request = Some(ah.map_or(request, |ah| request.to(ah, Qpn::new(number), queue_key)));
            Ok(())
        })
    }

    fn wr_set_xrc_srqn(qp: &Qp, number: u32) -> () {
        edit(qp, |draft| {
            draft.request = Some(draft.request.ok_or_else(no_operation)?.to_srq(number));
            Ok(())
        })
    }

    fn wr_set_sge(qp: &Qp, key: u32, address: u64, length: u32) -> () {
        set_pieces(qp, Ok(&[Slice { address, length, key }]))
    }

    fn wr_set_sge_list(qp: &Qp, count: usize, pieces: *const ibv_sge) -> () {
        // SAFETY: the program's array has `count` pieces, which are laid out as slices are.
        set_pieces(qp, unsafe { slice(pieces.cast(), count) })
    }

    fn wr_set_inline_data(qp: &Qp, addr: *mut c_void, length: usize) -> () {
        // SAFETY: the buffer is readable.
        unsafe { set_inline(qp, Ok(&[ibv_data_buf { addr, length }])) }
    }

    fn wr_set_inline_data_list(qp: &Qp, count: usize, buffers: *const ibv_data_buf) -> () {
        // SAFETY: the program's array has `count` buffers, each readable.
        unsafe { set_inline(qp, slice(buffers, count)) }
    }
}

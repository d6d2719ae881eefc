//! The `ibv_wr_*` calls, which build a batch of work requests a field at a time.
//!
//! `ibv_wr_start` takes the send queue's lock, and the thread that holds it owns the draft. A request is
//! drafted as an `ibv_send_wr` and joins the batch when the next begins. The calls between start and
//! completion cannot fail, so the first error is kept, and then the whole batch is dropped.

use std::cell::UnsafeCell;
use std::ffi::c_void;

use xroce::{Data, SendBatch, Service, Slice};

use super::post;
use super::queue_pair::Qp;
use crate::abi::sys::*;
use crate::abi::{Code, Errno, Result, slice};

pub(super) struct Builder(UnsafeCell<Draft>);

// SAFETY: only the thread that holds the send queue's lock touches the draft, and it is the one that lets go.
unsafe impl Send for Builder {}
// SAFETY: as above.
unsafe impl Sync for Builder {}

#[derive(Default)]
struct Draft {
    batch: Option<SendBatch<'static>>,
    request: Option<ibv_send_wr>,
    pieces: Vec<Slice>,
    /// The request's data if it has `IBV_SEND_INLINE`.
    inline: Vec<u8>,
    error: Option<Errno>,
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
    /// Moves the drafted request, if there is one, into the batch.
    #[inline]
    fn submit(&mut self, qp: &Qp) -> Result<()> {
        let (Some(request), Some(batch)) = (self.request.take(), &mut self.batch) else { return Ok(()) };
        let is_inline = request.send_flags & IBV_SEND_INLINE != 0;
        let data = if is_inline { Data::Inline(&self.inline) } else { Data::Pieces(&self.pieces) };
        // SAFETY: the program keeps the objects that it named until the batch is complete.
        unsafe { post::push(qp, batch, &request, data) }
    }

    #[inline]
    fn request(&mut self) -> Result<&mut ibv_send_wr> {
        self.request.as_mut().ok_or_else(|| {
            Errno::INVALID
                .because("an ibv_wr_set_* call came before its operation; call ibv_wr_send or the like first")
        })
    }
}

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
        | IBV_QP_EX_WITH_ATOMIC_WRITE;
    u64::from(match service {
        Service::ReliableConnected => RELIABLE,
        Service::UnreliableConnected => CONNECTED,
        _ => DATAGRAM,
    })
}

#[inline]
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
fn begin(qp: &Qp, opcode: ibv_wr_opcode, operands: impl FnOnce(&mut ibv_send_wr)) -> Result<()> {
    edit(qp, |draft| {
        draft.submit(qp)?;
        draft.pieces.clear();
        let (wr_id, send_flags) = qp.read(|c| (c.wr_id, c.wr_flags & !IBV_SEND_INLINE));
        operands(draft.request.insert(ibv_send_wr { wr_id, send_flags, opcode, ..Default::default() }));
        Ok(())
    })
}

#[inline]
fn begin_remote(qp: &Qp, opcode: ibv_wr_opcode, rkey: u32, remote_addr: u64, immediate: u32) -> Result<()> {
    begin(qp, opcode, |request| {
        request.wr.rdma = ibv_send_wr__bindgen_ty_2__bindgen_ty_1 { remote_addr, rkey };
        request.__bindgen_anon_1.imm_data = immediate;
    })
}

#[inline]
fn begin_atomic(
    qp: &Qp,
    opcode: ibv_wr_opcode,
    rkey: u32,
    remote_addr: u64,
    [compare_add, swap]: [u64; 2],
) -> Result<()> {
    begin(qp, opcode, |request| {
        request.wr.atomic = ibv_send_wr__bindgen_ty_2__bindgen_ty_2 { remote_addr, compare_add, swap, rkey };
    })
}

#[inline]
fn set_pieces(qp: &Qp, pieces: Result<&[Slice]>) -> Result<()> {
    edit(qp, |draft| {
        draft.request()?.send_flags &= !IBV_SEND_INLINE;
        draft.pieces.clear();
        draft.pieces.extend_from_slice(pieces?);
        Ok(())
    })
}

/// # Safety
///
/// Each buffer must be readable.
#[inline]
unsafe fn set_inline(qp: &Qp, buffers: Result<&[ibv_data_buf]>) -> Result<()> {
    edit(qp, |draft| {
        draft.request()?.send_flags |= IBV_SEND_INLINE;
        draft.inline.clear();
        buffers?.iter().try_for_each(|buffer| {
            // SAFETY: as the caller promises.
            post::join(qp, &mut draft.inline, unsafe { slice(buffer.addr.cast(), buffer.length) }?)
        })
    })
}

/// Ends the batch: with `keep`, and no error so far, its requests start.
#[inline]
fn finish(qp: &Qp, keep: bool) -> Result<()> {
    if keep {
        edit(qp, |draft| draft.submit(qp))?;
    }
    // The lock goes with the batch, so the draft must be let go first.
    let (batch, error) = with_draft(qp, |draft| (draft.batch.take(), draft.error))?;
    match batch.ok_or_else(|| Errno::INVALID.because("no batch has begun; call ibv_wr_start first"))? {
        batch if keep && error.is_none() => drop(batch),
        batch => batch.abort(),
    }
    error.map_or(Ok(()), Err)
}

/// Defines the calls, and the table that holds them under the same names.
macro_rules! calls {
    ($(fn $name:ident $parameters:tt -> $convention:ty $body:block)*) => {
        callback! { $(fn $name $parameters -> $convention $body)* }

        pub(super) fn table() -> ibv_qp_ex {
            ibv_qp_ex { $($name: Some($name),)* ..Default::default() }
        }
    };
}

calls! {
    fn wr_start(qp: &'static Qp) -> () {
        let batch = Some(qp.pair.send_batch());
        with_draft(qp, |draft| (draft.batch, draft.request, draft.error) = (batch, None, None))
    }

    fn wr_complete(qp: &Qp) -> Code {
        finish(qp, true)
    }

    fn wr_abort(qp: &Qp) -> () {
        finish(qp, false)
    }

    fn wr_send(qp: &Qp) -> () {
        begin(qp, IBV_WR_SEND, |_| ())
    }

    fn wr_send_imm(qp: &Qp, immediate: u32) -> () {
        begin(qp, IBV_WR_SEND_WITH_IMM, |request| request.__bindgen_anon_1.imm_data = immediate)
    }

    fn wr_send_inv(qp: &Qp, key: u32) -> () {
        begin(qp, IBV_WR_SEND_WITH_INV, |request| request.__bindgen_anon_1.invalidate_rkey = key)
    }

    fn wr_rdma_write(qp: &Qp, key: u32, address: u64) -> () {
        begin_remote(qp, IBV_WR_RDMA_WRITE, key, address, 0)
    }

    fn wr_rdma_write_imm(qp: &Qp, key: u32, address: u64, immediate: u32) -> () {
        begin_remote(qp, IBV_WR_RDMA_WRITE_WITH_IMM, key, address, immediate)
    }

    fn wr_rdma_read(qp: &Qp, key: u32, address: u64) -> () {
        begin_remote(qp, IBV_WR_RDMA_READ, key, address, 0)
    }

    fn wr_atomic_cmp_swp(qp: &Qp, key: u32, address: u64, compare: u64, swap: u64) -> () {
        begin_atomic(qp, IBV_WR_ATOMIC_CMP_AND_SWP, key, address, [compare, swap])
    }

    fn wr_atomic_fetch_add(qp: &Qp, key: u32, address: u64, add: u64) -> () {
        begin_atomic(qp, IBV_WR_ATOMIC_FETCH_AND_ADD, key, address, [add, 0])
    }

    fn wr_atomic_write(qp: &Qp, key: u32, address: u64, word: *const c_void) -> () {
        begin_remote(qp, IBV_WR_ATOMIC_WRITE, key, address, 0)?;
        // SAFETY: the word is readable.
        unsafe { set_inline(qp, Ok(&[ibv_data_buf { addr: word.cast_mut(), length: size_of::<u64>() }])) }
    }

    fn wr_local_inv(qp: &Qp, key: u32) -> () {
        begin(qp, IBV_WR_LOCAL_INV, |request| request.__bindgen_anon_1.invalidate_rkey = key)
    }

    fn wr_bind_mw(qp: &Qp, mw: *mut ibv_mw, rkey: u32, range: *const ibv_mw_bind_info) -> () {
        // SAFETY: the pointer is null or to a struct.
        let bind_info = unsafe { range.as_ref() }.copied().unwrap_or_default();
        begin(qp, IBV_WR_BIND_MW, |request| {
            request.__bindgen_anon_2.bind_mw =
                ibv_send_wr__bindgen_ty_4__bindgen_ty_1 { mw, rkey, bind_info };
        })
    }

    fn wr_set_ud_addr(qp: &Qp, ah: *mut ibv_ah, remote_qpn: u32, remote_qkey: u32) -> () {
        let destination = ibv_send_wr__bindgen_ty_2__bindgen_ty_3 { ah, remote_qpn, remote_qkey };
        edit(qp, |draft| draft.request().map(|request| request.wr.ud = destination))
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

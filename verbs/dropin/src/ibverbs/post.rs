//! Posting lists of work requests. A list of sends rings one doorbell, and nothing here allocates.

use std::mem::offset_of;

use xroce::{Data, Qpn, Remote, SendBatch, SendRequest, Service, Slice, WindowType};

use super::address::Ah;
use super::draft::join;
use super::memory::{self, Mr, Mw};
use super::qp::Qp;
use super::shared_receive::Srq;
use crate::abi::sys::*;
use crate::abi::{Argument, Code, Errno, Result, slice};

// A program's list of pieces is passed on as it is.
const _: () = assert!(
    size_of::<Slice>() == size_of::<ibv_sge>()
        && offset_of!(Slice, address) == offset_of!(ibv_sge, addr)
        && offset_of!(Slice, length) == offset_of!(ibv_sge, length)
        && offset_of!(Slice, key) == offset_of!(ibv_sge, lkey)
);

/// The bytes of an inline piece, whose key is ignored.
///
/// # Safety
///
/// They must be readable for `'a`.
#[inline]
unsafe fn inline_bytes<'a>(piece: &Slice) -> Result<&'a [u8]> {
    // SAFETY: as the caller promises.
    unsafe { slice(piece.address as *const u8, piece.length) }
}

/// Writes the WQE of a SEND, WRITE or READ of one piece, and returns whether it did.
///
/// # Safety
///
/// As for [`push_with_pieces`].
#[inline]
unsafe fn push_usual(batch: &mut SendBatch<'_>, request: &ibv_send_wr) -> bool {
    // SAFETY: as the caller promises. The unions' fields are integers, and each arm uses its opcode's own.
    unsafe {
        let (1, Some(piece)) = (request.num_sge, request.sg_list.cast::<Slice>().as_ref()) else {
            return false;
        };
        let data = match request.send_flags & IBV_SEND_INLINE {
            0 => Data::Piece(*piece),
            _ if piece.address == 0 => return false,
            _ => Data::Inline(std::slice::from_raw_parts(piece.address as *const u8, piece.length as usize)),
        };
        let remote = || Remote { address: request.wr.rdma.remote_addr, key: request.wr.rdma.rkey };
        let immediate = || u32::from_be(request.__bindgen_anon_1.imm_data);
        let usual = |it: SendRequest<'static>| with_flags(it.id(request.wr_id), request.send_flags);
        // The commonest two have an arm each, in which what depends on the opcode is constant.
        let other = match request.opcode {
            IBV_WR_RDMA_WRITE => return batch.push_usual(&usual(SendRequest::write(data, remote()))),
            IBV_WR_SEND => return batch.push_usual(&usual(SendRequest::send(data))),
            IBV_WR_SEND_WITH_IMM => SendRequest::send_with_immediate(data, immediate()),
            IBV_WR_RDMA_WRITE_WITH_IMM => SendRequest::write_with_immediate(data, remote(), immediate()),
            IBV_WR_RDMA_READ => SendRequest::read(data, remote()),
            _ => return false,
        };
        batch.push_usual(&usual(other))
    }
}

/// # Safety
///
/// The pieces of `request` must be readable, and if it is inline, so must what they name.
#[inline(never)]
unsafe fn push_with_pieces(qp: &Qp, batch: &mut SendBatch<'_>, request: &ibv_send_wr) -> Result<()> {
    // SAFETY: as the caller promises.
    unsafe {
        let mut joined;
        let data = match slice(request.sg_list.cast::<Slice>(), request.num_sge)? {
            pieces if request.send_flags & IBV_SEND_INLINE == 0 => Data::Pieces(pieces),
            [piece] => Data::Inline(inline_bytes(piece)?),
            pieces => {
                joined = qp.joined.lock();
                joined.clear();
                pieces.iter().try_for_each(|piece| join(&qp.pair, &mut joined, inline_bytes(piece)?))?;
                Data::Inline(&joined)
            }
        };
        push(qp, batch, request, data)
    }
}

/// Adds `request` to a batch, with `data` in place of its own list.
///
/// # Safety
///
/// The objects that its opcode and the queue pair's service call for must be alive, or null.
#[inline]
unsafe fn push(qp: &Qp, batch: &mut SendBatch<'_>, request: &ibv_send_wr, data: Data<'_>) -> Result<()> {
    // SAFETY: as the caller promises.
    let mut translated =
        with_flags(unsafe { operation(request, data) }?.id(request.wr_id), request.send_flags);
    if qp.pair.options().service == Service::UnreliableDatagram
        && matches!(request.opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM)
    {
        // SAFETY: a datagram has its destination in this part of the union.
        let (to, ah) = unsafe { (request.wr.ud, Option::<&Ah>::from_c(request.wr.ud.ah)?) };
        translated = ah.map_or(translated, |ah| translated.to(ah, Qpn::new(to.remote_qpn), to.remote_qkey));
    }
    if qp.pair.options().service == Service::XrcInitiator {
        // SAFETY: the union has no other part.
        translated = translated.to_srq(unsafe { request.qp_type.xrc.remote_srqn });
    }
    Ok(batch.push(translated)?)
}

#[inline]
pub(super) fn with_flags(mut request: SendRequest<'_>, flags: ibv_send_flags) -> SendRequest<'_> {
    if flags & IBV_SEND_SIGNALED != 0 {
        request = request.signaled();
    }
    if flags & IBV_SEND_SOLICITED != 0 {
        request = request.solicited();
    }
    if flags & IBV_SEND_FENCE != 0 {
        request = request.fenced();
    }
    request
}

/// # Safety
///
/// As for [`push`].
#[inline]
unsafe fn operation<'a>(request: &ibv_send_wr, data: Data<'a>) -> Result<SendRequest<'a>> {
    // SAFETY: each arm reads only the parts of the unions that its opcode has.
    unsafe {
        let (operands, trailer) = (&request.wr, &request.__bindgen_anon_1);
        let remote = || Remote { address: operands.rdma.remote_addr, key: operands.rdma.rkey };
        let word = || Remote { address: operands.atomic.remote_addr, key: operands.atomic.rkey };
        let immediate = || u32::from_be(trailer.imm_data);
        Ok(match request.opcode {
            IBV_WR_SEND => SendRequest::send(data),
            IBV_WR_SEND_WITH_IMM => SendRequest::send_with_immediate(data, immediate()),
            IBV_WR_SEND_WITH_INV => SendRequest::send_with_invalidate(data, trailer.invalidate_rkey),
            IBV_WR_RDMA_WRITE => SendRequest::write(data, remote()),
            IBV_WR_RDMA_WRITE_WITH_IMM => SendRequest::write_with_immediate(data, remote(), immediate()),
            IBV_WR_RDMA_READ => SendRequest::read(data, remote()),
            IBV_WR_ATOMIC_CMP_AND_SWP => {
                SendRequest::compare_swap(data, word(), operands.atomic.compare_add, operands.atomic.swap)
            }
            IBV_WR_ATOMIC_FETCH_AND_ADD => SendRequest::fetch_add(data, word(), operands.atomic.compare_add),
            IBV_WR_ATOMIC_WRITE => SendRequest::atomic_write(inline_word(data)?, remote()),
            IBV_WR_LOCAL_INV => SendRequest::invalidate(trailer.invalidate_rkey),
            IBV_WR_BIND_MW => {
                let wanted = &request.__bindgen_anon_2.bind_mw;
                bind(<&Mw>::from_c(wanted.mw)?, WindowType::Two, wanted.rkey, &wanted.bind_info)?
            }
            opcode => {
                return Err(
                    Errno::INVALID.because(format_args!("work request opcode {opcode} is not supported"))
                );
            }
        })
    }
}

fn inline_word(data: Data<'_>) -> Result<u64> {
    match data {
        Data::Inline(bytes) => bytes.try_into().ok().map(u64::from_ne_bytes),
        _ => None,
    }
    .ok_or_else(|| {
        Errno::INVALID.because("an ATOMIC WRITE takes 8 bytes of inline data; use ibv_wr_atomic_write")
    })
}

/// Only the low byte of `key` is the program's to choose.
///
/// # Safety
///
/// The region in `range` must be alive, or null.
pub(super) unsafe fn bind(
    mw: &Mw,
    expected: WindowType,
    key: u32,
    range: &ibv_mw_bind_info,
) -> Result<SendRequest<'static>> {
    if mw.kind() != expected {
        return Err(
            Errno::INVALID.because("bind a type 1 window with ibv_bind_mw, and a type 2 with a work request")
        );
    }
    // SAFETY: as the caller promises.
    let region_key = unsafe { Option::<&Mr>::from_c(range.mr) }?.map_or(0, |mr| mr.read(|c| c.lkey));
    let access = memory::access(range.mw_access_flags)?;
    Ok(SendRequest::bind_raw(mw.key(key as u8), region_key, range.addr, range.length, access))
}

/// The queue that a list is for. If that is refused, so is the list's first request.
#[inline]
fn admit<Q, R>(queue: Result<Q>, first: *mut R, refused: &mut Option<&mut *mut R>) -> Result<Q> {
    queue.inspect_err(|_| refused.iter_mut().for_each(|refused| **refused = first))
}

/// Calls `post` for each request of a list until one fails, and names that one in `refused`.
///
/// # Safety
///
/// `first` and each pointer that `next` gives must be null or to a request.
#[inline]
unsafe fn each<R>(
    first: *mut R,
    refused: Option<&mut *mut R>,
    next: impl Fn(&R) -> *mut R,
    mut post: impl FnMut(&R) -> Result<()>,
) -> Result<()> {
    let mut current = first;
    // SAFETY: as the caller promises.
    while let Some(request) = unsafe { current.as_ref() } {
        if let Err(error) = post(request) {
            if let Some(refused) = refused {
                *refused = current;
            }
            return Err(error);
        }
        current = next(request);
    }
    Ok(())
}

/// # Safety
///
/// `first` must be a well-formed list.
#[inline]
unsafe fn post_receives(
    first: *mut ibv_recv_wr,
    refused: Option<&mut *mut ibv_recv_wr>,
    post: impl Fn(u64, &[Slice]) -> xroce::Result<()>,
) -> Result<()> {
    // SAFETY: as the caller promises.
    unsafe {
        each(first, refused, |it| it.next, |it| Ok(post(it.wr_id, slice(it.sg_list.cast(), it.num_sge)?)?))
    }
}

callback! {
    pub(super) fn post_send(
        qp: *mut ibv_qp,
        first: *mut ibv_send_wr,
        refused: Option<&mut *mut ibv_send_wr>,
    ) -> Code {
        // SAFETY: the queue pair is alive and the list well-formed.
        unsafe {
            let mut refused = refused;
            let qp = admit(Qp::from_classic(qp), first, &mut refused)?;
            let mut batch = qp.pair.send_batch();
            each(first, refused, |request| request.next, |request| {
                if push_usual(&mut batch, request) { Ok(()) } else { push_with_pieces(qp, &mut batch, request) }
            })
        }
    }

    pub(super) fn post_recv(
        qp: *mut ibv_qp,
        first: *mut ibv_recv_wr,
        refused: Option<&mut *mut ibv_recv_wr>,
    ) -> Code {
        // SAFETY: the queue pair is alive and the list well-formed.
        unsafe {
            let mut refused = refused;
            let qp = admit(Qp::from_classic(qp), first, &mut refused)?;
            post_receives(first, refused, |id, pieces| qp.pair.post_receive(id, pieces))
        }
    }

    pub(super) fn post_srq_recv(
        srq: *mut ibv_srq,
        first: *mut ibv_recv_wr,
        refused: Option<&mut *mut ibv_recv_wr>,
    ) -> Code {
        // SAFETY: the queue is alive and the list well-formed.
        unsafe {
            let mut refused = refused;
            let srq = admit(<&Srq>::from_c(srq), first, &mut refused)?;
            post_receives(first, refused, |id, pieces| srq.post_receive(id, pieces))
        }
    }

    /// Binds a type 1 window, whose next key the library chooses.
    pub(super) fn bind_mw(qp: *mut ibv_qp, mw: &Mw, wanted: &ibv_mw_bind) -> Code {
        if wanted.bind_info.mw_access_flags & IBV_ACCESS_ZERO_BASED != 0 {
            return Err(Errno::INVALID.because("a type 1 window cannot be zero-based; use a type 2 window"));
        }
        let key = mw.key((mw.read(|c| c.rkey) as u8).wrapping_add(1));
        // SAFETY: the queue pair is alive, and the region too unless it is null.
        let (qp, request) =
            unsafe { (Qp::from_classic(qp)?, bind(mw, WindowType::One, key, &wanted.bind_info)?) };
        qp.pair.post_send(with_flags(request.id(wanted.wr_id), wanted.send_flags))?;
        mw.write(|c| c.rkey = key);
        Ok(())
    }
}

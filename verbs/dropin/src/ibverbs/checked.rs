//! The calls that post and poll under [the checker](crate::check). They take the places of the real ones in the tables
//! of pointers, so an unchecked program does not even ask whether it is on.

use std::ffi::{c_int, c_void};

use super::cq::Cq;
use super::qp::Qp;
use super::{builder, poll, post};
use crate::abi::sys::*;
use crate::abi::{Code, OrMinusOne, Pointee, Result, outcome_of, slice};
use crate::check::traffic::{self, Posted};
use crate::check::{self, Kind, QpId, Request};

pub(super) fn wrap_operations(real: ibv_context_ops) -> ibv_context_ops {
    if !check::is_on() {
        return real;
    }
    ibv_context_ops {
        post_send: Some(post_send),
        post_recv: Some(post_recv),
        bind_mw: Some(bind_mw),
        poll_cq: Some(poll_cq),
        ..real
    }
}

/// After it is created or resized. The program is told that it has just what it asked for, as an adapter may tell it.
pub(super) fn adopt_completion_queue(cq: &Cq, entries: u32) {
    if check::is_on() {
        cq.write(|c| {
            c.cqe = entries as _;
            c.start_poll = Some(start_poll);
            c.next_poll = Some(next_poll);
        });
        check::note_completion_queue(cq.as_c(), entries);
    }
}

pub(super) fn adopt_queue_pair(qp: &Qp, asked: ibv_qp_cap) {
    if check::is_on() {
        qp.write(wrap_builder);
        qp.read(|c| check::note_queue_pair(id(qp), &c.qp_base, &qp.pair, &qp.context.device, asked));
    }
}

pub(super) fn id(qp: &Qp) -> QpId {
    QpId { number: qp.pair.number().get(), context: qp.context.as_c().addr() }
}

/// # Safety
///
/// `first` and each pointer that `next` gives must be null or to a request that lives for `'a`.
unsafe fn list<'a, R: 'a>(first: *mut R, next: fn(&R) -> *mut R) -> impl Iterator<Item = &'a R> {
    // SAFETY: as the caller promises.
    unsafe { std::iter::successors(first.as_ref(), move |request| next(request).as_ref()) }
}

/// Makes the real call that posts a list, and passes on to the program which request it has refused.
///
/// # Safety
///
/// That request must begin a list, as for [`list`].
unsafe fn post_list<R>(
    bad: *mut *mut R,
    next: fn(&R) -> *mut R,
    post: impl FnOnce(*mut *mut R) -> c_int,
) -> Posted {
    let mut refused = std::ptr::null_mut();
    let outcome = outcome_of(post(&mut refused));
    // SAFETY: as the caller promises, and `bad` is the program's place or null.
    unsafe {
        if let (Err(_), Some(bad)) = (outcome, bad.as_mut()) {
            *bad = refused;
        }
        Posted { outcome, refused: list(refused, next).count() }
    }
}

fn kind(opcode: ibv_wr_opcode) -> Kind {
    match opcode {
        IBV_WR_SEND | IBV_WR_SEND_WITH_IMM | IBV_WR_SEND_WITH_INV | IBV_WR_RDMA_WRITE_WITH_IMM => {
            Kind::Message
        }
        IBV_WR_RDMA_WRITE => Kind::Write,
        IBV_WR_RDMA_READ | IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => Kind::Read,
        _ => Kind::Other,
    }
}

fn note_completion(cq: &Cq, completion: &ibv_wc) {
    let qp = QpId { number: completion.qp_num, context: cq.context.as_c().addr() };
    traffic::note_completion(qp, &cq.context.device, completion);
}

/// After `ibv_start_poll` or `ibv_next_poll` has returned `code`.
fn note_current(cq: &Cq, code: c_int) -> Result<()> {
    outcome_of(code)?;
    // SAFETY: the call has succeeded, so this thread has the turn.
    note_completion(cq, &unsafe { cq.with_cursor(|cursor| cursor.current) });
    Ok(())
}

callback! {
    fn post_send(raw: *mut ibv_qp, first: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) -> Code {
        // SAFETY: the queue pair is alive, the list is well-formed, and the real call gets the program's arguments.
        unsafe {
            let Ok(qp) = Qp::from_classic(raw) else { return outcome_of(post::post_send(raw, first, bad)) };
            let request = |it: &ibv_send_wr| {
                let kind = kind(it.opcode);
                let count = if kind == Kind::Other { 0 } else { it.num_sge };
                let pieces = slice(it.sg_list, count).unwrap_or_default().to_vec();
                Request { id: it.wr_id, kind, flags: it.send_flags, pieces }
            };
            traffic::post_sends(id(qp), list(first, |it| it.next).map(request).collect(), || {
                post_list(bad, |it| it.next, |refused| post::post_send(raw, first, refused))
            })
        }
    }

    fn bind_mw(raw: *mut ibv_qp, mw: *mut ibv_mw, wanted: &mut ibv_mw_bind) -> Code {
        // SAFETY: the queue pair is alive.
        let qp = unsafe { Qp::from_classic(raw) }?;
        let request = Request { id: wanted.wr_id, kind: Kind::Other, flags: wanted.send_flags, pieces: Vec::new() };
        traffic::post_sends(id(qp), vec![request], || {
            // SAFETY: the arguments are the program's.
            Posted::all_or_none(outcome_of(unsafe { post::bind_mw(raw, mw, wanted) }), 1)
        })
    }

    fn post_recv(raw: *mut ibv_qp, first: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> Code {
        // SAFETY: the queue pair is alive, the list is well-formed, and the real call gets the program's arguments.
        unsafe {
            let Ok(qp) = Qp::from_classic(raw) else { return outcome_of(post::post_recv(raw, first, bad)) };
            traffic::post_receives(id(qp), list(first, |it| it.next).map(|it| it.num_sge.max(0) as usize), || {
                post_list(bad, |it| it.next, |refused| post::post_recv(raw, first, refused))
            })
        }
    }

    fn poll_cq(raw: *mut ibv_cq, room: c_int, target: *mut ibv_wc) -> OrMinusOne {
        traffic::check_latest_buffer();
        // SAFETY: the arguments are the program's, and the real call has written as many completions as it says.
        unsafe {
            let count = poll::poll_cq(raw, room, target);
            if count > 0 {
                let cq = Cq::from_classic(raw)?;
                slice(target, count)?.iter().for_each(|completion| note_completion(cq, completion));
            }
            Ok(count)
        }
    }

    fn start_poll(cq: &Cq, attributes: *mut ibv_poll_cq_attr) -> Code {
        traffic::check_latest_buffer();
        // SAFETY: the arguments are the program's.
        note_current(cq, unsafe { poll::start_poll(cq.as_c(), attributes) })
    }

    fn next_poll(cq: &Cq) -> Code {
        // SAFETY: the argument is the program's.
        note_current(cq, unsafe { poll::next_poll(cq.as_c()) })
    }

    fn wr_start(qp: &Qp) -> () {
        // SAFETY: the argument is the program's.
        traffic::start_batch(id(qp), || unsafe { builder::wr_start(qp.as_c()) });
        Ok(())
    }

    fn wr_complete(qp: &Qp) -> Code {
        // SAFETY: the argument is the program's.
        traffic::complete_batch(id(qp), || outcome_of(unsafe { builder::wr_complete(qp.as_c()) }))
    }
}

fn begin(qp: &Qp, kind: Kind) {
    // Here the call that gives the data says whether it is inline.
    let request =
        qp.read(|c| Request { id: c.wr_id, kind, flags: c.wr_flags & !IBV_SEND_INLINE, pieces: Vec::new() });
    traffic::edit_batch(id(qp), |requests| requests.push(request));
}

fn set_data(qp: &Qp, flags: ibv_send_flags, pieces: Vec<ibv_sge>) {
    traffic::edit_batch(id(qp), |requests| {
        if let Some(request) = requests.last_mut() {
            (request.flags, request.pieces) = (request.flags | flags, pieces);
        }
    });
}

fn set_inline(qp: &Qp, bytes: usize) {
    set_data(qp, IBV_SEND_INLINE, vec![ibv_sge { length: bytes as u32, ..Default::default() }]);
}

/// Defines wrappers that take a note and then make the real call, and the function that puts them in a table.
macro_rules! builder_calls {
    ($($name:ident($qp:ident $(, $argument:ident: $type:ty)*) => $note:expr;)*) => {
        callback! {$(
            fn $name($qp: &Qp $(, $argument: $type)*) -> () {
                $note;
                // SAFETY: the arguments are the program's.
                unsafe { builder::$name($qp.as_c() $(, $argument)*) };
                Ok(())
            }
        )*}

        fn wrap_builder(table: &mut ibv_qp_ex) {
            table.wr_start = Some(wr_start);
            table.wr_complete = Some(wr_complete);
            $(table.$name = Some($name);)*
        }
    };
}

builder_calls! {
    wr_send(qp) => begin(qp, Kind::Message);
    wr_send_imm(qp, immediate: u32) => begin(qp, Kind::Message);
    wr_send_inv(qp, key: u32) => begin(qp, Kind::Message);
    wr_rdma_write(qp, key: u32, address: u64) => begin(qp, Kind::Write);
    wr_rdma_write_imm(qp, key: u32, address: u64, immediate: u32) => begin(qp, Kind::Message);
    wr_rdma_read(qp, key: u32, address: u64) => begin(qp, Kind::Read);
    wr_atomic_cmp_swp(qp, key: u32, address: u64, compare: u64, swap: u64) => begin(qp, Kind::Read);
    wr_atomic_fetch_add(qp, key: u32, address: u64, add: u64) => begin(qp, Kind::Read);
    wr_atomic_write(qp, key: u32, address: u64, word: *const c_void) => begin(qp, Kind::Other);
    wr_flush(qp, key: u32, address: u64, length: usize, placement: u8, level: u8) => begin(qp, Kind::Other);
    wr_local_inv(qp, key: u32) => begin(qp, Kind::Other);
    wr_bind_mw(qp, mw: *mut ibv_mw, key: u32, range: *const ibv_mw_bind_info) => begin(qp, Kind::Other);
    wr_set_sge(qp, lkey: u32, addr: u64, length: u32) => set_data(qp, 0, vec![ibv_sge { addr, length, lkey }]);
    wr_set_sge_list(qp, count: usize, pieces: *const ibv_sge) => {
        // SAFETY: the program's array has `count` pieces.
        set_data(qp, 0, unsafe { slice(pieces, count) }.unwrap_or_default().to_vec())
    };
    wr_set_inline_data(qp, address: *mut c_void, length: usize) => set_inline(qp, length);
    wr_set_inline_data_list(qp, count: usize, buffers: *const ibv_data_buf) => {
        // SAFETY: the program's array has `count` buffers.
        set_inline(qp, unsafe { slice(buffers, count) }.unwrap_or_default().iter().map(|it| it.length).sum())
    };
}

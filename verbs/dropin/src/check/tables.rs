//! The checker's wrappers for the calls that post and poll.
//!
//! A request is entered before it is posted, since another thread may poll its completion at once, and is taken back if
//! it is refused.

use std::ffi::{c_int, c_void};

use super::finding::Finding;
use super::ledger::{self, Key, Suspicion, key};
use super::queues::{Excess, Kind, Occasion, Request};
use super::trace::Trace;
use crate::abi::sys::*;
use crate::abi::{Code, OrMinusOne, Pointee, Result, check, slice};
use crate::ibverbs::completion::{self, Cq};
use crate::ibverbs::qp::Qp;
use crate::ibverbs::{builder, post};

pub(crate) fn wrap_operations(real: ibv_context_ops) -> ibv_context_ops {
    if !super::is_on() {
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

pub(super) fn wrap_polling(table: &mut ibv_cq_ex) {
    table.start_poll = Some(start_poll);
    table.next_poll = Some(next_poll);
}

fn check_latest() {
    let suspicion = ledger::lock().suspect_latest();
    suspicion.into_iter().for_each(Suspicion::settle);
}

fn begin_post(qp: &Qp) -> Occasion {
    check_latest();
    let (trace, received_bytes) = (Trace::here(), ledger::received_bytes(&qp.pair, &qp.context.device));
    ledger::lock().occasion(trace, received_bytes)
}

/// `post` returns its error, and how many of the requests it has not taken.
fn post_sends(
    qp: &Qp,
    occasion: &Occasion,
    requests: Vec<Request>,
    post: impl FnOnce() -> (c_int, usize),
) -> Result<()> {
    ledger::lock().edit(key(qp), |queues| requests.into_iter().for_each(|it| queues.post_send(it, occasion)));
    let (code, refused) = post();
    let mut ledger = ledger::lock();
    ledger.edit(key(qp), |queues| {
        queues.withdraw_sends(refused);
        if code == libc::ENOMEM {
            queues.excess[0] = Excess::Refused;
        }
    });
    ledger.check_room(key(qp));
    ledger.latest = Some(key(qp));
    check(code)
}

/// # Safety
///
/// `first` and each pointer that `next` gives must be null or to a request that lives for `'a`.
unsafe fn list<'a, R: 'a>(first: *mut R, next: fn(&R) -> *mut R) -> impl Iterator<Item = &'a R> {
    // SAFETY: as the caller promises.
    unsafe { std::iter::successors(first.as_ref(), move |request| next(request).as_ref()) }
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
    let key: Key = (cq.context.as_c().addr(), completion.qp_num);
    let mut ledger = ledger::lock();
    if completion.status != IBV_WC_SUCCESS {
        ledger.edit(key, |queues| queues.has_failed = true);
    } else if completion.opcode & IBV_WC_RECV != 0 {
        ledger.note_receive(key);
    } else {
        let flights = ledger.edit(key, |queues| queues.retire_sends(completion.wr_id)).unwrap_or_default();
        let suspicion = flights.iter().find_map(|flight| ledger.suspect(key, flight));
        drop(ledger);
        suspicion.into_iter().for_each(Suspicion::settle);
        if let Some(message) = flights.iter().find(|it| it.is_message())
            && !Finding::RnrWait.is_reported()
            && cq.context.device.counters().received_rnr_naks != 0
        {
            Finding::RnrWait.report(
                &message.occasion.trace,
                "a message found no receive at its peer and had to wait, which fails once rnr_retry runs out; have the peer \
                 post its receives first",
            );
        }
    }
}

/// After `ibv_start_poll` or `ibv_next_poll` has returned `code`.
fn note_current(cq: &Cq, code: c_int) -> Result<()> {
    check(code)?;
    // SAFETY: the call has succeeded, so this thread has the turn.
    note_completion(cq, &unsafe { cq.current() });
    Ok(())
}

callback! {
    fn post_send(raw: *mut ibv_qp, first: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) -> Code {
        // SAFETY: the queue pair is alive, the list is well-formed, and the real call gets the program's arguments.
        unsafe {
            let Ok(qp) = Qp::from_classic(raw) else { return check(post::post_send(raw, first, bad)) };
            let request = |it: &ibv_send_wr| {
                let kind = kind(it.opcode);
                let pieces = if kind == Kind::Other || it.num_sge <= 0 { &[][..] } else { slice(it.sg_list, it.num_sge).unwrap_or_default() };
                Request { id: it.wr_id, kind, flags: it.send_flags, pieces: pieces.to_vec() }
            };
            post_sends(qp, &begin_post(qp), list(first, |it| it.next).map(request).collect(), || {
                let mut refused = std::ptr::null_mut();
                let code = post::post_send(raw, first, &mut refused);
                bad.as_mut().filter(|_| code != 0).into_iter().for_each(|bad| *bad = refused);
                (code, list(refused, |it| it.next).count())
            })
        }
    }

    fn bind_mw(raw: *mut ibv_qp, mw: *mut ibv_mw, wanted: &mut ibv_mw_bind) -> Code {
        // SAFETY: the queue pair is alive.
        let qp = unsafe { Qp::from_classic(raw) }?;
        let request = Request { id: wanted.wr_id, kind: Kind::Other, flags: wanted.send_flags, pieces: Vec::new() };
        post_sends(qp, &begin_post(qp), vec![request], || {
            // SAFETY: the arguments are the program's.
            let code = unsafe { post::bind_mw(raw, mw, wanted) };
            (code, (code != 0).into())
        })
    }

    fn post_recv(raw: *mut ibv_qp, first: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> Code {
        // SAFETY: the queue pair is alive, the list is well-formed, and the real call gets the program's arguments.
        unsafe {
            let Ok(qp) = Qp::from_classic(raw) else { return check(post::post_recv(raw, first, bad)) };
            ledger::lock().edit(key(qp), |queues| {
                list(first, |it| it.next).for_each(|it| queues.post_receive(it.num_sge.max(0) as usize));
            });
            let mut refused = std::ptr::null_mut();
            let code = post::post_recv(raw, first, &mut refused);
            bad.as_mut().filter(|_| code != 0).into_iter().for_each(|bad| *bad = refused);
            let mut ledger = ledger::lock();
            ledger.edit(key(qp), |queues| {
                queues.retire_receives(list(refused, |it| it.next).count());
                if code != 0 {
                    queues.excess[1] = Excess::Refused;
                }
            });
            ledger.check_room(key(qp));
            check(code)
        }
    }

    fn poll_cq(raw: *mut ibv_cq, room: c_int, target: *mut ibv_wc) -> OrMinusOne {
        check_latest();
        // SAFETY: the arguments are the program's, and the real call has written as many completions as it says.
        unsafe {
            let count = completion::poll_cq(raw, room, target);
            if count > 0 {
                let cq = Cq::from_classic(raw)?;
                slice(target, count)?.iter().for_each(|completion| note_completion(cq, completion));
            }
            Ok(count)
        }
    }

    fn start_poll(cq: &Cq, attributes: *mut ibv_poll_cq_attr) -> Code {
        check_latest();
        // SAFETY: the arguments are the program's.
        note_current(cq, unsafe { completion::start_poll(cq.as_c(), attributes) })
    }

    fn next_poll(cq: &Cq) -> Code {
        // SAFETY: the argument is the program's.
        note_current(cq, unsafe { completion::next_poll(cq.as_c()) })
    }

    fn wr_start(qp: &Qp) -> () {
        let occasion = begin_post(qp);
        // SAFETY: the argument is the program's.
        unsafe { builder::wr_start(qp.as_c()) };
        ledger::lock().edit(key(qp), |queues| queues.draft = Some((occasion, Vec::new())));
        Ok(())
    }

    fn wr_complete(qp: &Qp) -> Code {
        // SAFETY: the argument is the program's.
        let complete = || unsafe { builder::wr_complete(qp.as_c()) };
        let draft = ledger::lock().edit(key(qp), |queues| queues.draft.take());
        let Some((occasion, requests)) = draft.flatten() else { return check(complete()) };
        let count = requests.len();
        post_sends(qp, &occasion, requests, || {
            let code = complete();
            (code, if code == 0 { 0 } else { count })
        })
    }
}

fn edit_draft(qp: &Qp, change: impl FnOnce(&mut Vec<Request>)) {
    ledger::lock().edit(key(qp), |queues| queues.draft.as_mut().map(|(_, requests)| change(requests)));
}

fn begin(qp: &Qp, kind: Kind) {
    // Here the call that gives the data says whether it is inline.
    let (id, flags) = qp.read(|c| (c.wr_id, c.wr_flags & !IBV_SEND_INLINE));
    edit_draft(qp, |requests| requests.push(Request { id, kind, flags, pieces: Vec::new() }));
}

fn set_data(qp: &Qp, flags: ibv_send_flags, pieces: Vec<ibv_sge>) {
    edit_draft(qp, |requests| {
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

        pub(super) fn wrap_builder(table: &mut ibv_qp_ex) {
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

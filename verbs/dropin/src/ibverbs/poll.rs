//! Polling a completion queue, in the classic way or through `ibv_cq_ex`. Nothing here allocates.

use std::ffi::c_int;
use std::mem::offset_of;

use xroce::Completion;

use super::clock;
use super::cq::{Cq, Cursor};
use crate::abi::sys::*;
use crate::abi::{Code, Errno, OrMinusOne, OrZero, Result};
use crate::debuggers::tsan;

// The fields that cannot be named here lie between and right behind these.
const _: () = assert!(
    offset_of!(Completion, id) == offset_of!(ibv_wc, wr_id)
        && offset_of!(Completion, status) == offset_of!(ibv_wc, status)
        && offset_of!(Completion, kind) == offset_of!(ibv_wc, opcode)
        && offset_of!(Completion, bytes) == offset_of!(ibv_wc, byte_len)
        && offset_of!(Completion, queue_pair) == offset_of!(ibv_wc, qp_num)
        && size_of::<Completion>() >= size_of::<ibv_wc>()
);

impl Cq {
    /// Makes the next completion the current one.
    #[inline]
    fn advance(&self, cursor: &mut Cursor) -> Result<()> {
        let take =
            |it: Completion| (cursor.timestamp, cursor.current) = (it.timestamp(), work_completion(it));
        if self.completions.poll_each(1, take)? == 0 {
            return Err(Errno(libc::ENOENT));
        }
        tsan::note_delivery();
        self.write(|c| (c.wr_id, c.status) = (cursor.current.wr_id, cursor.current.status));
        Ok(())
    }
}

#[inline]
fn work_completion(completion: Completion) -> ibv_wc {
    // SAFETY: a completion begins with the fields of an `ibv_wc`, and is aligned as one.
    let copy = unsafe { std::ptr::from_ref(&completion).cast::<ibv_wc>().read() };
    // A success owns nothing, and to drop it in place would keep it out of registers.
    drop(completion.ok().map(std::mem::forget));
    copy
}

callback! {
    pub(super) fn poll_cq(cq: *mut ibv_cq, room: c_int, target: *mut ibv_wc) -> OrMinusOne {
        let mut next = target;
        // SAFETY: the queue is alive, and no more than `room` completions are written to the program's array.
        let count = unsafe {
            Cq::from_classic(cq)?.completions.poll_each(room.max(0) as usize, move |completion| {
                next.write(work_completion(completion));
                next = next.add(1);
            })
        };
        if matches!(count, Ok(1..)) {
            tsan::note_delivery();
        }
        Ok(count? as c_int)
    }

    /// If it fails, the program does not call `ibv_end_poll`.
    pub(super) fn start_poll(cq: &'static Cq, _attributes: *mut ibv_poll_cq_attr) -> Code {
        if !cq.completions.has_entries()? {
            return Err(Errno(libc::ENOENT));
        }
        let turn = cq.turn.lock();
        // SAFETY: the turn was just taken.
        unsafe {
            cq.with_cursor(|cursor| cq.advance(cursor))?;
            cq.with_cursor(|cursor| cursor.turn = Some(turn));
        }
        Ok(())
    }

    pub(super) fn next_poll(cq: &Cq) -> Code {
        // SAFETY: the program is between `ibv_start_poll` and `ibv_end_poll`.
        unsafe { cq.with_cursor(|cursor| cq.advance(cursor)) }
    }

    fn read_completion_ts(cq: &Cq) -> OrZero<u64> {
        // SAFETY: the program has the turn.
        Ok(unsafe { cq.with_cursor(|cursor| cursor.timestamp) }.unwrap_or(0))
    }

    fn read_completion_wallclock_ns(cq: &Cq) -> OrZero<u64> {
        // SAFETY: the program has the turn.
        Ok(unsafe { cq.with_cursor(|cursor| cursor.timestamp) }.map_or(0, clock::wall_time))
    }

    fn end_poll(cq: &Cq) -> () {
        // SAFETY: the program has the turn, which ends only after the cursor is let go.
        drop(unsafe { cq.with_cursor(|cursor| cursor.turn.take()) });
        Ok(())
    }
}

/// Defines a reader for each field of the current completion, and the table that holds them all.
macro_rules! readers {
    ($($name:ident: $type:ty = $($field:ident).+;)*) => {
        callback! {$(
            fn $name(cq: &Cq) -> OrZero<$type> {
                // SAFETY: the program has the turn, and the union's fields are both integers.
                Ok(unsafe { cq.with_cursor(|cursor| cursor.current.$($field).+) }.into())
            }
        )*}

        pub(super) fn table() -> ibv_cq_ex {
            ibv_cq_ex {
                start_poll: Some(start_poll),
                next_poll: Some(next_poll),
                end_poll: Some(end_poll),
                read_completion_ts: Some(read_completion_ts),
                read_completion_wallclock_ns: Some(read_completion_wallclock_ns),
                $($name: Some($name),)*
                ..Default::default()
            }
        }
    };
}

readers! {
    read_opcode: u32 = opcode;
    read_vendor_err: u32 = vendor_err;
    read_byte_len: u32 = byte_len;
    read_imm_data: u32 = __bindgen_anon_1.imm_data;
    read_qp_num: u32 = qp_num;
    read_src_qp: u32 = src_qp;
    read_wc_flags: u32 = wc_flags;
    read_slid: u32 = slid;
    read_sl: u8 = sl;
    read_dlid_path_bits: u8 = dlid_path_bits;
}

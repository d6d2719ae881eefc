//! Verbs that are newer than this library.
//!
//! A program finds such a verb in the system's libibverbs, which calls through a private table of the context. Each
//! slot of xroce's table explains, and then answers as the system's library does for a driver that lacks the verb.
//! Only that library knows the table's length, and which slots fail with null and which with a code.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::sync::OnceLock;

use crate::abi::sys::*;
use crate::abi::{Errno, made};
use crate::loader::Object;

type Slot = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> usize;

/// The table of a driver with no verbs, word by word. Not every word is a function.
static REFUSALS: OnceLock<Vec<usize>> = OnceLock::new();

unsafe extern "C" fn explain<const PLACE: usize>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> usize {
    // SAFETY: this stands in the table only where that has a function. None of them reads its stack arguments.
    unsafe { refusal(PLACE)(a, b, c, d, e, f) }
}

/// # Safety
///
/// The table must have a function at `place`.
#[inline(never)]
unsafe fn refusal(place: usize) -> Slot {
    Errno::UNSUPPORTED
        .because("the program called a verb that is newer than this xroce, which refused it; upgrade xroce")
        .set();
    // SAFETY: as the caller promises.
    unsafe { std::mem::transmute(std::ptr::with_exposed_provenance::<c_void>(REFUSALS.wait()[place])) }
}

macro_rules! slots {
    ($($number:literal)*) => { slots!([$($number)*] x [$($number)*]) };
    ([$($row:literal)*] x $columns:tt) => { [$(slots!($row x $columns)),*] };
    ($row:literal x [$($column:literal)*]) => { [$(explain::<{ $row * 16 + $column }>),*] };
}

/// rdma-core 65 has fewer than a hundred. Any beyond these would refuse without a word.
static EXPLAINERS: [[Slot; 16]; 16] = slots!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);

/// What a context's `priv` points to. It is null where there is no system library to call through it.
pub(super) fn table() -> *mut verbs_ex_private {
    static TABLE: OnceLock<Vec<usize>> = OnceLock::new();
    let table = TABLE.get_or_init(|| {
        let mut table = REFUSALS.get_or_init(|| empty_drivers_table().unwrap_or_default()).clone();
        for (word, &explainer) in table.iter_mut().zip(EXPLAINERS.as_flattened()) {
            if Object::at(*word).is_some() {
                *word = explainer as usize;
            }
        }
        table
    });
    table.first().map_or(std::ptr::null_mut(), |_| table.as_ptr().cast_mut().cast())
}

/// Has the system's library start a context, as it does for a driver, and keeps only the table.
fn empty_drivers_table() -> Option<Vec<usize>> {
    type Start = unsafe extern "C" fn(*mut c_void, c_int, usize, usize, u32) -> *mut c_void;
    // The context grows at its head, so it gets more room than any release's needs, and is read from its tail.
    const ROOM_BYTES: usize = 8192;
    let mut device = [0usize; ROOM_BYTES / 8];
    // SAFETY: that is the function's type. It counts a reference in the device, and with no descriptor does no more.
    // Both blocks are from `calloc`, and the public part of the context begins with its device.
    unsafe {
        let start: Start = system_symbol!("", _verbs_init_and_alloc_context).find()?;
        let device = device.as_mut_ptr().cast();
        let block = made(start(device, -1, ROOM_BYTES, 0, 0)).ok()?.cast::<*mut c_void>();
        let public = (0..ROOM_BYTES / 8).map(|place| block.add(place)).find(|word| word.read() == device);
        let before = offset_of!(verbs_context, context) - offset_of!(verbs_context, priv_);
        let table = public.map(|public| {
            let private = public.byte_sub(before).read();
            let words =
                std::slice::from_raw_parts(private.cast(), libc::malloc_usable_size(private) / 8).to_vec();
            libc::free(private);
            words
        });
        libc::free(block.cast());
        table
    }
}

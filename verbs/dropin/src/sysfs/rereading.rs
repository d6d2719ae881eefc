//! A file of sysfs says something new each time that it is read from its start, and perftest and monitors keep
//! their counters open for that. So such a read first writes the counter's memfd anew.

use std::ffi::c_int;
use std::fs::OpenOptions;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;

use super::attribute::Attribute;
use super::claim::{on_host, with_name_of};
use crate::abi::{Cancellation, Code, guard};
use crate::bitmap::Bitmap;

/// The descriptors that were a counter's when they were opened. Each is checked by its name before it is touched,
/// so their closing need not be seen.
static MARKED: Bitmap<{ (1 << 20) / 64 }> = Bitmap::new();

/// The name of a counter's memfd.
pub(super) fn name(device: usize, counter: usize) -> String {
    format!("xroce-counter-{device}-{counter}")
}

fn parse(name: &[u8]) -> Option<(usize, usize)> {
    let (device, counter) =
        str::from_utf8(name.strip_prefix(b"/memfd:xroce-counter-")?).ok()?.split_once('-')?;
    Some((device.parse().ok()?, counter.parse().ok()?))
}

pub(super) fn mark(descriptor: c_int) {
    MARKED.insert(descriptor as usize);
}

/// For a read at `offset`, or else at the descriptor's own position.
#[inline(always)]
pub(super) fn before_read(descriptor: c_int, offset: Option<libc::off_t>) {
    if MARKED.contains(descriptor as usize) {
        renew(descriptor, offset);
    }
}

#[cold]
fn renew(descriptor: c_int, offset: Option<libc::off_t>) {
    let Some((device, counter)) = with_name_of(descriptor, parse) else {
        MARKED.remove(descriptor as usize);
        return;
    };
    // SAFETY: the program is reading it.
    let position = || rustix::fs::tell(unsafe { BorrowedFd::borrow_raw(descriptor) });
    if offset.map_or_else(|| position() == Ok(0), |offset| offset == 0) {
        let _postponed = Cancellation::postpone();
        // After a failure the old value is read.
        on_host(|| {
            guard::<Code>(|| {
                let text = Attribute::Counter(counter).read(device)?.unwrap_or_default();
                let file =
                    OpenOptions::new().write(true).open(format!("/proc/thread-self/fd/{descriptor}"))?;
                file.write_all_at(text.as_bytes(), 0)?;
                Ok(file.set_len(text.len() as u64)?)
            })
        });
    }
}

//! Faulting a region's pages in when it is registered, as pinning them does. That also shows whether
//! they are all there, with the protection needed.

use std::ops::Range;

use rustix::io::Errno;
use xroce_datapath::pages::{self, is_mapped};

use crate::{Error, ErrorKind, Result};

/// No byte changes.
pub(super) fn populate(range: Range<usize>, writable: bool) -> Result<()> {
    let (bytes, start, page_bytes) = (range.len(), range.start, rustix::param::page_size());
    let refuse =
        |kind, why: &str| Error::new(kind, format!("cannot register {bytes} bytes at {start:#x}: {why}"));
    if range.is_empty() {
        return Ok(());
    }
    let pages = start / page_bytes..range.end.div_ceil(page_bytes);
    // Trying would only summon the kernel's OOM killer.
    if writable && bytes > memory_bytes() && is_mapped(addresses(&pages)) {
        return Err(refuse(
            ErrorKind::Exhausted,
            "that is more than this host's memory and swap; register less",
        ));
    }
    let Err((page, errno)) = fault_in(pages, writable) else { return Ok(()) };
    let (address, page) = ((page * page_bytes).max(start), page..page + 1);
    let is = match errno {
        _ if !is_mapped(addresses(&page)) => "not mapped; check the pointer and the length",
        Errno::NOMEM => {
            return Err(refuse(ErrorKind::Exhausted, "there is no memory for its pages; free some"));
        }
        Errno::FAULT => "beyond the end of its file, or the file has no room; extend it, or register less",
        _ if writable && pages::populate(addresses(&page), false).is_ok() => {
            "read-only; register it without write access"
        }
        _ => "not readable, or is a device's memory; change its protection or register less",
    };
    Err(refuse(ErrorKind::BadMemory, &format!("address {address:#x} is {is}")))
}

/// Fails with the first page that cannot be had, which it finds by halving.
fn fault_in(pages: Range<usize>, writable: bool) -> Result<(), (usize, Errno)> {
    match pages::populate(addresses(&pages), writable) {
        Ok(()) => Ok(()),
        Err(_) if pages.len() > 1 => {
            let middle = pages.start + pages.len() / 2;
            fault_in(pages.start..middle, writable).and_then(|()| fault_in(middle..pages.end, writable))
        }
        // Memory that is mapped only for writing can be read too, though the kernel does not say so.
        Err(Errno::INVAL) if !writable => fault_in(pages, true),
        Err(errno) => Err((pages.start, errno)),
    }
}

fn addresses(pages: &Range<usize>) -> Range<usize> {
    let page_bytes = rustix::param::page_size();
    pages.start * page_bytes..pages.end.saturating_mul(page_bytes)
}

fn memory_bytes() -> usize {
    let host = rustix::system::sysinfo();
    (host.totalram + host.totalswap) as usize * host.mem_unit as usize
}

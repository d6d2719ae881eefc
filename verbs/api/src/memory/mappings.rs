//! Whether a range is mapped as a registration needs, by the kernel's list of mappings. The cost
//! does not depend on the range's size, and no page is touched.
//!
//! Linux 6.11 can be asked for one mapping. Before that the list is read from its start, so the cost
//! grows with the number of mappings.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;

use crate::{Error, ErrorKind, Result};

const LIST: &str = "/proc/self/maps";

struct Mapping {
    range: Range<usize>,
    readable: bool,
    writable: bool,
}

pub(super) fn check(range: Range<usize>, writable: bool) -> Result<()> {
    check_with(query, range, writable)
}

fn check_with(query: fn(&File, usize) -> Option<Mapping>, range: Range<usize>, writable: bool) -> Result<()> {
    let unreadable = |error| {
        Error::new(ErrorKind::System, format!("cannot read {LIST} to check the memory: {error}; mount /proc"))
    };
    let refuse = |at: usize, why: &str| {
        let (bytes, start) = (range.len(), range.start);
        Err(Error::new(
            ErrorKind::BadMemory,
            format!("cannot register {bytes} bytes at {start:#x}: address {at:#x} is {why}"),
        ))
    };
    let file = File::open(LIST).map_err(unreadable)?;
    let (mut list, mut covered) = (BufReader::new(&file), range.start);
    while covered < range.end {
        let found = query(&file, covered).map_or_else(|| scan(&mut list, covered), |it| Ok(Some(it)));
        match found.map_err(unreadable)?.filter(|mapping| mapping.range.contains(&covered)) {
            None => return refuse(covered, "not mapped; check the pointer and the length"),
            Some(Mapping { readable: false, .. }) => {
                return refuse(covered, "not readable; change its protection or register less");
            }
            Some(Mapping { writable: false, .. }) if writable => {
                return refuse(covered, "read-only; register it without write access");
            }
            Some(mapping) => covered = mapping.range.end,
        }
    }
    Ok(())
}

/// The first mapping that ends above `address`, if there is one and the kernel can be asked.
fn query(list: &File, address: usize) -> Option<Mapping> {
    // SAFETY: it is all integers.
    let mut query: libc::procmap_query = unsafe { std::mem::zeroed() };
    (query.size, query.query_addr) = (size_of_val(&query) as u64, address as u64);
    query.query_flags = libc::PROCMAP_QUERY_COVERING_OR_NEXT_VMA.into();
    // SAFETY: with no buffers named in it, the kernel touches only `query`.
    let status = unsafe { libc::ioctl(list.as_raw_fd(), libc::PROCMAP_QUERY, &raw mut query) };
    (status == 0).then_some(Mapping {
        range: query.vma_start as usize..query.vma_end as usize,
        readable: query.vma_flags & u64::from(libc::PROCMAP_QUERY_VMA_READABLE) != 0,
        writable: query.vma_flags & u64::from(libc::PROCMAP_QUERY_VMA_WRITABLE) != 0,
    })
}

/// The same, from the lines that are left.
fn scan(list: impl BufRead, address: usize) -> io::Result<Option<Mapping>> {
    for line in list.split(b'\n') {
        if let Some(mapping) = parse(&line?).filter(|mapping| mapping.range.end > address) {
            return Ok(Some(mapping));
        }
    }
    Ok(None)
}

/// A line like `7f00-7f10 rw-p ...`.
fn parse(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.split(|&byte| byte == b' ');
    let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
    let [read, write] = *fields.next()?.first_chunk()?;
    let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
    Some(Mapping { range, readable: read == b'r', writable: write == b'w' })
}

#[cfg(test)]
mod tests {
    use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};

    use super::*;

    #[test]
    fn asking_the_kernel_and_reading_its_list_agree() {
        let (page, both) = (rustix::param::page_size(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the mapping is new, and is never accessed.
        let base = unsafe {
            let base = mmap_anonymous(std::ptr::null_mut(), 3 * page, both, MapFlags::PRIVATE).unwrap();
            mprotect(base.byte_add(page), page, MprotectFlags::READ).unwrap();
            mprotect(base.byte_add(2 * page), page, MprotectFlags::empty()).unwrap();
            base.addr()
        };
        for query in [query as fn(&File, usize) -> _, |_, _| None] {
            let verdict = |range, writable| format!("{:?}", check_with(query, range, writable));
            assert_eq!(verdict(base + 1..base + page, true), "Ok(())");
            assert_eq!(verdict(base..base + 2 * page, false), "Ok(())");
            assert!(verdict(base..base + page + 1, true).contains("read-only"));
            assert!(verdict(base..base + 2 * page + 1, false).contains("not readable"));
            assert!(verdict(8..16, false).contains("not mapped"));
            assert!(verdict(usize::MAX - 8..usize::MAX, false).contains("not mapped"));
        }
    }
}

//! Whether a range is mapped as a registration needs, by the kernel's list of mappings. The cost
//! does not depend on the range's size, and no page is touched.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;

use crate::{Error, ErrorKind, Result};

const LIST: &str = "/proc/self/maps";

pub(super) fn check(range: Range<usize>, writable: bool) -> Result<()> {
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
    let mut covered = range.start;
    for line in BufReader::new(File::open(LIST).map_err(unreadable)?).split(b'\n') {
        let Some((mapping, protection)) = parse(&line.map_err(unreadable)?) else { continue };
        match protection {
            _ if covered >= range.end || mapping.start > covered => break,
            _ if mapping.end <= covered => {}
            [b'-', _] => return refuse(covered, "not readable; change its protection or register less"),
            [_, b'-'] if writable => return refuse(covered, "read-only; register it without write access"),
            _ => covered = mapping.end,
        }
    }
    if covered < range.end { refuse(covered, "not mapped; check the pointer and the length") } else { Ok(()) }
}

/// The range and the first two letters of a line like `7f00-7f10 rw-p ...`.
fn parse(line: &[u8]) -> Option<(Range<usize>, [u8; 2])> {
    let mut fields = line.split(|&byte| byte == b' ');
    let (start, end) = str::from_utf8(fields.next()?).ok()?.split_once('-')?;
    Some((
        usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?,
        *fields.next()?.first_chunk()?,
    ))
}

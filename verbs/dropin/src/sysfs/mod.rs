//! The files that a kernel's RDMA device has in `/sys/class/infiniband`, `/sys/class/infiniband_verbs` and
//! `/dev/infiniband`. UCX, NCCL and Mooncake pass over a device that lacks them, and scripts read them.
//!
//! Mounting anything there would take privileges, so the functions of libc that take a path are given another.
//!
//! | Module | Its job |
//! |---|---|
//! | [`calls`] | Standing in front of those functions |
//! | [`claim`] | Telling our paths from all others, cheaply and safely in a signal handler |
//! | [`tree`] | Which files there are, and where a path leads among them and the host's |
//! | [`attribute`], [`counter`] | What a file says. That is worked out when it is opened, into a memfd |
//! | [`shadow`] | Real directories and links, to be listed, entered and examined |
//! | [`rereading`] | New values for a counter whose file is kept open |

mod attribute;
mod calls;
mod claim;
mod counter;
mod redirect;
mod rereading;
mod shadow;
mod tree;

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;

use crate::abi::{Errno, OrMinusOne, copy_text};

export! {
    "IBVERBS_1.0":

    fn ibv_get_sysfs_path() -> *const c_char {
        Ok(c"/sys".as_ptr())
    }

    fn ibv_read_sysfs_file(directory: &CStr, file: &CStr, buffer: *mut c_char, bytes: usize) -> OrMinusOne {
        let path = [directory.to_bytes(), file.to_bytes()].join(&b'/');
        let text = std::fs::read_to_string(OsStr::from_bytes(&path))?;
        let line = text.strip_suffix('\n').unwrap_or(&text);
        if buffer.is_null() || line.len() >= bytes {
            return Err(Errno(libc::EOVERFLOW));
        }
        // SAFETY: the program's buffer has `bytes`.
        Ok(copy_text(line, unsafe { std::slice::from_raw_parts_mut(buffer, bytes) }) as c_int)
    }
}

//! Reading the socket options that rustix does not know.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use zerocopy::FromBytes;

pub(crate) fn read_option<T: FromBytes>(socket: BorrowedFd<'_>, option: i32) -> io::Result<T> {
    let (mut value, mut bytes) = (T::new_zeroed(), size_of::<T>() as libc::socklen_t);
    // SAFETY: the kernel writes at most `bytes` bytes, and any bytes make a valid value.
    match unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            option,
            (&raw mut value).cast(),
            &raw mut bytes,
        )
    } {
        0 => Ok(value),
        _ => Err(io::Error::last_os_error()),
    }
}

//! The socket options that rustix does not know.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, AsRawFd};

use zerocopy::FromBytes;

/// `setsockopt`, for an option that the kernel only reads.
pub fn set_option<T>(socket: impl AsFd, level: c_int, name: c_int, value: T) -> io::Result<()> {
    let (socket, bytes) = (socket.as_fd().as_raw_fd(), size_of_val(&value) as _);
    // SAFETY: the kernel only reads `value`, whose size it is given, and what that points to.
    match unsafe { libc::setsockopt(socket, level, name, (&raw const value).cast(), bytes) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// `getsockopt`. What the kernel does not write is zero.
pub fn option<T: FromBytes>(socket: impl AsFd, level: c_int, name: c_int) -> io::Result<T> {
    let (socket, mut value, mut bytes) = (socket.as_fd().as_raw_fd(), T::new_zeroed(), size_of::<T>() as _);
    // SAFETY: the kernel writes no more than the size of `value`, for which any bytes are valid.
    match unsafe { libc::getsockopt(socket, level, name, (&raw mut value).cast(), &raw mut bytes) } {
        0 => Ok(value),
        _ => Err(io::Error::last_os_error()),
    }
}

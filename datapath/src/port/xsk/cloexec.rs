//! Making libxdp's sockets close-on-exec from the start.
//!
//! It opens them without that flag. `fork` can be held off until the flag is set, but `vfork` and
//! `posix_spawn` cannot, and a child that got such a socket would keep its queue bound. So the call runs on
//! a thread with a descriptor table of its own, and the socket comes back under the same number.
#![allow(unsafe_code)]

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::net::UnixStream;

use rustix::io::{DupFlags, Errno, dup3, fcntl_dupfd_cloexec};

use crate::thread::run_apart;
use crate::{descriptors, fork};

/// Runs `open` on a new thread, where no other can see its descriptor before that has the flag.
///
/// # Safety
/// `open` uses no descriptor but the one that is `needed`, and does not [postpone](fork::postpone) forks. If
/// it succeeds it leaves exactly one new descriptor, made while it had no other, and its result owns that.
pub(super) unsafe fn close_on_exec<T: Send>(
    needed: Option<RawFd>,
    open: impl FnOnce() -> io::Result<T> + Send,
) -> io::Result<T> {
    let _forks = fork::postpone();
    let (near, far) = UnixStream::pair()?;
    let kept = [far.as_raw_fd(), needed.unwrap_or(far.as_raw_fd())];
    let place = fcntl_dupfd_cloexec(&near, kept.into_iter().fold(0, RawFd::max))?;
    let number = place.as_raw_fd();
    // SAFETY: once the table is the thread's own, it closes only copies. The result of `open` owns `number`.
    let apart = || unsafe {
        if libc::syscall(libc::SYS_close_range, number, u32::MAX, libc::CLOSE_RANGE_UNSHARE) != 0 {
            // A sandbox forbids it, and the flag comes a moment later.
            return open().map(|opened| (opened, false));
        }
        // This lets go of the program's files, and makes `number` the lowest that is free. libc's `dup2` will not do:
        // a library such as librspreload would take it for the program's, and close what it keeps under that number.
        for lower in (0..number).filter(|lower| !kept.contains(lower)) {
            libc::syscall(libc::SYS_dup3, far.as_raw_fd(), lower, 0);
        }
        let send = |opened| descriptors::send(&far, BorrowedFd::borrow_raw(number)).map(|()| (opened, true));
        let outcome = open().and_then(send);
        // A thread's table outlasts the wait for its end. The flag tells the drop-in that it is not the process's.
        libc::syscall(libc::SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE);
        outcome
    };
    let (opened, is_apart) = run_apart(apart)??;
    if is_apart {
        let mut place = ManuallyDrop::new(place);
        let socket = descriptors::receive(&near)?.ok_or(Errno::MFILE)?;
        dup3(socket, &mut place, DupFlags::CLOEXEC)?;
    }
    Ok(opened)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};

    use rustix::io::{FdFlags, fcntl_getfd};

    use super::*;

    #[test]
    fn the_descriptor_is_in_no_other_threads_table_until_it_has_the_flag() {
        let (mut writer, reader) = UnixStream::pair().unwrap();
        let open = || {
            let copy = rustix::io::dup(&reader)?;
            let target = |table| std::fs::read_link(format!("/proc/{table}/fd/{}", copy.as_raw_fd()));
            assert_ne!(target("self")?, target("thread-self")?);
            Ok(UnixStream::from(copy))
        };
        // SAFETY: it leaves the one copy.
        let mut copy = unsafe { close_on_exec(Some(reader.as_raw_fd()), open) }.unwrap();
        assert_eq!(fcntl_getfd(&copy), Ok(FdFlags::CLOEXEC));
        writer.write_all(b"x").unwrap();
        assert_eq!(copy.read(&mut [0; 2]).unwrap(), 1);
    }
}

//! Who is at the other end of a socket, by the kernel's word.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{fmt, io};

use crate::{Error, Result};

pub(super) const ROOT: u32 = 0;
/// The kernel's limit of supplementary groups.
const MAX_GROUPS: usize = 1 << 16;

/// A process, as it was when it connected or began to listen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Credentials {
    /// 0 if it is outside our PID namespace.
    pub process: u32,
    pub user: u32,
    group: u32,
}

impl Credentials {
    pub fn of(socket: BorrowedFd<'_>) -> io::Result<Self> {
        let mut words = [0; 3];
        read_option(socket, libc::SO_PEERCRED, &mut words)?;
        let [process, user, group] = words;
        Ok(Self { process, user, group })
    }
}

impl fmt::Display for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "process {} of user {}", self.process, self.user)
    }
}

/// A group of users.
#[derive(Clone, Debug)]
pub(crate) struct Group {
    name: String,
    id: u32,
}

impl Group {
    /// By its name, or else its number.
    pub(crate) fn find(name: &str) -> Result<Self> {
        let missing =
            || Error::invalid(format!("there is no group {name:?}; make it with `groupadd --system`"));
        let id = look_up(name).or_else(|| name.parse().ok()).ok_or_else(missing)?;
        Ok(Self { name: name.to_owned(), id })
    }

    /// Whether the process at the other end of `socket` is in it.
    pub(super) fn includes(&self, socket: BorrowedFd<'_>) -> bool {
        let mut groups = vec![0; MAX_GROUPS];
        Credentials::of(socket).is_ok_and(|peer| peer.group == self.id)
            || read_option(socket, libc::SO_PEERGROUPS, &mut groups)
                .is_ok_and(|groups| groups.contains(&self.id))
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.escape_debug().fmt(f)
    }
}

fn read_option<'a>(socket: BorrowedFd<'_>, option: i32, words: &'a mut [u32]) -> io::Result<&'a [u32]> {
    let mut bytes = size_of_val(words) as libc::socklen_t;
    // SAFETY: the kernel writes at most `bytes` bytes, and any bytes make valid words.
    match unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            option,
            words.as_mut_ptr().cast(),
            &raw mut bytes,
        )
    } {
        0 => Ok(&words[..bytes as usize / size_of::<u32>()]),
        _ => Err(io::Error::last_os_error()),
    }
}

fn look_up(name: &str) -> Option<u32> {
    let name = CString::new(name).ok()?;
    // The entry's strings go here, the names of all the group's users among them.
    let mut strings = vec![0; 1 << 20];
    let (mut entry, mut found) = (MaybeUninit::uninit(), std::ptr::null_mut());
    // SAFETY: every pointer is to live memory of the stated size, and `found` ends null or at `entry`.
    unsafe {
        libc::getgrnam_r(
            name.as_ptr(),
            entry.as_mut_ptr(),
            strings.as_mut_ptr(),
            strings.len(),
            &raw mut found,
        );
        found.as_ref().map(|entry| entry.gr_gid)
    }
}

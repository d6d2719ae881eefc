//! Who is at the other end of a socket, by the kernel's word, and the names of users and groups.
//!
//! The `procfs` crate reads none of the files that are read here.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::{fmt, fs, io};

use xroce_datapath::descriptors::option;

use crate::error::{Error, Result};

/// The superuser's uid.
pub const ROOT: u32 = 0;
const USUAL_OVERFLOW_UID: u32 = 65534;

/// A process, as it was when it connected or began to listen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Credentials {
    /// 0 if it is outside our PID namespace.
    pub process: u32,
    /// `None` if our user namespace has no number for it, and then it is nobody whom we know.
    pub user: Option<u32>,
}

impl Credentials {
    /// Of the other end of `socket`, which is a connected Unix socket.
    pub fn of(socket: BorrowedFd<'_>) -> io::Result<Self> {
        let [process, user, _group] = option::<[u32; 3]>(socket, libc::SOL_SOCKET, libc::SO_PEERCRED)?;
        // The kernel gives one number to every user that it cannot map, and a real one may have it too.
        let is_real = user != overflow_uid() || maps_every_user() || may_signal_peer(socket);
        Ok(Self { process, user: is_real.then_some(user) })
    }

    /// The name of its program, unless it has ended or is outside our PID namespace. It is not escaped.
    pub fn command(&self) -> Option<String> {
        let command = fs::read(format!("/proc/{}/comm", self.process)).ok()?;
        Some(String::from_utf8_lossy(command.trim_ascii_end()).into_owned())
    }

    /// Its user, for messages.
    pub fn owner(&self) -> String {
        self.user.map_or("a user from outside this user namespace".to_owned(), |user| format!("user {user}"))
    }
}

impl fmt::Display for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.process {
            0 => write!(f, "a process of {}", self.owner()),
            process => write!(f, "process {process} of {}", self.owner()),
        }
    }
}

/// The number that the kernel gives to users whom this user namespace does not map.
pub fn overflow_uid() -> u32 {
    let setting = fs::read_to_string("/proc/sys/kernel/overflowuid").ok();
    setting.and_then(|uid| uid.trim().parse().ok()).unwrap_or(USUAL_OVERFLOW_UID)
}

/// The name of a user who has one. It is not escaped.
pub fn user_name(user: u32) -> Option<String> {
    let mut strings = vec![0; 16 << 10];
    let (mut entry, mut found) = (MaybeUninit::uninit(), std::ptr::null_mut());
    // SAFETY: every pointer is to live memory of the stated size, and `found` ends null or at `entry`, whose name is
    // a C string in `strings`.
    unsafe {
        libc::getpwuid_r(user, entry.as_mut_ptr(), strings.as_mut_ptr(), strings.len(), &raw mut found);
        found.as_ref().map(|entry| CStr::from_ptr(entry.pw_name).to_string_lossy().into_owned())
    }
}

/// The number that `user` of a process's user namespace has in the caller's, or in the parent of that if the two are
/// one. `process` is its name in `/proc`.
pub fn outer_uid(process: impl fmt::Display, user: u32) -> Option<u32> {
    translate(&uid_map(process).ok()?, user)
}

fn translate(ranges: &[[u32; 3]], user: u32) -> Option<u32> {
    let outer = ranges.iter().find_map(|&[inside, outside, count]| {
        outside.checked_add(user.checked_sub(inside).filter(|&offset| offset < count)?)
    });
    // That stands for a user whom the caller's namespace does not map.
    outer.filter(|&user| user != u32::MAX)
}

/// For each range of users, its first number inside the namespace, its first outside, and its length.
fn uid_map(process: impl fmt::Display) -> io::Result<Vec<[u32; 3]>> {
    let text = fs::read_to_string(format!("/proc/{process}/uid_map"))?;
    let numbers: Result<Vec<u32>, _> = text.split_whitespace().map(str::parse).collect();
    Ok(numbers.map_err(io::Error::other)?.as_chunks().0.to_vec())
}

/// As the first user namespace does, and a kernel that has no others.
fn maps_every_user() -> bool {
    match uid_map("self") {
        Ok(ranges) => ranges == [[0, 0, u32::MAX]],
        Err(error) => error.kind() == io::ErrorKind::NotFound && fs::exists("/proc/self/ns").unwrap_or(false),
    }
}

/// The kernel decides this by the users that the numbers stand for: the peer is our own user's, or is in a
/// user namespace that we govern. It needs Linux 6.5, since a PID may have passed to another process.
fn may_signal_peer(socket: BorrowedFd<'_>) -> bool {
    let Ok(peer) = option(socket, libc::SOL_SOCKET, libc::SO_PEERPIDFD) else { return false };
    // SAFETY: the option's value is a new descriptor, and signal 0 only asks for permission.
    unsafe {
        let (peer, no_details) = (OwnedFd::from_raw_fd(peer), std::ptr::null::<libc::siginfo_t>());
        libc::syscall(libc::SYS_pidfd_send_signal, peer.as_raw_fd(), 0, no_details, 0) == 0
    }
}

/// The Unix group whose users a server admits.
#[derive(Clone, Debug)]
pub struct Group {
    name: String,
    pub(crate) id: u32,
}

impl Group {
    /// By its name, or else its number.
    pub fn find(name: &str) -> Result<Self> {
        let missing =
            || Error::Invalid(format!("there is no group {name:?}; make it with `groupadd --system`"));
        let id = look_up(name).or_else(|| name.parse().ok()).ok_or_else(missing)?;
        Ok(Self { name: name.to_owned(), id })
    }
}

impl fmt::Display for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.name.escape_debug().fmt(f)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_has_an_outer_number_only_within_a_range_that_the_caller_maps() {
        let ranges = [[0, 1000, 1], [1, 100_000, 10], [20, u32::MAX, 2]];
        let outer = [0, 1, 10, 11, 20, 21].map(|user| translate(&ranges, user));
        assert_eq!(outer, [Some(1000), Some(100_000), Some(100_009), None, None, None]);
    }
}

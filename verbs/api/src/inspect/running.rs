//! Finding open devices, and whose they are.
//!
//! The numbers in a socket's name mean nothing outside its container, and anyone can make them up. A connection has
//! the kernel's word for who listens, in the caller's own numbers.

use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::time::Duration;
use std::{fs, io};

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Pid, geteuid, test_kill_process};
use xroce_share::{Credentials, overflow_uid};

use super::name::Name;
use super::sockets::Listener;
use crate::Result;

/// An open device of some process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct RunningDevice {
    /// The kernel's index of its interface, in the caller's network namespace.
    pub interface_index: u32,
    /// Its process, by its number in the caller's PID namespace, or in its own if it has none there. Zero if unknown.
    pub process_id: u32,
    /// How many devices that process had opened before it.
    pub serial: u32,
    /// The process's effective user when it opened the device, as the caller's user namespace numbers it.
    pub user_id: u32,
    pub(super) name: Name,
    pub(super) listener: Credentials,
}

impl RunningDevice {
    /// `None` if it has closed, or the kernel does not say whose it is.
    fn identify(socket: Listener) -> Option<Self> {
        let name = socket.name;
        let (listener, process_id) = match connect(name, None).and_then(|it| Credentials::of(it.as_fd())) {
            Ok(listener) => {
                (listener, if listener.process == 0 { name.process_id } else { listener.process })
            }
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => return None,
            // Its backlog is full, as a stopped process's comes to be. The name may claim only a process of its user's.
            Err(_) => {
                let user = socket.user()?;
                let is_users =
                    fs::metadata(format!("/proc/{}", name.process_id)).is_ok_and(|it| it.uid() == user);
                (Credentials { process: 0, user: Some(user) }, if is_users { name.process_id } else { 0 })
            }
        };
        Some(Self {
            interface_index: name.interface_index,
            process_id,
            serial: name.serial,
            user_id: listener.user.unwrap_or_else(overflow_uid),
            name,
            listener,
        })
    }

    /// The name of its program, unless the process is outside the caller's PID namespace.
    pub fn command(&self) -> Option<String> {
        self.listener.command()
    }

    /// Whether the caller is root, the device's own user or the owner of its container, as it must be to look inside.
    pub fn is_accessible(&self) -> bool {
        let caller = geteuid();
        // Whoever owns a user namespace may signal every process in it.
        let is_owner = || self.pid().is_some_and(|pid| test_kill_process(pid).is_ok());
        self.listener.user.is_some_and(|user| caller.is_root() || caller.as_raw() == user || is_owner())
    }

    /// The user who is root in the process's user namespace.
    pub(super) fn containers_root(&self) -> Option<u32> {
        xroce_share::outer_uid(self.pid()?.as_raw_nonzero(), 0)
    }

    fn pid(&self) -> Option<Pid> {
        Pid::from_raw(self.listener.process.try_into().ok()?)
    }
}

/// Every open device in the calling thread's network namespace. This needs no privileges, and waits for none of them.
pub fn running_devices() -> Result<Vec<RunningDevice>> {
    let mut devices: Vec<_> = Listener::all()?.into_iter().filter_map(RunningDevice::identify).collect();
    devices.sort();
    devices.dedup();
    Ok(devices)
}

/// Waits for room in the listener's backlog, if it has the `patience`.
pub(super) fn connect(name: Name, patience: Option<Duration>) -> io::Result<UnixStream> {
    let stream = stream_socket()?;
    stream.set_nonblocking(patience.is_none())?;
    stream.set_write_timeout(patience)?;
    rustix::net::connect(&stream, &SocketAddrUnix::new_abstract_name(name.to_string().as_bytes())?)?;
    Ok(stream)
}

pub(super) fn stream_socket() -> io::Result<UnixStream> {
    Ok(rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?.into())
}

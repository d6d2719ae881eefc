//! Who owns an interface, for a process that only looks.

use std::io;

use crate::credentials::Credentials;
use crate::error::Error;
use crate::run_directory::RunDirectory;
use crate::socket::{Connection, Name};

/// The process that has an interface's queues or sockets.
#[derive(Debug)]
pub enum Ownership {
    /// It admits its own user alone.
    Application(Credentials),
    /// `xroce serve`.
    Server {
        /// Its number in the caller's PID namespace if the kernel tells that, and otherwise in its own.
        process: Option<u32>,
        /// The name of the group that it admits, escaped.
        group: String,
        /// Why it would not admit the caller.
        exclusion: Option<Error>,
    },
}

impl Ownership {
    /// `None` if the interface has no owner. A call that says nothing leaves no trace there.
    pub fn of(ifindex: u32, interface: &str) -> Option<Self> {
        let directory = RunDirectory::of(ifindex).ok()?;
        let server = |seen: u32, exclusion| Self::Server {
            process: Some(seen).filter(|&process| process != 0).or_else(|| directory.process()),
            group: directory.group(),
            exclusion,
        };
        match directory.dial_server() {
            Ok(Some(connection)) => Some(server(connection.peer.process, None)),
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied && directory.takes_knocks() => {
                let user = rustix::process::geteuid().as_raw();
                Some(server(0, Some(directory.exclusion(interface.escape_debug(), user))))
            }
            _ => Some(Self::Application(Connection::dial((ifindex, Name::Owner)).ok()??.peer)),
        }
    }

    /// The owner's process ID, if it is known.
    pub fn process(&self) -> Option<u32> {
        match self {
            Self::Application(owner) => Some(owner.process).filter(|&process| process != 0),
            Self::Server { process, .. } => *process,
        }
    }
}

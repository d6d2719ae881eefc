//! Why a program was not run.

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use super::library;

/// The status of a failure that is not the program's.
pub const FAILED_ITSELF: u8 = 125;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("no interface was named; give one with -d IFACE")]
    NoInterface,
    #[error("{0:?} and {1:?} are the same port; give it once")]
    Repeated(String, String),
    #[error("this host has an RDMA device named {0} already; choose another name, or leave it out")]
    NameTaken(String),
    #[error(transparent)]
    Device(#[from] xroce::Error),
    #[error(transparent)]
    Library(#[from] library::Error),
    #[error("cannot run {0:?}: {1}")]
    Program(OsString, io::Error),
    #[error("cannot create {0:?}: {1}; name another file")]
    Create(PathBuf, io::Error),
    #[error("--capture and --stats name the same file; give each its own")]
    SameFile,
    #[error(
        "cannot make a socket for the run in {0:?}: {1}; set TMPDIR to a directory that you can write to"
    )]
    Socket(PathBuf, io::Error),
    #[error("cannot start a thread to follow the run: {0}; raise `ulimit -u`")]
    Parent(io::Error),
}

impl Error {
    /// As `env` and `timeout` have it, so that a script can tell these failures from the program's.
    pub fn exit_status(&self) -> u8 {
        match self {
            Self::Program(_, error) if error.kind() == ErrorKind::NotFound => 127,
            Self::Program(..) => 126,
            _ => FAILED_ITSELF,
        }
    }
}

//! Why an interface could not be opened.

use std::io;
use std::time::{Duration, Instant};

use crate::netdev::AttachedProgram;

/// A failure, as one line with its cause and remedy. Interface names in it are already escaped.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum XskError {
    #[error(
        "AF_XDP needs {missing}; run with sudo or under `xroce serve`, or, unless it runs under `xroce run`, \
         grant the program its rights with \
         `sudo setcap cap_net_raw,cap_net_admin,cap_bpf,cap_ipc_lock+ep PROGRAM`"
    )]
    MissingCapability { missing: String },

    #[error(
        "cannot lock {needed_kib} KiB for frames: this user's processes may lock {limit_kib} KiB in \
         all; raise `ulimit -l`, grant CAP_IPC_LOCK, or use fewer queues"
    )]
    LockedMemoryLimit { needed_kib: usize, limit_kib: usize },

    #[error("there is no interface {interface}; `ip link` lists those that exist")]
    NoSuchInterface { interface: String },

    /// Another xroce process, or any other user of XDP, was there first.
    #[error(
        "{interface} is in use by XDP program {id}; stop the process that attached it \
         (`bpftool prog show id {id}`), or if none did, run `ip link set dev {interface} {mode} off`",
        id = .program.id, mode = .program.mode
    )]
    InterfaceHeld { interface: String, program: AttachedProgram },

    #[error(
        "queue {queue} of {interface} is in use by another AF_XDP socket; stop its owner \
         (`ss --xdp -p`) or choose other queues"
    )]
    QueueInUse { interface: String, queue: u32 },

    #[error(
        "{interface} has {queues} receive queues, so queue {wanted} does not exist; pick a lower one or \
         add queues with `ethtool -L`"
    )]
    NoSuchQueue { interface: String, wanted: u32, queues: u32 },

    #[error(
        "queue {queue} of {interface} receives but cannot transmit; give the interface as many \
         transmit as receive queues with `ethtool -L`"
    )]
    NoTransmitQueue { interface: String, queue: u32 },

    #[error("the list of queues is empty; name at least one, or leave it out to use them all")]
    NoQueues,

    #[error("queue {queue} is listed twice; name each queue once")]
    RepeatedQueue { queue: u32 },

    #[error(
        "a memory budget of {budget_bytes} bytes is too small for {queues} queues; raise it to \
         {needed_mib} MiB or use fewer queues"
    )]
    BudgetTooSmall { budget_bytes: usize, queues: usize, needed_mib: usize },

    #[error("{interface} cannot do zero-copy: {reason}; allow copy mode")]
    ZeroCopyUnavailable { interface: String, reason: String },

    #[error("this kernel has no AF_XDP sockets; use one built with CONFIG_XDP_SOCKETS")]
    Unsupported,

    #[error("this build has no AF_XDP; turn on the `xdp` feature of the xroce crate")]
    NotBuilt,

    #[cfg(feature = "xdp")]
    #[error("{interface}: {cause}")]
    Program { interface: String, cause: xroce_xdp::Error },

    #[error("{interface}: cannot {action}: {cause}; {remedy}")]
    System { interface: String, action: &'static str, cause: io::Error, remedy: &'static str },
}

impl XskError {
    pub(super) fn os_error(&self) -> Option<i32> {
        if let Self::System { cause, .. } = self { cause.raw_os_error() } else { None }
    }
}

/// Makes the errors that name an interface.
#[derive(Clone, Debug)]
pub(super) struct Blame(String);

impl Blame {
    pub(super) fn new(interface: &str) -> Self {
        Self(interface.escape_debug().to_string())
    }

    pub(super) fn interface(&self) -> String {
        self.0.clone()
    }

    #[cfg(feature = "xdp")]
    pub(super) fn program(&self, cause: xroce_xdp::Error) -> XskError {
        let interface = self.interface();
        match cause {
            xroce_xdp::Error::NoSuchInterface => XskError::NoSuchInterface { interface },
            // The capabilities were there when we looked, so they are only a user namespace's.
            xroce_xdp::Error::NotPermitted => XskError::MissingCapability {
                missing: "CAP_BPF and CAP_NET_ADMIN on the host, not only in a user namespace".into(),
            },
            xroce_xdp::Error::Exhausted(cause) => {
                self.system("load the XDP program", cause, "close some files")
            }
            cause => XskError::Program { interface, cause },
        }
    }

    /// `remedy` is for the causes that are particular to `action`.
    pub(super) fn system(&self, action: &'static str, cause: io::Error, remedy: &'static str) -> XskError {
        let interface = self.interface();
        let remedy = match cause.raw_os_error() {
            Some(libc::ENODEV) => return XskError::NoSuchInterface { interface },
            Some(libc::EAFNOSUPPORT) => return XskError::Unsupported,
            Some(libc::EMFILE) => "raise `ulimit -n`",
            Some(libc::ENOMEM) => "free some memory, raise `ulimit -v`, or lower the memory budget",
            _ => remedy,
        };
        XskError::System { interface, action, cause, remedy }
    }
}

/// Repeats a call for as long as it fails with `errno`, up to `timeout`.
pub(super) fn patiently<T>(
    errno: i32,
    timeout: Duration,
    mut call: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let deadline = Instant::now() + timeout;
    loop {
        match call() {
            Err(error) if error.raw_os_error() == Some(errno) && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(5));
            }
            outcome => return outcome,
        }
    }
}

/// The system call's error inside one of xsk-rs.
pub(super) fn os_error(error: &dyn std::error::Error) -> io::Error {
    let code = error.source().and_then(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error());
    code.map_or_else(|| io::Error::other(error.to_string()), io::Error::from_raw_os_error)
}

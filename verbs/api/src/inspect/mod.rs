//! Looking into running devices from another process, as `xroce stats` and `xroce capture` do.
//!
//! Every device on a network interface listens on a Unix socket in the abstract namespace, so it is
//! seen only within its network namespace, and is gone with its process. Anyone may learn who
//! holds which interface. All else is for the process's own user, root and the owner of its container,
//! which both ends check.
//!
//! A program may be over before any tool has found it. So the devices of a run can also call its [parent].

mod client;
mod name;
pub mod parent;
mod protocol;
mod reporter;
mod running;
mod server;
mod snapshot;
mod sockets;

pub use xroce_datapath::link::CapturedFrame;

pub use self::client::{Capture, CaptureStop};
pub use self::reporter::{Reporter, report_failure};
pub use self::running::{RunningDevice, running_devices};
pub(crate) use self::server::Server;
pub use self::snapshot::{Counts, MemberSnapshot, PortSnapshot, QueuePairSnapshot, Snapshot, WorkerSnapshot};
pub use crate::device::Failures;

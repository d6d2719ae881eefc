//! What passes between the application and the workers: work requests one way, completions and
//! notices the other. The rings are sized when they are made, and a full one refuses.

mod carried;
mod completion;
#[cfg(loom)]
pub(crate) mod completion_models;
mod completion_queue;
mod cqe_ring;
mod notice;
mod polled;
mod receive;
mod ring;
#[cfg(loom)]
pub(crate) mod ring_models;
mod time_or_fault;
mod wqe;
mod xrc;

pub use completion::{Completion, CompletionKind, SL_UDP_OVER_IPV4, Status, WorkError};
pub use completion_queue::{CompletionQueue, CompletionWriter, Overrun, Sharing};
pub use notice::{Cause, Event, Fault, Notice, Observer};
pub use polled::Polled;
pub use receive::{Receive, ReceiveQueue};
pub use ring::{Consumer, Producer};
pub use wqe::{Attachment, Flags, Operation, Payload, Request, Wqe, send_queue};
pub use xrc::{XrcSrq, XrcSrqs};

//! The seam below the transport. It lies at the BTH, and what crosses it is a *run*: consecutive packets
//! of one queue pair that have one size and one opcode, each starting at its BTH.
//!
//! A [`Link`] owns everything below the BTH, the ICRC included, and so works it out once for a run.

mod delay;
mod ethernet;
mod injector;
mod lane;
mod nic;
mod origin;
mod seam;
mod tap;
mod templates;
pub mod udp;
mod wrapped;

pub use ethernet::{EthernetPort, Intake};
pub(crate) use injector::Arrivals;
pub use injector::{PacketFault, PacketFaults};
pub use lane::Lane;
pub use nic::Nic;
pub(crate) use origin::OwnedOrigin;
pub use origin::{Origin, Sender, Span};
pub use seam::{Filter, Form, Link, Outbound, Run, Sink, Sleeper, Welcome, Writer, copy_lent};
pub use tap::{CapturedFrame, Tap};
pub use templates::Templates;
pub(crate) use wrapped::Wrapped;

//! Ports move batches of Ethernet frames, and know nothing of what the frames mean.

mod frame;
mod interface;
mod loan;
mod prefetch;
pub mod shm;
pub mod sim;
pub mod xsk;

pub use frame::{Frame, FrameMut, MAX_FRAME_BYTES, MIN_HEAD_BYTES};
pub use interface::{Port, PortDrops};
pub use loan::Loan;
pub use xsk::{FramePool, Handover, Lease, LentFrame, Posted};

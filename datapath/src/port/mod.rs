//! Ports move batches of Ethernet frames, and know nothing of what the frames mean.

mod arena;
mod cursors;
mod drops;
mod frame;
mod interface;
mod loan;
mod pool;
mod prefetch;
pub mod shm;
pub mod sim;
pub mod xsk;

pub use drops::PortDrops;
pub use frame::{Buffers, Frame, FrameMut, LINK_HEADER_BYTES, MAX_FRAME_BYTES, MIN_HEAD_BYTES};
pub use interface::Port;
pub use loan::Loan;
pub use pool::{FramePool, Handover, Lease, LentFrame, Posted};

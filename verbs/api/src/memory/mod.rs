//! Registered memory: regions that own their buffer, regions of the caller's, windows, and lent frames.

mod frames;
mod mappings;
mod raw;
mod region;
mod window;

pub use frames::{FrameBuffer, FrameUse};
pub use raw::RawRegion;
pub use region::MemoryRegion;
pub use window::MemoryWindow;

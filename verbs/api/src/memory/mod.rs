//! Registered memory: regions that own their buffer, regions of the caller's, and windows.

mod populate;
mod prefetch;
mod raw;
mod region;
mod window;

pub use raw::{Paging, RawRegion};
pub use region::MemoryRegion;
pub use window::MemoryWindow;

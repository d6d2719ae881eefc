//! The sizes that a device supports. Each is refused beyond its value.

/// The longest message, 2 GiB.
pub const MAX_MESSAGE_BYTES: u32 = 1 << 31;
/// Queue pairs of a device.
pub const MAX_QUEUE_PAIRS: u32 = (1 << 16) - 16;
/// Work requests in a send, receive or shared receive queue.
pub const MAX_WORK_REQUESTS: u32 = 1 << 15;
/// Pieces of one work request.
pub const MAX_PIECES: u32 = 32;
/// Inline data of one work request.
pub const MAX_INLINE_BYTES: u32 = 1024;
/// Entries of a completion queue.
pub const MAX_COMPLETIONS: u32 = 1 << 22;
/// READs and atomics outstanding on a queue pair, in either role.
pub const MAX_READS: u8 = 16;
/// The frames that a device can lend, 4 GiB.
pub const MAX_FRAME_POOL_BYTES: u64 = 1 << 32;
/// Workers of a device.
pub const MAX_WORKERS: usize = 64;

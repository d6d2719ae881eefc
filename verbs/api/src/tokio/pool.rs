//! Registered memory, lent a block at a time.
//!
//! A block has one owner, its [`Buffer`], and so can be lent as a slice. Workers touch it only while a connection holds
//! that buffer for a posted request. Nothing else can reach it: its region grants peers nothing, and no queue pair
//! of its domain is in the user's hands.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use xroce_datapath::limits::MAX_MESSAGE_BYTES;
use xroce_datapath::sync::Mutex;

use crate::limits::claim_memory;
use crate::{Access, Error, MemoryRegion, ProtectionDomain, Result, Slice};

/// Pooled blocks come in each power of two from the first to the second. A larger one is registered for its buffer alone.
const MIN_BLOCK_BYTES: usize = 64;
const MAX_BLOCK_BYTES: usize = 16 << 20;
const SIZES: usize = (MAX_BLOCK_BYTES / MIN_BLOCK_BYTES).ilog2() as usize + 1;
/// Smaller blocks are cut from regions of this size.
const SLAB_BYTES: usize = 128 << 10;

struct Block {
    region: Arc<MemoryRegion>,
    offset: usize,
}

pub(super) struct Pool {
    domain: ProtectionDomain,
    free: [Mutex<Vec<Block>>; SIZES],
    #[cfg(test)]
    pub lent: std::sync::atomic::AtomicUsize,
}

impl Pool {
    pub fn new(domain: ProtectionDomain) -> Arc<Self> {
        Arc::new(Self {
            domain,
            free: Default::default(),
            #[cfg(test)]
            lent: 0.into(),
        })
    }

    /// A buffer that still has its last user's bytes, for a caller that overwrites them.
    pub fn take(self: &Arc<Self>, bytes: usize) -> Result<Buffer> {
        let block_bytes = bytes.clamp(MIN_BLOCK_BYTES, 2 * MAX_BLOCK_BYTES).next_power_of_two();
        let size = (block_bytes / MIN_BLOCK_BYTES).ilog2() as usize;
        let block = match self.free.get(size) {
            Some(free) => {
                let mut free = free.lock();
                if free.is_empty() {
                    let region = self.register(block_bytes.max(SLAB_BYTES))?;
                    let offsets = (0..region.len()).step_by(block_bytes);
                    free.extend(offsets.map(|offset| Block { region: Arc::clone(&region), offset }));
                }
                free.pop()
            }
            None => Some(Block { region: self.register(bytes)?, offset: 0 }),
        };
        #[cfg(test)]
        self.lent.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        Ok(Buffer { block, bytes, size, pool: Arc::clone(self) })
    }

    #[cold]
    fn register(&self, bytes: usize) -> Result<Arc<MemoryRegion>> {
        Error::check_limit("bytes in a buffer", bytes.try_into().unwrap_or(u32::MAX), MAX_MESSAGE_BYTES)?;
        let _memory = claim_memory("the buffer", bytes)?;
        self.domain.register(vec![0; bytes], Access::LOCAL_WRITE).map(Arc::new)
    }
}

/// Registered bytes from a [`Host`](super::Host)'s pool, used as a slice. Dropping it gives them back.
pub struct Buffer {
    /// Gone only while it is dropped.
    block: Option<Block>,
    bytes: usize,
    /// The index of its free list, if it has one.
    size: usize,
    pool: Arc<Pool>,
}

impl Buffer {
    /// Shortens it to `bytes`, if it is longer.
    pub fn truncate(&mut self, bytes: usize) {
        self.bytes = self.bytes.min(bytes);
    }

    pub(super) fn is_from(&self, pool: &Arc<Pool>) -> bool {
        Arc::ptr_eq(&self.pool, pool)
    }

    /// Names it for a work request. Whoever posts that must keep the buffer, unread, until the request is over.
    pub(super) fn slice(&self) -> Slice {
        let Block { region, offset } = self.block();
        region.slice(*offset..offset + self.bytes)
    }

    fn block(&self) -> &Block {
        self.block.as_ref().expect("a buffer has its block until it is dropped")
    }

    fn start(&self) -> *mut u8 {
        self.block().region.as_ptr().wrapping_add(self.block().offset)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes lie in a block that only this buffer owns, and no worker uses one that can be borrowed.
        unsafe { std::slice::from_raw_parts(self.start(), self.bytes) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.bytes) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some(free) = self.pool.free.get(self.size) {
            free.lock().extend(self.block.take());
        }
        #[cfg(test)]
        self.pool.lent.fetch_sub(1, std::sync::atomic::Ordering::Relaxed);
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.bytes)
    }
}

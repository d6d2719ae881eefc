//! A region that owns its buffer.

use std::ops::{Bound, RangeBounds};

use xroce_datapath::memory::{Access, Buffer, Slice};
use xroce_datapath::wire::Remote;

use super::RawRegion;
use crate::{ProtectionDomain, Result};

/// A buffer registered in place. Workers and peers may touch it at any time, so it is reached by
/// copying; a copy that races with them gets a mix of old and new bytes.
///
/// The buffer is out of reach while it is registered:
///
/// ```compile_fail,E0382
/// # fn f(domain: xroce::ProtectionDomain) {
/// let mut buffer = vec![0; 8];
/// let region = domain.register(buffer, xroce::Access::FULL);
/// buffer[0] = 1;
/// # }
/// ```
///
/// The region lends no reference to it:
///
/// ```compile_fail,E0308
/// # fn f(region: xroce::MemoryRegion) {
/// let bytes: &[u8] = &region;
/// # }
/// ```
///
/// And memory that the caller keeps cannot be registered by safe code:
///
/// ```compile_fail,E0133
/// # fn f(domain: xroce::ProtectionDomain, bytes: &mut [u8]) {
/// domain.register_raw(bytes.as_mut_ptr(), bytes.len(), 0, xroce::Access::FULL);
/// # }
/// ```
#[derive(Debug)]
pub struct MemoryRegion {
    raw: RawRegion,
    buffer: Buffer,
}

impl ProtectionDomain {
    /// Registers a buffer where it lies, without copying it. Its pages are faulted in.
    #[doc(alias = "ibv_reg_mr")]
    pub fn register(&self, buffer: Vec<u8>, access: Access) -> Result<MemoryRegion> {
        let start = buffer.as_ptr().addr() as u64;
        self.register_at(buffer, start, access)
    }

    /// The same, with `start` as the address by which work requests and peers name its first byte.
    #[doc(alias = "ibv_reg_mr_iova")]
    pub fn register_at(&self, buffer: Vec<u8>, start: u64, access: Access) -> Result<MemoryRegion> {
        let buffer = Buffer::from(buffer);
        Ok(MemoryRegion { raw: self.register_buffer(&buffer, start, access)?, buffer })
    }
}

impl MemoryRegion {
    /// The size of the buffer, in bytes.
    pub fn len(&self) -> usize {
        self.buffer.len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.buffer.is_empty()
    }

    /// Its key, for local and remote use alike.
    #[doc(alias("lkey", "rkey"))]
    pub fn key(&self) -> u32 {
        self.raw.key()
    }

    /// Names a part of it, as the local side of a send, a receive or any other work request.
    ///
    /// # Panics
    /// If the range reaches outside the region, or is 4 GiB or longer.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Slice {
        let (address, bytes) = self.locate(range);
        Slice {
            address,
            length: bytes.try_into().expect("a slice is shorter than 4 GiB"),
            key: self.raw.key(),
        }
    }

    /// The address and key that a peer needs to READ or WRITE at `offset`. Send them to it by any means.
    #[inline]
    pub fn remote(&self, offset: usize) -> Remote {
        Remote { address: self.raw.start(), key: self.raw.key() }.offset(offset as u64)
    }

    /// Copies bytes out. No aligned word is torn. A message's end is placed last, so once that has been
    /// seen, so has the rest.
    ///
    /// # Panics
    /// If the range reaches outside the region.
    #[inline]
    pub fn read_at(&self, offset: usize, target: &mut [u8]) {
        self.buffer.read_at(offset, target);
    }

    /// Copies bytes in.
    ///
    /// # Panics
    /// If the range reaches outside the region.
    #[inline]
    pub fn write_at(&self, offset: usize, source: &[u8]) {
        self.buffer.write_at(offset, source);
    }

    /// The first byte, for code that works in place and knows which bytes are not in use.
    pub fn as_ptr(&self) -> *mut u8 {
        self.buffer.as_ptr()
    }

    /// Changes its domain and rights, and keeps its key. If this fails, the old ones stand.
    #[doc(alias = "ibv_rereg_mr")]
    pub fn reregister(&mut self, domain: &ProtectionDomain, access: Access) -> Result<()> {
        self.raw.reregister_buffer(domain, &self.buffer, self.raw.start(), access)
    }

    /// Ends the registration and returns the buffer. Requests that still name it fail.
    #[doc(alias = "ibv_dereg_mr")]
    pub fn deregister(self) -> Vec<u8> {
        let Self { raw, buffer } = self;
        drop(raw);
        buffer.into_vec()
    }

    /// The address and size of a range.
    #[inline]
    pub(crate) fn locate(&self, range: impl RangeBounds<usize>) -> (u64, usize) {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        assert!(
            start <= end && end <= self.len(),
            "{start}..{end} is not within the region's {} bytes",
            self.len()
        );
        (self.raw.start() + start as u64, end - start)
    }
}

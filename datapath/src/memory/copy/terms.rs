//! What a routine is asked for, and what it answers.

/// A message of up to this size becomes visible in ascending order.
const ASCENDING_BYTES: usize = 4096;

/// The order in which the words of one copy become visible.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::memory) enum Order {
    Ascending,
    /// Only the last [`END_BYTES`](Self::END_BYTES) ascend, after all the others.
    EndLast,
}

impl Order {
    pub const END_BYTES: usize = 64;

    /// For the part of a message that ends at this offset. A SEND's length is not known until its end.
    #[inline]
    pub fn up_to(offset: usize) -> Self {
        if offset <= ASCENDING_BYTES { Self::Ascending } else { Self::EndLast }
    }
}

/// The memory was unmapped, protected, or beyond the end of its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::memory) struct Fault;

/// What every routine returns, in two registers.
#[repr(C)]
pub(super) struct Outcome {
    pub faulted: u64,
    /// What an atomic found, or the CRC register. Other routines leave anything here.
    found: u64,
}

impl Outcome {
    #[inline]
    pub fn found(self) -> Result<u64, Fault> {
        if self.faulted == 0 { Ok(self.found) } else { Err(Fault) }
    }

    #[inline]
    pub fn done(self) -> Result<(), Fault> {
        self.found().map(drop)
    }
}

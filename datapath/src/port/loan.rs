//! Received frames that travel to another worker uncopied.
//!
//! A port's [`Lender`] never has more loans out than its return queue holds, so giving one back
//! cannot fail, wait or allocate.

#![allow(unsafe_code)]

use std::cell::Cell;
use std::fmt;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use crossbeam_queue::ArrayQueue;

use super::Frame;

/// The one or two that hold a loan's frame.
pub(super) type Chunks = [Option<u32>; 2];

struct Shared {
    returned: ArrayQueue<Chunks>,
    /// A loan may outlive its port.
    _memory: Arc<dyn Send + Sync>,
}

/// A received frame, whose buffers go back to the port that lent it when this is dropped, on any
/// thread.
pub struct Loan {
    head: NonNull<[u8]>,
    tail: NonNull<[u8]>,
    chunks: Chunks,
    shared: Arc<Shared>,
}

// SAFETY: the bytes are only read, and `shared` keeps them mapped.
unsafe impl Send for Loan {}
// SAFETY: as above.
unsafe impl Sync for Loan {}

impl Loan {
    /// The bytes, still in the buffers of the port that lent them.
    #[inline]
    pub fn frame(&self) -> Frame<'_> {
        // SAFETY: the lender leaves these bytes alone until the chunks are back.
        unsafe { Frame { head: self.head.as_ref(), tail: self.tail.as_ref() } }
    }

    /// The same loan, showing only this part of its frame.
    pub fn slice(mut self, range: Range<usize>) -> Self {
        let Frame { head, tail } = self.frame().slice(range);
        (self.head, self.tail) = (head.into(), tail.into());
        self
    }
}

impl Drop for Loan {
    #[inline]
    fn drop(&mut self) {
        let pushed = self.shared.returned.push(self.chunks);
        debug_assert!(pushed.is_ok(), "more loans were out than the return queue holds");
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Loan").field("bytes", &self.frame().len()).finish_non_exhaustive()
    }
}

/// A port's side of its loans.
pub(super) struct Lender {
    shared: Arc<Shared>,
    outstanding: Cell<usize>,
}

impl Lender {
    /// Lends at most `limit` frames at a time, all of which lie in `memory`.
    pub(super) fn new(limit: usize, memory: Arc<dyn Send + Sync>) -> Self {
        Self {
            shared: Arc::new(Shared { returned: ArrayQueue::new(limit), _memory: memory }),
            outstanding: 0.into(),
        }
    }

    /// Lends `frame`, unless the limit is reached.
    ///
    /// # Safety
    ///
    /// The frame lies in this lender's memory, and nothing writes to it until
    /// [`reclaim`](Self::reclaim) has given `chunks` back.
    #[inline]
    pub(super) unsafe fn lend(&self, frame: Frame<'_>, chunks: Chunks) -> Option<Loan> {
        if self.outstanding.get() == self.shared.returned.capacity() {
            return None;
        }
        self.outstanding.update(|loans| loans + 1);
        Some(Loan { head: frame.head.into(), tail: frame.tail.into(), chunks, shared: self.shared.clone() })
    }

    /// The chunks of a loan that has ended. With none out, this reads no shared cache line.
    #[inline]
    pub(super) fn reclaim(&mut self) -> Option<Chunks> {
        if self.outstanding.get() == 0 {
            return None;
        }
        let chunks = self.shared.returned.pop()?;
        self.outstanding.update(|loans| loans - 1);
        Some(chunks)
    }
}

//! Finding a buffer that has changed between its post and its completion.
//!
//! That is no fault if the peer has answered meanwhile, for then the buffer has been read.

use xroce::{Device, QueuePair};

use super::finding::Finding;
use super::trace::Trace;
use crate::abi::sys::ibv_sge;

/// A change beyond this much of a message is not seen.
const WATCHED_BYTES: usize = 64 << 10;

/// Where the peer's answer would be counted.
#[derive(Clone)]
pub(super) enum Receiver {
    /// It may come on any connection.
    Device(Device),
    /// For a peer on the same device, whose count the request itself raises.
    QueuePair(QueuePair),
}

impl Receiver {
    /// This waits for the workers.
    fn received_bytes(&self) -> u64 {
        match self {
            Self::Device(device) => device.counters().received_bytes,
            Self::QueuePair(pair) => pair.counters().received_bytes,
        }
    }
}

/// What had arrived when a request was posted.
#[derive(Clone)]
pub(super) struct Answers {
    receiver: Receiver,
    received_bytes: u64,
    /// The receive completions that the process had polled.
    receives: u64,
}

impl Answers {
    pub fn so_far(receiver: Receiver, receives: u64) -> Self {
        Self { received_bytes: receiver.received_bytes(), receiver, receives }
    }
}

/// A buffer that an adapter may have yet to read.
pub(super) struct LentBuffer {
    checksum: u32,
    answers: Answers,
}

impl LentBuffer {
    pub fn new(pieces: &[ibv_sge], answers: &Answers) -> Option<Self> {
        Some(Self { checksum: checksum(pieces)?, answers: answers.clone() })
    }

    /// What had arrived at its post, if it has changed since although the process has polled no more `receives`.
    pub fn changed_since(&self, pieces: &[ibv_sge], receives: u64) -> Option<Answers> {
        let has_changed = self.answers.receives == receives && checksum(pieces)? != self.checksum;
        has_changed.then(|| self.answers.clone())
    }
}

/// None if the addresses are not this process's, as in a zero-based region.
fn checksum(pieces: &[ibv_sge]) -> Option<u32> {
    let vector = |piece: &ibv_sge| libc::iovec { iov_base: piece.addr as _, iov_len: piece.length as usize };
    let theirs: Vec<_> = pieces.iter().map(vector).collect();
    let mut bytes = vec![0u8; theirs.iter().map(|it| it.iov_len).sum::<usize>().min(WATCHED_BYTES)];
    let ours = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    // SAFETY: the kernel writes no more than `bytes` holds, and fails where a read would fault.
    let read =
        unsafe { libc::process_vm_readv(libc::getpid(), &ours, 1, theirs.as_ptr(), theirs.len() as _, 0) };
    (read == bytes.len() as isize).then(|| crc32fast::hash(&bytes))
}

/// A buffer that has changed. Whether data has arrived since can be asked only without the ledger's lock.
#[must_use]
pub(super) struct Suspicion {
    pub qp_number: u32,
    pub trace: Trace,
    pub answers: Answers,
}

impl Suspicion {
    pub fn settle(self) {
        if self.answers.receiver.received_bytes() == self.answers.received_bytes {
            Finding::ChangedBuffer.report(&self.trace, format_args!(
                "the buffer of this request of queue pair {} was changed before its completion was polled; an adapter may \
                 read it until then, so wait, use another buffer, or send it inline",
                self.qp_number
            ));
        }
    }
}

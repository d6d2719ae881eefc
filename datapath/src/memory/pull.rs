//! Pulling: taking a payload straight from the memory of another process on this host, in one copy.
//!
//! The holder checks its own key and makes an [`Offer`]. It never waits for whoever pulls: when the memory
//! goes, or is the program's to change again, it changes a [`Stamp`]. The call that reads the payload reads
//! the stamps last, so it shows whether the offer stood throughout, and that the PID is still that process's.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::copy::{self, Order};

/// The most that one offer covers, so that unmapping never waits long for a pull.
pub const MAX_PULL_BYTES: u32 = 256 << 10;
const WORD_BYTES: usize = size_of::<u64>();

/// A random word, which stands for some offers until it is changed or dropped. It must not move meanwhile.
#[derive(Debug)]
pub struct Stamp(AtomicU64);

impl Default for Stamp {
    fn default() -> Self {
        Self(crate::random().u64(..).into())
    }
}

impl Stamp {
    /// Takes back every offer that was made under it.
    #[inline]
    pub fn recall(&self) {
        self.0.fetch_add(1, SeqCst);
    }

    pub(super) fn witness(&self) -> Witness {
        Witness { address: self.0.as_ptr().expose_provenance() as u64, value: self.0.load(Acquire) }
    }
}

impl Drop for Stamp {
    fn drop(&mut self) {
        // It is read from outside, even once it is freed.
        std::hint::black_box(&*self).recall();
    }
}

/// Where a stamp is, and what it must still say. The default is none.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Witness {
    address: u64,
    value: u64,
}

/// What a holder sends in place of a payload.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Offer {
    pub(super) address: u64,
    pub(super) bytes: u64,
    /// The region's stamp, and any queue pair's.
    pub(super) witnesses: [Witness; 2],
}

impl Offer {
    pub(crate) fn bytes(&self) -> u32 {
        self.bytes as u32
    }

    pub(crate) fn first(self, bytes: u32) -> Self {
        Self { bytes: self.bytes.min(bytes.into()), ..self }
    }
}

/// An offer that has arrived, or a part of one.
#[derive(Clone, Copy, Debug)]
pub struct Pull {
    holder: u32,
    offer: Offer,
}

/// Room for what is not pulled into place. Only a target that is not aligned uses more than a few bytes.
#[derive(Debug)]
pub(super) struct Bounce(Box<[u64]>);

impl Default for Bounce {
    fn default() -> Self {
        Self(vec![0; MAX_PULL_BYTES as usize / WORD_BYTES + 1].into())
    }
}

/// Whether the kernel lets this process read the memory of that one just now.
pub fn may_pull_from(holder: u32) -> bool {
    let mut byte = [0u8];
    // SAFETY: the byte is ours. Nothing is at address 0, and the kernel asks about permission before it looks.
    let outcome = unsafe { read(holder, &[vector(byte.as_mut_ptr(), 1)], &[remote(0, 1)]) };
    outcome.is_err_and(|error| error.raw_os_error() == Some(libc::EFAULT))
}

impl Pull {
    /// From the payload of a packet that process `holder` sent. Any bytes are safe to take: they can name only
    /// that process's own memory.
    pub fn new(holder: u32, payload: &[u8]) -> Option<Self> {
        let offer = Offer::read_from_bytes(payload).ok()?;
        (1..=MAX_PULL_BYTES.into()).contains(&offer.bytes).then_some(Self { holder, offer })
    }

    pub(super) fn len(&self) -> usize {
        self.offer.bytes as usize
    }

    pub(super) fn part(mut self, range: Range<usize>) -> Self {
        assert!(range.end <= self.len());
        self.offer.address = self.offer.address.wrapping_add(range.start as u64);
        self.offer.bytes = range.len() as u64;
        self
    }

    /// Returns whether it landed. If not, what it had changed is zero, since that may have been read from
    /// whatever lies at the holder's addresses now.
    ///
    /// # Safety
    /// `target` is granted for writing, for the length of the pull.
    pub(super) unsafe fn land(self, target: *mut u8, Bounce(bounce): &mut Bounce) -> bool {
        let (address, bounce) = (self.offer.address, bounce.as_mut_bytes());
        // The kernel's copy keeps words whole only between aligned addresses.
        let lead = address as usize % WORD_BYTES;
        let is_aligned = lead == 0 && target.addr().is_multiple_of(WORD_BYTES);
        // The end goes by way of the bounce buffer, to land last and in order.
        let direct =
            if is_aligned { self.len().saturating_sub(Order::END_BYTES) & !(WORD_BYTES - 1) } else { 0 };
        let (rest, nothing) = (&mut bounce[..lead + self.len() - direct], remote(0, 0));
        let targets = [vector(target, direct), vector(rest.as_mut_ptr(), rest.len())];

        // SAFETY: nothing is written. An offer that was recalled while it waited leaves the target alone.
        if unsafe { self.read_witnessed([nothing; 2], nothing) }.is_err() {
            return false;
        }
        // Earlier messages become visible first.
        fence(Release);
        // SAFETY: the first target is granted, and the other is ours.
        let outcome =
            unsafe { self.read_witnessed(targets, remote(address - lead as u64, lead + self.len())) };
        // SAFETY: each store is to a part of the granted range.
        unsafe {
            let Err(bytes) = outcome else {
                return copy::store(&rest[lead..], target.add(direct), Order::EndLast).is_ok();
            };
            let zeros = &mut bounce[..bytes.min(direct)];
            zeros.fill(0);
            let _ = copy::store(zeros, target, Order::EndLast);
        }
        false
    }

    /// Reads `source` and then the stamps. Unless all is there and they stand, fails with the bytes that it read.
    ///
    /// # Safety
    /// The targets may be written, and together are as long as the source.
    unsafe fn read_witnessed(&self, targets: [libc::iovec; 2], source: libc::iovec) -> Result<(), usize> {
        let (witnesses, mut found) = (self.offer.witnesses, [0u64; 2]);
        let lengths = witnesses.map(|witness| if witness.address == 0 { 0 } else { WORD_BYTES });
        let [first, second] = [0, 1].map(|index| remote(witnesses[index].address, lengths[index]));
        let [one, other] = [0, 1].map(|index| vector((&raw mut found[index]).cast(), lengths[index]));
        // SAFETY: as the caller promises, and `found` is ours.
        let bytes =
            unsafe { read(self.holder, &[targets[0], targets[1], one, other], &[source, first, second]) }
                .unwrap_or(0);
        let stands =
            bytes == source.iov_len + lengths[0] + lengths[1] && found == witnesses.map(|it| it.value);
        if stands { Ok(()) } else { Err(bytes) }
    }
}

fn vector(start: *mut u8, bytes: usize) -> libc::iovec {
    libc::iovec { iov_base: start.cast(), iov_len: bytes }
}

fn remote(address: u64, bytes: usize) -> libc::iovec {
    vector(std::ptr::without_provenance_mut(address as usize), bytes)
}

/// Returns how many bytes it read.
///
/// # Safety
/// The targets may be written.
unsafe fn read(holder: u32, targets: &[libc::iovec], sources: &[libc::iovec]) -> io::Result<usize> {
    let (target_count, source_count) = (targets.len() as _, sources.len() as _);
    // SAFETY: as the caller promises.
    let bytes = unsafe {
        libc::process_vm_readv(holder as _, targets.as_ptr(), target_count, sources.as_ptr(), source_count, 0)
    };
    usize::try_from(bytes).map_err(|_| io::Error::last_os_error())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offer(source: &[u8], stamps: &[Stamp; 2]) -> Pull {
        let (address, witnesses) = (source.as_ptr().addr() as u64, stamps.each_ref().map(Stamp::witness));
        Pull::new(std::process::id(), Offer { address, bytes: source.len() as u64, witnesses }.as_bytes())
            .unwrap()
    }

    fn land(pull: Pull, target: &mut [u8]) -> bool {
        assert_eq!(pull.len(), target.len());
        // SAFETY: it is that long.
        unsafe { pull.land(target.as_mut_ptr(), &mut Bounce::default()) }
    }

    #[test]
    fn exactly_the_offered_bytes_land_at_any_alignment() {
        if !may_pull_from(std::process::id()) {
            return eprintln!("skipped: this system has no process_vm_readv");
        }
        let (mut rng, stamps) = (fastrand::Rng::with_seed(1), Default::default());
        let source: Vec<_> = (0..MAX_PULL_BYTES + 16).map(|_| rng.u8(1..)).collect();
        for bytes in [1, 63, 64, 71, 72, 4097, MAX_PULL_BYTES as usize] {
            for (from, to) in [(0, 0), (0, 3), (5, 0), (7, 7), (8, 16)] {
                let (source, mut target) = (&source[from..][..bytes], vec![0; bytes + 32]);
                assert!(land(offer(source, &stamps), &mut target[to..][..bytes]));
                assert!(target == [&vec![0; to], source, &vec![0; 32 - to]].concat(), "{bytes} {from} {to}");
            }
        }
    }

    #[test]
    fn an_offer_that_was_recalled_leaves_the_target_alone() {
        let (source, stamps) = (vec![7; 8192], <[Stamp; 2]>::default());
        for (stamp, at) in [(0, 0), (1, 0), (0, 1)] {
            let (pull, mut target) = (offer(&source, &stamps), vec![1; 8193]);
            stamps[stamp].recall();
            assert!(!land(pull, &mut target[at..][..8192]) && target == [1; 8193]);
        }
    }
}

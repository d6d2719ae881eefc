//! Which pages of a region are still those that were registered.
//!
//! An adapter pins pages, and xroce keeps addresses. So whoever sees that an address is about to be
//! unmapped *withdraws* its pages, [waits out](super::wait_out_copies) the running copies, lets the call
//! happen, and *settles* whether they went. An access fails from the first of these steps on. None of
//! them allocates or takes a lock, which is why the pages are a table of atomics and no map of ranges.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, AtomicUsize, Ordering::Relaxed};

use zerocopy::{AllocError, FromZeros};

use super::pull::Stamp;

/// The smallest page of any machine.
const PAGE_BYTES: usize = 4096;

/// A page's state is one of these, or the [`Withdrawal`] that has it.
const PRESENT: u8 = 0;
const LOST: u8 = u8::MAX;

/// Tells one withdrawal from others. Once an address is free, another thread may map, register and
/// withdraw it before the first has settled.
#[derive(Clone, Copy, Debug)]
pub struct Withdrawal(u8);

impl Withdrawal {
    /// One that differs from the last 253.
    pub fn next() -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        Self(1 + (COUNT.fetch_add(1, Relaxed) % usize::from(LOST - 1)) as u8)
    }
}

/// Is told the addresses of an access before it is made, and whether it writes.
pub type Observer = fn(Range<usize>, bool);

/// The state of each page of a region. The default has none, and suits memory that cannot go.
#[derive(Debug, Default)]
pub struct Backing {
    first_page: usize,
    pages: Box<[AtomicU8]>,
    /// How many are not present, and one for an observer. While it is 0, an access need not look at its own.
    missing: AtomicUsize,
    observer: OnceLock<Observer>,
    /// Stands for the offers of its memory to other processes.
    pub(super) stamp: Stamp,
}

impl Backing {
    /// For these addresses, all present. It takes a byte for each page.
    pub fn of(addresses: Range<usize>) -> Result<Self, AllocError> {
        let first_page = addresses.start / PAGE_BYTES;
        let pages = <[AtomicU8]>::new_box_zeroed_with_elems(addresses.end.div_ceil(PAGE_BYTES) - first_page)?;
        Ok(Self { first_page, pages, missing: 0.into(), observer: OnceLock::new(), stamp: Stamp::default() })
    }

    /// Whether no page is withdrawn or lost, and nobody observes.
    #[inline]
    pub(super) fn is_whole(&self) -> bool {
        self.missing.load(Relaxed) == 0
    }

    /// Whether any of these addresses is on a page that is withdrawn or lost.
    pub fn lacks(&self, addresses: Range<usize>) -> bool {
        self.pages(&addresses).any(|(_, page)| page.load(Relaxed) != PRESENT)
    }

    /// Has every later access take the slow way, and be shown to `observer`.
    pub fn observe(&self, observer: Observer) {
        self.missing.fetch_add(self.observer.set(observer).is_ok().into(), Relaxed);
    }

    /// The slow way, for a region that is not whole.
    #[cold]
    pub(super) fn admits(&self, addresses: Range<usize>, writes: bool) -> bool {
        if let Some(observer) = self.observer.get() {
            observer(addresses.clone(), writes);
        }
        !self.lacks(addresses)
    }

    /// Makes accesses to these addresses fail. Those outside the region are passed over.
    pub fn withdraw(&self, addresses: &Range<usize>, Withdrawal(mark): Withdrawal) {
        let take =
            |(_, page): &(_, &AtomicU8)| page.compare_exchange(PRESENT, mark, Relaxed, Relaxed).is_ok();
        let taken = self.pages(addresses).filter(take).count();
        if taken != 0 {
            self.missing.fetch_add(taken, Relaxed);
            self.stamp.recall();
        }
    }

    /// Ends a withdrawal: the pages in `kept` are in use again, and the others are lost for good.
    pub fn settle(&self, addresses: &Range<usize>, Withdrawal(mark): Withdrawal, kept: &Range<usize>) {
        for (address, page) in self.pages(addresses).filter(|(_, page)| page.load(Relaxed) == mark) {
            let is_kept = kept.contains(&address);
            page.store(if is_kept { PRESENT } else { LOST }, Relaxed);
            self.missing.fetch_sub(is_kept.into(), Relaxed);
        }
    }

    /// Each page that has some of these addresses, with its first.
    fn pages(&self, addresses: &Range<usize>) -> impl Iterator<Item = (usize, &AtomicU8)> {
        let start = (addresses.start / PAGE_BYTES).max(self.first_page);
        let end = if addresses.is_empty() { 0 } else { addresses.end.div_ceil(PAGE_BYTES) };
        (start..end).map_while(|page| Some((page * PAGE_BYTES, self.pages.get(page - self.first_page)?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pages(numbers: Range<usize>) -> Range<usize> {
        numbers.start * PAGE_BYTES..numbers.end * PAGE_BYTES
    }

    fn missing(backing: &Backing) -> Vec<usize> {
        (0..12).filter(|&page| backing.lacks(pages(page..page + 1))).collect()
    }

    #[test]
    fn a_withdrawal_gives_back_only_what_it_took_and_kept() {
        let backing = Backing::of(2 * PAGE_BYTES + 1..9 * PAGE_BYTES + 1).unwrap();
        let [first, second] = [(); 2].map(|()| Withdrawal::next());
        backing.withdraw(&pages(0..4), first);
        backing.withdraw(&pages(3..12), second);
        assert_eq!(missing(&backing), [2, 3, 4, 5, 6, 7, 8, 9]);
        backing.settle(&pages(3..12), second, &pages(0..9));
        assert_eq!(missing(&backing), [2, 3, 9]);
        backing.settle(&pages(0..4), first, &pages(2..3));
        assert_eq!(missing(&backing), [3, 9]);
        assert!(!backing.lacks(pages(3..3)) && backing.lacks(3 * PAGE_BYTES - 1..3 * PAGE_BYTES + 1));
    }

    #[test]
    fn a_region_whose_pages_all_stay_is_whole_again() {
        let (backing, withdrawal) = (Backing::of(pages(1..3)).unwrap(), Withdrawal::next());
        backing.withdraw(&pages(0..9), withdrawal);
        assert!(!backing.is_whole());
        backing.settle(&pages(0..9), withdrawal, &pages(0..9));
        assert!(backing.is_whole());
    }
}

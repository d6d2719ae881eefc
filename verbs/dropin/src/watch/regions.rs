//! The process's regions by address.
//!
//! An allocator may call `munmap` with its own lock held, so nothing is allocated or freed under the
//! lock here. That rules out `rangemap` and the standard trees, and this one is intrusive. A signal handler may call
//! `munmap` too, so none runs under the lock.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use intrusive_collections::{Bound, KeyAdapter, RBTree, RBTreeAtomicLink, intrusive_adapter};
use rustix::io::Errno;
use xroce_datapath::memory::{Region, Withdrawal, wait_out_copies};
use xroce_datapath::pages::populate;
use xroce_datapath::sync::Mutex;

use super::anchor::Anchor;
use crate::interpose::keeping_errno;
use crate::per_process::PerProcess;
use crate::signals::without_signals;

static INDEX: PerProcess<Mutex<Index>> = PerProcess::new();
/// Spares a program that has no region everything else.
static COUNT: AtomicUsize = AtomicUsize::new(0);

pub(super) struct Entry {
    link: RBTreeAtomicLink,
    pages: Range<usize>,
    region: Arc<Region>,
    pub anchor: Anchor,
}

intrusive_adapter!(ByClass = Arc<Entry>: Entry { link => RBTreeAtomicLink });

/// Regions of one class are within a factor of two in size. So those that reach a range start no further
/// below it than the class's largest size, and one sorted tree does for an interval tree.
impl KeyAdapter<'_> for ByClass {
    type Key = (u32, usize);

    fn get_key(&self, entry: &Entry) -> Self::Key {
        (entry.pages.len().next_power_of_two().ilog2(), entry.pages.start)
    }
}

#[derive(Default)]
struct Index(RBTree<ByClass>);

impl Index {
    fn overlapping(&self, range: Range<usize>) -> impl Iterator<Item = &Entry> {
        let class_from = |least| {
            let entry = self.0.lower_bound(Bound::Included(&(least, 0))).get()?;
            Some(ByClass::new().get_key(entry).0)
        };
        let candidates = move |class: u32| {
            let (from, until) = ((class, range.start.saturating_sub(1 << class)), (class, range.end));
            self.0.range(Bound::Included(&from), Bound::Excluded(&until))
        };
        let classes = std::iter::successors(class_from(0).filter(|_| !range.is_empty()), move |class| {
            class_from(class + 1)
        });
        classes.flat_map(candidates).filter(move |entry| entry.pages.end > range.start)
    }
}

#[inline(always)]
pub(super) fn any() -> bool {
    COUNT.load(Ordering::Relaxed) != 0
}

/// A process that has registered nothing, such as a forked child, gets an empty one.
fn with_index<T>(work: impl FnOnce(&Index) -> T) -> T {
    keeping_errno(|| match any().then(|| INDEX.peek()).flatten() {
        Some(index) => without_signals(|| work(&index.lock())),
        None => work(&Index::default()),
    })
}

/// Visits the regions that have some of these addresses, and says whether there are any.
pub(super) fn visit(range: &Range<usize>, visit: impl FnMut(&&Entry)) -> bool {
    with_index(|index| index.overlapping(range.clone()).inspect(visit).count() != 0)
}

/// For the checker: the addresses of a region that begins in `range`.
pub(super) fn beginning_in(range: impl FnOnce() -> Range<usize>) -> Option<Range<usize>> {
    let range = crate::check::is_on().then(range)?;
    let addresses = |Entry { region, .. }: &Entry| {
        region.as_ptr().addr()..region.as_ptr().addr() + region.length() as usize
    };
    with_index(|index| index.overlapping(range.clone()).map(addresses).find(|it| range.contains(&it.start)))
}

/// Tells the checker that such a region's memory goes.
pub(super) fn report_freed(region: Option<Range<usize>>) {
    if let Some(region) = region {
        keeping_errno(|| crate::check::note_freed(region));
    }
}

/// The whole pages that a call with this address and length means.
pub(super) fn pages(address: usize, bytes: usize) -> Range<usize> {
    let mask = rustix::param::page_size() - 1;
    address & !mask..address.saturating_add(bytes).saturating_add(mask) & !mask
}

/// A region's place in the index.
pub(super) struct Listed(Arc<Entry>, &'static Mutex<Index>);

impl Listed {
    pub fn new(region: &Arc<Region>) -> Self {
        let pages = pages(region.as_ptr().addr(), region.length() as usize);
        let (region, anchor) = (Arc::clone(region), Anchor::default());
        let (entry, index) =
            (Arc::new(Entry { link: RBTreeAtomicLink::new(), pages, region, anchor }), INDEX.get());
        without_signals(|| _ = index.lock().0.insert(Arc::clone(&entry)));
        COUNT.fetch_add(1, Ordering::Relaxed);
        Self(entry, index)
    }

    pub fn pages(&self) -> &Range<usize> {
        &self.0.pages
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        // A forked child leaves its parent's index alone, since it may be locked.
        if INDEX.peek().is_some_and(|index| std::ptr::eq(index, self.1)) {
            // SAFETY: the entry has been in this tree since it was made.
            without_signals(|| unsafe { self.1.lock().0.cursor_mut_from_ptr(&raw const *self.0).remove() });
            COUNT.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

/// Pages that no key reaches and no worker is using. They are lost when this is dropped.
#[must_use]
pub(super) struct Withdrawn {
    /// Empty if no region has any of them.
    pages: Range<usize>,
    withdrawal: Withdrawal,
    kept: Range<usize>,
}

impl Withdrawn {
    pub fn new(pages: Range<usize>) -> Self {
        Self::found_by(|| pages)
    }

    /// For pages that have gone already, and may come back. No region is added while `find` looks, so
    /// one that another thread has registered on the new pages is not taken for an old one.
    pub fn found_by(find: impl FnOnce() -> Range<usize>) -> Self {
        let withdrawal = Withdrawal::next();
        let pages = with_index(|index| {
            let pages = find();
            let withdraw = |entry: &&Entry| entry.region.backing.withdraw(&pages, withdrawal);
            if index.overlapping(pages.clone()).inspect(withdraw).count() == 0 { 0..0 } else { pages }
        });
        if !pages.is_empty() {
            keeping_errno(wait_out_copies);
        }
        Self { pages, withdrawal, kept: 0..0 }
    }

    pub fn lose(self) {}

    /// Lets keys reach them again, if they have stayed after all.
    pub fn keep_if(self, have_stayed: bool) {
        self.keep_below(if have_stayed { usize::MAX } else { 0 });
    }

    /// For a mapping that is still there below `end`.
    pub fn keep_below(mut self, end: usize) {
        self.kept = 0..end;
    }
}

impl Drop for Withdrawn {
    fn drop(&mut self) {
        if !self.pages.is_empty() {
            visit(&self.pages, |entry| entry.region.backing.settle(&self.pages, self.withdrawal, &self.kept));
        }
    }
}

/// Loses pages for good.
pub(super) fn lose(pages: Range<usize>) {
    Withdrawn::new(pages).lose();
}

/// Whether a page can be read.
pub(super) fn probe(page: usize) -> Result<(), Errno> {
    populate(page..page + 1, false)
}

/// After a call that has cut a file or unloaded an object, and does not say where those were mapped: asks
/// the kernel about the end of each region, and loses what is gone.
pub(super) fn lose_what_is_gone() {
    let (page_bytes, withdrawal) = (rustix::param::page_size(), Withdrawal::next());
    let is_gone = |&page: &usize| matches!(probe(page), Err(Errno::NOMEM | Errno::FAULT));
    let mut lost = false;
    visit(&(0..usize::MAX), |Entry { pages, region, .. }| {
        if let Some(first) = pages.clone().step_by(page_bytes).rev().take_while(is_gone).last() {
            region.backing.withdraw(&(first..pages.end), withdrawal);
            region.backing.settle(&(first..pages.end), withdrawal, &(0..0));
            lost = true;
        }
    });
    if lost {
        keeping_errno(wait_out_copies);
    }
}

//! Atomics that may return stale values wherever the language allows it.
//!
//! Loom treats a `SeqCst` access as `AcqRel`, which would condemn correct code, and a fence beside each
//! would excuse code that fails on ARM. So loom's atomic holds only an index into the list of writes,
//! and a load whose result the `SeqCst` rules forbid is replaced by the newest value.

use std::cell::RefCell;
use std::num::Wrapping;
use std::ops::Add;
use std::sync::Mutex;
pub use std::sync::atomic::Ordering;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use loom::sync::atomic::AtomicUsize;
use loom::thread::ThreadId;

use super::sabotage;

pub type AtomicBool = Atomic<bool>;
pub type AtomicU8 = Atomic<u8>;
pub type AtomicU32 = Atomic<u32>;
pub type AtomicU64 = Atomic<u64>;

/// The single order of `SeqCst` operations, which is the order in which they ran.
#[derive(Default)]
struct History {
    /// Until there is a second thread, nothing needs exploring.
    has_company: bool,
    time: u32,
    fences: Vec<(ThreadId, u32)>,
}

thread_local!(static HISTORY: RefCell<History> = RefCell::default());

pub(super) fn reset() {
    HISTORY.take();
}

pub(super) fn end_solitude() {
    HISTORY.with_borrow_mut(|history| history.has_company = true);
}

fn is_alone() -> bool {
    HISTORY.with_borrow(|history| !history.has_company)
}

fn tick() -> u32 {
    HISTORY.with_borrow_mut(|history| {
        history.time += 1;
        history.time
    })
}

fn last_fence(thread: ThreadId) -> u32 {
    HISTORY.with_borrow(|history| history.fences.iter().rfind(|it| it.0 == thread).map_or(0, |it| it.1))
}

fn current() -> ThreadId {
    loom::thread::current().id()
}

#[track_caller]
pub fn fence(order: Ordering) {
    if sabotage::strikes() || is_alone() {
        return;
    }
    loom::sync::atomic::fence(order);
    if order == SeqCst {
        let fence = (current(), tick());
        HISTORY.with_borrow_mut(|history| history.fences.push(fence));
    }
}

#[track_caller]
fn weakened(order: Ordering) -> Ordering {
    if sabotage::strikes() { Relaxed } else { order }
}

#[derive(Clone, Copy, Debug)]
struct Write<T> {
    value: T,
    time: u32,
    /// `None` for the first value, and while the write is yet to happen.
    by: Option<(ThreadId, Ordering)>,
}

#[derive(Debug)]
pub struct Atomic<T> {
    index: AtomicUsize,
    writes: Mutex<Vec<Write<T>>>,
}

impl<T: Copy + Default + Ord> Default for Atomic<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

impl<T: Copy + Ord> From<T> for Atomic<T> {
    fn from(value: T) -> Self {
        Self::new(value)
    }
}

impl<T: Copy + Ord> Atomic<T> {
    pub fn new(value: T) -> Self {
        Self { index: AtomicUsize::new(0), writes: vec![Write { value, time: 0, by: None }].into() }
    }

    #[track_caller]
    pub fn load(&self, order: Ordering) -> T {
        let order = weakened(order);
        if is_alone() {
            return self.value(0);
        }
        let index = self.index.load(order);
        if self.is_too_stale(index, order) { self.newest(order) } else { self.value(index) }
    }

    /// A load that is never stale, as one under the kernel's lock is.
    pub fn newest(&self, order: Ordering) -> T {
        self.value(if is_alone() { 0 } else { self.newest_index(order) })
    }

    /// A swap underneath, since loom does not keep racing stores in one order.
    #[track_caller]
    pub fn store(&self, value: T, order: Ordering) {
        let order = weakened(order);
        self.modify(if order == SeqCst { Ordering::Release } else { order }, order, |_| value);
    }

    #[track_caller]
    pub fn swap(&self, value: T, order: Ordering) -> T {
        self.apply(order, |_| value)
    }

    #[track_caller]
    pub fn fetch_max(&self, value: T, order: Ordering) -> T {
        self.apply(order, |old| old.max(value))
    }

    #[track_caller]
    pub fn compare_exchange(&self, old: T, new: T, success: Ordering, failure: Ordering) -> Result<T, T> {
        self.fetch_update(success, failure, |value| (value == old).then_some(new))
    }

    #[track_caller]
    pub fn fetch_update(
        &self,
        success: Ordering,
        failure: Ordering,
        mut change: impl FnMut(T) -> Option<T>,
    ) -> Result<T, T> {
        let seen = self.load(failure);
        change(seen).ok_or(seen)?;
        let old = self.apply(success, |old| change(old).unwrap_or(old));
        change(old).map(|_| old).ok_or(old)
    }

    #[track_caller]
    fn apply(&self, order: Ordering, change: impl FnOnce(T) -> T) -> T {
        let order = weakened(order);
        self.modify(order, order, change)
    }

    fn modify(&self, for_loom: Ordering, order: Ordering, change: impl FnOnce(T) -> T) -> T {
        let mut writes = self.writes.lock().unwrap();
        let first = writes[0];
        if is_alone() {
            writes[0].value = change(first.value);
            return first.value;
        }
        let index = writes.len();
        writes.push(first);
        drop(writes);
        let old = self.value(self.index.swap(index, for_loom));
        self.writes.lock().unwrap()[index] =
            Write { value: change(old), time: tick(), by: Some((current(), order)) };
        old
    }

    fn value(&self, index: usize) -> T {
        self.writes.lock().unwrap()[index].value
    }

    fn newest_index(&self, order: Ordering) -> usize {
        self.index.compare_exchange(usize::MAX, 0, order, order).unwrap_err()
    }

    /// Whether a later write comes before this load in the single order. Loom sees to fence and fence.
    fn is_too_stale(&self, index: usize, order: Ordering) -> bool {
        let writes = self.writes.lock().unwrap();
        writes.iter().filter(|write| write.time > writes[index].time).any(|write| match write.by {
            Some((_, SeqCst)) => order == SeqCst || write.time < last_fence(current()),
            Some((writer, _)) => order == SeqCst && write.time < last_fence(writer),
            None => false,
        })
    }
}

impl<T: Copy + Ord> Atomic<T>
where
    Wrapping<T>: Add<Output = Wrapping<T>>,
{
    #[track_caller]
    pub fn fetch_add(&self, value: T, order: Ordering) -> T {
        self.apply(order, |old| (Wrapping(old) + Wrapping(value)).0)
    }
}

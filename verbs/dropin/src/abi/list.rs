//! C's lists of pointers that end in null.

use super::argument::slice;
use super::outcome::{Result, made};

/// A list on the C heap of `own` and then of the items of the system's list `theirs`.
/// It takes that list over.
///
/// # Safety
///
/// `theirs` must be null, or such a list that nothing uses afterwards.
pub(crate) unsafe fn join<T>(mut own: Vec<*mut T>, theirs: *mut *mut T) -> Result<(*mut *mut T, i32)> {
    // SAFETY: as the caller promises. The new allocation has room for each item and the null that ends them.
    unsafe {
        own.extend_from_slice(items(theirs));
        libc::free(theirs.cast());
        let list = made(libc::calloc(own.len() + 1, size_of::<*mut T>()))?.cast::<*mut T>();
        list.copy_from(own.as_ptr(), own.len());
        Ok((list, own.len() as i32))
    }
}

/// Frees a joined list. The system counts references to its items, so if there are any, `free_theirs` gets the list
/// with only those left in it.
///
/// # Safety
///
/// `list` must be null, or from [`join`] and not used afterwards.
pub(crate) unsafe fn free<T>(
    list: *mut *mut T,
    is_theirs: impl Fn(*mut T) -> bool,
    free_theirs: impl FnOnce(*mut *mut T),
) {
    // SAFETY: as the caller promises. No more is written than was there.
    unsafe {
        let theirs: Vec<_> = items(list).iter().copied().filter(|&item| is_theirs(item)).collect();
        if theirs.is_empty() {
            return libc::free(list.cast());
        }
        list.copy_from(theirs.as_ptr(), theirs.len());
        list.add(theirs.len()).write(std::ptr::null_mut());
    }
    free_theirs(list);
}

/// # Safety
///
/// `list` must be null, or end in null and live for `'a`.
pub(crate) unsafe fn items<'a, T>(list: *const *mut T) -> &'a [*mut T] {
    // SAFETY: as the caller promises.
    unsafe {
        let count = (0..).take_while(|&place| !list.is_null() && !list.add(place).read().is_null()).count();
        slice(list, count).unwrap_or_default()
    }
}

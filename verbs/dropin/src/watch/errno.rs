//! A function that stands in front of libc's must leave `errno` to that one.

/// Runs `work`, and leaves `errno` as it was.
pub(super) fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the location is this thread's own and lives as long as the thread.
    unsafe {
        let (errno, before) = (libc::__errno_location(), *libc::__errno_location());
        let result = work();
        *errno = before;
        result
    }
}

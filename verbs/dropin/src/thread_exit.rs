//! Running code as a thread ends.

use std::ffi::c_void;
use std::sync::OnceLock;

/// A handler for the ends of chosen threads. Unlike a thread-local's destructor, it does not run in `exit`.
pub(crate) struct AtThreadExit {
    handler: extern "C" fn(*mut c_void),
    key: OnceLock<Option<libc::pthread_key_t>>,
}

impl AtThreadExit {
    /// The handler's argument means nothing.
    pub const fn new(handler: extern "C" fn(*mut c_void)) -> Self {
        Self { handler, key: OnceLock::new() }
    }

    pub fn arm_for_this_thread(&self) {
        let create = || {
            let mut key = 0;
            // SAFETY: the library is never unloaded, so the handler stays valid.
            (unsafe { libc::pthread_key_create(&mut key, Some(self.handler)) } == 0).then_some(key)
        };
        if let Some(key) = *self.key.get_or_init(create) {
            // SAFETY: the value is never read. It only has to be other than null.
            unsafe { libc::pthread_setspecific(key, std::ptr::dangling()) };
        }
    }
}

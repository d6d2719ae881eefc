//! Finds the system's libibverbs, which goes behind the drop-in and serves the kernel's devices.

#![allow(unsafe_code, reason = "only the loader knows where it looks")]

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

/// The library that a program would get without xroce. Under another `xroce run` there is none to add: the name leads
/// to the drop-in, and the system's is in `LD_PRELOAD` already.
pub fn library() -> Option<PathBuf> {
    // SAFETY: the names are C strings, the library's constructors only set it up, and `dladdr` names the file of an
    // address that is in one.
    unsafe {
        let library = std::ptr::NonNull::new(libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_LAZY))?;
        let find = |name: &CStr| libc::dlsym(library.as_ptr(), name.as_ptr());
        let (is_drop_in, mut found) = (!find(c"rdma_create_id").is_null(), std::mem::zeroed());
        let is_found = !is_drop_in && libc::dladdr(find(c"ibv_get_device_list"), &mut found) != 0;
        is_found.then(|| OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).into())
    }
}

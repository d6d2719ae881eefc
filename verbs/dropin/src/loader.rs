//! What the dynamic loader knows of the program's objects.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;

unsafe extern "C" {
    /// Like `atexit`, with the exit status. A handler that is registered as the library loads runs after all others.
    pub(crate) fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
}

/// The program or one of its libraries.
#[derive(PartialEq)]
pub(crate) struct Object {
    pub path: &'static CStr,
    pub start: usize,
}

impl Object {
    pub fn at(address: usize) -> Option<Self> {
        let mut info = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: the address is only compared. On success the loader has filled in a name, which is the object's own.
        unsafe {
            (libc::dladdr(std::ptr::without_provenance(address), info.as_mut_ptr()) != 0).then(|| {
                let info = info.assume_init();
                Self { path: CStr::from_ptr(info.dli_fname), start: info.dli_fbase.addr() }
            })
        }
    }
}

/// Whether a library's file name starts so. Python loads libraries where `dlsym` does not look.
pub(crate) fn has_loaded(mut prefix: &str) -> bool {
    unsafe extern "C" fn matches(object: *mut libc::dl_phdr_info, _: usize, prefix: *mut c_void) -> c_int {
        // SAFETY: the loader describes an object, whose name is a C string, and hands on the prefix.
        let (path, prefix) = unsafe { (CStr::from_ptr((*object).dlpi_name), *prefix.cast::<&str>()) };
        let file = path.to_bytes().rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        file.starts_with(prefix.as_bytes()).into()
    }
    // SAFETY: the callback takes its argument for what it is.
    unsafe { libc::dl_iterate_phdr(Some(matches), (&raw mut prefix).cast()) != 0 }
}

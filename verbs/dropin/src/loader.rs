//! The dynamic loader: running code as this library loads and as the process exits, and finding the program's objects.

use std::ffi::{CStr, OsStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Has a function run as the library loads. Such functions run in no particular order.
macro_rules! at_load {
    ($function:expr) => {
        const _: () = {
            extern "C" fn at_load() {
                $function();
            }

            #[used]
            #[unsafe(link_section = ".init_array")]
            static AT_LOAD: extern "C" fn() = at_load;
        };
    };
}

/// Has `handler` run with the exit status. If this is called at load, that is after the program's own handlers.
pub(crate) fn at_exit(handler: fn(c_int)) {
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(c_int, *mut c_void), argument: *mut c_void) -> c_int;
    }
    extern "C" fn call(status: c_int, handler: *mut c_void) {
        // SAFETY: it is the function that was passed below.
        unsafe { std::mem::transmute::<*mut c_void, fn(c_int)>(handler)(status) };
    }
    // SAFETY: the library is never unloaded, so both functions stay valid.
    unsafe { on_exit(call, handler as *mut c_void) };
}

/// The program or one of its libraries.
#[derive(PartialEq)]
pub(crate) struct Object {
    pub path: &'static Path,
    pub start: usize,
}

impl Object {
    pub fn at(address: usize) -> Option<Self> {
        let mut info = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: the address is only compared. On success the loader has filled in a name, which is the object's own.
        unsafe {
            (libc::dladdr(std::ptr::without_provenance(address), info.as_mut_ptr()) != 0).then(|| {
                let info = info.assume_init();
                let path = Path::new(OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()));
                Self { path, start: info.dli_fbase.addr() }
            })
        }
    }

    pub fn this_library() -> Option<Self> {
        Self::at((Self::at as *const ()).addr())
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

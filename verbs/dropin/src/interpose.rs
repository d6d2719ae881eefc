//! Standing in front of libc's functions, and going on to them.

use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};

/// Declares, in a module `next`, the functions that have these names in the libraries after this one.
/// They are looked up when the library loads, since `dlsym` is not safe wherever they are, and on demand
/// for constructors that run before that.
macro_rules! next {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)*) => {
        mod next {
            use super::*;

            /// Each function's address.
            #[allow(non_upper_case_globals)]
            pub mod symbol {
                use $crate::interpose::Symbol;
                $(pub static $name: Symbol = Symbol::new(concat!(stringify!($name), "\0"));)*
            }

            $(
                #[inline(always)]
                pub unsafe fn $name($($argument: $type),*) $(-> $result)? {
                    type Function = unsafe extern "C-unwind" fn($($type),*) $(-> $result)?;
                    // SAFETY: that is the function's type, and the caller keeps its contract.
                    unsafe {
                        std::mem::transmute::<*mut std::ffi::c_void, Function>(symbol::$name.address())($($argument),*)
                    }
                }
            )*

            fn look_up() {
                $(symbol::$name.address();)*
            }
            at_load!(look_up);
        }
    };
}

/// Exports a function in front of libc's, under the version that programs ask for.
///
/// With `@` rather than `@@` that version is not the default, so `dlsym` passes over it. UCX and Open MPI
/// patch what `dlsym` finds, and that must be libc's own, or they would miss the calls inside `free`.
///
/// It is in assembly so that the compiler does not bind this library's own calls to it. Those of `free`
/// must go where the loader sends `malloc`, which may be an allocator that is built into the program.
macro_rules! interpose {
    ($name:ident $at:literal $function:path) => {
        std::arch::global_asm!(
            ".text",
            concat!(".globl xroce_", stringify!($name)),
            concat!(".type xroce_", stringify!($name), ", %function"),
            concat!(".symver xroce_", stringify!($name), ", ", stringify!($name), $at, env!("LIBC_VERSION"), ", remove"),
            concat!("xroce_", stringify!($name), ": ", jump!(), " {}"),
            sym $function,
        );
    };
}

#[cfg(target_arch = "x86_64")]
macro_rules! jump {
    () => {
        "jmp"
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! jump {
    () => {
        "b"
    };
}

pub(crate) struct Symbol {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Symbol {
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("a name ends in a zero") };
        Self { name, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    #[inline(always)]
    pub fn is_known(&self) -> bool {
        !self.address.load(Ordering::Relaxed).is_null()
    }

    #[inline(always)]
    pub fn address(&self) -> *mut c_void {
        let address = self.address.load(Ordering::Relaxed);
        if address.is_null() { self.look_up() } else { address }
    }

    #[cold]
    fn look_up(&self) -> *mut c_void {
        // The second finds libc where that comes before this library, and so nothing comes after.
        // SAFETY: the name is a C string.
        let find = |scope| std::ptr::NonNull::new(unsafe { libc::dlsym(scope, self.name.as_ptr()) });
        let address =
            find(libc::RTLD_NEXT).or_else(|| find(libc::RTLD_DEFAULT)).expect("libc has it").as_ptr();
        self.address.store(address, Ordering::Relaxed);
        address
    }
}

/// Runs `work`, and leaves `errno` as it was, for the function behind this library's to set.
pub(crate) fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the location is this thread's own and lives as long as the thread.
    unsafe {
        let (errno, before) = (libc::__errno_location(), *libc::__errno_location());
        let result = work();
        *errno = before;
        result
    }
}

//! The functions that this library's own stand in front of.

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
                use $crate::watch::next::Symbol;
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

            at_load!($(symbol::$name.address();)*);
        }
    };
}

/// Runs statements when the library is loaded.
macro_rules! at_load {
    ($($body:tt)*) => {
        const _: () = {
            #[used]
            #[unsafe(link_section = ".init_array")]
            static CONSTRUCTOR: extern "C" fn() = constructor;

            extern "C" fn constructor() {
                $($body)*
            }
        };
    };
}

pub(super) struct Symbol {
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

//! Keeping xroce out of the reports of the tools that look for a program's bugs.
//!
//! An adapter's work is invisible to them, and xroce's is done in the program's own process. Each tool is found
//! when the library loads, and without it a hook here is one test of a constant.

/// Declares a table of functions that a sanitizer's runtime has. The loader leaves each null if there is none.
macro_rules! weak_functions {
    ($table:ident: $($name:ident($($type:ty),*);)*) => {
        #[repr(C)]
        #[allow(non_snake_case)]
        struct Functions {
            $($name: Option<extern "C" fn($($type),*)>,)*
        }

        std::arch::global_asm!(
            ".pushsection .data.rel.ro, \"aw\"",
            ".balign 8",
            concat!(".globl ", stringify!($table)),
            concat!(".hidden ", stringify!($table)),
            concat!(stringify!($table), ":"),
            $(concat!(".weak ", stringify!($name)), concat!(".quad ", stringify!($name)),)*
            ".popsection",
        );

        unsafe extern "C" {
            safe static $table: Functions;
        }
    };
}

pub(crate) mod asan;
pub(crate) mod lsan;
mod threads;
pub(crate) mod tsan;
pub(crate) mod valgrind;

//! Functions that C calls. None of them unwinds: a panic is printed and becomes `EIO`.
//!
//! A function is written with [`Argument`](super::Argument) types for its parameters and a
//! [`Convention`](super::Convention) for its return type, and its body gives a `Result`:
//!
//! ```text
//! export! {
//!     "IBVERBS_1.1":
//!     fn ibv_resize_cq(cq: &Cq, entries: c_int) -> Code { cq.resize(entries) }
//! }
//! ```

/// Defines functions for the tables of pointers in contexts, queue pairs and completion queues.
macro_rules! callback {
    ($($(#[$meta:meta])* $visibility:vis fn $name:ident($($argument:ident: $type:ty),* $(,)?)
        -> $convention:ty $body:block)*) => {$(
        $(#[$meta])*
        $visibility unsafe extern "C" fn $name(
            $($argument: <$type as $crate::abi::Argument>::Raw),*
        ) -> <$convention as $crate::abi::Convention>::Raw {
            $crate::abi::guard::<$convention>(|| {
                $(
                    // SAFETY: the program keeps to the manual page of the function that it calls.
                    let $argument = unsafe { <$type as $crate::abi::Argument>::from_c($argument) }?;
                )*
                $body
            })
        }
    )*};
}

/// Defines functions that the library exports under one symbol version.
///
/// A call whose first argument [is the system's](super::Argument::is_systems) goes to the system's function of that name
/// instead of the body. If that returns 0, the block behind `after_system` runs next.
macro_rules! export {
    ($version:literal: $($(#[$meta:meta])* fn $name:ident($($argument:ident: $type:ty),* $(,)?)
        -> $convention:ty $body:block $(after_system $after:block)?)*) => {$(
        $(#[$meta])*
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C" fn $name(
            $($argument: <$type as $crate::abi::Argument>::Raw),*
        ) -> <$convention as $crate::abi::Convention>::Raw {
            let _postponed = $crate::abi::Cancellation::postpone();
            dispatch!($version, $name($($argument: $type),*) -> $convention $(, $after)?);
            $crate::abi::guard::<$convention>(|| {
                $(
                    // SAFETY: the program keeps to the manual page of the function that it calls.
                    let $argument = unsafe { <$type as $crate::abi::Argument>::from_c($argument) }?;
                )*
                $body
            })
        }
        symbol_version!($name, $version);
    )*};
}

/// Returns from an exported function with the system's answer, if the call is the system's.
macro_rules! dispatch {
    ($version:literal, $name:ident($($first:ident: $owner:ty $(, $argument:ident: $type:ty)*)?) -> $convention:ty
        $(, $after:block)?) => {
        type Function = unsafe extern "C" fn(
            $(<$owner as $crate::abi::Argument>::Raw $(, <$type as $crate::abi::Argument>::Raw)*)?
        ) -> <$convention as $crate::abi::Convention>::Raw;
        let symbol = system_symbol!($version, $name);
        // SAFETY: the system's function has the type of this one, and gets the program's arguments.
        let call = |$($first)?| unsafe {
            symbol.enter::<$convention, Function>(|function| function($($first $(, $argument)*)?))
        };
        if symbol.is_reentered() {
            return call($($first)?);
        }
        dispatch!(@by $($first: $owner)?, call -> $convention $(, $after)?);
    };
    (@by , $call:ident -> $convention:ty) => {};
    (@by $first:ident: $owner:ty, $call:ident -> $convention:ty $(, $after:block)?) => {
        let lent = |lent| {
            let outcome = $call(lent);
            $(
                if outcome == 0 {
                    return $crate::abi::guard::<$convention>(|| {
                        // SAFETY: as below.
                        let $first = unsafe { <$owner as $crate::abi::Argument>::from_c($first) }?;
                        $after
                    });
                }
            )?
            outcome
        };
        // SAFETY: the program keeps to the manual page of the function that it calls.
        unsafe {
            if <$owner as $crate::abi::Argument>::is_systems($first) {
                return <$owner as $crate::abi::Argument>::lend($first, lent);
            }
        }
    };
}

/// Like `export!`, for a function that waits for an event and returns 0 or -1. Its body gives an
/// [`Attempt`](super::Attempt), and runs again after each wait. See [`block_on`](super::block_on).
macro_rules! export_blocking {
    ($version:literal: $(#[$meta:meta])* fn $name:ident($first:ident: $owner:ty $(, $argument:ident: $type:ty)* $(,)?)
        $body:block) => {
        $(#[$meta])*
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C-unwind" fn $name(
            $first: <$owner as $crate::abi::Argument>::Raw,
            $($argument: <$type as $crate::abi::Argument>::Raw),*
        ) -> std::ffi::c_int {
            use $crate::abi::Argument;
            type Function =
                unsafe extern "C-unwind" fn(<$owner as Argument>::Raw, $(<$type as Argument>::Raw),*) -> std::ffi::c_int;
            let symbol = system_symbol!($version, $name);
            // SAFETY: the program keeps to the manual page of the function that it calls, and the system's has its type.
            unsafe {
                if (symbol.is_reentered() || <$owner>::is_systems($first))
                    && let Some(function) = symbol.find::<Function>()
                {
                    return function($first, $($argument),*);
                }
            }
            $crate::abi::block_on(&|| {
                // SAFETY: as above.
                let ($first, $($argument),*) = unsafe { (<$owner>::from_c($first)?, $(<$type>::from_c($argument)?),*) };
                $body
            })
        }
        symbol_version!($name, $version);
    };
}

/// Exports functions that fail with `EOPNOTSUPP` on xroce's contexts and objects, whatever their other arguments.
macro_rules! unsupported {
    ($version:literal -> $convention:ty: $($name:ident)*) => {$(
        unsupported!($version, $name($crate::abi::system::Handle) -> $convention, $crate::abi::Errno::UNSUPPORTED);
    )*};
    ($version:literal, $name:ident($owner:ty) -> $convention:ty, $error:expr) => {
        export! { $version:
            fn $name(_owner: $owner, _b: usize, _c: usize, _d: usize, _e: usize, _f: usize) -> $convention {
                Err($error)
            }
        }
    };
}

/// Like `unsupported!`, with a line that names the call: no program makes these only to learn what a device can do.
macro_rules! refused {
    ($version:literal, $owner:ty => $convention:ty, $remedy:literal: $($name:ident)*) => {$(
        unsupported! {
            $version, $name($owner) -> $convention,
            $crate::abi::Errno::UNSUPPORTED.because(concat!(stringify!($name), " is not supported; ", $remedy))
        }
    )*};
}

/// Exports functions that are the system's alone, and that fail with `$error` where it has none.
///
/// All of their arguments are integers or pointers. So twelve words, passed on as they came, carry those of any of them,
/// and one word the result. Some wait, so this lets a cancelled thread unwind.
macro_rules! deferred {
    ($version:literal -> $convention:ty, $error:expr; $($name:ident)*) => {
        $(deferred!($version, $name(a b c d e f g h i j k l) -> $convention, $error);)*
    };
    ($version:literal, $name:ident($($word:ident)*) -> $convention:ty, $error:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($word: usize),*) -> <$convention as $crate::abi::Convention>::Raw {
            type Function =
                unsafe extern "C-unwind" fn($($word: usize),*) -> <$convention as $crate::abi::Convention>::Raw;
            // SAFETY: the function reads only the words that the program passed.
            unsafe {
                match system_symbol!($version, $name).find::<Function>() {
                    Some(function) => function($($word),*),
                    None => $crate::abi::guard::<$convention>(|| Err($error)),
                }
            }
        }
        symbol_version!($name, $version);
    };
}

/// Gives a symbol its default version, or none for `""`. The directive is lost without a word unless it is
/// assembled together with the function, so it must be in the same module.
macro_rules! symbol_version {
    ($name:ident, $version:literal) => {
        std::arch::global_asm!(
            concat!(".ifnb ", $version),
            concat!(".symver ", stringify!($name), ", ", stringify!($name), "@@@", $version),
            ".endif",
        );
    };
}

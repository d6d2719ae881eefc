//! How a failure is told to C. The two libraries have half a dozen conventions, so each function names
//! its own as its return type, and its body is an ordinary `Result`.

use std::ffi::c_int;
use std::fmt::Display;
use std::marker::PhantomData;
use std::sync::Once;

use xroce_datapath::reserve::Claim;

/// Why a call failed, as C sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Errno(pub c_int);

pub(crate) type Result<T> = std::result::Result<T, Errno>;

impl Errno {
    pub const BUSY: Self = Self(libc::EBUSY);
    pub const INVALID: Self = Self(libc::EINVAL);
    pub const UNSUPPORTED: Self = Self(libc::EOPNOTSUPP);

    /// The code, once a line on standard error has given the cause and the remedy.
    #[cold]
    pub fn because(self, explanation: impl Display) -> Self {
        enable_diagnostics();
        xroce::diagnostics::say(explanation);
        self
    }

    /// Stores the code in the calling thread's `errno`.
    pub fn set(self) {
        // SAFETY: the location is this thread's own and lives as long as the thread.
        unsafe { *libc::__errno_location() = self.0 };
    }
}

impl From<xroce::Error> for Errno {
    #[cold]
    fn from(error: xroce::Error) -> Self {
        match error.kind() {
            // Programs post until they are refused, and then poll.
            xroce::ErrorKind::QueueFull => Self(error.errno()),
            _ => Self(error.errno()).because(error),
        }
    }
}

impl From<rustix::io::Errno> for Errno {
    fn from(error: rustix::io::Errno) -> Self {
        Self(error.raw_os_error())
    }
}

impl From<std::io::Error> for Errno {
    fn from(error: std::io::Error) -> Self {
        Self(error.raw_os_error().unwrap_or(libc::EIO))
    }
}

/// Turns on the lines that explain failures, unless `XROCE_QUIET` says not to.
pub(crate) fn enable_diagnostics() {
    static DECIDED: Once = Once::new();
    DECIDED.call_once(|| xroce::diagnostics::enable(!xroce::diagnostics::is_silenced()));
}

/// For a call that makes something of this library's own.
pub(crate) fn claim_memory(bytes: usize) -> Result<Claim> {
    Claim::new(bytes)
        .map_err(|_| Errno(libc::ENOMEM).because("out of memory; free some, or raise `ulimit -v` and `-d`"))
}

/// The outcome of a verb that returns its error.
pub(crate) fn outcome_of(code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(Errno(code)) }
}

/// The outcome of a call that returns -1 and sets `errno`.
pub(crate) fn succeeded(status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(std::io::Error::last_os_error().into()) }
}

/// The outcome of a verb that returns null and sets `errno`.
pub(crate) fn made<T>(pointer: *mut T) -> Result<*mut T> {
    if pointer.is_null() { Err(std::io::Error::last_os_error().into()) } else { Ok(pointer) }
}

/// A way to fold a `Result` into one C return value. All of them also set `errno` on failure, which
/// programs print whatever the manual says.
pub(crate) trait Convention {
    /// What the function's body gives on success.
    type Value;
    /// What C receives.
    type Raw;

    fn success(value: Self::Value) -> Self::Raw;
    fn failure(error: Errno) -> Self::Raw;

    #[inline]
    fn fold(result: Result<Self::Value>) -> Self::Raw {
        result.map(Self::success).unwrap_or_else(|error| {
            error.set();
            Self::failure(error)
        })
    }
}

/// Zero, or the error's number.
pub(crate) struct Code;
/// Zero, or -1.
pub(crate) struct MinusOne;
/// Zero, or -1 in all the bits of an `ssize_t`.
pub(crate) struct WideMinusOne;
/// An `int`, or -1.
pub(crate) struct OrMinusOne;
/// An `ssize_t`, or the error's number negated.
pub(crate) struct OrMinusErrno;
/// A value that has no room for failure.
pub(crate) struct OrZero<T>(PhantomData<T>);

macro_rules! conventions {
    ($(impl[$($generics:tt)*] $name:ty: $value:ty => $raw:ty, |$ok:pat_param| $success:expr,
       |$error:pat_param| $failure:expr;)*) => {$(
        impl<$($generics)*> Convention for $name {
            type Value = $value;
            type Raw = $raw;

            fn success($ok: $value) -> $raw {
                $success
            }

            fn failure($error: Errno) -> $raw {
                $failure
            }
        }
    )*};
}

conventions! {
    impl[] Code: () => c_int, |()| 0, |error| error.0;
    impl[] MinusOne: () => c_int, |()| 0, |_| -1;
    impl[] WideMinusOne: () => isize, |()| 0, |_| -1;
    impl[] OrMinusOne: c_int => c_int, |value| value, |_| -1;
    impl[] OrMinusErrno: usize => isize, |count| count as isize, |error| -error.0 as isize;
    impl[T: Default] OrZero<T>: T => T, |value| value, |_| T::default();
    impl[T] *mut T: *mut T => *mut T, |pointer| pointer, |_| std::ptr::null_mut();
    impl[T] *const T: *const T => *const T, |pointer| pointer, |_| std::ptr::null();
}

impl Convention for () {
    type Value = ();
    type Raw = ();

    fn success((): ()) {}
    fn failure(_: Errno) {}
}

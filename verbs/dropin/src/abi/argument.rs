//! From what C passes to what a function's body takes. The caller's promise that a pointer is valid
//! is relied on here, once, so that most bodies are safe code. A null pointer gives `EINVAL`.

use std::ffi::{CStr, c_char};

use super::{Errno, Result, sys};

/// A parameter of a function that C calls.
pub(crate) trait Argument: Sized {
    /// Its type in the C declaration.
    type Raw: Copy;

    /// # Safety
    ///
    /// A pointer must be null, or valid for the whole call as the function's manual page requires.
    unsafe fn from_c(raw: Self::Raw) -> Result<Self>;

    /// Whether a call that has this as its first argument is for the [system's libraries](super::system).
    ///
    /// # Safety
    ///
    /// As for [`from_c`](Self::from_c).
    unsafe fn is_systems(_: Self::Raw) -> bool {
        false
    }

    /// Makes such a call, with what the system knows the argument by.
    ///
    /// # Safety
    ///
    /// As for [`from_c`](Self::from_c), and the argument must be the system's.
    unsafe fn lend<R>(raw: Self::Raw, call: impl FnOnce(Self::Raw) -> R) -> R {
        call(raw)
    }
}

/// Something that C refers to by a pointer to [`Self::C`].
pub(crate) trait Pointee {
    /// The struct that C knows.
    type C;
    /// Where that struct lies in `Self`.
    const OFFSET: usize = 0;

    /// Whether it may be used at present.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// See [`Argument::is_systems`], whose contract this has.
    unsafe fn is_systems(_: *mut Self::C) -> bool {
        false
    }

    /// See [`Argument::lend`], whose contract this has.
    unsafe fn lend<R>(c: *mut Self::C, call: impl FnOnce(*mut Self::C) -> R) -> R {
        call(c)
    }

    /// The pointer by which C knows it.
    fn as_c(&self) -> *mut Self::C {
        std::ptr::from_ref(self).wrapping_byte_add(Self::OFFSET).cast::<Self::C>().cast_mut()
    }
}

impl<T: Pointee> Argument for &T {
    type Raw = *mut T::C;

    #[inline]
    unsafe fn from_c(raw: Self::Raw) -> Result<Self> {
        if raw.is_null() {
            return Err(Errno::INVALID);
        }
        // SAFETY: the pointer is to the C part of a live `T`, as the caller promises.
        let pointee = unsafe { &*raw.byte_sub(T::OFFSET).cast::<T>() };
        pointee.check()?;
        Ok(pointee)
    }

    unsafe fn is_systems(raw: Self::Raw) -> bool {
        // SAFETY: the caller's promise is passed on.
        !raw.is_null() && unsafe { T::is_systems(raw) }
    }

    unsafe fn lend<R>(raw: Self::Raw, call: impl FnOnce(Self::Raw) -> R) -> R {
        // SAFETY: the caller's promise is passed on.
        unsafe { T::lend(raw, call) }
    }
}

impl<T: Pointee> Argument for Option<&T> {
    type Raw = *mut T::C;

    unsafe fn from_c(raw: Self::Raw) -> Result<Self> {
        // SAFETY: the caller's promise is passed on.
        (!raw.is_null()).then(|| unsafe { <&T>::from_c(raw) }).transpose()
    }
}

impl<T> Argument for &mut T {
    type Raw = *mut T;

    #[inline]
    unsafe fn from_c(raw: *mut T) -> Result<Self> {
        // SAFETY: the caller lends the place for the call.
        unsafe { raw.as_mut() }.ok_or(Errno::INVALID)
    }
}

impl<T> Argument for Option<&mut T> {
    type Raw = *mut T;

    #[inline]
    unsafe fn from_c(raw: *mut T) -> Result<Self> {
        // SAFETY: the caller lends the place for the call.
        Ok(unsafe { raw.as_mut() })
    }
}

impl Argument for &CStr {
    type Raw = *const c_char;

    unsafe fn from_c(raw: *const c_char) -> Result<Self> {
        // SAFETY: a C string ends in NUL.
        (!raw.is_null()).then(|| unsafe { CStr::from_ptr(raw) }).ok_or(Errno::INVALID)
    }
}

macro_rules! passed_unchanged {
    ($($(<$t:ident>)? [$type:ty])*) => {$(
        impl$(<$t>)? Argument for $type {
            type Raw = Self;

            #[inline]
            unsafe fn from_c(raw: Self) -> Result<Self> {
                Ok(raw)
            }
        }
    )*};
}

passed_unchanged!([u8] [u16] [u32] [u64] [usize] [i32] <T>[*mut T] <T>[*const T]);

macro_rules! plain_structs {
    ($($name:ident)*) => {$(
        impl Pointee for sys::$name {
            type C = Self;
        }
    )*};
}

plain_structs! {
    ibv_ah_attr ibv_cq_init_attr_ex ibv_ece ibv_gid ibv_mw_bind ibv_qp_attr ibv_qp_rate_limit_attr
    ibv_srq_attr
    ibv_wc
}

/// A C array. Programs pass null for an empty one.
///
/// # Safety
///
/// Unless `start` is null, `length` items must be readable there for `'a`.
#[inline]
pub(crate) unsafe fn slice<'a, T>(start: *const T, length: impl TryInto<usize>) -> Result<&'a [T]> {
    match length.try_into() {
        Ok(0) => Ok(&[]),
        // SAFETY: as the caller promises.
        Ok(length) if !start.is_null() => Ok(unsafe { std::slice::from_raw_parts(start, length) }),
        _ => Err(Errno::INVALID),
    }
}

/// Fills a struct whose size the program gave, since it may have been built with other headers: a shorter
/// one gets the fields that it has, and a longer one zeros in those that this library does not know.
///
/// # Safety
///
/// Unless `target` is null, `target_bytes` must be writable there.
pub(crate) unsafe fn copy_prefix<T>(value: &T, target: *mut T, target_bytes: usize) -> Result<()> {
    if target.is_null() {
        return Err(Errno::INVALID);
    }
    let target = target.cast::<u8>();
    // SAFETY: neither write goes beyond `target_bytes`, nor the read beyond `value`.
    unsafe {
        target.write_bytes(0, target_bytes);
        target.copy_from(std::ptr::from_ref(value).cast(), target_bytes.min(size_of::<T>()));
    }
    Ok(())
}

/// Stores as much of `text` as fits before a NUL, and returns how many bytes that was.
pub(crate) fn copy_text(text: &str, target: &mut [c_char]) -> usize {
    let length = text.len().min(target.len().saturating_sub(1));
    for (slot, byte) in target.iter_mut().zip(text.bytes().take(length).chain([0])) {
        *slot = byte as c_char;
    }
    length
}

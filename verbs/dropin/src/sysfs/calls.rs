//! The functions of libc that take a path, under all the names that programs know them by: with large files, with
//! fortification, and from before glibc 2.33.
//!
//! Each goes on to the next of its name, and lets a cancelled thread unwind. `mode` is a variadic argument in C,
//! which Linux's calling conventions pass like any other.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use libc::{AT_FDCWD, DIR, FILE, O_DIRECTORY, O_RDONLY, O_RDWR, O_TRUNC, O_WRONLY, off_t};

use super::claim::{self, may_be_in_shadow, note_working_directory, within_shadow};
use super::redirect::Intent::{self, Examine, ExamineLink, Open};
use super::redirect::{canonicalize, redirect};
use super::rereading::before_read;
use crate::abi::{Convention, Errno};
use crate::watch::watch_truncation;

type Text = *const c_char;
/// An argument that is only passed on.
type Any = *mut c_void;

/// Defines functions, each of whose bodies knows the next function of its name as `$next`.
macro_rules! in_front {
    ($next:ident: $(fn [$($name:ident),+] $arguments:tt -> $result:ty $body:block)*) => {
        in_front!(@each $next $($($name $arguments $result $body)+)*);
    };
    (@each $next:ident $($name:ident ($($argument:ident: $type:ty),*) $result:ty $body:block)*) => {
        next! { $(fn $name($($argument: $type),*) -> $result;)* }
        $(
            #[unsafe(no_mangle)]
            unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $result {
                let $next = next::$name;
                // SAFETY: the arguments are the program's own for this function, or a path that stands for its own.
                unsafe { $body }
            }
        )*
    };
}

in_front! {
    go_on:

    fn [open, open64](path: Text, flags: c_int, mode: c_uint) -> c_int {
        opening(AT_FDCWD, path, flags, |path, flags| go_on(path, flags, mode))
    }
    fn [__open_2, __open64_2](path: Text, flags: c_int) -> c_int {
        opening(AT_FDCWD, path, flags, |path, flags| go_on(path, flags))
    }
    fn [openat, openat64](from: c_int, path: Text, flags: c_int, mode: c_uint) -> c_int {
        opening(from, path, flags, |path, flags| go_on(from, path, flags, mode))
    }
    fn [__openat_2, __openat64_2](from: c_int, path: Text, flags: c_int) -> c_int {
        opening(from, path, flags, |path, flags| go_on(from, path, flags))
    }
    fn [fopen, fopen64](path: Text, mode: Text) -> *mut FILE {
        opening(AT_FDCWD, path, flags_of(CStr::from_ptr(mode)), |path, _| go_on(path, mode))
    }
    fn [freopen, freopen64](path: Text, mode: Text, stream: Any) -> *mut FILE {
        opening(AT_FDCWD, path, flags_of(CStr::from_ptr(mode)), |path, _| go_on(path, mode, stream))
    }

    fn [read](file: c_int, buffer: Any, bytes: usize) -> isize {
        before_read(file, None);
        go_on(file, buffer, bytes)
    }
    fn [__read_chk](file: c_int, buffer: Any, bytes: usize, room: usize) -> isize {
        before_read(file, None);
        go_on(file, buffer, bytes, room)
    }
    fn [pread, pread64](file: c_int, buffer: Any, bytes: usize, offset: off_t) -> isize {
        before_read(file, Some(offset));
        go_on(file, buffer, bytes, offset)
    }
    fn [__pread_chk, __pread64_chk](file: c_int, buffer: Any, bytes: usize, offset: off_t, room: usize) -> isize {
        before_read(file, Some(offset));
        go_on(file, buffer, bytes, offset, room)
    }

    fn [opendir](path: Text) -> *mut DIR {
        redirect(AT_FDCWD, path, Open(O_DIRECTORY), |path, _| go_on(path))
    }
    fn [scandir, scandir64](path: Text, list: Any, filter: Any, order: Any) -> c_int {
        redirect(AT_FDCWD, path, Open(O_DIRECTORY), |path, _| go_on(path, list, filter, order))
    }
    fn [scandirat, scandirat64](from: c_int, path: Text, list: Any, filter: Any, order: Any) -> c_int {
        redirect(from, path, Open(O_DIRECTORY), |path, _| go_on(from, path, list, filter, order))
    }
    fn [glob, glob64](pattern: Text, flags: c_int, on_error: Any, matches: *mut Glob) -> c_int {
        globbing(pattern, flags, matches, |flags| go_on(pattern, flags, on_error, matches))
    }

    fn [stat, stat64](path: Text, status: Any) -> c_int {
        redirect(AT_FDCWD, path, Examine, |path, _| go_on(path, status))
    }
    fn [lstat, lstat64](path: Text, status: Any) -> c_int {
        redirect(AT_FDCWD, path, ExamineLink, |path, _| go_on(path, status))
    }
    fn [fstatat, fstatat64](from: c_int, path: Text, status: Any, flags: c_int) -> c_int {
        redirect(from, path, intent_of(flags), |path, _| go_on(from, path, status, flags))
    }
    fn [statx](from: c_int, path: Text, flags: c_int, mask: c_uint, status: Any) -> c_int {
        redirect(from, path, intent_of(flags), |path, _| go_on(from, path, flags, mask, status))
    }
    fn [__xstat, __xstat64](version: c_int, path: Text, status: Any) -> c_int {
        redirect(AT_FDCWD, path, Examine, |path, _| go_on(version, path, status))
    }
    fn [__lxstat, __lxstat64](version: c_int, path: Text, status: Any) -> c_int {
        redirect(AT_FDCWD, path, ExamineLink, |path, _| go_on(version, path, status))
    }
    fn [__fxstatat, __fxstatat64](version: c_int, from: c_int, path: Text, status: Any, flags: c_int) -> c_int {
        redirect(from, path, intent_of(flags), |path, _| go_on(version, from, path, status, flags))
    }
    fn [access, eaccess, euidaccess](path: Text, mode: c_int) -> c_int {
        redirect(AT_FDCWD, path, Examine, |path, _| go_on(path, mode))
    }
    fn [faccessat](from: c_int, path: Text, mode: c_int, flags: c_int) -> c_int {
        redirect(from, path, intent_of(flags), |path, _| go_on(from, path, mode, flags))
    }

    // `ls -l` asks for these.
    fn [getxattr](path: Text, name: Text, value: Any, bytes: usize) -> isize {
        redirect(AT_FDCWD, path, Examine, |path, _| go_on(path, name, value, bytes))
    }
    fn [lgetxattr](path: Text, name: Text, value: Any, bytes: usize) -> isize {
        redirect(AT_FDCWD, path, ExamineLink, |path, _| go_on(path, name, value, bytes))
    }
    fn [listxattr](path: Text, names: Any, bytes: usize) -> isize {
        redirect(AT_FDCWD, path, Examine, |path, _| go_on(path, names, bytes))
    }
    fn [llistxattr](path: Text, names: Any, bytes: usize) -> isize {
        redirect(AT_FDCWD, path, ExamineLink, |path, _| go_on(path, names, bytes))
    }

    fn [readlink](path: Text, target: Any, bytes: usize) -> isize {
        redirect(AT_FDCWD, path, ExamineLink, |path, _| go_on(path, target, bytes))
    }
    fn [__readlink_chk](path: Text, target: Any, bytes: usize, room: usize) -> isize {
        redirect(AT_FDCWD, path, ExamineLink, |path, _| go_on(path, target, bytes, room))
    }
    fn [readlinkat](from: c_int, path: Text, target: Any, bytes: usize) -> isize {
        redirect(from, path, ExamineLink, |path, _| go_on(from, path, target, bytes))
    }
    fn [__readlinkat_chk](from: c_int, path: Text, target: Any, bytes: usize, room: usize) -> isize {
        redirect(from, path, ExamineLink, |path, _| go_on(from, path, target, bytes, room))
    }
    fn [canonicalize_file_name](path: Text) -> *mut c_char {
        resolving(path, std::ptr::null_mut(), || go_on(path))
    }
    fn [realpath](path: Text, resolved: *mut c_char) -> *mut c_char {
        // Before glibc 2.36 the next one is an old version, which does not allocate.
        let allocating = || next::canonicalize_file_name(path);
        resolving(path, resolved, || if resolved.is_null() { allocating() } else { go_on(path, resolved) })
    }
    fn [__realpath_chk](path: Text, resolved: *mut c_char, room: usize) -> *mut c_char {
        let call = || go_on(path, resolved, room);
        if room < libc::PATH_MAX as usize { call() } else { resolving(path, resolved, call) }
    }

    fn [chdir](path: Text) -> c_int {
        let result = redirect(AT_FDCWD, path, Examine, |path, _| go_on(path));
        note_working_directory();
        result
    }
    fn [fchdir](directory: c_int) -> c_int {
        let result = go_on(directory);
        if may_be_in_shadow(directory) {
            note_working_directory();
        }
        result
    }
    fn [getcwd](buffer: *mut c_char, bytes: usize) -> *mut c_char {
        let path = go_on(buffer, bytes);
        if !path.is_null() && may_be_in_shadow(AT_FDCWD) {
            let ours = within_shadow(CStr::from_ptr(path).to_bytes_with_nul());
            ours.map(|it| (it.as_ptr(), it.len())).inspect(|&(ours, bytes)| path.copy_from(ours.cast(), bytes));
        }
        path
    }
}

fn intent_of(flags: c_int) -> Intent {
    if flags & libc::AT_SYMLINK_NOFOLLOW == 0 { Examine } else { ExamineLink }
}

/// The flags of `open` that matter here, from a mode of `fopen`.
fn flags_of(mode: &CStr) -> c_int {
    match mode.to_bytes() {
        [b'w', ..] => O_WRONLY | O_TRUNC,
        [b'r', rest @ ..] if !rest.contains(&b'+') => O_RDONLY,
        _ => O_RDWR,
    }
}

/// # Safety
/// `path` is null or a C string.
#[inline(always)]
unsafe fn opening<T: super::redirect::Returned>(
    from: c_int,
    path: Text,
    flags: c_int,
    call: impl Fn(Text, c_int) -> T,
) -> T {
    let call = |path, allowed: c_int| {
        watch_truncation(|| (flags & O_TRUNC != 0).then_some((from, path, 0)), || call(path, flags & allowed))
    };
    // SAFETY: as the caller promises.
    unsafe { redirect(from, path, Open(flags), call) }
}

/// # Safety
/// The arguments are those of `realpath`.
unsafe fn resolving(path: Text, resolved: *mut c_char, call: impl FnOnce() -> *mut c_char) -> *mut c_char {
    // SAFETY: as the caller promises. `resolved` has room for `PATH_MAX` bytes.
    unsafe {
        let Some(outcome) = canonicalize(path) else { return call() };
        <*mut c_char>::fold(outcome.and_then(|path| match resolved.is_null() {
            true => Ok(libc::strdup(path.as_ptr())),
            false if path.count_bytes() < libc::PATH_MAX as usize => {
                Ok(libc::strcpy(resolved, path.as_ptr()))
            }
            false => Err(Errno(libc::ENAMETOOLONG)),
        }))
    }
}

/// `glob_t`, with the fields that the `libc` crate hides.
#[repr(C)]
struct Glob {
    paths: [usize; 3],
    flags: c_int,
    /// `closedir`, `readdir`, `opendir`, `lstat` and `stat`.
    functions: [*const c_void; 5],
}

const _: () = assert!(size_of::<Glob>() == size_of::<libc::glob_t>());

/// glibc's `glob` calls its own functions from within, unless it is given others.
///
/// # Safety
/// The arguments are those of `glob`.
unsafe fn globbing(
    pattern: Text,
    flags: c_int,
    matches: *mut Glob,
    call: impl FnOnce(c_int) -> c_int,
) -> c_int {
    // SAFETY: as the caller promises, and each function has the type of its field.
    unsafe {
        if flags & libc::GLOB_ALTDIRFUNC != 0
            || matches.is_null()
            || claim::suspect(AT_FDCWD, pattern).is_none()
        {
            return call(flags);
        }
        (*matches).functions = [libc::closedir as _, libc::readdir as _, opendir as _, lstat as _, stat as _];
        let result = call(flags | libc::GLOB_ALTDIRFUNC);
        (*matches).flags &= !libc::GLOB_ALTDIRFUNC;
        result
    }
}

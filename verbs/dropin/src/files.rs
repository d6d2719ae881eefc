//! The files that a kernel's RDMA device would have. UCX passes over a device with no node in
//! `/dev/infiniband`, and it and NCCL read a GID's type from sysfs.
//!
//! These functions stand in front of libc's in every program under `xroce run`. So for any path but an
//! xroce device's they only compare a prefix and call libc's `*at` form: no allocation, lock or `dlsym`,
//! which keeps them safe in signal handlers and before the allocator is ready.

use std::ffi::{CStr, CString, c_char, c_int, c_uint};
use std::os::fd::IntoRawFd;

use libc::AT_FDCWD;
use rustix::fs::{MemfdFlags, memfd_create};
use xroce::RoceVersion;

use crate::abi::{Argument, Cancellation, Errno, OrMinusOne, Result, copy_text, guard};
use crate::process;

const NODES: &str = "/dev/infiniband/xroce";
const DIRECTORIES: &str = "/sys/class/infiniband/xroce";

/// What stands in for a device's file.
enum StandIn {
    Path(CString),
    Text(String),
}

/// The path, if it may be a device's.
///
/// # Safety
///
/// `path` must be null or a C string that lives for `'a`.
unsafe fn claim<'a>(path: *const c_char) -> Option<&'a str> {
    // SAFETY: as the caller promises.
    let path = unsafe { <&CStr>::from_c(path) }.ok()?;
    let ours = [NODES, DIRECTORIES].iter().any(|prefix| path.to_bytes().starts_with(prefix.as_bytes()));
    ours.then(|| path.to_str().ok())?
}

fn stand_in(path: &str) -> Result<StandIn> {
    let find = || {
        let rest = path.strip_prefix(NODES).or(path.strip_prefix(DIRECTORIES))?;
        let (number, file) = rest.split_once('/').unwrap_or((rest, ""));
        let index = number.parse().ok()?;
        let interface = process::interfaces().get(index)?;
        if path.starts_with(NODES) {
            return file.is_empty().then(|| StandIn::Path(c"/dev/null".into()));
        }
        match file.split('/').collect::<Vec<_>>()[..] {
            ["device", ..] => {
                CString::new(format!("/sys/class/net/{interface}/{file}")).ok().map(StandIn::Path)
            }
            ["ports", "1", "gid_attrs", attribute, entry] => gid_attribute(index, attribute, entry),
            _ => None,
        }
    };
    find().ok_or(Errno(libc::ENOENT))
}

/// Reading a file must not attach anything to an interface, so these exist only while the device is open.
fn gid_attribute(device: usize, attribute: &str, entry: &str) -> Option<StandIn> {
    let entry = process::opened(device)?.gid(entry.parse().ok()?).ok()?;
    let line = match (attribute, entry.version) {
        ("types", RoceVersion::V1) => "IB/RoCE v1",
        ("types", _) => "RoCE v2",
        ("ndevs", _) => entry.interface(),
        _ => return None,
    };
    Some(StandIn::Text(format!("{line}\n")))
}

fn open_stand_in(path: &str, flags: c_int) -> Result<c_int> {
    let _postponed = Cancellation::postpone();
    let file = match stand_in(path)? {
        StandIn::Path(path) => {
            rustix::fs::open(path, rustix::fs::OFlags::from_bits_retain(flags as c_uint), 0.into())?
        }
        StandIn::Text(text) => {
            let file = memfd_create("xroce", MemfdFlags::CLOEXEC)?;
            rustix::io::pwrite(&file, text.as_bytes(), 0)?;
            file
        }
    };
    Ok(file.into_raw_fd())
}

/// Has `call` look at the file that `path` stands for.
///
/// # Safety
///
/// `path` must be null or a C string.
unsafe fn examine(path: *const c_char, call: impl FnOnce(*const c_char) -> c_int) -> c_int {
    // SAFETY: as the caller promises.
    let Some(claimed) = (unsafe { claim(path) }) else { return call(path) };
    guard::<OrMinusOne>(|| match stand_in(claimed)? {
        StandIn::Path(path) => Ok(call(path.as_ptr())),
        StandIn::Text(_) => Ok(call(c"/dev/null".as_ptr())),
    })
}

/// `mode` is a variadic argument in C, which Linux's calling conventions pass like any other. This is a
/// cancellation point, so it lets a cancelled thread unwind.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
    unsafe extern "C-unwind" {
        fn openat(directory: c_int, path: *const c_char, flags: c_int, ...) -> c_int;
    }
    // SAFETY: the arguments are those of `open`.
    unsafe {
        match claim(path) {
            Some(path) => guard::<OrMinusOne>(|| open_stand_in(path, flags)),
            None => openat(AT_FDCWD, path, flags, mode),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn stat(path: *const c_char, status: *mut libc::stat) -> c_int {
    // SAFETY: the arguments are those of `stat`.
    unsafe { examine(path, |path| libc::fstatat(AT_FDCWD, path, status, 0)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn access(path: *const c_char, mode: c_int) -> c_int {
    // libc's `faccessat` tries a newer system call first, which some containers forbid.
    // SAFETY: the arguments are those of `access`.
    unsafe { examine(path, |path| libc::syscall(libc::SYS_faccessat, AT_FDCWD, path, mode) as c_int) }
}

/// The names that those calls have in programs built with large files, with fortification, or before
/// glibc 2.33.
macro_rules! aliases {
    ($($name:ident($($argument:ident: $type:ty),*) = $call:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> c_int {
            // SAFETY: the contract is the same.
            unsafe { $call }
        }
    )*};
}

const _: () = assert!(size_of::<libc::stat>() == size_of::<libc::stat64>() && size_of::<usize>() == 8);

aliases! {
    open64(path: *const c_char, flags: c_int, mode: c_uint) = open(path, flags, mode);
    __open_2(path: *const c_char, flags: c_int) = open(path, flags, 0);
    __open64_2(path: *const c_char, flags: c_int) = open(path, flags, 0);
    stat64(path: *const c_char, status: *mut libc::stat) = stat(path, status);
    __xstat(_version: c_int, path: *const c_char, status: *mut libc::stat) = stat(path, status);
    __xstat64(_version: c_int, path: *const c_char, status: *mut libc::stat) = stat(path, status);
}

export! {
    "IBVERBS_1.0":

    fn ibv_get_sysfs_path() -> *const c_char {
        Ok(c"/sys".as_ptr())
    }

    fn ibv_read_sysfs_file(directory: &CStr, file: &CStr, buffer: *mut c_char, bytes: usize) -> OrMinusOne {
        let path = format!("{}/{}", directory.to_string_lossy(), file.to_string_lossy());
        let text = match stand_in(&path) {
            Ok(StandIn::Text(text)) => text,
            Ok(StandIn::Path(path)) => std::fs::read_to_string(&*path.to_string_lossy())?,
            Err(_) => std::fs::read_to_string(path)?,
        };
        let line = text.strip_suffix('\n').unwrap_or(&text);
        if buffer.is_null() || line.len() >= bytes {
            return Err(Errno(libc::EOVERFLOW));
        }
        // SAFETY: the program's buffer has `bytes`.
        Ok(copy_text(line, unsafe { std::slice::from_raw_parts_mut(buffer, bytes) }) as c_int)
    }
}

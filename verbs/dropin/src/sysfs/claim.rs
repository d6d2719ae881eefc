//! Whether a path is in one of the RDMA subsystem's directories.
//!
//! Every path of every program under `xroce run` comes here. So until one is found to be, nothing is allocated
//! or locked and `errno` is left alone. Most paths cost one search for a word.

use std::cell::Cell;
use std::ffi::{CStr, OsStr, c_char, c_int};
use std::io::Write;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libc::AT_FDCWD;

/// How the name of each of those directories starts.
const WORD: &CStr = c"infiniband";
/// How the name of a [shadow](super::shadow) starts.
pub(super) const SHADOW_PREFIX: &str = "xroce-sysfs-";

/// Whether the working directory has ever been in a shadow, and whether a descriptor has. From then on a
/// relative path may be ours without having the word.
static HAS_ENTERED: AtomicBool = AtomicBool::new(false);
static HAS_OPENED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static SEES_HOST: Cell<bool> = const { Cell::new(false) };
}

/// The system's libraries must not take our files for a kernel's device.
fn sees_host() -> bool {
    SEES_HOST.get() || crate::abi::system::is_calling()
}

/// Runs `work` with no path claimed.
pub(super) fn on_host<T>(work: impl FnOnce() -> T) -> T {
    let before = SEES_HOST.replace(true);
    let outcome = work();
    SEES_HOST.set(before);
    outcome
}

pub(super) fn note_opened_directory() {
    HAS_OPENED.store(true, Relaxed);
}

/// For when it has changed, or is a parent's.
pub(super) fn note_working_directory() {
    if with_name_of(AT_FDCWD, |name| within_shadow(name).map(drop)).is_some() {
        HAS_ENTERED.store(true, Relaxed);
    }
}

at_load!(note_working_directory);

#[inline(always)]
pub(super) fn may_be_in_shadow(directory: c_int) -> bool {
    if directory == AT_FDCWD { &HAS_ENTERED } else { &HAS_OPENED }.load(Relaxed)
}

/// The path, unless a glance shows that it is not ours.
///
/// # Safety
/// `path` is null, or a C string that lives for `'a`.
#[inline(always)]
pub(super) unsafe fn suspect<'a>(directory: c_int, path: *const c_char) -> Option<&'a CStr> {
    // SAFETY: as the caller promises.
    unsafe {
        let is_relative = !matches!(*path.as_ref()? as u8, b'/' | 0);
        let is_suspect =
            is_relative && may_be_in_shadow(directory) || !libc::strstr(path, WORD.as_ptr()).is_null();
        is_suspect.then(|| CStr::from_ptr(path))
    }
}

/// The path from the root, if it is ours.
pub(super) fn claim(directory: c_int, path: &CStr) -> Option<PathBuf> {
    let path = Path::new(OsStr::from_bytes(path.to_bytes()));
    let from = |base: &Path| {
        (leads_in(base.components().chain(path.components())) && !sees_host()).then(|| base.join(path))
    };
    if path.is_absolute() {
        return from(Path::new("/"));
    }
    with_name_of(directory, |name| {
        let base = within_shadow(name).filter(|_| may_be_in_shadow(directory)).unwrap_or(name);
        from(Path::new(OsStr::from_bytes(base)))
    })
}

fn leads_in<'a>(path: impl Iterator<Item = Component<'a>>) -> bool {
    let mut names = path.filter(|part| !matches!(part, Component::RootDir | Component::CurDir));
    let mut next = || names.next().map(Component::as_os_str);
    match [next(), next()] {
        [Some(first), Some(second)] if first == "dev" => is_subsystem(second),
        [Some(first), Some(second)] if first == "sys" && second == "class" => {
            next().is_some_and(is_subsystem)
        }
        [Some(first), Some(second)] if first == "sys" && second == "devices" => {
            std::iter::from_fn(next).any(is_subsystem)
        }
        _ => false,
    }
}

/// Whether it is the name of one of those directories.
pub(super) fn is_subsystem(name: &OsStr) -> bool {
    name.as_bytes().starts_with(WORD.to_bytes())
}

/// The end of a path in any process's shadow, which is the path that it stands for.
pub(super) fn within_shadow(path: &[u8]) -> Option<&[u8]> {
    let shadow = path.windows(SHADOW_PREFIX.len()).rposition(|it| it == SHADOW_PREFIX.as_bytes())?;
    let rest = path.get(shadow + SHADOW_PREFIX.len() + "XXXXXX".len()..)?;
    let top = rest.strip_prefix(b"/")?.split(|&byte| byte == b'/').next()?;
    (path[..shadow].ends_with(b"/") && matches!(top, b"sys" | b"dev")).then_some(rest)
}

/// Shows `look` the kernel's name for a descriptor, or for the working directory.
#[inline(never)]
pub(super) fn with_name_of<T>(descriptor: c_int, look: impl FnOnce(&[u8]) -> Option<T>) -> Option<T> {
    // A handler's stack may be small, and our paths are short.
    let (mut link, mut room) = ([0; 40], [MaybeUninit::uninit(); 768]);
    match descriptor {
        AT_FDCWD => write!(&mut link[..], "/proc/thread-self/cwd"),
        _ => write!(&mut link[..], "/proc/thread-self/fd/{descriptor}"),
    }
    .ok()?;
    let link = CStr::from_bytes_until_nul(&link).ok()?;
    let (name, spare) = rustix::fs::readlinkat_raw(rustix::fs::CWD, link, &mut room).ok()?;
    // A child may stay in the shadow of a process that has ended.
    (!spare.is_empty()).then(|| look(name.strip_suffix(b" (deleted)").unwrap_or(name)))?
}

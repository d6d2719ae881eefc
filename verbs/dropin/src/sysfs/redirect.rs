//! Giving a call the real file that stands for one of ours.

use std::ffi::{CStr, CString, c_char, c_int};
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use libc::{O_ACCMODE, O_DIRECTORY, O_NOFOLLOW, O_RDONLY, O_TRUNC};
use rustix::fs::{MemfdFlags, memfd_create};

use super::attribute::Attribute;
use super::claim::{claim, note_opened_directory, on_host, suspect};
use super::tree::{self, LastLink, Node};
use super::{rereading, shadow};
use crate::abi::{Cancellation, Errno, Result, catch};

/// It opens, and reading it gives `EINVAL`, as with the attributes of a GID that the kernel does not have.
const UNREADABLE: &str = "/proc/thread-self/ns/mnt";

/// What a call does with its path.
#[derive(Clone, Copy)]
pub(super) enum Intent {
    /// With these flags of `open`.
    Open(c_int),
    Examine,
    /// The same for a link, rather than for what it leads to.
    ExamineLink,
}

/// What a call returns.
pub(super) trait Returned: Copy {
    const FAILURE: Self;

    /// For a call that opens a file.
    fn descriptor(self) -> Option<c_int> {
        None
    }
}

impl Returned for c_int {
    const FAILURE: Self = -1;

    fn descriptor(self) -> Option<c_int> {
        (self >= 0).then_some(self)
    }
}

impl Returned for isize {
    const FAILURE: Self = -1;
}

impl Returned for *mut libc::DIR {
    const FAILURE: Self = std::ptr::null_mut();
}

impl Returned for *mut libc::FILE {
    const FAILURE: Self = std::ptr::null_mut();

    fn descriptor(self) -> Option<c_int> {
        // SAFETY: the stream has just been opened.
        (!self.is_null()).then(|| unsafe { libc::fileno(self) })
    }
}

/// Makes a call with its own path, or with the one that stands for it. `call` is also told which of the flags of
/// `open` it may keep.
///
/// # Safety
/// `path` is null or a C string.
#[inline(always)]
pub(super) unsafe fn redirect<T: Returned>(
    directory: c_int,
    path: *const c_char,
    intent: Intent,
    call: impl Fn(*const c_char, c_int) -> T,
) -> T {
    // SAFETY: as the caller promises.
    let suspect = unsafe { suspect(directory, path) };
    suspect
        .and_then(|path| redirect_claimed(directory, path, intent, &call))
        .unwrap_or_else(|| call(path, !0))
}

#[cold]
#[inline(never)]
fn redirect_claimed<T: Returned>(
    directory: c_int,
    path: &CStr,
    intent: Intent,
    call: &dyn Fn(*const c_char, c_int) -> T,
) -> Option<T> {
    let path = claim(directory, path)?;
    let _postponed = Cancellation::postpone();
    let stand_in = match on_host(|| catch(|| StandIn::find(&path, intent))) {
        Ok(stand_in) => stand_in,
        Err(error) => {
            error.set();
            return Some(T::FAILURE);
        }
    };
    let result = call(stand_in.path.as_ptr(), stand_in.allowed_flags);
    if stand_in.is_counter
        && let Some(descriptor) = result.descriptor()
    {
        rereading::mark(descriptor);
    }
    Some(result)
}

/// What `realpath` makes of a path, if that is ours.
///
/// # Safety
/// `path` is null or a C string.
pub(super) unsafe fn canonicalize(path: *const c_char) -> Option<Result<CString>> {
    // SAFETY: as the caller promises.
    let path = claim(libc::AT_FDCWD, unsafe { suspect(libc::AT_FDCWD, path) }?)?;
    let _postponed = Cancellation::postpone();
    Some(on_host(|| {
        catch(|| match tree::resolve(&path, LastLink::Followed)? {
            (path, Some(_)) => c_string(path),
            (path, None) => c_string(path.canonicalize()?),
        })
    }))
}

fn c_string(path: PathBuf) -> Result<CString> {
    CString::new(path.into_os_string().into_vec()).map_err(|_| Errno::INVALID)
}

struct StandIn {
    path: CString,
    allowed_flags: c_int,
    is_counter: bool,
    _text: Option<File>,
}

impl StandIn {
    fn at(path: impl Into<PathBuf>) -> Result<Self> {
        Ok(Self { path: c_string(path.into())?, allowed_flags: !0, is_counter: false, _text: None })
    }

    fn find(path: &Path, intent: Intent) -> Result<Self> {
        let last_link = match intent {
            Intent::Open(flags) if flags & O_NOFOLLOW != 0 => LastLink::Kept,
            Intent::ExamineLink => LastLink::Kept,
            Intent::Open(_) | Intent::Examine => LastLink::Followed,
        };
        let (path, node) = tree::resolve(path, last_link)?;
        match (node, intent) {
            (None, _) => Self::at(path),
            (Some(Node::CharacterDevice), _) => Self::at("/dev/null"),
            (Some(Node::Directory), Intent::Open(_)) => {
                note_opened_directory();
                Self::at(shadow::listing(&path)?)
            }
            (Some(&Node::File(device, attribute)), Intent::Open(flags)) => {
                Self::text(device, attribute, flags)
            }
            (Some(node), _) => Self::at(shadow::of(&path, node)?),
        }
    }

    fn text(device: usize, attribute: Attribute, flags: c_int) -> Result<Self> {
        if flags & O_DIRECTORY != 0 {
            return Err(Errno(libc::ENOTDIR));
        }
        if flags & (O_ACCMODE | O_TRUNC) != O_RDONLY {
            return Err(Errno(libc::EACCES));
        }
        // Both paths are links.
        let allowed_flags = !O_NOFOLLOW;
        let Some(text) = attribute.read(device)? else {
            return Ok(Self { allowed_flags, ..Self::at(UNREADABLE)? });
        };
        let name = match attribute {
            Attribute::Counter(counter) => Some(rereading::name(device, counter)),
            _ => None,
        };
        let mut file = File::from(memfd_create(name.as_deref().unwrap_or("xroce"), MemfdFlags::CLOEXEC)?);
        file.write_all(text.as_bytes())?;
        let path = c_string(format!("/proc/thread-self/fd/{}", file.as_raw_fd()).into())?;
        Ok(Self { path, allowed_flags, is_counter: name.is_some(), _text: Some(file) })
    }
}

//! Real directories, links and blank files in the shape of the tree, for the calls that need the kernel to have them.
//!
//! A process makes its shadow when it first lists, enters or examines something, and only as much of it as it
//! asks for. No other user can reach into it, and no file's text comes from it. It goes when the process exits,
//! or, after `_exit`, `exec` or a signal, when the same user's next one is made.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::Once;

use rustix::mm::{MapFlags, ProtFlags};
use xroce_datapath::sync::Mutex;
use xroce_share::{is_own_directory, scratch_directories};

use super::claim::{SHADOW_PREFIX, on_host};
use super::tree::{self, Node};
use crate::abi::{Errno, Result};
use crate::per_process::PerProcess;

/// The file in a shadow that is locked for as long as its process runs.
const LOCK: &str = "lock";

static ROOT: PerProcess<Mutex<Option<PathBuf>>> = PerProcess::new();

/// The real file that has the type of `node`, which is at `path`.
pub(super) fn of(path: &Path, node: &Node) -> Result<PathBuf> {
    with_place(path, |place| make(place, node))
}

/// The real directory that lists our entries of `path`, and the host's.
pub(super) fn listing(path: &Path) -> Result<PathBuf> {
    let of_host = fs::read_dir(path).into_iter().flatten().flatten();
    let of_host: Vec<_> = of_host.map(|entry| (entry.file_name(), Node::Link(entry.path()))).collect();
    let mut wanted: BTreeMap<&OsStr, &Node> = of_host.iter().map(|(name, node)| (&**name, node)).collect();
    tree::children(path).for_each(|(name, node)| _ = wanted.insert(name, node));
    with_place(path, |place| {
        make(place, &Node::Directory)?;
        for entry in fs::read_dir(place)?.flatten().filter(|it| !wanted.contains_key(&*it.file_name())) {
            fs::remove_file(entry.path())?;
        }
        wanted.iter().try_for_each(|(name, node)| make(&place.join(name), node))
    })
}

fn with_place(path: &Path, fill: impl Fn(&Path) -> io::Result<()>) -> Result<PathBuf> {
    let fill_in = |root: &Path| -> io::Result<PathBuf> {
        let mut place = root.to_owned();
        for name in path.iter().skip(1) {
            make(&place, &Node::Directory)?;
            place.push(name);
        }
        fill(&place).map(|()| place)
    };
    let mut root = ROOT.get().lock();
    // The program may have removed it, or changed its user.
    if let Some(Ok(place)) = root.as_deref().filter(|root| is_own_directory(root)).map(fill_in) {
        return Ok(place);
    }
    root.take().inspect(|old| _ = fs::remove_dir_all(old));
    let made = scratch_directories().find_map(|base| make_root(&base).ok()).ok_or_else(|| {
        Errno(libc::EIO).because(format_args!(
            "cannot make a directory to stand for {path:?}; set TMPDIR to one that you can write to"
        ))
    })?;
    Ok(fill_in(root.insert(made))?)
}

fn make(place: &Path, node: &Node) -> io::Result<()> {
    let made = match node {
        Node::Directory => fs::create_dir(place),
        Node::Link(target) => symlink(target, place),
        Node::CharacterDevice => symlink("/dev/null", place),
        Node::File(..) => {
            // As in sysfs, the size is a page whatever the text.
            let file = OpenOptions::new().write(true).create_new(true).mode(0o444).open(place);
            file.and_then(|file| file.set_len(rustix::param::page_size() as u64))
        }
    };
    made.or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}

fn make_root(base: &Path) -> io::Result<PathBuf> {
    static AT_EXIT: Once = Once::new();
    remove_abandoned(base);
    let template = base.join(format!("{SHADOW_PREFIX}XXXXXX")).into_os_string();
    let mut name = CString::new(template.into_vec())?.into_bytes_with_nul();
    // SAFETY: it is a C string, whose last letters the call replaces.
    if unsafe { libc::mkdtemp(name.as_mut_ptr().cast()) }.is_null() {
        return Err(io::Error::last_os_error());
    }
    name.pop();
    let root = PathBuf::from(OsString::from_vec(name));
    hold(&root).inspect_err(|_| _ = fs::remove_dir_all(&root))?;
    // SAFETY: the library is never unloaded, so the handler stays valid.
    AT_EXIT.call_once(|| _ = unsafe { libc::atexit(remove_own) });
    Ok(root)
}

/// A mapping keeps the lock, since the program may close or count descriptors. The file gets its name once it is
/// locked, so the shadow never looks abandoned.
fn hold(root: &Path) -> io::Result<()> {
    let unnamed = root.join("new");
    let file = File::create_new(&unnamed)?;
    file.lock()?;
    // SAFETY: the kernel chooses the address, and the page is never touched.
    unsafe { rustix::mm::mmap(std::ptr::null_mut(), 1, ProtFlags::empty(), MapFlags::SHARED, &file, 0) }?;
    fs::rename(unnamed, root.join(LOCK))
}

fn remove_abandoned(base: &Path) {
    let entries = fs::read_dir(base).into_iter().flatten().flatten();
    let shadows = entries.filter(|entry| entry.file_name().as_bytes().starts_with(SHADOW_PREFIX.as_bytes()));
    for root in shadows.map(|entry| entry.path()).filter(|root| is_own_directory(root)) {
        if File::open(root.join(LOCK)).is_ok_and(|file| file.try_lock().is_ok()) {
            // Another process may be removing it too.
            let _ = fs::remove_dir_all(root);
        }
    }
}

extern "C" fn remove_own() {
    let _unseen = crate::debuggers::tsan::Unseen::enter();
    if let Some(root) = ROOT.peek().and_then(|root| root.try_lock()?.take()) {
        let _postponed = crate::abi::Cancellation::postpone();
        let _ = on_host(|| fs::remove_dir_all(root));
    }
}

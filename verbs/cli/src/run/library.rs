//! Finds the drop-in library, and a directory where it goes by the names that programs ask the loader for.
//!
//! Whoever can write to that directory can run code in the program, so one that this module makes must
//! belong to the user and be closed to everyone else's writes.

use std::fs::{self, DirBuilder, OpenOptions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, StatVfsMountFlags, access, statvfs};
use rustix::io::Errno;
use rustix::process::geteuid;

/// The name that cargo gives the library.
const FILE: &str = "libxroce_dropin.so";
/// The library itself after `cargo install`, and otherwise empty. See `build.rs`.
static BUNDLED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libxroce_dropin.so"));
/// The name that the library gives itself.
pub const SONAME: &str = "libibverbs.so.1";
/// Programs that use `dlopen` try the bare names too.
const NAMES: [&str; 4] = [SONAME, "libibverbs.so", "librdmacm.so.1", "librdmacm.so"];

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{FILE} is neither beside this command nor in {0:?}; build with `cargo build --workspace`, give `cargo \
         install --path` the flag `--features bundled`, or name a copy with --library or XROCE_LIBRARY"
    )]
    NotFound(PathBuf),
    #[error("cannot tell where this command is: {0}; name {FILE} with --library or XROCE_LIBRARY")]
    Lost(io::Error),
    #[error("there is no library at {0:?}; --library and XROCE_LIBRARY take the path of {FILE}")]
    NotThere(PathBuf),
    #[error("cannot put the library in {0:?}: {1}; set TMPDIR to a directory that you can write to")]
    Scratch(PathBuf, io::Error),
    #[error("the loader cannot use a library in {0:?}, which is mounted noexec; set TMPDIR to another place")]
    NoExec(PathBuf),
    #[error("the loader cannot use {0:?}, which has a space, colon or $ in it; set TMPDIR to a plainer path")]
    Unspellable(PathBuf),
}

/// The library's real path: the `chosen` one, the bundled one, or that of the build or installation that this command is in.
pub fn find(chosen: Option<&Path>) -> Result<PathBuf, Error> {
    let existing = |path: &Path| path.canonicalize().ok().filter(|path| path.is_file());
    if let Some(path) = chosen {
        return existing(path).ok_or_else(|| Error::NotThere(path.to_owned()));
    }
    if !BUNDLED.is_empty() {
        return unpack(BUNDLED);
    }
    let mut beside = std::env::current_exe().map_err(Error::Lost)?;
    beside.pop();
    let installed = beside.parent().unwrap_or(&beside).join("lib/xroce");
    existing(&beside.join(FILE)).or_else(|| existing(&installed.join(FILE))).ok_or(Error::NotFound(installed))
}

/// Gives the loader a file with these bytes.
fn unpack(bytes: &[u8]) -> Result<PathBuf, Error> {
    in_own_directory(bytes, |directory| {
        if statvfs(&directory).is_ok_and(|it| it.f_flag.contains(StatVfsMountFlags::NOEXEC)) {
            return Err(Error::NoExec(directory));
        }
        let library = directory.join(FILE);
        keep_file(&library, bytes).map_err(|error| Error::Scratch(directory, error))?;
        Ok(library)
    })
}

/// A concurrent run finds the whole file or none.
fn keep_file(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if fs::read(path).is_ok_and(|found| found == bytes) {
        return Ok(());
    }
    let draft = path.with_extension(xroce_datapath::random().u64(..).to_string());
    let file = OpenOptions::new().write(true).create_new(true).mode(0o644).open(&draft);
    file.and_then(|mut file| file.write_all(bytes))
        .and_then(|()| fs::rename(&draft, path))
        .inspect_err(|_| _ = fs::remove_file(&draft))
}

/// A directory in which all of [`NAMES`] lead to `library`. A package ships the links; a build has none.
pub fn link_directory(library: &Path) -> Result<PathBuf, Error> {
    if let Some(home) = library.parent().filter(|home| is_spellable(home) && has_links(home, library)) {
        return Ok(home.to_owned());
    }
    in_own_directory(library, |directory| {
        make_links(&directory, library).map_err(|error| Error::Scratch(directory.clone(), error))?;
        Ok(directory)
    })
}

/// A cache comes first. Launchers hand the directory's name to other hosts, where anybody could make it in `/tmp`.
fn in_own_directory(
    purpose: impl Hash,
    fill: impl Fn(PathBuf) -> Result<PathBuf, Error>,
) -> Result<PathBuf, Error> {
    let attempt = |base| own_directory(base, &purpose).and_then(&fill);
    let cached = cache_directory().and_then(|cache| attempt(cache.join("xroce")).ok());
    cached.map_or_else(|| attempt(scratch_directory().join(format!("xroce-links-{}", outer_uid()))), Ok)
}

/// Root's is not in its home, which a server that drops its privileges could not read.
fn cache_directory() -> Option<PathBuf> {
    if geteuid().is_root() {
        return Some("/var/cache".into());
    }
    let is_ours = |home: &PathBuf| {
        home.is_absolute() && fs::metadata(home).is_ok_and(|it| it.uid() == geteuid().as_raw())
    };
    let cache = std::env::home_dir().filter(is_ours)?.join(".cache");
    unless_present(DirBuilder::new().mode(0o700).create(&cache)).ok().map(|()| cache)
}

/// Each `purpose` has its own, whose files never change, so concurrent runs need no lock.
fn own_directory(base: PathBuf, purpose: impl Hash) -> Result<PathBuf, Error> {
    if !is_spellable(&base) {
        return Err(Error::Unspellable(base));
    }
    let mut hasher = DefaultHasher::new();
    purpose.hash(&mut hasher);
    let directory = base.join(format!("{:016x}", hasher.finish()));
    let made = make_own_directory(&base).and_then(|()| make_own_directory(&directory));
    made.map(|()| directory).map_err(|error| Error::Scratch(base, error))
}

/// The user's number outside this user namespace. Inside theirs, many users are 0 or 65534.
fn outer_uid() -> u32 {
    let (uid, map) = (geteuid().as_raw(), fs::read_to_string("/proc/self/uid_map").unwrap_or_default());
    let numbers: Vec<u32> = map.split_whitespace().flat_map(str::parse).collect();
    let outer = numbers.as_chunks().0.iter().find_map(|&[inside, outside, count]| {
        uid.checked_sub(inside).filter(|&offset| offset < count).and_then(|it| outside.checked_add(it))
    });
    outer.unwrap_or(uid)
}

pub fn is_spellable(path: &Path) -> bool {
    !path.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte))
}

fn has_links(directory: &Path, library: &Path) -> bool {
    NAMES.iter().all(|name| directory.join(name).canonicalize().is_ok_and(|target| target == library))
}

/// Absolute, since the program may change its directory before it starts another.
pub fn scratch_directory() -> PathBuf {
    std::env::temp_dir().canonicalize().unwrap_or_else(|_| "/tmp".into())
}

fn make_links(directory: &Path, library: &Path) -> io::Result<()> {
    for name in NAMES {
        unless_present(symlink(library, directory.join(name)))?;
    }
    if !has_links(directory, library) {
        return Err(io::Error::other("it holds other files under the library's names"));
    }
    Ok(())
}

/// Others may read it, so that a server which drops its privileges still finds the library.
fn make_own_directory(path: &Path) -> io::Result<()> {
    unless_present(DirBuilder::new().mode(0o755).create(path))?;
    let found = fs::symlink_metadata(path)?;
    // Every owner whom the kernel cannot map has one number, which may be ours. Only the real one can write.
    let is_ours = found.uid() == geteuid().as_raw() && access(path, Access::WRITE_OK) != Err(Errno::ACCESS);
    if !found.is_dir() || !is_ours || found.mode() & 0o022 != 0 {
        return Err(io::Error::other("it is not a directory that only you can write to"));
    }
    Ok(())
}

fn unless_present(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}

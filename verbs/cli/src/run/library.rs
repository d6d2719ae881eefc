//! Finds the drop-in library, and a directory where it goes by the names that programs ask the loader for.
//!
//! Whoever can write to that directory can run code in the program, so one that this module makes must
//! belong to the user and be closed to everyone else's writes.

use std::fs::{self, DirBuilder, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::process::geteuid;
use xroce_share::{is_own_directory, outer_uid, scratch_directories};

/// The name that cargo gives the library.
const FILE: &str = "libxroce_dropin.so";
/// The library itself after `cargo install`, and otherwise empty. See `build.rs`.
static BUNDLED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libxroce_dropin.so"));
const BUNDLED_HASH: &str = env!("BUNDLED_HASH");
/// Before its hash, this names the directory that a bundled library is unpacked into.
const UNPACKED: &str = "bundled-";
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
    #[error(
        "others could replace the library in TMPDIR, /tmp and /dev/shm; set TMPDIR to a directory of your own"
    )]
    NoScratch,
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
        return with_own_directory(&format!("{UNPACKED}{BUNDLED_HASH}"), |directory| {
            unpack(BUNDLED, directory)
        });
    }
    let mut beside = std::env::current_exe().map_err(Error::Lost)?;
    beside.pop();
    let installed = beside.parent().unwrap_or(&beside).join("lib/xroce");
    existing(&beside.join(FILE)).or_else(|| existing(&installed.join(FILE))).ok_or(Error::NotFound(installed))
}

/// Whether a process that has mapped `file` got it from a command that carried the library inside.
pub fn is_unpacked(file: &Path) -> bool {
    let directory = file.parent().and_then(Path::file_name);
    file.ends_with(FILE) && directory.is_some_and(|name| name.as_bytes().starts_with(UNPACKED.as_bytes()))
}

/// The real path of a file with these bytes, in a directory that is named by their hash.
fn unpack(bytes: &[u8], directory: PathBuf) -> Result<PathBuf, Error> {
    if statvfs(&directory).is_ok_and(|it| it.f_flag.contains(StatVfsMountFlags::NOEXEC)) {
        return Err(Error::NoExec(directory));
    }
    let library = directory.join(FILE);
    let write = || -> io::Result<()> {
        // A concurrent run, and one after a power cut, finds the whole file or none.
        let readable = Permissions::from_mode(0o644);
        let mut draft = tempfile::Builder::new().permissions(readable).tempfile_in(&directory)?;
        draft.write_all(bytes)?;
        draft.as_file().sync_all()?;
        Ok(draft.persist(&library).map(drop)?)
    };
    let is_there = fs::metadata(&library).is_ok_and(|it| it.len() == bytes.len() as u64);
    let written = if is_there { Ok(()) } else { write() };
    written.and_then(|()| library.canonicalize()).map_err(|error| Error::Scratch(directory, error))
}

/// A directory in which all of [`NAMES`] lead to `library`. A package ships the links; a build has none.
pub fn link_directory(library: &Path) -> Result<PathBuf, Error> {
    if let Some(home) = library.parent().filter(|home| is_spellable(home) && has_links(home, library)) {
        return Ok(home.to_owned());
    }
    let mut hasher = DefaultHasher::new();
    library.hash(&mut hasher);
    with_own_directory(&format!("{:016x}", hasher.finish()), |directory| {
        make_links(&directory, library).map_err(|error| Error::Scratch(directory.clone(), error))?;
        Ok(directory)
    })
}

/// Has `fill` complete this user's directory of that `name`. Its files never change, so concurrent runs need no lock.
///
/// A cache comes first. Launchers hand the directory's name to other hosts, where anybody could make it in `/tmp`.
fn with_own_directory(
    name: &str,
    fill: impl Fn(PathBuf) -> Result<PathBuf, Error>,
) -> Result<PathBuf, Error> {
    let attempt = |base: PathBuf| {
        if !is_spellable(&base) {
            return Err(Error::Unspellable(base));
        }
        let directory = base.join(name);
        let made = make_own_directory(&base).and_then(|()| make_own_directory(&directory));
        made.map_err(|error| Error::Scratch(base, error)).and_then(|()| fill(directory))
    };
    if let Some(filled) = cache_directory().and_then(|cache| attempt(cache.join("xroce")).ok()) {
        return Ok(filled);
    }
    let scratch = scratch_directories().next().ok_or(Error::NoScratch)?;
    // Inside their user namespaces, many users are 0 or 65534.
    let user = geteuid().as_raw();
    attempt(scratch.join(format!("xroce-links-{}", outer_uid("self", user).unwrap_or(user))))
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

/// Whether the path can stand in `LD_PRELOAD` and `LD_LIBRARY_PATH`, which have no escapes.
pub fn is_spellable(path: &Path) -> bool {
    !path.as_os_str().as_bytes().iter().any(|byte| b" :;$".contains(byte))
}

fn has_links(directory: &Path, library: &Path) -> bool {
    NAMES.iter().all(|name| directory.join(name).canonicalize().is_ok_and(|target| target == library))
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
    if !is_own_directory(path) {
        return Err(io::Error::other("it is not a directory that only you can write to"));
    }
    Ok(())
}

fn unless_present(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_unpacked_behind_a_link_is_written_once_and_can_be_linked_to() {
        let root = tempfile::tempdir().unwrap();
        let [real, home] = ["real", "home"].map(|name| root.path().join(name));
        fs::create_dir_all(real.join("bundled-1")).and_then(|()| symlink(&real, &home)).unwrap();
        let unpacked = || unpack(b"library", home.join("bundled-1")).unwrap();
        let library = unpacked();
        make_links(&home, &library).unwrap();
        assert!(is_unpacked(&library) && !is_unpacked(&real.join(FILE)));

        let inode = |path: &Path| fs::metadata(path).unwrap().ino();
        assert_eq!(inode(&library), inode(&unpacked()));
        fs::write(&library, b"lib").unwrap();
        assert_eq!(fs::read(unpacked()).unwrap(), b"library");
    }
}

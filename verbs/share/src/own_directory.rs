//! Directories whose files no other user can change or replace.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD, Mode, accessat};
use rustix::io::Errno;
use rustix::process::geteuid;

use crate::credentials::{ROOT, overflow_uid};

/// Whether this is a directory, and no link to one, that only this user can write to.
pub fn is_own_directory(path: &Path) -> bool {
    let is_ours = |it: Metadata| it.is_dir() && it.uid() == geteuid().as_raw() && !is_open_to_others(&it);
    // Every owner whom the kernel cannot map has one number, which may be ours. Only the real one can write.
    let may_write = || accessat(CWD, path, Access::WRITE_OK, AtFlags::EACCESS) != Err(Errno::ACCESS);
    fs::symlink_metadata(path).is_ok_and(is_ours) && may_write()
}

/// The real paths of `TMPDIR`, `/tmp` and `/dev/shm`, without those in which another user could swap a directory of ours.
pub fn scratch_directories() -> impl Iterator<Item = PathBuf> {
    let places = [std::env::temp_dir(), "/tmp".into(), "/dev/shm".into()];
    places.into_iter().flat_map(fs::canonicalize).filter(|path| path.ancestors().all(protects_its_entries))
}

/// Whether only their owners and root can rename the directory's entries.
fn protects_its_entries(directory: &Path) -> bool {
    // In a user namespace, the machine's root has the overflow number.
    let trusted = [ROOT, geteuid().as_raw(), overflow_uid()];
    let is_sticky = |it: &Metadata| Mode::from_raw_mode(it.mode()).contains(Mode::SVTX);
    fs::metadata(directory)
        .is_ok_and(|it| trusted.contains(&it.uid()) && (!is_open_to_others(&it) || is_sticky(&it)))
}

pub(crate) fn is_open_to_others(metadata: &Metadata) -> bool {
    metadata.mode() & 0o022 != 0
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn others_may_write_only_where_the_sticky_bit_keeps_them_from_renaming() {
        let directory = tempfile::tempdir().unwrap();
        let judge = |mode| {
            fs::set_permissions(&directory, fs::Permissions::from_mode(mode)).unwrap();
            (is_own_directory(directory.path()), protects_its_entries(directory.path()))
        };
        let verdicts = [0o755, 0o1777, 0o777, 0o770].map(judge);
        assert_eq!(verdicts, [(true, true), (false, true), (false, false), (false, false)]);
    }
}

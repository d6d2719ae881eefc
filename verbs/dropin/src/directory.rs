//! Directories in places where any user may make one first, such as `/tmp`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Whether it is this user's, and no link.
pub(crate) fn is_own_directory(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|it| it.is_dir() && it.uid() == rustix::process::geteuid().as_raw())
}

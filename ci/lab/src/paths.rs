//! Where the workspace keeps what tests run and read.

use std::path::{Path, PathBuf};

/// The root of the workspace.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("this crate is in ci/lab")
}

/// The directory of the profile that the running test was built in, such as `target/debug`.
pub fn target_dir() -> PathBuf {
    let test = std::env::current_exe().expect("the test's own path");
    test.ancestors().nth(2).expect("tests are in PROFILE/deps").to_owned()
}

/// A program or library that `cargo build --workspace` made, by its file name.
#[track_caller]
pub fn binary(name: &str) -> PathBuf {
    let path = target_dir().join(name);
    assert!(path.exists(), "{} is not built; run `cargo build --workspace` first", path.display());
    path
}

/// A script in `ci/tools`.
pub fn tool(name: &str) -> PathBuf {
    workspace().join("ci/tools").join(name)
}

/// A path under `../shared`, which holds material that may not be redistributed. Most clones have no
/// such directory, so its absence is announced and is no failure, even in CI.
pub fn shared(relative: &str) -> Option<PathBuf> {
    let path = workspace().join("../shared").join(relative);
    if !path.exists() {
        crate::policy::announce(&format!("../shared/{relative} is not present"));
        return None;
    }
    Some(path)
}

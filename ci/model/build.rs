//! Sets `cfg(loom)`, and stands in for the data path's own build script.

use std::path::PathBuf;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cfg=loom");
    println!("cargo::rustc-check-cfg=cfg(feature, values(\"xdp\"))");
    // No model starts the closer.
    let directory = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    std::fs::write(directory.join("closer"), []).expect("the build directory is writable");
}

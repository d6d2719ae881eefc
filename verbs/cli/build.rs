//! `cargo install` installs only programs, so for it the command carries the drop-in library inside.
//!
//! Everywhere else the library lies beside the command, and this only writes an empty file in its place.

use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const FILE: &str = "libxroce_dropin.so";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let out_dir = PathBuf::from(from_cargo("OUT_DIR"));
    // cargo leaves that file in the checkouts that it makes for `--git`.
    let is_wanted = cfg!(feature = "bundled") || Path::new("../../.cargo-ok").exists();
    let library = if is_wanted { build_library(&out_dir.join("target")) } else { Vec::new() };
    let mut hasher = DefaultHasher::new();
    hasher.write(&library);
    println!("cargo::rustc-env=BUNDLED_HASH={:016x}", hasher.finish());
    fs::write(out_dir.join(FILE), library).expect("write to OUT_DIR");
}

fn from_cargo(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("{name} is not set; build with cargo"))
}

/// Stable cargo cannot depend on a shared library, so another cargo builds it. The first has locked its own directory.
fn build_library(directory: &Path) -> Vec<u8> {
    for sources in ["Cargo.lock", "Cargo.toml", "datapath", "verbs", "xdp-prog"] {
        println!("cargo::rerun-if-changed=../../{sources}");
    }
    let (target, profile) = (from_cargo("TARGET"), from_cargo("PROFILE"));
    let status = Command::new(from_cargo("CARGO"))
        .args(["build", "--locked", "--package=xroce-dropin", "--target", &target])
        .args((profile == "release").then_some("--release"))
        .envs([("CARGO_TARGET_DIR", directory), ("CARGO_BUILD_BUILD_DIR", directory)])
        .envs([("CARGO_INCREMENTAL", "0"), ("CARGO_PROFILE_RELEASE_DEBUG", "false")])
        .status()
        .expect("run cargo");
    assert!(status.success(), "cannot build {FILE}; docs/install.md lists what that needs");
    fs::read(directory.join(target).join(profile).join(FILE)).expect("cargo has built it")
}

//! Compiles the closer, a small program that this crate carries inside it. See `src/journal`.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    for file in ["main", "closer", "layout"] {
        println!("cargo::rerun-if-changed=src/journal/{file}.rs");
    }
    let from_cargo = |name| env::var(name).unwrap_or_else(|_| panic!("{name} is not set; build with cargo"));
    let output = Command::new(from_cargo("RUSTC"))
        .args(["src/journal/main.rs", "--edition=2024", "--target", &from_cargo("TARGET")])
        .args(["-Copt-level=s", "-Cpanic=abort", "-Cstrip=symbols"])
        .args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")))
        .args(linker_flags(&from_cargo("CARGO_ENCODED_RUSTFLAGS")))
        .arg("-o")
        .arg(PathBuf::from(from_cargo("OUT_DIR")).join("closer"))
        .output()
        .expect("run the compiler that cargo runs");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

/// The user's flags that say how to link for the target, as a cross build needs. The others would bring in
/// sanitizers and coverage, whose runtimes the closer lacks.
fn linker_flags(encoded: &str) -> Vec<String> {
    let flags = encoded.replace("-C\x1f", "-C");
    let is_for_linker = |flag: &&str| flag.starts_with("-Clinker=") || flag.starts_with("-Clink-arg");
    flags.split('\x1f').filter(is_for_linker).map(String::from).collect()
}

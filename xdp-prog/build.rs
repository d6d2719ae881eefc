//! Compiles the XDP program with clang, or with the compiler that `CLANG` names.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const SOURCE: &str = "src/steer.c";

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    println!("cargo::rerun-if-env-changed=CLANG");
    if cfg!(feature = "program")
        && let Err(message) = compile()
    {
        println!("cargo::error={message}");
    }
}

fn compile() -> Result<(), String> {
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".into());
    let big_endian = env::var("CARGO_CFG_TARGET_ENDIAN").is_ok_and(|endian| endian == "big");
    let directory = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set; build with cargo")?);
    let output = Command::new(&clang)
        .args(["-target", if big_endian { "bpfeb" } else { "bpfel" }])
        // The maps are declared through type information, which needs -g.
        .args(["-O2", "-g", "-fdebug-compilation-dir=.", "-fno-strict-aliasing", "-Wall", "-Wextra"])
        .args(["-c", SOURCE, "-o"])
        .arg(directory.join("steer.o"))
        .output()
        .map_err(|error| {
            format!(
                "cannot run `{clang}` to compile the XDP program ({error}); \
                 install it (`apt install clang`) or set CLANG to its path"
            )
        })?;
    for line in String::from_utf8_lossy(&output.stderr).lines() {
        println!("cargo::warning={line}");
    }
    if !output.status.success() {
        return Err(format!("`{clang}` could not compile {SOURCE}; it needs clang 11 or later, with BPF"));
    }
    Ok(())
}

//! Takes the C layouts from the installed headers, and links the library under libibverbs' name.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

/// The symbol versions that the loader looks for in this library, whichever one has the symbol. Those of libibverbs go
/// far beyond release 65's, so that a later program finds its new symbols in the system's library behind this one.
/// Vendor libraries ask for a private version that moves with the releases, and an unversioned symbol serves any.
const VERSIONS: [(&str, RangeInclusive<u32>); 3] =
    [("IBVERBS_1.", 0..=60), ("IBVERBS_PRIVATE_", 34..=120), ("RDMACM_1.", 0..=5)];

fn main() {
    let out_dir = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rerun-if-env-changed=BINDGEN_EXTRA_CLANG_ARGS");
    if let Err(error) = generate_bindings(&out_dir) {
        println!("cargo::error=cannot read rdma-core's headers ({error})");
        println!("cargo::error=install libibverbs-dev and librdmacm-dev, version 39 or later");
    }
    link(&out_dir);
}

fn generate_bindings(out_dir: &Path) -> Result<(), Box<dyn std::error::Error>> {
    let bindings = bindgen::builder()
        .header_contents("rdma-core.h", "#include <rdma/rdma_cma.h>\n#include <rdma/rdma_verbs.h>\n")
        .allowlist_file(".*/(infiniband/(verbs|sa)|rdma/rdma_cma)\\.h")
        .allowlist_type("ib_uverbs_((access|query_port)_flags|advise_mr_.*)")
        .blocklist_type("ibv_qp_ex")
        .ignore_functions()
        .prepend_enum_name(false)
        .derive_default(true)
        .derive_debug(false)
        .generate_comments(false)
        .generate()?;
    Ok(bindings.write_to_file(out_dir.join("bindings.rs"))?)
}

/// The script only declares the versions. Which symbol has which is said beside each function, by `export!`.
fn link(out_dir: &Path) {
    let versions = VERSIONS.into_iter().flat_map(|(prefix, numbers)| numbers.map(move |it| (prefix, it)));
    let script: String = versions.map(|(prefix, number)| format!("{prefix}{number} {{}};\n")).collect();
    // The oldest version of libc, which the functions that stand in front of its own must have.
    let libc = if std::env::var("CARGO_CFG_TARGET_ARCH").as_deref() == Ok("x86_64") {
        "GLIBC_2.2.5"
    } else {
        "GLIBC_2.17"
    };
    println!("cargo::rustc-env=LIBC_VERSION={libc}");
    let script = format!("{script}{libc} {{}};\n");
    let path = out_dir.join("versions.map");
    std::fs::write(&path, script).expect("write to OUT_DIR");

    for argument in [
        // GNU ld refuses named versions beside the anonymous script that rustc passes.
        "-fuse-ld=lld",
        &format!("-Wl,--version-script={}", path.display()),
        "-Wl,-soname,libibverbs.so.1",
        // Worker threads and exit handlers outlive a `dlclose`.
        "-Wl,-z,nodelete",
        // See src/debuggers/tsan.rs.
        "-Wl,--wrap=pthread_create",
    ] {
        println!("cargo::rustc-cdylib-link-arg={argument}");
    }
}

//! The Debian package, made from this build and run from its unpacked tree.

use std::fs;
use std::process::Command;

use tempfile::TempDir;
use xroce_lab::{require, target_dir, workspace};

use crate::support::finish;

#[test]
fn the_package_holds_all_that_its_commands_need() {
    require!("dpkg-shlibdeps", "ibv_devinfo");
    let root = TempDir::new().unwrap();
    let mut build = Command::new(workspace().join("ci/package/deb"));
    build.arg("-b").arg(target_dir()).arg("-o").arg(root.path()).env("DPKG_DEB_COMPRESSOR_TYPE", "none");
    let package = finish(&mut build).succeeded().stdout;
    let run = |script: &str| {
        let mut shell = Command::new("bash");
        // With nowhere to make links to the library, `xroce run` must use the package's.
        shell.args(["-ec", script, package.trim_end()]).current_dir(&root).env("TMPDIR", "/proc");
        finish(&mut shell).succeeded().stdout
    };

    let depends = run(r#"TMPDIR=. dpkg-deb --raw-extract "$0" tree; grep ^Depends: tree/DEBIAN/control"#);
    assert!(depends.contains("libc6 (>= ") && !depends.contains("libibverbs"), "{depends}");
    assert!(run("tree/usr/bin/xroce run -d lo -- ibv_devinfo").contains("xroce0"));
    assert!(run("tree/usr/bin/xroce-bench write-bw --local -n 10 --verify").contains("65536"));

    assert!(run("zcat tree/usr/share/man/man1/xroce-run.1.gz").contains("XROCE_LIBRARY"));
    assert!(run("zcat tree/usr/share/man/man1/xroce-bench-write-bw.1.gz").contains("verify"));
    assert_eq!(run(&completion("xroce run --libr")), "--library\n");
    assert_eq!(run(&completion("xroce-bench write-bw --veri")), "--verify\n");
    for (file, text) in [
        ("share/zsh/vendor-completions/_xroce-bench", "write-bw"),
        ("share/doc/xroce/copyright", "xsk-rs v"),
        ("lib/systemd/system/xroce-serve@.service", "ExecStart=/usr/bin/xroce serve"),
    ] {
        let contents = fs::read_to_string(root.path().join("tree/usr").join(file)).expect(file);
        assert!(contents.contains(text), "{file} lacks {text:?}");
    }
}

/// A script that prints what bash offers for the last of three words.
fn completion(words: &str) -> String {
    format!(
        r#"set -- {words}; COMP_WORDS=("$@") COMP_CWORD=2
        source "tree/usr/share/bash-completion/completions/$1"
        "$(complete -p "$1" | grep -o '_xroce[a-z_]*')" "$1" "$3" "$2"
        echo "${{COMPREPLY[@]}}""#
    )
}

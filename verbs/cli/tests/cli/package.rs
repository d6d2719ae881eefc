//! The Debian package, made from this build and run from its unpacked tree.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;
use xroce_lab::{
    Bridge, GUEST_LIMIT, Guest, Wire, exclusive, require, require_guest, target_dir, tool, workspace,
};

use crate::support::finish;

fn build_in(folder: &Path) -> String {
    let mut build = Command::new(workspace().join("ci/package/deb"));
    build.arg("-b").arg(target_dir()).arg("-o").arg(folder).env("DPKG_DEB_COMPRESSOR_TYPE", "none");
    finish(&mut build).succeeded().stdout.trim_end().to_owned()
}

#[test]
#[ignore = "it boots systemd under emulation, which takes minutes"]
fn the_unit_starts_without_carrier_restarts_under_a_connection_and_returns_with_its_device() {
    require_guest!("dpkg-shlibdeps", "systemctl", "udevadm", "pgrep");
    let (_alone, guest) = (exclusive(), Guest::boot(&Bridge::new(Wire::default())));
    let package = build_in(guest.shared_dir());
    let plug =
        "ip link add wire up type veth peer name far netns peer; ip address add 198.18.40.1/24 dev wire";
    guest.sh(&format!("ip netns add peer; {plug}; ip -n peer address add 198.18.40.2/24 dev far"));
    let _system = guest.spawn(&format!(
        "exec {:?} {package:?} 'rm -f /usr/sbin/policy-rc.d; systemctl enable xroce-serve@wire'",
        tool("systemd-boot")
    ));
    let enter = "nsenter -a -r -w -t $(pgrep -ox systemd)";
    let await_start = |count: u32| {
        guest.sh(&format!(
            "until (($({enter} journalctl -u xroce-serve@wire | grep -c 'serving group rdma') == {count})); do sleep 1; done"
        ))
    };
    let member = format!("{enter} setpriv --reuid nobody --regid rdma --clear-groups");
    await_start(1);
    assert!(guest.sh(&format!("{member} xroce run -d wire ibv_devinfo")).contains("PORT_DOWN"));

    // Emulation is some thirty times slower, and so are these retries.
    let bench = "xroce-bench write-bw -e -u 19";
    guest.sh("ip -n peer link set far up");
    let server = guest.spawn(&format!("exec ip netns exec peer {:?}/{bench} -d far", target_dir()));
    guest.sh("until ip netns exec peer ss -ltn | grep -q 18515; do sleep 0.1; done");
    let client = guest.spawn(&format!("exec {member} {bench} -d wire --verify -s 4000 -D 90 198.18.40.2"));
    let flow = "count() { cat /sys/class/net/wire/statistics/tx_packets; }; start=$(count)
        until (($(count) > start + 200)); do sleep 0.2; done";
    for (start, command) in [(2, "restart"), (3, "kill -s KILL")] {
        guest.sh(&format!("{flow}; {enter} systemctl {command} xroce-serve@wire"));
        await_start(start);
    }
    guest.sh(flow);
    client.succeed(GUEST_LIMIT);
    server.succeed(GUEST_LIMIT);

    let await_stop = format!("while {enter} systemctl is-active xroce-serve@wire; do sleep 0.5; done");
    guest.sh(&format!("ip link delete wire; {await_stop}; sleep 5; {plug}"));
    await_start(4);
    guest.sh(&format!("{enter} dpkg --purge xroce; ! pgrep -x xroce"));
    assert_eq!(guest.sh(&format!("{enter} find /etc/systemd/system -name 'xroce*'")), "");
}

#[test]
fn the_package_holds_all_that_its_commands_need() {
    require!("dpkg-shlibdeps", "ibv_devinfo");
    let root = TempDir::new().unwrap();
    let package = build_in(root.path());
    let run = |script: &str| {
        let mut shell = Command::new("bash");
        // With nowhere to make links to the library, `xroce run` must use the package's.
        shell.args(["-ec", script, &package]).current_dir(&root).env("TMPDIR", "/proc");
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
        ("share/doc/xroce/copyright", "--- libbpf-sys, LICENSE.BSD-2-Clause"),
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

//! Programs under the tools that find their bugs. The cases are in `c/debugged.c`.

use std::ffi::OsString;

use xroce_lab::{Host, INTERFACE, LIMIT, Wire, require, veth_pair};

use crate::support::{XROCE, compile, compile_as, finish, start_tcp_server, xroce_run};

/// Has two processes move data, on each kind of link. Neither may say anything but that it is done, and that once.
fn assert_silent(command: &[OsString]) {
    let [near, far] = &veth_pair(Wire::default());
    let far_address = &*far.ipv4.to_string();
    for (interface, backend, server, address) in [
        ("lo", "auto", near, "127.0.0.1"),
        (INTERFACE, "xdp", far, far_address),
        (INTERFACE, "udp", far, far_address),
    ] {
        let run = |host: &Host| {
            let mut run = host.command(XROCE);
            run.args(["run", "-d", interface, "--backend", backend, "--"]).args(command).arg("correct");
            run
        };
        let server = start_tcp_server(&mut run(server));
        for output in [finish(run(near).arg(address)), server.wait(LIMIT)] {
            let output = output.succeeded();
            assert_eq!((&*output.stdout, &*output.stderr), ("begun, and done\n", ""), "{output}");
        }
    }
}

/// The program's `bugs` are reported.
fn assert_finds(command: &[OsString], bugs: &[&str]) {
    let [host, _peer] = &veth_pair(Wire::default());
    let output = finish(xroce_run(host, &command[0]).args(&command[1..]).arg("buggy"));
    assert!(!output.status.success() && bugs.iter().all(|bug| output.stderr.contains(bug)), "{output}");
}

fn sanitized(sanitizer: &str) -> OsString {
    let flags = ["-g", &format!("-fsanitize={sanitizer}"), "-libverbs", "-lrdmacm"];
    compile_as(&format!("debugged-{sanitizer}"), "debugged", &flags).into()
}

#[test]
fn address_sanitizer_reports_the_programs_bugs_and_nothing_else() {
    require!("cc");
    let command = [sanitized("address")];
    assert_silent(&command);
    assert_finds(&command, &["heap-use-after-free", "in buggy"]);
}

#[test]
fn thread_sanitizer_reports_the_programs_bugs_and_nothing_else() {
    require!("cc");
    let command = [sanitized("thread")];
    assert_silent(&command);
    assert_finds(&command, &["data race", "write_block", "heap-use-after-free"]);
}

#[test]
fn a_sanitized_child_opens_the_device_again() {
    require!("cc");
    let [host, _peer] = &veth_pair(Wire::default());
    for sanitizer in ["address", "thread"] {
        finish(xroce_run(host, sanitized(sanitizer)).arg("forked")).succeeded();
    }
}

#[test]
fn valgrind_reports_the_programs_bugs_and_nothing_else() {
    require!("cc", "valgrind");
    // xroce can do without the kernel's BTF, and under valgrind parsing that takes half a minute.
    let script = r#"mount -t tmpfs none /sys/kernel/btf 2>/dev/null
        exec valgrind -q --leak-check=full --error-exitcode=9 "$0" "$@""#;
    let shell = ["unshare", "--mount", "sh", "-c", script].map(OsString::from);
    let command = [&shell[..], &[compile("debugged").into()]].concat();
    assert_silent(&command);
    assert_finds(&command, &["Invalid read of size 1", "4,321 bytes in 1 blocks are definitely lost"]);
}

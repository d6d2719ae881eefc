//! Programs under the tools that find their memory errors.

use xroce_lab::{Wire, require, veth_pair};

use crate::support::{compile_with, finish, xroce_run};

#[test]
fn address_sanitizer_reports_the_programs_errors_and_no_others() {
    require!("cc");
    let [host, _peer] = &veth_pair(Wire::default());
    let program = compile_with("sanitized", &["-fsanitize=address", "-libverbs"]);
    assert_eq!(finish(&mut xroce_run(host, &program)).succeeded().stderr, "");

    // `free` reaches the sanitizer through the library.
    let faulty = finish(xroce_run(host, &program).arg("use_after_free"));
    assert!(faulty.stderr.contains("heap-use-after-free"), "{faulty}");
}

#[test]
fn valgrind_finds_no_bad_access_in_opening_a_device() {
    require!("valgrind", "ibv_devinfo");
    let [host, _peer] = &veth_pair(Wire::default());
    let mut valgrind = xroce_run(host, "valgrind");
    valgrind.env("XROCE_BACKEND", "udp").args(["--error-exitcode=9", "--fair-sched=yes", "ibv_devinfo"]);
    let output = finish(&mut valgrind).succeeded();
    assert!(output.stdout.contains("PORT_ACTIVE"), "{output}");
}

//! The library's symbols and pure functions, against those of the installed rdma-core.

use std::process::Command;

use crate::support::{XROCE, compile, finish};

#[test]
fn names_and_rates_are_those_of_the_system_library() {
    let program = compile("tables");
    let theirs = finish(&mut Command::new(&program)).succeeded();
    let ours = finish(Command::new(XROCE).args(["run", "-d", "lo", "--"]).arg(&program)).succeeded();
    assert!(theirs.stdout.contains("transport retry counter exceeded"), "{theirs}");
    assert_eq!(ours.stdout, theirs.stdout);
    assert_eq!(ours.stderr, "", "the loader has no warning");
}

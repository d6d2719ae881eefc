//! The library's symbols and pure functions, against those of the installed rdma-core.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use xroce_lab::require;

use crate::support::{XROCE, assert_explains, compile, finish, library, lone_case};

/// The symbols that a library defines, as `name@@VERSION`, or as `name` where any version will do.
fn exports(library: &Path) -> BTreeSet<String> {
    let table = finish(Command::new("nm").args(["-D", "--defined-only"]).arg(library)).succeeded().stdout;
    let symbols = table.lines().filter_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, kind, symbol] if kind != "A" => symbol.split("@@IBVERBS_PRIVATE_").next(),
        _ => None,
    });
    // A single @ marks a version that only programs linked before 2007 ask for.
    symbols.filter(|symbol| symbol.matches('@').count() != 1).map(str::to_owned).collect()
}

fn system_exports() -> BTreeSet<String> {
    let locate = |name| finish(Command::new("cc").arg(format!("-print-file-name={name}"))).succeeded().stdout;
    ["libibverbs.so", "librdmacm.so"]
        .into_iter()
        .flat_map(|name| exports(locate(name).trim().as_ref()))
        .collect()
}

#[test]
fn every_symbol_of_both_libraries_is_there_with_its_version() {
    let (ours, theirs) = (exports(&library()), system_exports());
    assert!(theirs.len() > 200, "{theirs:?}");
    let missing: Vec<_> = theirs.difference(&ours).collect();
    assert!(missing.is_empty(), "{missing:?}");
}

#[test]
fn names_and_rates_are_those_of_the_system_library() {
    let program = compile("tables");
    let theirs = finish(&mut Command::new(&program)).succeeded();
    let ours = finish(Command::new(XROCE).args(["run", "-d", "lo", "--"]).arg(&program)).succeeded();
    assert!(theirs.stdout.contains("transport retry counter exceeded"), "{theirs}");
    assert_eq!(ours.stdout, theirs.stdout);
    assert_eq!(ours.stderr, "", "the loader has no warning");
}

#[test]
fn the_calls_of_later_releases_work_or_say_that_they_do_not() {
    require!("cc");
    let output = lone_case("later_calls", "");
    assert_eq!(output.stdout, "10000 Mb/s\n", "which is what veth says: {output}");
    for call in ["ibv_alloc_dmah", "ibv_create_comp_cntr", "rdma_write_cm_event"] {
        assert_explains(&output, &[call, "not supported"]);
    }
    assert_explains(&output, &["newer than this xroce", "upgrade"]);
}

//! The commands of `docs/developing.md`, run as an ordinary user. Each must succeed and print what is shown under it.

use std::path::Path;

use xroce_lab::{Wire, exclusive, require, veth_pair};

use crate::support::finish;
use crate::users::{Installation, NOBODY, as_user};

/// Whether a line is the one that is shown, in which `…` stands for anything.
fn is_shown(shown: &str, line: &str) -> bool {
    let mut parts = shown.split('…');
    let rest = line.strip_prefix(parts.next().unwrap());
    parts.fold(rest, |rest, part| Some(rest?.split_once(part)?.1)).is_some()
}

#[test]
fn the_guides_commands_print_what_it_shows() {
    require!("cc", "setpriv");
    let (_alone, [host, _peer], installed) = (exclusive(), &veth_pair(Wire::default()), Installation::new());
    let (docs, home) = (Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs"), installed.path());
    for file in ["logbook.c", "both"] {
        std::fs::copy(docs.join("guide").join(file), home.join(file)).unwrap();
    }
    let guide = std::fs::read_to_string(docs.join("developing.md")).unwrap();
    let steps: Vec<_> = guide.split("\n    $ ").skip(1).collect();
    assert!(steps.len() >= 10);
    for step in steps {
        let mut lines = step.lines();
        let mut command = as_user(host, NOBODY);
        command.args(["sh", "-c", lines.next().unwrap()]).current_dir(home);
        command.env("PATH", format!("{}:/usr/bin:/bin", home.display())).env("TMPDIR", home);
        let output = finish(&mut command).succeeded();
        for shown in lines.map_while(|line| line.strip_prefix("    ")) {
            let mut printed = output.stdout.lines().chain(output.stderr.lines());
            assert!(printed.any(|line| is_shown(shown, line)), "no line is {shown:?}: {output}");
        }
    }
}

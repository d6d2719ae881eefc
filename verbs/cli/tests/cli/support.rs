//! Starts programs under `xroce run`.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use xroce_lab::{Host, INTERFACE, LIMIT, Output, Process};

pub const XROCE: &str = env!("CARGO_BIN_EXE_xroce");

/// The drop-in library of this build.
pub fn library() -> PathBuf {
    xroce_lab::binary("libxroce_dropin.so")
}

/// `xroce run -d eth0 -- PROGRAM` on `host`.
pub fn xroce_run(host: &Host, program: impl AsRef<OsStr>) -> Command {
    let mut command = host.command(XROCE);
    command.args(["run", "-d", INTERFACE, "--"]).arg(program);
    command
}

/// Runs a command to its end, however that is.
#[track_caller]
pub fn finish(command: &mut Command) -> Output {
    Process::spawn(command).wait(LIMIT)
}

/// Compiles `c/NAME.c` against the system's libraries, once, and returns the program.
#[track_caller]
pub fn compile(name: &str) -> PathBuf {
    static BUILT: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    let mut built = BUILT.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    if !built.contains(&program) {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/cli/c/{name}.c"));
        let mut cc = Command::new("cc");
        cc.args(["-Wall", "-Werror", "-pthread", "-o"]).arg(&program).arg(source);
        finish(cc.args(["-libverbs", "-lrdmacm"])).succeeded();
        built.push(program.clone());
    }
    program
}

/// Panics unless standard error has a line from xroce with all of `words`.
#[track_caller]
pub fn assert_explains(output: &Output, words: &[&str]) {
    let explains = |line: &str| line.starts_with("xroce") && words.iter().all(|word| line.contains(word));
    assert!(output.stderr.lines().any(explains), "no line has {words:?}: {output}");
}

//! Running a test alone in a process of its own, with little memory and processor time.

use std::process::Command;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::{LIMIT, Process};

const INSIDE: &str = "LAB_CAPPED";
/// The command that runs this program, if it is another processor's.
const EMULATOR: &str = "LAB_EMULATOR";

/// Whether [`capped`] sets its caps. An emulator ignores the one on memory, and would use up the other.
pub fn caps_hold() -> bool {
    std::env::var_os(EMULATOR).is_none()
}

/// Starts the running test again in a child, which runs `body` with this much private memory and
/// processor time. Beyond the first its allocations fail, and beyond the second it is killed. A loaded
/// machine uses up neither, but give the time a wide margin for slow ones.
#[track_caller]
pub fn capped(memory_mib: u64, processor_seconds: u64, body: impl FnOnce()) {
    if std::env::var_os(INSIDE).is_some() {
        let files = getrlimit(Resource::Nofile).maximum;
        let caps = [(Resource::Data, Some(memory_mib << 20)), (Resource::Cpu, Some(processor_seconds))];
        for (resource, current) in caps
            .into_iter()
            .filter(|_| caps_hold())
            .chain([(Resource::Core, Some(0)), (Resource::Nofile, files)])
        {
            setrlimit(resource, Rlimit { current, ..getrlimit(resource) }).expect("set a limit");
        }
        return body();
    }
    let thread = std::thread::current();
    let mut again = Command::new("env");
    again.args(std::env::var(EMULATOR).unwrap_or_default().split_whitespace());
    again.arg(std::env::current_exe().expect("the test's own path"));
    again.env(INSIDE, "1").args(["--include-ignored", "--exact", thread.name().expect("a test has a name")]);
    let output = Process::spawn(&mut again).succeed(10 * LIMIT);
    assert!(output.stdout.contains("1 passed"), "{output}");
}

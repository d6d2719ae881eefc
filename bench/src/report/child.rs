//! Child processes. Every wait has a limit and notices an interrupt, so that the report always leaves by
//! way of its destructors, which end its children and delete its namespaces.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{self, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use procfs::ProcResult;
use procfs::net::{TcpNetEntry, TcpState};
use procfs::process::Process;
use rustix::process::{Pid, Signal, kill_process_group};

use crate::conductor::is_interrupted;
use crate::error::{Error, Result, ensure};

/// What a program may take to start and stop, beyond the time that it was asked to run.
pub const GRACE: Duration = Duration::from_secs(30);

pub fn check_interrupt() -> Result<()> {
    ensure!(!is_interrupted(), "interrupted; the rows measured so far are written");
    Ok(())
}

/// Whether `condition` came to hold within `limit`.
pub fn poll(limit: Duration, mut condition: impl FnMut() -> Result<bool>) -> Result<bool> {
    let start = Instant::now();
    while !condition()? {
        check_interrupt()?;
        let waited = start.elapsed();
        if waited >= limit {
            return Ok(false);
        }
        // Short commands are noticed soon, and long ones are seldom disturbed on their cores.
        thread::sleep((waited / 4).clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
    Ok(true)
}

pub fn pause(seconds: f64) -> Result<()> {
    poll(Duration::from_secs_f64(seconds), || Ok(false)).map(drop)
}

/// A command line, to which a path is added whole and a text word by word.
#[derive(Clone, Default)]
pub struct CommandLine(Vec<std::ffi::OsString>);

impl CommandLine {
    pub fn words(mut self, text: impl AsRef<str>) -> Self {
        self.0.extend(text.as_ref().split_whitespace().map(Into::into));
        self
    }

    pub fn word(mut self, word: impl AsRef<std::ffi::OsStr>) -> Self {
        self.0.push(word.as_ref().into());
        self
    }

    pub fn on_core(self, core: usize) -> Self {
        self.words(format!("taskset -c {core}"))
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(&self.0[0]);
        command.args(&self.0[1..]).stdin(Stdio::null());
        command
    }

    pub fn spawn(&self) -> Result<Child> {
        let name = self.0.join(" ".as_ref()).to_string_lossy().into_owned();
        let [stdout, stderr] = [tempfile::tempfile()?, tempfile::tempfile()?];
        let mut command = self.command();
        command.stdout(stdout.try_clone()?).stderr(stderr.try_clone()?).process_group(0);
        let process = command.spawn().map_err(|error| Error::new(format!("cannot start {name}: {error}")))?;
        Ok(Child { name, process, stdout, stderr })
    }

    /// Runs a short command that must succeed, and returns what it printed.
    pub fn run(&self) -> Result<String> {
        self.spawn()?.finish(0.0)
    }
}

/// A running program, ended on drop with all that it started.
pub struct Child {
    name: String,
    process: process::Child,
    stdout: File,
    stderr: File,
}

impl Child {
    /// Waits for the success of a program that should run for `seconds`, and returns what it printed.
    pub fn finish(mut self, seconds: f64) -> Result<String> {
        let limit = GRACE + Duration::from_secs_f64(2.0 * seconds);
        let ended = poll(limit, || Ok(self.process.try_wait()?.is_some()))?;
        ensure!(ended, "{} did not end within {} s", self.name, limit.as_secs());
        if self.process.wait()?.success() { Ok(contents(&self.stdout)) } else { Err(self.failure()) }
    }

    /// Waits for `what`, and fails at once if the program ends first.
    pub fn wait_until(&mut self, what: &str, mut ready: impl FnMut(&Self) -> Result<bool>) -> Result<()> {
        let came = poll(GRACE, || match self.process.try_wait()? {
            Some(_) => Err(self.failure()),
            None => ready(self),
        })?;
        ensure!(came, "{} did not {what} within {} s", self.name, GRACE.as_secs());
        Ok(())
    }

    /// Looks instead of connecting, since these servers accept only once.
    pub fn wait_for_listener(&mut self, port: u16) -> Result<()> {
        let listens =
            |socket: TcpNetEntry| socket.state == TcpState::Listen && socket.local_address.port() == port;
        self.wait_until("listen", |child| {
            // Its tables are this namespace's until `ip netns exec` has started it. One that has just ended has none.
            let started =
                child.in_procfs().into_iter().filter(|it| it.stat().is_ok_and(|it| it.comm != "ip"));
            let tables = started.flat_map(|it| [it.tcp(), it.tcp6()]);
            Ok(tables.flatten().flatten().any(listens))
        })
    }

    pub fn has_said(&self, text: &str) -> bool {
        contents(&self.stderr).contains(text)
    }

    /// The processor time of all its threads. The ticks in `stat` are too coarse for a hundredth of a core.
    pub fn processor_time(&self) -> Result<Duration> {
        let mut nanoseconds = 0;
        for thread in self.in_procfs()?.tasks()? {
            nanoseconds += thread?.schedstat()?.sum_exec_runtime;
        }
        Ok(Duration::from_nanos(nanoseconds))
    }

    fn in_procfs(&self) -> ProcResult<Process> {
        Process::new(self.process.id().cast_signed())
    }

    fn failure(&self) -> Error {
        let said =
            [&self.stderr, &self.stdout].map(contents).into_iter().find(|text| !text.trim().is_empty());
        let said = said.unwrap_or_else(|| "it printed nothing".into());
        let words: Vec<_> = said.split_whitespace().take(60).collect();
        Error::new(format!("{} failed: {}", self.name, words.join(" ")))
    }
}

impl Drop for Child {
    /// Asks first, because link-ceiling has namespaces of its own to delete.
    fn drop(&mut self) {
        for signal in [Signal::TERM, Signal::KILL] {
            for attempt in 0..200 {
                if !matches!(self.process.try_wait(), Ok(None)) {
                    return;
                }
                if attempt == 0 {
                    let _ = kill_process_group(Pid::from_child(&self.process), signal);
                }
                thread::sleep(Duration::from_millis(10));
            }
        }
    }
}

/// Reads without moving the offset, which the child shares.
fn contents(file: &File) -> String {
    let mut bytes = vec![0; file.metadata().map_or(0, |metadata| metadata.len() as usize)];
    let length = file.read_at(&mut bytes, 0).unwrap_or(0);
    String::from_utf8_lossy(&bytes[..length]).into_owned()
}

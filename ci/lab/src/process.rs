//! Child processes that cannot hang a test or outlive it.
//!
//! Output goes to files, so a child never blocks on a full pipe and every failure can quote it.

use std::fmt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use procfs::ProcResult;
use procfs::net::TcpState;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use crate::poll;

/// A running child, killed on drop.
#[derive(Debug)]
pub struct Process {
    command: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

/// What a finished command left behind. `Display` shows all of it, for failure messages.
#[derive(Clone, Debug)]
pub struct Output {
    /// The command line, quoted for reading.
    pub command: String,
    /// How it ended.
    pub status: ExitStatus,
    /// All of its standard output, with invalid UTF-8 replaced.
    pub stdout: String,
    /// The same of its standard error.
    pub stderr: String,
}

impl Output {
    /// Panics unless the command succeeded.
    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert!(self.status.success(), "{self}");
        self
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { command, status, stdout, stderr } = self;
        write!(f, "{command} ended with {status}\n--- stdout\n{stdout}--- stderr\n{stderr}")
    }
}

impl Process {
    /// Starts `command` with no input and with its output captured.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().expect("make an output file"));
        let writer = |file: &NamedTempFile| file.as_file().try_clone().expect("duplicate a descriptor");
        match command.stdin(Stdio::null()).stdout(writer(&stdout)).stderr(writer(&stderr)).spawn() {
            Ok(child) => Self { command: format!("{command:?}"), child, stdout, stderr },
            Err(error) => panic!("cannot start {command:?}: {error}"),
        }
    }

    /// The process ID, which may be another's once this has ended.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Standard output so far.
    pub fn stdout(&self) -> String {
        read_text(self.stdout.path())
    }

    /// Standard error so far.
    pub fn stderr(&self) -> String {
        read_text(self.stderr.path())
    }

    /// Whether the process has yet to end.
    pub fn is_running(&mut self) -> bool {
        self.status().is_none()
    }

    /// Sends `signal`, unless the process has ended and its id may be another's.
    pub fn signal(&mut self, signal: Signal) {
        if self.is_running() {
            kill_process(Pid::from_child(&self.child), signal).expect("signal a child");
        }
    }

    /// Ends the process as `kill -9` does, and waits until it is gone.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// Waits for the process to end, however it does. Panics after `limit`.
    #[track_caller]
    pub fn wait(mut self, limit: Duration) -> Output {
        let Some(status) = poll(limit, || self.status()) else { panic!("no exit within {limit:?}: {self}") };
        Output { command: self.command.clone(), status, stdout: self.stdout(), stderr: self.stderr() }
    }

    /// Waits for the process to end, and panics unless it succeeds within `limit`.
    #[track_caller]
    pub fn succeed(self, limit: Duration) -> Output {
        self.wait(limit).succeeded()
    }

    /// Waits for a line of either stream that contains `text`, and returns it. C programs buffer
    /// standard output in a file; start them under `stdbuf -oL`.
    #[track_caller]
    pub fn wait_for_line(&mut self, text: &str, limit: Duration) -> String {
        self.wait_until(&format!("line with {text:?}"), limit, |process| {
            find_line(&process.stdout(), text).or_else(|| find_line(&process.stderr(), text))
        })
    }

    /// Waits until something in the process's network namespace listens on TCP `port`. It does not
    /// connect, since the servers under test accept only once.
    #[track_caller]
    pub fn wait_for_listener(&mut self, port: u16, limit: Duration) {
        self.wait_until(&format!("listener on port {port}"), limit, |process| {
            sees_listener(process.id(), port).ok()?.then_some(())
        });
    }

    #[track_caller]
    fn wait_until<T>(&mut self, what: &str, limit: Duration, check: impl Fn(&Self) -> Option<T>) -> T {
        let outcome = poll(limit, || {
            let ended = self.status();
            check(self).map(Ok).or(ended.map(Err))
        });
        match outcome {
            Some(Ok(value)) => value,
            Some(Err(status)) => panic!("ended with {status} and no {what}: {self}"),
            None => panic!("no {what} within {limit:?}: {self}"),
        }
    }

    fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("ask after a child")
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n--- stdout\n{}--- stderr\n{}", self.command, self.stdout(), self.stderr())
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // When a client fails, the reason is often in what its server said.
        if std::thread::panicking() {
            eprintln!("at the time of the failure: {self}");
        }
        self.kill();
    }
}

/// A file's text, which is empty while the file does not exist.
pub(crate) fn read_text(path: impl AsRef<std::path::Path>) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned()
}

/// The first finished line that contains `text`.
pub(crate) fn find_line(output: &str, text: &str) -> Option<String> {
    let mut lines = output.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
    lines.find(|line| line.contains(text)).map(str::to_owned)
}

/// Whether something in the network namespace of `process` listens on TCP `port`.
fn sees_listener(process: u32, port: u16) -> ProcResult<bool> {
    let process = procfs::process::Process::new(process as i32)?;
    // Until `ip netns exec` has started the program, the tables are another namespace's.
    if process.stat()?.comm == "ip" {
        return Ok(false);
    }
    let mut sockets = [process.tcp(), process.tcp6()].into_iter().flatten().flatten();
    Ok(sockets.any(|socket| socket.state == TcpState::Listen && socket.local_address.port() == port))
}

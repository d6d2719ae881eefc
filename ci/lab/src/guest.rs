//! A QEMU guest with the kernel's Soft-RoCE, which boots once and then runs many commands.
//!
//! Commands travel as files in a shared directory, where `ci/tools/guest-agent` finds them. A script
//! appears by rename and a status ends in a newline, so neither is taken half written.

use std::fs;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tempfile::TempDir;

use crate::process::{find_line, read_text};
use crate::topology::addresses;
use crate::{Bridge, Output, Process, Signal, available, poll, skip, target_dir, tool, workspace};

/// A time limit that only a hang reaches, even under emulation on a loaded machine.
pub const GUEST_LIMIT: Duration = Duration::from_secs(180);

/// The guest powers off after this long, even if its test was killed.
const LIFETIME_SECONDS: u32 = 900;

/// Like [`require!`](crate::require), for a test that boots a [`Guest`].
#[macro_export]
macro_rules! require_guest {
    ($($program:expr),* $(,)?) => {
        if !($crate::available(&[$($program),*]) && $crate::Guest::available()) {
            return;
        }
    };
}

/// Which of Debian's kernels a guest boots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// Linux 6.12, or whatever `RXE_VM_KERNEL` names.
    Recent,
    /// The release's own. On Debian 12 that is 6.1, which has no multi-buffer AF_XDP.
    Stock,
    /// The newest, with no rxe, and with a driver that has zero-copy: `igb` or `virtio`.
    ZeroCopy(&'static str),
}

impl Kernel {
    fn choose(self, command: &mut Command) -> &mut Command {
        match self {
            Self::Recent => command,
            Self::Stock => command.env("RXE_VM_KERNEL", "linux-image-amd64"),
            Self::ZeroCopy(nic) => command.args(["-z", nic]),
        }
    }
}

/// A running guest with `eth0` on a bridge and `rxe0` above it. GID 0 is link-local, GID 1 is
/// [`ipv4`](Self::ipv4) and GID 2 is [`ipv6`](Self::ipv6).
///
/// It sees `/usr`, `/etc`, the workspace and the built binaries read-only, at the host's paths.
#[derive(Debug)]
pub struct Guest {
    /// In the bridge's subnet, as the next host's would be.
    pub ipv4: Ipv4Addr,
    /// A global address, likewise.
    pub ipv6: Ipv6Addr,
    machine: Mutex<Process>,
    dir: TempDir,
    jobs: AtomicU32,
}

impl Guest {
    /// Whether a guest can boot here, fetching its kernel if need be. If not, it calls [`skip`].
    #[track_caller]
    pub fn available() -> bool {
        Self::available_with(Kernel::Recent)
    }

    /// Like [`available`](Self::available), for a chosen kernel.
    #[track_caller]
    pub fn available_with(kernel: Kernel) -> bool {
        if !available(&["qemu-system-x86_64", "busybox", "cpio", "rdma"]) {
            return false;
        }
        let mut command = Command::new(tool("rxe-vm"));
        let fetch = Process::spawn(kernel.choose(&mut command).arg("-f")).wait(GUEST_LIMIT);
        if !fetch.status.success() {
            skip(&format!("there is no guest kernel: {}", fetch.stderr.trim()));
        }
        fetch.status.success()
    }

    /// Boots as the bridge's next host, and returns when it takes commands.
    #[track_caller]
    pub fn boot(bridge: &Bridge) -> Self {
        Self::boot_with(bridge, Kernel::Recent)
    }

    /// Like [`boot`](Self::boot), with a chosen kernel.
    #[track_caller]
    pub fn boot_with(bridge: &Bridge, kernel: Kernel) -> Self {
        let (number, port) = bridge.next_port();
        let (ipv4, ipv6) = addresses(0, number);
        let mtu = bridge.wire.mtu.to_string();
        bridge.ip(&format!("tuntap add {port} mode tap"));
        bridge.ip(&format!("link set {port} mtu {mtu} master br0 up"));

        let dir = TempDir::new().expect("make a directory");
        let mut command = bridge.command(tool("rxe-vm"));
        kernel.choose(&mut command).current_dir(workspace());
        command.args(["-m", &mtu, "-t", &LIFETIME_SECONDS.to_string()]);
        command
            .arg("-r")
            .arg(target_dir())
            .arg("-w")
            .arg(dir.path())
            .args([port.clone(), format!("{ipv4}/24")]);
        let agent = format!("{} {}", quoted(&tool("guest-agent")), quoted(dir.path()));
        command.arg(format!("ip address add {ipv6}/64 dev eth0 nodad && exec {agent}"));

        let guest =
            Self { ipv4, ipv6, machine: Mutex::new(Process::spawn(&mut command)), dir, jobs: 0.into() };
        guest.machine().wait_for_line("guest-agent: ready", GUEST_LIMIT);
        bridge.wait_for_forwarding(&port);
        guest
    }

    /// A directory that host and guest can both write, at the same path.
    pub fn shared_dir(&self) -> &Path {
        self.dir.path()
    }

    /// Starts a bash script as root in the workspace, with no input and with its output captured.
    pub fn spawn(&self, script: &str) -> Job<'_> {
        let stem = self.dir.path().join(self.jobs.fetch_add(1, Ordering::Relaxed).to_string());
        let job = Job { guest: self, script: script.to_owned(), stem };
        fs::write(job.file("new"), script).expect("write a guest's script");
        fs::rename(job.file("new"), job.file("script")).expect("publish a guest's script");
        job
    }

    /// Runs a script that must succeed, and returns what it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.spawn(&format!("set -e\n{script}")).succeed(GUEST_LIMIT).stdout
    }

    fn machine(&self) -> std::sync::MutexGuard<'_, Process> {
        self.machine.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // Killed outright, the script could not stop its QEMU.
        let mut machine = self.machine();
        machine.signal(Signal::TERM);
        poll(Duration::from_secs(10), || (!machine.is_running()).then_some(()));
    }
}

fn quoted(path: &Path) -> String {
    format!("'{}'", path.display().to_string().replace('\'', r"'\''"))
}

/// A script running in a guest, killed with its children on drop.
#[derive(Debug)]
pub struct Job<'guest> {
    guest: &'guest Guest,
    script: String,
    stem: PathBuf,
}

impl Job<'_> {
    /// Standard output so far.
    pub fn stdout(&self) -> String {
        read_text(self.file("out"))
    }

    /// Standard error so far.
    pub fn stderr(&self) -> String {
        read_text(self.file("err"))
    }

    /// Whether the script has yet to end.
    pub fn is_running(&self) -> bool {
        self.status().is_none()
    }

    /// Waits for the script to end, however it does. Panics after `limit`.
    #[track_caller]
    pub fn wait(self, limit: Duration) -> Output {
        let status = self.wait_until("exit", limit, || self.status());
        Output {
            command: format!("guest: {}", self.script),
            status,
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }

    /// Waits for the script to end, and panics unless it succeeds within `limit`.
    #[track_caller]
    pub fn succeed(self, limit: Duration) -> Output {
        self.wait(limit).succeeded()
    }

    /// Waits for a line of either stream that contains `text`, and returns it. C programs buffer
    /// standard output in a file; start them under `stdbuf -oL`.
    #[track_caller]
    pub fn wait_for_line(&self, text: &str, limit: Duration) -> String {
        let check = || find_line(&self.stdout(), text).or_else(|| find_line(&self.stderr(), text));
        self.wait_until(&format!("line with {text:?}"), limit, check)
    }

    /// Waits until something in the guest listens on TCP `port`, without connecting.
    #[track_caller]
    pub fn wait_for_listener(&self, port: u16, limit: Duration) {
        let test =
            format!("grep -qE '^ *[0-9]+: [0-9A-F]+:{port:04X} [0-9A-F:]+ 0A' /proc/net/tcp /proc/net/tcp6");
        self.wait_for_success(&format!("listener on port {port}"), &test, limit);
    }

    /// Waits until something in the guest listens on the RDMA connection manager's `port`.
    #[track_caller]
    pub fn wait_for_cm_listener(&self, port: u16, limit: Duration) {
        let test = format!(r"rdma resource show cm_id | grep -qE 'state LISTEN .*src-addr \S*:{port}\b'");
        self.wait_for_success(&format!("RDMA listener on port {port}"), &test, limit);
    }

    #[track_caller]
    fn wait_for_success(&self, what: &str, test: &str, limit: Duration) {
        let watcher = self.guest.spawn(&format!("until {test}; do sleep 0.05; done"));
        self.wait_until(what, limit, || watcher.status());
    }

    #[track_caller]
    fn wait_until<T>(&self, what: &str, limit: Duration, check: impl Fn() -> Option<T>) -> T {
        struct Ended;
        let outcome = poll(limit, || {
            let ended = self.has_ended().then_some(Ended);
            check().map(Ok).or(ended.map(Err))
        });
        match outcome {
            Some(Ok(value)) => value,
            Some(Err(Ended)) => panic!("the script or its guest ended with no {what}: {self}"),
            None => panic!("no {what} within {limit:?}: {self}"),
        }
    }

    /// Whether the script or its guest has.
    fn has_ended(&self) -> bool {
        !self.is_running() || !self.guest.machine().is_running()
    }

    fn status(&self) -> Option<ExitStatus> {
        let code: i32 = read_text(self.file("status")).strip_suffix('\n')?.parse().ok()?;
        Some(ExitStatus::from_raw(code << 8))
    }

    fn file(&self, extension: &str) -> PathBuf {
        self.stem.with_extension(extension)
    }
}

impl std::fmt::Display for Job<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "guest: {}\n--- stdout\n{}--- stderr\n{}", self.script, self.stdout(), self.stderr())
    }
}

impl Drop for Job<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("at the time of the failure: {self}");
        }
        if self.is_running() && fs::write(self.file("kill"), "").is_ok() {
            // The next script may want the same port.
            poll(Duration::from_secs(10), || self.has_ended().then_some(()));
        }
    }
}

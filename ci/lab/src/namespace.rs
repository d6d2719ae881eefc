//! A network namespace that is deleted on drop, and the ways into it.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::AsFd;
use std::process::Command;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::{LIMIT, Process, eventually};

/// A named network namespace with its loopback up and duplicate address detection off.
#[derive(Debug)]
pub struct Namespace {
    name: String,
}

impl Namespace {
    /// Makes a namespace whose unique name ends in `role`.
    pub fn new(role: &str) -> Self {
        let name = format!("xroce-{}-{:08x}-{role}", std::process::id(), fastrand::u32(..));
        Process::spawn(Command::new("ip").args(["netns", "add", &name])).succeed(LIMIT);
        let namespace = Self { name };
        namespace.sysctl("net/ipv6/conf/all/accept_dad", "0");
        namespace.sysctl("net/ipv6/conf/default/accept_dad", "0");
        namespace.ip("link set lo up");
        namespace
    }

    /// The name that `ip netns` knows.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Moves the calling thread in for good. Threads and processes that it starts are inside too.
    /// Only the network namespace changes, so `/sys/class/net` still shows the machine's interfaces.
    pub fn enter(&self) {
        let file = File::open(format!("/run/netns/{}", self.name)).expect("open the namespace");
        move_into_link_name_space(file.as_fd(), Some(LinkNameSpaceType::Network))
            .expect("enter the namespace");
    }

    /// Runs `body` on a thread inside. Sockets that it returns stay in the namespace.
    pub fn run<T: Send>(&self, body: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            self.enter();
            body()
        };
        std::thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    /// A command that runs inside, with a `/sys` to match. The child's id is the program's own.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &self.name]).arg(program);
        command
    }

    /// Runs `ip` with `arguments`, split at white space, and returns what it printed.
    #[track_caller]
    pub fn ip(&self, arguments: &str) -> String {
        let mut command = Command::new("ip");
        Process::spawn(command.args(["-n", &self.name]).args(arguments.split_whitespace()))
            .succeed(LIMIT)
            .stdout
    }

    /// Runs a shell script that must succeed, and returns what it printed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        Process::spawn(self.command("sh").args(["-ec", script])).succeed(LIMIT).stdout
    }

    /// Sets one of this namespace's own sysctls, such as `net/ipv4/ip_forward`.
    #[track_caller]
    pub fn sysctl(&self, key: &str, value: &str) {
        assert!(key.starts_with("net/"), "{key} would change the whole machine");
        self.run(|| std::fs::write(format!("/proc/sys/{key}"), value))
            .unwrap_or_else(|error| panic!("set {key}: {error}"));
    }

    /// Waits until `interface` can carry frames, which the kernel allows some time after `up`.
    #[track_caller]
    pub fn wait_for_carrier(&self, interface: &str) {
        let show = format!("-oneline link show dev {interface}");
        eventually(&format!("carrier on {interface}"), || self.ip(&show).contains("state UP"));
    }
}

impl Drop for Namespace {
    fn drop(&mut self) {
        let _ = Command::new("ip").args(["netns", "delete", &self.name]).status();
    }
}

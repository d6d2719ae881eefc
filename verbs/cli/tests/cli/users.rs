//! Running xroce as other users.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;
use xroce_lab::{Host, INTERFACE, LIMIT, Namespace, Process};

use crate::support::{XROCE, finish, library};

/// The group that [`serve`] admits.
pub const GROUP: &str = "61000";

// Each user is given as arguments of `setpriv`.
pub const ROOT: &str = "--reuid 0";
pub const NOBODY: &str = "--reuid 65534 --regid 65534 --clear-groups";
pub const IN_GROUP: &str = "--reuid 61001 --regid 61001 --groups 61000";
pub const ALSO_IN_GROUP: &str = "--reuid 61003 --regid 61003 --groups 61000";
pub const OUTSIDER: &str = "--reuid 61002 --regid 61002 --clear-groups";

/// A command that lacks only its program.
pub fn as_user(namespace: &Namespace, user: &str) -> Command {
    let mut command = namespace.command("setpriv");
    command.args(user.split(' '));
    command
}

/// A directory like `/tmp` with a copy of xroce in it, since the build directory may be closed to other users.
pub struct Installation(TempDir);

impl Installation {
    pub fn new() -> Self {
        let installation = Self(TempDir::new().unwrap());
        fs::set_permissions(installation.path(), Permissions::from_mode(0o1777)).unwrap();
        installation.add(XROCE);
        installation.add(library());
        installation
    }

    /// Returns the copy. Another process makes it, since a file that this one had open for writing could be inherited
    /// by another thread's child, and then not be run.
    pub fn add(&self, file: impl AsRef<Path>) -> PathBuf {
        finish(Command::new("install").arg(file.as_ref()).arg(self.path())).succeeded();
        self.path().join(file.as_ref().file_name().unwrap())
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// `xroce`, with this as its working directory and its `TMPDIR`.
    pub fn command(&self, namespace: &Namespace, user: &str) -> Command {
        let mut command = as_user(namespace, user);
        command.arg(self.path().join("xroce")).env("TMPDIR", self.path()).current_dir(self.path());
        command
    }

    /// The same with the words of `line` as its arguments.
    pub fn line(&self, namespace: &Namespace, user: &str, line: &str) -> Command {
        let mut command = self.command(namespace, user);
        command.args(line.split_whitespace());
        command
    }

    /// `xroce run` with the words of `program`.
    pub fn run(&self, namespace: &Namespace, user: &str, interface: &str, program: &str) -> Command {
        self.line(namespace, user, &format!("run -d {interface} -- {program}"))
    }
}

pub fn serve(host: &Host) -> Process {
    let mut server = Process::spawn(host.command(XROCE).args(["serve", INTERFACE, "--group", GROUP]));
    server.wait_for_line("serving group", LIMIT);
    server
}

/// What the one device in `namespace` answers a user who calls its inspection socket without the tools.
pub fn ask_device(namespace: &Namespace, user: &str) -> String {
    let ask = r#"import socket; s = socket.socket(socket.AF_UNIX)
s.connect("\0xroce/inspect" + open("/proc/net/unix").read().split("@xroce/inspect")[1].split()[0])
print(s.recv(99).decode())"#;
    finish(as_user(namespace, user).args(["/usr/bin/python3", "-c", ask])).succeeded().stdout
}

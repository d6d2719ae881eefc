//! Where a server and its members meet: a directory under `/run/xroce` that only root can write or list.
//!
//! | Name | Mode | Is |
//! |---|---|---|
//! | `server` | 0660, of the group | The server's socket, so the kernel keeps everyone else out |
//! | `group` | 0644 | The group's name, for telling them why |
//! | `process` | 0644 | The server's process ID, for telling them who |
//! | `knock` | 0666 | The socket where they call, only so that the server can log it |
//! | `BLOCK.claims` | 0600 | A member's claims |
//! | `BLOCK.KEY` | 0666 | The socket where its peers call. Only its user's processes are told the key |
//!
//! The server binds a member's socket and gives it away. The block is the member's for as long as that
//! socket is open, whether or not a server runs.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::blocks::Blocks;
use crate::credentials::{Group, ROOT};
use crate::error::{Error, Result};
use crate::own_directory::is_open_to_others;
use crate::socket::{self, Connection, Descriptor, Listener};

const RUN: &str = "/run";
const TOP: &str = "/run/xroce";
const SERVER: &str = "server";
const GROUP: &str = "group";
const PROCESS: &str = "process";
const KNOCK: &str = "knock";
const CLAIMS: &str = "claims";
/// How long a process that knocks stays for the server to read its name.
const KNOCK_TIME: Timespec = Timespec { tv_sec: 0, tv_nsec: 200_000_000 };

/// An interface's directory, which need not exist.
#[derive(Clone)]
pub(crate) struct RunDirectory(PathBuf);

impl RunDirectory {
    /// For an interface of the calling thread's network namespace, which shares `/run` with the others.
    pub fn of(ifindex: u32) -> io::Result<Self> {
        Ok(Self(Path::new(TOP).join(format!("{}-{ifindex}", socket::namespace_cookie()?))))
    }

    /// `None` if no server accepts. Fails with `PermissionDenied` for a user outside its group.
    pub fn dial_server(&self) -> io::Result<Option<Connection>> {
        let Some(mut server) = Connection::dial(self.0.join(SERVER).as_path())? else { return Ok(None) };
        // From a user namespace root may have no uid, and is known by where it can write.
        server.trusted = match server.peer.user {
            Some(user) => user == ROOT,
            None => !is_open_to_others(&fs::metadata(RUN)?),
        };
        Ok(Some(server))
    }

    /// Whether a server runs, or once did.
    pub fn was_served(&self) -> bool {
        self.0.join(SERVER).exists()
    }

    pub fn is_served(&self) -> bool {
        socket::is_bound(&self.0.join(SERVER))
    }

    /// The same for a user outside the group, who cannot tell a live server's socket from a dead one's.
    pub fn takes_knocks(&self) -> bool {
        socket::is_bound(&self.0.join(KNOCK))
    }

    /// Lets the server know that its socket has kept this process out.
    pub fn knock(&self) {
        if let Ok(Some(server)) = Connection::dial(self.0.join(KNOCK).as_path()) {
            let _ = poll(&mut [PollFd::new(&server, PollFlags::IN)], Some(&KNOCK_TIME));
        }
    }

    pub fn group(&self) -> String {
        fs::read_to_string(self.0.join(GROUP)).unwrap_or_default()
    }

    pub fn process(&self) -> Option<u32> {
        fs::read_to_string(self.0.join(PROCESS)).ok()?.parse().ok()
    }

    /// What to tell a user whom the server's socket keeps out.
    pub fn exclusion(&self, interface: impl std::fmt::Display, user: u32) -> Error {
        let group = self.group();
        Error::Denied(format!(
            "`xroce serve` admits only group {group} to {interface}, and user {user} is not in it; \
             add the user with `sudo usermod -aG {group} USER`, and log in again"
        ))
    }

    pub fn block_socket(&self, block: u8, key: u64) -> PathBuf {
        self.0.join(format!("{block}.{key:016x}"))
    }

    pub fn claim_file(&self, block: u8) -> PathBuf {
        self.0.join(format!("{block}.{CLAIMS}"))
    }

    /// The blocks whose processes live. Only root finds any.
    pub fn live_blocks(&self) -> Blocks {
        live_sockets(&self.0).filter_map(|socket| socket.file_stem()?.to_str()?.parse().ok()).collect()
    }

    /// Makes the directory if need be, and listens in it. The caller must own the interface.
    pub fn listen(&self, group: &Group) -> Result<Listener> {
        self.try_listen(group).map_err(|error| match error.raw_os_error() {
            Some(libc::EMFILE) => Error::from(error),
            _ => Error::Denied(format!(
                "cannot set up {}: {error}; `xroce serve` needs CAP_CHOWN, and {TOP} must be a directory \
                 that root alone can write",
                self.0.display()
            )),
        })
    }

    fn try_listen(&self, group: &Group) -> io::Result<Listener> {
        make_directory(Path::new(TOP), 0o755)?;
        // Other servers must not take the directory for abandoned while it is being filled.
        let lock = File::options().create(true).append(true).mode(0o600).open(Path::new(TOP).join("lock"))?;
        lock.lock()?;
        remove_abandoned();
        make_directory(&self.0, 0o711)?;
        self.publish(GROUP, &group.to_string())?;
        self.publish(PROCESS, &std::process::id().to_string())?;
        let socket = self.bind(&self.0.join(SERVER), |path| {
            fs::set_permissions(path, Permissions::from_mode(0o660))?;
            std::os::unix::fs::chown(path, None, Some(group.id))
        })?;
        socket::refuse_descriptors(&socket);
        Listener::on(socket)
    }

    fn publish(&self, name: &str, text: &str) -> io::Result<()> {
        let mut options = File::options();
        let mut file = options.create(true).write(true).truncate(true).mode(0o600).open(self.0.join(name))?;
        io::Write::write_all(&mut file, text.as_bytes())?;
        file.set_permissions(Permissions::from_mode(0o644))
    }

    /// Where those who are kept out [knock](Self::knock).
    pub fn listen_for_knocks(&self) -> io::Result<Listener> {
        let socket = self.bind_for_all(&self.0.join(KNOCK))?;
        socket::refuse_descriptors(&socket);
        Listener::on(socket)
    }

    /// The socket for a new member, which does the listening.
    pub fn bind_block(&self, block: u8, key: u64) -> io::Result<Descriptor> {
        self.bind_for_all(&self.block_socket(block, key))
    }

    fn bind_for_all(&self, path: &Path) -> io::Result<Descriptor> {
        self.bind(path, |path| fs::set_permissions(path, Permissions::from_mode(0o666)))
    }

    /// Anyone can see the name that a socket was bound to, so that is never the one that it ends up with.
    fn bind(&self, path: &Path, prepare: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<Descriptor> {
        let draft = self.0.join("new");
        let _ = fs::remove_file(&draft);
        let socket = socket::bind(draft.as_path())?;
        prepare(&draft)?;
        fs::rename(&draft, path)?;
        Ok(socket)
    }
}

fn live_sockets(directory: &Path) -> impl Iterator<Item = PathBuf> {
    entries(directory).filter(|path| socket::is_bound(path))
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Clears away the directories of interfaces that have neither a server nor a member left.
fn remove_abandoned() {
    for directory in entries(Path::new(TOP)).filter(|it| live_sockets(it).next().is_none()) {
        // The lock is no directory, and stays.
        let _ = fs::remove_dir_all(directory);
    }
}

fn make_directory(path: &Path, mode: u32) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(mode).create(path)?;
    let found = fs::symlink_metadata(path)?;
    if !found.is_dir() || found.uid() != ROOT || is_open_to_others(&found) {
        return Err(io::Error::other(format!("others can write to {}", path.display())));
    }
    // The umask may have taken from it.
    fs::set_permissions(path, Permissions::from_mode(mode))
}

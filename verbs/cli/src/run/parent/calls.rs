//! The socket that the run's processes call, and what they have said.
//!
//! It is a file, so that they reach it from any network namespace. They may have become another user, so anyone may
//! call who knows its name, and only their environment tells that.

use std::fs::{self, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use serde::Serialize;
use tempfile::TempDir;
use xroce::inspect::WorkerSnapshot;
use xroce::inspect::parent::{Caller, Identity, News, Reading};
use xroce_datapath::sync::Mutex;
use xroce_share::{Credentials, overflow_uid, refuse_descriptors};

use crate::capture::Rings;
use crate::run::error::Error;
use crate::run::library;
use crate::tool::process_name;

/// What `sockaddr_un` has room for, less the two names that go below.
const MAX_SCRATCH_BYTES: usize = 107 - "/xroce-run-123456/0123456789abcdef".len();
/// Out of descriptors, a caller stays in the queue, and accepting must not spin on it.
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// As JSON, the document of `--stats`.
#[derive(Default, Serialize)]
pub struct Run {
    /// In the order in which they opened.
    pub devices: Vec<Device>,
    /// Who first said that the run has failed, and why.
    #[serde(skip)]
    pub first_failure: Option<(Process, String)>,
    #[serde(skip)]
    pub failures: u64,
}

#[derive(Serialize)]
pub struct Device {
    #[serde(flatten)]
    pub identity: Identity,
    #[serde(flatten)]
    pub process: Process,
    /// Whether it is still open.
    pub running: bool,
    #[serde(flatten)]
    pub total: WorkerSnapshot,
    #[serde(flatten)]
    pub reading: Reading,
}

#[derive(Clone, Serialize)]
pub struct Process {
    pid: u32,
    uid: u32,
    command: Option<String>,
}

pub struct Calls {
    socket: PathBuf,
    shared: Arc<Shared>,
    _directory: TempDir,
}

struct Shared {
    /// `None` once it is over.
    run: Mutex<Option<Run>>,
    wants_readings: bool,
    rings: Option<Rings>,
}

impl Calls {
    pub fn listen(wants_readings: bool, rings: Option<Rings>) -> Result<Self, Error> {
        let is_fit =
            |path: &PathBuf| library::is_spellable(path) && path.as_os_str().len() <= MAX_SCRATCH_BYTES;
        // Absolute, since the program may change its directory before it starts another.
        let scratch =
            std::env::temp_dir().canonicalize().ok().filter(is_fit).unwrap_or_else(|| "/tmp".into());
        let (listener, directory, socket) = bind(&scratch).map_err(|error| Error::Socket(scratch, error))?;
        let shared = Arc::new(Shared { run: Mutex::new(Some(Run::default())), wants_readings, rings });
        let theirs = Arc::clone(&shared);
        thread::Builder::new().spawn(move || theirs.accept(&listener)).map_err(Error::Parent)?;
        Ok(Self { socket, shared, _directory: directory })
    }

    pub fn socket(&self) -> &Path {
        &self.socket
    }

    /// Whether every device has closed.
    pub fn have_ended(&self) -> bool {
        self.shared.run.lock().iter().flat_map(|run| &run.devices).all(|device| !device.running)
    }

    pub fn finish(self) -> Run {
        self.shared.run.lock().take().unwrap_or_default()
    }
}

/// Anyone can see the name that a socket was bound to, so that is not the one that it ends up with.
fn bind(scratch: &Path) -> io::Result<(UnixListener, TempDir, PathBuf)> {
    let (closed, passable) = (Permissions::from_mode(0o700), Permissions::from_mode(0o711));
    let directory = tempfile::Builder::new().prefix("xroce-run-").permissions(closed).tempdir_in(scratch)?;
    let draft = directory.path().join("new");
    let socket = draft.with_file_name(format!("{:016x}", xroce_datapath::secret()));
    let listener = UnixListener::bind(&draft)?;
    refuse_descriptors(&listener);
    fs::set_permissions(&draft, Permissions::from_mode(0o666))?;
    fs::rename(&draft, &socket)?;
    fs::set_permissions(&directory, passable)?;
    Ok((listener, directory, socket))
}

impl Shared {
    fn accept(self: Arc<Self>, listener: &UnixListener) {
        for stream in listener.incoming() {
            let shared = Arc::clone(&self);
            if stream.and_then(|stream| thread::Builder::new().spawn(move || shared.answer(stream))).is_err()
            {
                thread::sleep(RETRY_INTERVAL);
            }
        }
    }

    fn answer(&self, stream: UnixStream) -> Option<()> {
        let process = Process::new(Credentials::of(stream.as_fd()).ok()?);
        let mut caller = Caller::new(stream);
        match caller.next()? {
            News::Failed(reason) => self.change(|run| {
                run.failures += 1;
                run.first_failure.get_or_insert((process, reason));
            }),
            News::Opened(identity) => self.follow(caller, identity, process),
            News::Reading(_) => None,
        }
    }

    /// Lasts as long as the device.
    fn follow(&self, mut caller: Caller, identity: Identity, process: Process) -> Option<()> {
        let ring = self.rings.as_ref().and_then(|rings| rings.add(&identity.interface, &process.name()));
        let (total, reading) = Default::default();
        let index = self.change(|run| {
            run.devices.push(Device { identity, process, running: true, total, reading });
            run.devices.len() - 1
        })?;
        // If this fails the call has ended, which is seen next.
        let _ = caller.brief(self.wants_readings, ring.as_ref().map(|ring| ring.as_fd()));
        while let Some(News::Reading(reading)) = caller.next() {
            self.change(|run| {
                let device = &mut run.devices[index];
                (device.total, device.reading) = (reading.snapshot.total(), *reading);
            })?;
        }
        self.change(|run| run.devices[index].running = false)
    }

    fn change<T>(&self, change: impl FnOnce(&mut Run) -> T) -> Option<T> {
        self.run.lock().as_mut().map(change)
    }
}

impl Process {
    fn new(peer: Credentials) -> Self {
        Self { pid: peer.process, uid: peer.user.unwrap_or_else(overflow_uid), command: peer.command() }
    }

    pub fn name(&self) -> String {
        process_name(self.command.as_deref(), self.pid)
    }
}

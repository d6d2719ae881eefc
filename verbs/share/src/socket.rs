//! Unix sockets, by path or in the abstract namespace, whose names belong to a network namespace and last
//! only as long as their process. Nothing here waits but [`Watched::sleep`].
#![allow(unsafe_code)]

use std::collections::{HashSet, VecDeque};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use xroce_datapath::descriptors::option;
use xroce_datapath::fork::{self, NotInherited};
use xroce_datapath::limits::MAX_WORKERS;
use xroce_datapath::thread::{Waker, nap_if_closed};

use crate::credentials::Credentials;
use crate::message::{End, IpcMessage};

const BACKLOG: i32 = 1024;
const MAX_MESSAGE_BYTES: usize = 8192;
/// A table of ACKs, and a lane for each worker.
const MAX_DESCRIPTORS: usize = 1 + 2 * MAX_WORKERS;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));
/// The most connections or messages that one turn takes from a socket, so that a flood starves no other.
const TURN: usize = 128;
/// How often a send is tried again while its user has too many descriptors in flight. No event tells of fewer.
const RESEND_INTERVAL: Duration = Duration::from_millis(5);
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(crate) type Descriptor = NotInherited<OwnedFd>;

/// Something on an interface that one process at a time can be.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Name {
    Owner,
    Block(u8),
    /// Not a claim: a caller says by it which block it has. The rest is random.
    Caller(u8, u64),
    /// A core that a worker spins on, whatever its interface.
    Core(usize),
}

/// Where a socket may be: at a path, or under a name on an interface.
pub(crate) trait Place {
    fn address(self) -> rustix::io::Result<SocketAddrUnix>;
}

impl Place for &Path {
    fn address(self) -> rustix::io::Result<SocketAddrUnix> {
        SocketAddrUnix::new(self)
    }
}

impl Place for (u32, Name) {
    fn address(self) -> rustix::io::Result<SocketAddrUnix> {
        let name = match self {
            (ifindex, Name::Owner) => format!("xroce-share/{ifindex}/owner"),
            (ifindex, Name::Block(block)) => format!("xroce-share/{ifindex}/block/{block}"),
            (ifindex, Name::Caller(block, salt)) => format!("xroce-share/{ifindex}/caller/{salt:x}/{block}"),
            (_, Name::Core(core)) => format!("xroce-share/core/{core}"),
        };
        SocketAddrUnix::new_abstract_name(name.as_bytes())
    }
}

fn open(kind: SocketType) -> rustix::io::Result<Descriptor> {
    let _forks = fork::postpone();
    net::socket_with(AddressFamily::UNIX, kind, FLAGS, None).map(NotInherited::new)
}

pub(crate) fn bind(place: impl Place) -> io::Result<Descriptor> {
    let socket = open(SocketType::SEQPACKET)?;
    net::bind(&socket, &place.address()?)?;
    Ok(socket)
}

/// Whether a socket that was bound to `path` is still open anywhere, or may be. The call is of the wrong type,
/// so the socket never hears of it.
pub(crate) fn is_bound(path: &Path) -> bool {
    let called = open(SocketType::DGRAM).and_then(|socket| net::connect(&socket, &path.address()?));
    !matches!(called, Err(Errno::CONNREFUSED | Errno::NOENT))
}

/// A number that no other network namespace has had since boot. gVisor has none, and no server either.
pub(crate) fn namespace_cookie() -> io::Result<u64> {
    Ok(option(open(SocketType::DGRAM)?, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE).unwrap_or(0))
}

/// Lets nobody send descriptors to a socket, or to those that it accepts, where the kernel can see to that.
/// Even discarding one can block, if it is the last of a socket that lingers.
pub fn refuse_descriptors(socket: impl AsFd) {
    xroce_datapath::descriptors::set_welcome(socket, false);
}

pub(crate) struct Listener(pub Descriptor);

impl Listener {
    /// `None` if another process has the name.
    pub fn claim(ifindex: u32, name: Name) -> io::Result<Option<Self>> {
        match bind((ifindex, name)) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
            bound => bound.and_then(Self::on).map(Some),
        }
    }

    /// Listens on a socket that has its name. Those who connect from now on see our credentials.
    pub fn on(socket: Descriptor) -> io::Result<Self> {
        net::listen(&socket, BACKLOG)?;
        Ok(Self(socket))
    }

    pub fn accept(&self, ready: &Ready) -> Vec<Connection> {
        let accept = || {
            let forks = fork::postpone();
            let socket = net::accept_with(&self.0, FLAGS).map(NotInherited::new);
            drop(forks);
            if matches!(socket, Err(Errno::MFILE | Errno::NFILE)) {
                crate::diagnostics::say(
                    "another process cannot reach this one, which is out of file descriptors; raise `ulimit -n`",
                );
                // The listener stays readable meanwhile.
                std::thread::sleep(Duration::from_millis(10));
            }
            Connection::new(socket.ok()?).ok()
        };
        std::iter::from_fn(accept).take(if ready.has(&self.0) { TURN } else { 0 }).collect()
    }
}

pub(crate) struct Connection {
    socket: Descriptor,
    pub peer: Credentials,
    /// Whether the peer's descriptors are taken. Using one of a stranger's could block.
    pub trusted: bool,
    /// Whether the peer has said goodbye.
    pub leaving: bool,
    /// What the socket had no room for.
    outbox: VecDeque<(Vec<u8>, Vec<Arc<Descriptor>>)>,
    /// Whether that waits for the user's other descriptors to be read, in any process, and not for room.
    is_held_back: bool,
}

impl Connection {
    /// `None` if nobody has the name, or nobody who accepts.
    pub fn dial(place: impl Place) -> io::Result<Option<Self>> {
        Self::dial_from(open(SocketType::SEQPACKET)?, place)
    }

    /// The same from a socket that has a name.
    pub fn dial_from(socket: Descriptor, place: impl Place) -> io::Result<Option<Self>> {
        match net::connect(&socket, &place.address()?) {
            Err(Errno::CONNREFUSED | Errno::NOENT | Errno::AGAIN) => Ok(None),
            connected => connected.map_err(Into::into).and_then(|()| Self::new(socket)).map(Some),
        }
    }

    fn new(socket: Descriptor) -> io::Result<Self> {
        let peer = Credentials::of(socket.as_fd())?;
        Ok(Self {
            socket,
            peer,
            trusted: false,
            leaving: false,
            outbox: VecDeque::new(),
            is_held_back: false,
        })
    }

    /// The block that a [`Name::Caller`] says that it has.
    pub fn claimed_block(&self) -> Option<u8> {
        let address = SocketAddrUnix::try_from(net::getpeername(&self.socket).ok()??).ok()?;
        str::from_utf8(address.abstract_name()?).ok()?.rsplit('/').next()?.parse().ok()
    }

    pub fn send(&mut self, message: &IpcMessage) {
        self.send_with(message, Vec::<Descriptor>::new());
    }

    pub fn send_with(
        &mut self,
        message: &IpcMessage,
        descriptors: impl IntoIterator<Item: Into<Arc<Descriptor>>>,
    ) {
        self.outbox.push_back((message.encode(), descriptors.into_iter().map(Into::into).collect()));
        self.flush();
    }

    /// How many messages wait for room.
    pub fn backlog(&self) -> usize {
        self.outbox.len()
    }

    fn flush(&mut self) {
        self.is_held_back = false;
        while let Some((bytes, descriptors)) = self.outbox.front() {
            let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
            let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
            let mut control = SendAncillaryBuffer::new(&mut space);
            if !descriptors.is_empty() {
                control.push(SendAncillaryMessage::ScmRights(&descriptors));
            }
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            match net::sendmsg(&self.socket, &[IoSlice::new(bytes)], &mut control, flags) {
                Ok(_) => drop(self.outbox.pop_front()),
                Err(Errno::AGAIN) => return,
                Err(Errno::TOOMANYREFS) => {
                    self.is_held_back = true;
                    return;
                }
                Err(_) => self.hang_up(),
            }
        }
    }

    /// Both ends learn of it by reading, once they have read what did arrive.
    pub fn hang_up(&mut self) {
        let _ = net::shutdown(&self.socket, net::Shutdown::Both);
        self.outbox.clear();
    }

    /// Whether the other end is still open, and has yet to read something.
    pub fn has_unread(&self) -> bool {
        let mut bytes = 0_i32;
        // SAFETY: the kernel writes one `int`.
        unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
        bytes != 0
    }

    /// Sends what waits, and shows `hear` what has arrived, until either fails.
    pub fn converse(
        &mut self,
        mut hear: impl FnMut(&mut Self, IpcMessage, Vec<Descriptor>) -> Result<(), End>,
    ) -> Result<(), End> {
        self.flush();
        for _ in 0..TURN {
            match self.receive()? {
                Some((IpcMessage::Goodbye, _)) => self.leaving = true,
                Some((message, descriptors)) => hear(self, message, descriptors)?,
                None => break,
            }
        }
        Ok(())
    }

    pub fn receive(&mut self) -> Result<Option<(IpcMessage, Vec<Descriptor>)>, End> {
        let (mut bytes, mut space) = ([0; MAX_MESSAGE_BYTES], [MaybeUninit::uninit(); CONTROL_BYTES]);
        let mut control = RecvAncillaryBuffer::new(if self.trusted { &mut space } else { &mut [] });
        let (_forks, flags) = (fork::postpone(), RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC);
        let mut receive =
            || net::recvmsg(&self.socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags);
        // A peer that closed with our words unread is reported once, ahead of its own last words.
        let received = match receive() {
            Err(Errno::CONNRESET) => receive(),
            received => received,
        };
        let length = match received {
            Ok(received) => received.bytes,
            Err(Errno::AGAIN) => return Ok(None),
            Err(_) => return Err(End::Closed),
        };
        let rights = control.drain().filter_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
            _ => None,
        });
        let descriptors = rights.flatten().map(NotInherited::new).collect();
        Ok(Some((IpcMessage::decode(&bytes[..length])?, descriptors)))
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Sockets to sleep on. Only the thread that sleeps closes any, so their numbers stay good.
#[derive(Default)]
pub(crate) struct Watched {
    sockets: Vec<libc::pollfd>,
    /// Those that count as ready after any sleep, which they keep short.
    held_back: Vec<RawFd>,
}

/// The sockets that ended a sleep.
pub(crate) struct Ready(Option<HashSet<RawFd>>);

impl Watched {
    pub fn listener(&mut self, listener: &Listener) {
        self.add(&listener.0, libc::POLLIN);
    }

    pub fn connection(&mut self, connection: &Connection) {
        let needs_room = connection.backlog() != 0 && !connection.is_held_back;
        self.add(connection, libc::POLLIN | if needs_room { libc::POLLOUT } else { 0 });
        self.held_back.extend(connection.is_held_back.then(|| connection.as_fd().as_raw_fd()));
    }

    fn add(&mut self, socket: impl AsFd, events: i16) {
        self.sockets.push(libc::pollfd { fd: socket.as_fd().as_raw_fd(), events, revents: 0 });
    }

    pub fn sleep(mut self, waker: &Waker, timeout: Option<Duration>) -> Ready {
        self.add(waker, libc::POLLIN);
        let timeout = timeout.into_iter().chain(self.held_back.first().map(|_| RESEND_INTERVAL)).min();
        let timeout_ms = timeout.map_or(-1, |timeout| timeout.as_micros().div_ceil(1000) as i32);
        // SAFETY: the pointer and the count are the vector's.
        unsafe { libc::poll(self.sockets.as_mut_ptr(), self.sockets.len() as _, timeout_ms) };
        nap_if_closed(self.sockets.last().map_or(0, |waker| waker.revents));
        let _ = rustix::io::read(waker, &mut [0; 8]);
        let ready = self.sockets.iter().filter(|socket| socket.revents != 0).map(|socket| socket.fd);
        Ready(Some(ready.chain(self.held_back).collect()))
    }
}

impl Ready {
    /// For looking at every socket without sleeping first.
    pub const ALL: Self = Self(None);

    pub fn has(&self, socket: impl AsFd) -> bool {
        self.0.as_ref().is_none_or(|ready| ready.contains(&socket.as_fd().as_raw_fd()))
    }
}

//! Unix sockets in the abstract namespace, whose names belong to a network namespace and last only as
//! long as their process. Nothing here waits but [`Watched::sleep`].
#![allow(unsafe_code)]

use std::collections::{HashSet, VecDeque};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use xroce_datapath::fork::{self, NotInherited};
use xroce_datapath::thread::Waker;

use super::credentials::Credentials;
use super::message::{End, Message};

const BACKLOG: i32 = 1024;
const MAX_MESSAGE_BYTES: usize = 8192;
const MAX_DESCRIPTORS: usize = 8;
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));
/// The most connections or messages that one turn takes from a socket, so that a flood starves no other.
const TURN: usize = 128;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

pub(super) type Descriptor = NotInherited<OwnedFd>;

/// Something on an interface that one process at a time can be.
#[derive(Clone, Copy, Debug)]
pub(super) enum Name {
    Owner,
    Block(u8),
}

impl Name {
    fn socket(self, ifindex: u32) -> io::Result<(Descriptor, SocketAddrUnix)> {
        let name = match self {
            Self::Owner => format!("xroce-share/{ifindex}/owner"),
            Self::Block(block) => format!("xroce-share/{ifindex}/block/{block}"),
        };
        let _forks = fork::postpone();
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
        Ok((NotInherited::new(socket), SocketAddrUnix::new_abstract_name(name.as_bytes())?))
    }
}

pub(super) struct Listener(pub Descriptor);

impl Listener {
    /// `None` if another process has the name.
    pub fn claim(ifindex: u32, name: Name) -> io::Result<Option<Self>> {
        let (socket, address) = name.socket(ifindex)?;
        match net::bind(&socket, &address) {
            Err(Errno::ADDRINUSE) => Ok(None),
            bound => bound.map_err(Into::into).and_then(|()| Self::on(socket)).map(Some),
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

pub(super) struct Connection {
    socket: Descriptor,
    pub peer: Credentials,
    /// Whether the peer's descriptors are taken. Using one of a stranger's could block.
    pub trusted: bool,
    /// Whether the peer has said goodbye.
    pub leaving: bool,
    /// What the socket had no room for.
    outbox: VecDeque<(Vec<u8>, Vec<Descriptor>)>,
}

impl Connection {
    /// `None` if nobody has the name, or nobody who accepts.
    pub fn dial(ifindex: u32, name: Name) -> io::Result<Option<Self>> {
        let (socket, address) = name.socket(ifindex)?;
        match net::connect(&socket, &address) {
            Err(Errno::CONNREFUSED | Errno::AGAIN) => Ok(None),
            connected => connected.map_err(Into::into).and_then(|()| Self::new(socket)).map(Some),
        }
    }

    fn new(socket: Descriptor) -> io::Result<Self> {
        let peer = Credentials::of(socket.as_fd())?;
        Ok(Self { socket, peer, trusted: false, leaving: false, outbox: VecDeque::new() })
    }

    pub fn send(&mut self, message: &Message) {
        self.send_with(message, Vec::new());
    }

    pub fn send_with(&mut self, message: &Message, descriptors: Vec<Descriptor>) {
        self.outbox.push_back((message.encode(), descriptors));
        self.flush();
    }

    /// How many messages wait for room.
    pub fn backlog(&self) -> usize {
        self.outbox.len()
    }

    pub fn flush(&mut self) {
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
                Err(_) => {
                    // Both ends learn of it by reading, once they have read what did arrive.
                    let _ = net::shutdown(&self.socket, net::Shutdown::Both);
                    self.outbox.clear();
                }
            }
        }
    }

    /// Sends what waits, and shows `hear` what has arrived, until either fails.
    pub fn converse(
        &mut self,
        mut hear: impl FnMut(&mut Self, Message, Vec<Descriptor>) -> Result<(), End>,
    ) -> Result<(), End> {
        self.flush();
        for _ in 0..TURN {
            match self.receive()? {
                Some((Message::Goodbye, _)) => self.leaving = true,
                Some((message, descriptors)) => hear(self, message, descriptors)?,
                None => break,
            }
        }
        Ok(())
    }

    pub fn receive(&mut self) -> Result<Option<(Message, Vec<Descriptor>)>, End> {
        let (mut bytes, mut space) = ([0; MAX_MESSAGE_BYTES], [MaybeUninit::uninit(); CONTROL_BYTES]);
        let mut control = RecvAncillaryBuffer::new(if self.trusted { &mut space } else { &mut [] });
        let (_forks, flags) = (fork::postpone(), RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC);
        let mut receive =
            || net::recvmsg(&self.socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags);
        // A peer that closed with our words unread is reported once, ahead of its own last words.
        let length =
            match receive().or_else(|error| if error == Errno::CONNRESET { receive() } else { Err(error) }) {
                Ok(received) => received.bytes,
                Err(Errno::AGAIN) => return Ok(None),
                Err(_) => return Err(End::Closed),
            };
        let rights = control.drain().filter_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
            _ => None,
        });
        let descriptors = rights.flatten().map(NotInherited::new).collect();
        Ok(Some((Message::decode(&bytes[..length])?, descriptors)))
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

/// Sockets to sleep on. Only the thread that sleeps closes any, so their numbers stay good.
#[derive(Default)]
pub(super) struct Watched(Vec<libc::pollfd>);

/// The sockets that ended a sleep.
pub(super) struct Ready(Option<HashSet<RawFd>>);

impl Watched {
    pub fn listener(&mut self, listener: &Listener) {
        self.add(&listener.0, libc::POLLIN);
    }

    pub fn connection(&mut self, connection: &Connection) {
        self.add(connection, libc::POLLIN | if connection.backlog() == 0 { 0 } else { libc::POLLOUT });
    }

    fn add(&mut self, socket: impl AsFd, events: i16) {
        self.0.push(libc::pollfd { fd: socket.as_fd().as_raw_fd(), events, revents: 0 });
    }

    pub fn sleep(mut self, waker: &Waker, timeout: Option<Duration>) -> Ready {
        self.add(waker, libc::POLLIN);
        let timeout_ms = timeout.map_or(-1, |timeout| timeout.as_micros().div_ceil(1000) as i32);
        // SAFETY: the pointer and the count are the vector's.
        unsafe { libc::poll(self.0.as_mut_ptr(), self.0.len() as _, timeout_ms) };
        let _ = rustix::io::read(waker, &mut [0; 8]);
        Ready(Some(self.0.iter().filter(|socket| socket.revents != 0).map(|socket| socket.fd).collect()))
    }
}

impl Ready {
    /// For looking at every socket without sleeping first.
    pub const ALL: Self = Self(None);

    pub fn has(&self, socket: impl AsFd) -> bool {
        self.0.as_ref().is_none_or(|ready| ready.contains(&socket.as_fd().as_raw_fd()))
    }
}

/// Connections that have been accepted, and have yet to say who they are.
#[derive(Default)]
pub(super) struct Lobby(VecDeque<Connection>);

impl Lobby {
    /// Beyond this many the one that has been silent longest is dropped.
    const ROOM: usize = 256;

    pub fn enter(&mut self, connection: Connection) {
        self.0.push_back(connection);
        if self.0.len() > Self::ROOM {
            self.0.pop_front();
        }
    }

    pub fn watch(&self, watched: &mut Watched) {
        self.0.iter().for_each(|connection| watched.connection(connection));
    }

    /// Takes out those that have spoken, with their first words. One of another version is told so.
    pub fn take_introduced(&mut self) -> Vec<(Connection, Message)> {
        let mut introduced = Vec::new();
        for mut connection in std::mem::take(&mut self.0) {
            match connection.receive() {
                Ok(Some((message, _))) => introduced.push((connection, message)),
                Ok(None) => self.0.push_back(connection),
                Err(end) => {
                    if let Some(mismatch) = end.mismatch(connection.peer) {
                        connection.send(&Message::refusal(&mismatch));
                        crate::diagnostics::say(mismatch);
                    }
                }
            }
        }
        introduced
    }
}

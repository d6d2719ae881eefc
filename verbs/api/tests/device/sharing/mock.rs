//! A member that speaks for itself: it writes its own frames, reads none, and comes back to a server only when told.

use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, SocketAddrUnix, SocketType,
};
use serde_json::{Value, json};
use xroce_datapath::fork::NotInherited;
use xroce_datapath::port::Port;
use xroce_datapath::port::shm::{Depth, ShmPort};

use super::*;

pub const PROTOCOL: u32 = 3;
pub const MOCK_USER: u32 = 61009;

pub fn socket() -> OwnedFd {
    let flags = net::SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None).unwrap();
    net::sockopt::set_socket_timeout(&socket, net::sockopt::Timeout::Recv, Some(LIMIT)).unwrap();
    socket
}

pub fn abstract_name(name: &str) -> SocketAddrUnix {
    let ifindex = net::netdevice::name_to_index(socket(), INTERFACE).unwrap();
    SocketAddrUnix::new_abstract_name(format!("xroce-share/{ifindex}/{name}").as_bytes()).unwrap()
}

/// Waits for the name, which a child of another test's may hold until its `exec`, although the device has closed.
pub fn listen(name: &str) -> OwnedFd {
    let socket = socket();
    xroce_lab::eventually("the name is free", || net::bind(&socket, &abstract_name(name)).is_ok());
    net::listen(&socket, 8).unwrap();
    socket
}

/// That of the calling thread's namespace, while a server or a member has a socket in it.
pub fn run_directory() -> PathBuf {
    let sockets = std::fs::read_to_string("/proc/thread-self/net/unix").unwrap();
    let bound = sockets.split_whitespace().find(|word| word.starts_with("/run/xroce/")).unwrap();
    PathBuf::from(bound).parent().unwrap().to_owned()
}

pub fn server_address() -> SocketAddrUnix {
    SocketAddrUnix::new(run_directory().join("server")).unwrap()
}

pub fn say(socket: &OwnedFd, protocol: u32, message: Value) {
    let letter = json!({"protocol": protocol, "version": "9.8.7", "message": message});
    rustix::io::write(socket, letter.to_string().as_bytes()).unwrap();
}

pub fn hear(socket: &OwnedFd) -> (Value, Vec<OwnedFd>) {
    let (mut bytes, mut space) = ([0; 8192], [MaybeUninit::uninit(); 256]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = net::RecvFlags::CMSG_CLOEXEC;
    let length = net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, flags).unwrap().bytes;
    let descriptors = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
        _ => Vec::new(),
    };
    (serde_json::from_slice::<Value>(&bytes[..length]).unwrap()["message"].take(), descriptors)
}

pub fn apply(owner: &SocketAddrUnix, protocol: u32, block: Option<u8>, workers: usize) -> OwnedFd {
    let socket = socket();
    net::connect(&socket, owner).unwrap();
    let application =
        json!({"block": block, "workers": workers, "udp_port": 4791, "privileged": true, "serving": false});
    say(&socket, protocol, json!({"Apply": application}));
    socket
}

/// A claim to a port on every address.
pub fn port(number: u16, mode: &str) -> Value {
    json!({"Port": {"port": {"datagram": false, "number": number, "cover": 0}, "mode": mode}})
}

pub struct Mock {
    pub block: u8,
    pub lane: ShmPort,
    pub memory: OwnedFd,
    pub acks: OwnedFd,
    pub server: OwnedFd,
    block_socket: Vec<OwnedFd>,
}

impl Mock {
    pub fn join(host: &Host) -> Self {
        Self::join_in(host, None)
    }

    /// With `block`, which must be free, or else any.
    pub fn join_in(host: &Host, block: Option<u8>) -> Self {
        let server = as_user(host, MOCK_USER, || apply(&server_address(), PROTOCOL, block, 1));
        let (grant, block_socket) = hear(&server);
        Self::admitted(server, grant["Block"]["block"].as_u64().unwrap() as u8, block_socket)
    }

    /// After the server has restarted.
    pub fn rejoin(self, host: &Host) -> Self {
        let server = as_user(host, MOCK_USER, || apply(&server_address(), PROTOCOL, Some(self.block), 1));
        Self::admitted(server, self.block, self.block_socket)
    }

    fn admitted(server: OwnedFd, block: u8, block_socket: Vec<OwnedFd>) -> Self {
        let [acks] = hear(&server).1.try_into().unwrap();
        let [memory, doorbell] = hear(&server).1.try_into().unwrap();
        let (welcome, program) = hear(&server);
        assert!(welcome.get("Welcome").is_some() && program.is_empty(), "{welcome}");
        let lane =
            ShmPort::adopt([memory.try_clone().unwrap(), doorbell].map(NotInherited::new), Depth::Deep)
                .unwrap();
        Self { block, lane, memory, acks, server, block_socket }
    }

    /// Returns the server's objection, as text.
    pub fn want(&self, interest: Value) -> Result<(), String> {
        say(&self.server, PROTOCOL, json!({"Want": interest}));
        self.next_answer()
    }

    pub fn next_answer(&self) -> Result<(), String> {
        let mut messages = std::iter::repeat_with(|| hear(&self.server).0);
        let answer = messages.find(|message| message.get("Gone").is_none()).unwrap();
        match &answer.get("Answer").unwrap()["objection"] {
            Value::Null => Ok(()),
            objection => Err(objection.to_string()),
        }
    }

    pub fn send(&mut self, frame: &[u8]) {
        self.lane.reserve(frame.len()).unwrap().write(0, frame);
        self.lane.commit();
        self.lane.flush();
    }
}

/// A packet with this opcode and a DETH, over IPv4. The owner does not check the ICRC.
pub fn frame(
    from: &Host,
    to: &Host,
    opcode: u8,
    (destination, source): (Qpn, u32),
    payload: &[u8],
) -> Vec<u8> {
    let [ip_bytes, udp_bytes] = [52, 32].map(|headers| (headers + payload.len() as u16).to_be_bytes());
    let ip =
        [&[0x45, 0][..], &ip_bytes, &[0, 0, 0x40, 0, 64, 17, 0, 0], &from.ipv4.octets(), &to.ipv4.octets()];
    let (udp, bth) = ([0xc0, 0, 0x12, 0xb7, udp_bytes[0], udp_bytes[1], 0, 0], [opcode, 0x40, 0xff, 0xff]);
    let words = [destination.get(), 0, QUEUE_KEY, source].map(u32::to_be_bytes);
    [&to.mac[..], &from.mac, &[8, 0], &ip.concat(), &udp, &bth, words.as_flattened(), payload, &[0; 4]]
        .concat()
}

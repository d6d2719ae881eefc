//! Opening a device's sockets, and keeping them in step with its addresses.
//!
//! Each interface that holds an address gets a socket for every worker, among which the kernel spreads flows as RSS
//! would.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::Arc;

use libc::{SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_UDP};

use super::UdpPort;
use super::error::UdpError;
use super::guard::Guard;
use super::receive::Receiver;
use super::send::{Outlets, SOURCE_PORTS, Sender};
use super::socket::{Socket, USUAL_HOPS};
use super::split::Splitter;
use super::table::{Holder, Published, Table, View};
use crate::descriptors::option;
use crate::fork::{self, NotInherited};
use crate::wire::FIRST_SOURCE_PORT;

/// From linux/udp.h. They let IPv6 do without a checksum, as RoCE has it.
const UDP_NO_CHECK6_TX: i32 = 101;
const UDP_NO_CHECK6_RX: i32 = 102;
/// The most that a socket asks to hold, of which the kernel counts about half as its own overhead.
const BUFFER_BYTES: usize = 8 << 20;
const PORT_TRIES: usize = 256;

/// How to open the sockets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UdpConfig {
    /// The UDP destination port of RoCEv2.
    pub udp_port: u16,
    /// The most that the workers' receive buffers take together.
    pub memory_budget_bytes: usize,
    /// Whether to send trains. Without them every packet has identification 0 and no UDP checksum.
    pub trains: bool,
}

/// What the kernel granted.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
pub struct UdpReport {
    /// What each worker's socket holds, by the kernel's count.
    pub receive_buffer_bytes: usize,
    /// Whether it sends trains, where the route allows.
    pub trains: bool,
    /// False where the kernel hides the IPv4 identification from the sender too, as gVisor's does.
    pub has_ipv4_icrc: bool,
    /// Why not AF_XDP, unless UDP was asked for.
    pub reason: Option<String>,
}

/// A device's hold on RoCE's port. It lasts until this and every [`UdpPort`] are dropped.
pub struct UdpSockets {
    /// What the kernel granted.
    pub report: UdpReport,
    udp_port: u16,
    workers: usize,
    outlets: Arc<Outlets>,
    table: Arc<Published>,
    inlets: Vec<Inlets>,
    /// `None` where the kernel binds no socket to an interface, so that the inlets are on all of them.
    guard: Option<Guard>,
}

/// The sockets that receive on one interface.
struct Inlets {
    holder: Holder,
    sockets: Vec<Arc<Socket>>,
    /// Keeps out a second device of this user, as one on a bridge and one on its port would be.
    _name: NotInherited<UnixDatagram>,
}

impl UdpReport {
    /// What [`UdpSockets::open`] would get.
    pub fn of(config: &UdpConfig, workers: usize) -> io::Result<Self> {
        let socket = Socket::new()?;
        size_receive_buffer(&socket, BUFFER_BYTES.min(config.memory_budget_bytes / workers))?;
        Ok(Self {
            receive_buffer_bytes: option::<i32>(&socket, SOL_SOCKET, libc::SO_RCVBUF)? as usize,
            trains: config.trains && option::<i32>(&socket, SOL_UDP, libc::UDP_SEGMENT).is_ok(),
            has_ipv4_icrc: forbid_fragments(&socket).is_ok(),
            reason: None,
        })
    }
}

impl UdpSockets {
    /// Takes the port and opens the sockets that send, in the calling thread's network namespace.
    pub fn open(config: &UdpConfig, workers: usize) -> Result<Self, UdpError> {
        let (report, guard) = (UdpReport::of(config, workers)?, Guard::new(config.udp_port)?);
        let has_bindings = option::<i32>(Socket::new()?, SOL_SOCKET, libc::SO_BINDTOIFINDEX).is_ok();
        let outlets = (0..SOURCE_PORTS).map(|_| outlet(&report)).collect::<io::Result<Vec<_>>>()?;
        let outlets = Box::<Outlets>::try_from(outlets).ok().expect("they are as many").into();
        Ok(Self {
            report,
            udp_port: config.udp_port,
            workers,
            outlets,
            table: Arc::default(),
            inlets: Vec::new(),
            guard: has_bindings.then_some(guard),
        })
    }

    /// Whether any process has a device's sockets on one of these.
    pub fn are_open_on(holders: &[Holder], udp_port: u16) -> bool {
        let is_open =
            |holder: &Holder| UnixDatagram::unbound()?.connect_addr(&claim(holder.ifindex, udp_port)?);
        holders.iter().any(|holder| is_open(holder).is_ok())
    }

    /// Has the ports go by these addresses.
    pub fn set_table(&self, table: Table) {
        self.table.set(table);
    }

    /// Whether it has sockets on all of these.
    pub fn covers(&self, holders: &[Holder]) -> bool {
        holders.iter().all(|holder| self.inlets.iter().any(|ours| ours.holder.ifindex == holder.ifindex))
    }

    /// Has sockets on just these, as far as it can.
    pub fn bind(&mut self, holders: &[Holder]) -> Result<(), UdpError> {
        self.inlets.retain(|ours| holders.iter().any(|holder| ours.holder.ifindex == holder.ifindex));
        let mut outcome = Ok(());
        for holder in holders {
            if !self.covers(std::slice::from_ref(holder)) {
                match self.open_inlets(holder) {
                    Ok(inlets) => self.inlets.push(inlets),
                    Err(error) => outcome = Err(UdpError::of_bind(self.udp_port, error)),
                }
            }
        }
        outcome
    }

    /// A port for each socket, in turn for each worker. Those of earlier calls must be gone.
    pub fn ports(&self) -> io::Result<Vec<UdpPort>> {
        let inlets = self
            .inlets
            .iter()
            .flat_map(|Inlets { holder, sockets, .. }| sockets.iter().map(move |it| (holder, it)));
        let port = |(holder, socket): (&Holder, &Arc<Socket>)| {
            let splitter = Splitter::new(holder.clone(), self.udp_port);
            let receiver = Receiver::new(Arc::clone(socket), splitter, View::new(&self.table))?;
            let sender = Sender::new(Arc::clone(&self.outlets), View::new(&self.table), self.report.trains);
            Ok(UdpPort::new(receiver, sender))
        };
        inlets.map(port).collect()
    }

    fn open_inlets(&self, holder: &Holder) -> io::Result<Inlets> {
        let ifindex = if self.guard.is_some() { holder.ifindex } else { 0 };
        let _forks = fork::postpone();
        let _name = NotInherited::new(UnixDatagram::bind_addr(&claim(ifindex, self.udp_port)?)?);
        let sockets = (0..self.workers).map(|worker| self.inlet(holder, worker).map(Arc::new));
        Ok(Inlets { holder: holder.clone(), sockets: sockets.collect::<io::Result<_>>()?, _name })
    }

    fn inlet(&self, holder: &Holder, worker: usize) -> io::Result<Socket> {
        let socket = Socket::new()?;
        size_receive_buffer(&socket, self.report.receive_buffer_bytes)?;
        for (level, option) in [
            (SOL_IP, libc::IP_PKTINFO),
            (SOL_IP, libc::IP_RECVTOS),
            (SOL_IP, libc::IP_RECVTTL),
            (SOL_IPV6, libc::IPV6_RECVPKTINFO),
            (SOL_IPV6, libc::IPV6_RECVTCLASS),
            (SOL_IPV6, libc::IPV6_RECVHOPLIMIT),
        ] {
            socket.set(level, option, 1)?;
        }
        // A sandbox's kernel may lack these, and then costs speed, flow labels and IPv6 peers without checksums.
        for (level, option) in
            [(SOL_UDP, libc::UDP_GRO), (SOL_IPV6, libc::IPV6_FLOWINFO), (SOL_UDP, UDP_NO_CHECK6_RX)]
        {
            let _ = socket.set(level, option, 1);
        }
        socket.set(SOL_SOCKET, libc::SO_REUSEPORT, 1)?;
        socket.empty_looped_datagrams()?;
        // Each socket with these gets a copy of what comes for any group that the host has joined.
        socket.set(SOL_IP, libc::IP_MULTICAST_ALL, (worker == 0).into())?;
        socket.set(SOL_IPV6, libc::IPV6_MULTICAST_ALL, (worker == 0).into())?;
        socket.set(SOL_SOCKET, libc::SO_BINDTOIFINDEX, holder.ifindex as i32)?;
        socket.bind(self.udp_port).map(|()| socket)
    }
}

fn claim(ifindex: u32, udp_port: u16) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("xroce-udp/{ifindex}/{udp_port}"))
}

/// The kernel doubles what it is asked for. Without privileges it grants no more than `net.core.rmem_max`.
fn size_receive_buffer(socket: &Socket, bytes: usize) -> io::Result<()> {
    let set = |option| socket.set(SOL_SOCKET, option, (bytes / 2) as i32);
    set(libc::SO_RCVBUFFORCE).or_else(|_| set(libc::SO_RCVBUF))
}

/// On a socket that stays unconnected, the identifications of each train then count from zero.
fn forbid_fragments(socket: &Socket) -> io::Result<()> {
    socket.set(SOL_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE)?;
    socket.set(SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE)
}

fn outlet(report: &UdpReport) -> io::Result<(Socket, u16)> {
    let socket = Socket::new()?;
    if report.has_ipv4_icrc {
        forbid_fragments(&socket)?;
    }
    socket.set(SOL_IP, libc::IP_TTL, USUAL_HOPS)?;
    socket.set(SOL_IP, libc::IP_MULTICAST_TTL, USUAL_HOPS)?;
    // This host's members of a group get their copies through shared memory.
    socket.set(SOL_IP, libc::IP_MULTICAST_LOOP, 0)?;
    socket.set(SOL_IPV6, libc::IPV6_MULTICAST_LOOP, 0)?;
    socket.set(SOL_SOCKET, libc::SO_SNDBUF, (BUFFER_BYTES / 2) as i32)?;
    socket.set(SOL_SOCKET, libc::SO_RCVBUF, 0)?;
    if !report.trains {
        socket.set(SOL_SOCKET, libc::SO_NO_CHECK, 1)?;
        let _ = socket.set(SOL_UDP, UDP_NO_CHECK6_TX, 1);
    }
    let mut random = crate::random();
    let mut ports = (0..PORT_TRIES).map(|_| random.u16(FIRST_SOURCE_PORT..));
    let port = ports.find(|&port| socket.bind(port).is_ok()).ok_or_else(|| {
        io::Error::other(format!(
            "the UDP ports from {FIRST_SOURCE_PORT} up are taken; `ss -uanp` shows by whom"
        ))
    })?;
    Ok((socket, port))
}

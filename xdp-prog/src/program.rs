//! The loaded program and its hold on an interface.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{fmt, io};

use aya::maps::{Map, MapData, XskMap};
use aya::programs::Xdp;
use aya::{Ebpf, EbpfLoader};

use crate::address::{Destinations, MAP_ENTRIES};
use crate::{Error, Key, OBJECT, attached_program_id, link};

/// Where the program runs.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
pub enum Mode {
    /// In the driver.
    Native,
    /// In the network stack, once a socket buffer has been built. Slower, and never zero-copy.
    Generic {
        /// Why not in the driver.
        reason: String,
    },
}

impl fmt::Display for Mode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Native => formatter.write_str("native"),
            Self::Generic { reason } => write!(formatter, "generic ({reason})"),
        }
    }
}

/// The program, attached to one interface until this is dropped. It steers nothing until it has a
/// socket and an address.
pub struct Program {
    link: OwnedFd,
    sockets: Map,
    destinations: Destinations,
    mode: Mode,
    takes_fragments: bool,
}

impl Program {
    /// Loads the program for RoCEv2 on `udp_port` and attaches it to an interface with `queues`
    /// receive queues: in the driver if it will have it, else in generic mode.
    pub fn attach(ifindex: u32, queues: u32, udp_port: u16) -> Result<Self, Error> {
        // The kernel would refuse too, except beside an offloaded program; this is also quicker.
        refuse_if_held(ifindex)?;
        let mut object = EbpfLoader::new()
            .btf(None)
            .override_global("udp_port", &udp_port, true)
            .map_max_entries("sockets", queues)
            .map_max_entries("destinations", MAP_ENTRIES)
            .load(OBJECT)
            .map_err(Error::load)?;
        let (program, takes_fragments) =
            match load(&mut object, "xroce_frags").or_else(|_| load(&mut object, "xroce_helper")) {
                Ok(program) => (program, true),
                Err(_) => (load(&mut object, "xroce")?, false),
            };
        let mut take_map = |name| object.take_map(name).ok_or_else(|| missing(name));
        let sockets = take_map("sockets")?;
        let destinations = Destinations::new(take_map("destinations")?.try_into().map_err(Error::load)?);
        let (link, mode) = attach_in_best_mode(program.as_fd(), ifindex)?;
        Ok(Self { link, sockets, destinations, mode, takes_fragments })
    }

    /// Takes over a program that another process attached, from copies of its
    /// [`descriptors`](Self::descriptors), and empties its table of addresses.
    pub fn adopt(
        [link, destinations, sockets]: [OwnedFd; 3],
        mode: Mode,
        takes_fragments: bool,
    ) -> Result<Self, Error> {
        let map = |descriptor| MapData::from_fd(descriptor).map_err(Error::update);
        let mut destinations =
            Destinations::new(Map::HashMap(map(destinations)?).try_into().map_err(Error::update)?);
        destinations.clear()?;
        Ok(Self { link, sockets: Map::XskMap(map(sockets)?), destinations, mode, takes_fragments })
    }

    /// Where the program runs, and why.
    pub fn mode(&self) -> &Mode {
        &self.mode
    }

    /// Whether the program may be given frames that lie in several buffers.
    pub fn takes_fragments(&self) -> bool {
        self.takes_fragments
    }

    /// Sends the RoCE frames that arrive on `queue` to `socket`, until that is closed.
    pub fn set_socket(&mut self, queue: u32, socket: BorrowedFd<'_>) -> Result<(), Error> {
        let mut sockets = XskMap::<&mut MapData>::try_from(&mut self.sockets).map_err(Error::update)?;
        sockets.set(queue, socket, 0).map_err(Error::update)
    }

    /// Steers frames for `address`: an IP address, a multicast group or a RoCEv1 GID. Adding it
    /// twice is the same as once.
    pub fn add_address(&mut self, address: IpAddr, vlan: Option<u16>) -> Result<(), Error> {
        self.destinations.add(Key::new(address, vlan))
    }

    /// Undoes [`add_address`](Self::add_address). An address that was never added is ignored.
    pub fn remove_address(&mut self, address: IpAddr, vlan: Option<u16>) -> Result<(), Error> {
        self.destinations.remove(Key::new(address, vlan))
    }

    /// Every descriptor that this holds, the link's first. All are close-on-exec.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let sockets = if let Map::XskMap(map) = &self.sockets { Some(map.fd().as_fd()) } else { None };
        [self.link.as_fd(), self.destinations.as_fd()].into_iter().chain(sockets)
    }
}

fn missing(name: &str) -> Error {
    Error::Load(format!("the object has no `{name}`"))
}

fn load(object: &mut Ebpf, name: &str) -> Result<OwnedFd, Error> {
    let program = object.program_mut(name).ok_or_else(|| missing(name))?;
    let program: &mut Xdp = program.try_into().map_err(Error::load)?;
    program.load().map_err(Error::load)?;
    program.fd().map_err(Error::load)?.as_fd().try_clone_to_owned().map_err(Error::load)
}

fn refuse_if_held(ifindex: u32) -> Result<(), Error> {
    match attached_program_id(ifindex).map_err(attach_error)? {
        Some(program_id) => Err(Error::InterfaceHeld { program_id }),
        None => Ok(()),
    }
}

fn attach_in_best_mode(program: BorrowedFd<'_>, ifindex: u32) -> Result<(OwnedFd, Mode), Error> {
    let reason = match link::create(program, ifindex, link::NATIVE_MODE) {
        Ok(link) => return Ok((link, Mode::Native)),
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
            "the driver has no native XDP, or none with its present settings".to_owned()
        }
        Err(error) => format!("the driver refused native XDP: {error}; check the MTU, LRO and queue count"),
    };
    match link::create(program, ifindex, link::GENERIC_MODE) {
        Ok(link) => Ok((link, Mode::Generic { reason })),
        Err(error) => {
            // Someone may have attached since we looked.
            refuse_if_held(ifindex)?;
            Err(attach_error(error))
        }
    }
}

fn attach_error(error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(libc::ENODEV) => Error::NoSuchInterface,
        Some(libc::EPERM) => Error::NotPermitted,
        _ => Error::Attach(error),
    }
}

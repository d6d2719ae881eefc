//! The loaded program and its hold on an interface.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use aya::maps::{Map, MapData, XskMap};
use aya::programs::Xdp;
use aya::{Ebpf, EbpfLoader};

use crate::address::{MAX_ADDRESSES, MAX_HOST_ADDRESSES, Table, address_key, destination_key};
use crate::{DESCRIPTORS, Error, Mode, OBJECT, Refusals, link, metadata};

/// The most that Linux gives an interface by default, so that there is room for any that are added later.
const MAX_QUEUES: u32 = 4096;

/// What becomes of a VLAN tag that the NIC takes off a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StrippedTags {
    /// The program puts it back.
    Restored,
    /// The program takes the frame for untagged, so the NIC must be told to leave tags on.
    Lost,
}

/// The program, attached to one interface until this is dropped. It steers nothing until it has a
/// socket and an address.
pub struct Program {
    link: OwnedFd,
    sockets: Map,
    refusals: Map,
    destinations: Table<18>,
    host_addresses: Table<16>,
    mode: Mode,
    takes_fragments: bool,
    /// Whether another process may be counting on it to stay attached.
    is_shared: bool,
}

impl Program {
    /// Loads the program for RoCEv2 on `udp_port` and attaches it to an interface: in the driver if it will have
    /// it and there is no `generic_reason`, else in generic mode.
    /// It can restore the VLAN tags that the NIC strips only if the driver `gives_tags` as metadata.
    pub fn attach(
        ifindex: u32,
        udp_port: u16,
        gives_tags: bool,
        generic_reason: Option<&str>,
    ) -> Result<(Self, StrippedTags), Error> {
        let mut object = EbpfLoader::new()
            .btf(None)
            .override_global("udp_port", &udp_port, true)
            .map_max_entries("sockets", MAX_QUEUES)
            .map_max_entries("destinations", MAX_ADDRESSES as u32)
            .map_max_entries("host_addresses", MAX_HOST_ADDRESSES as u32)
            .load(OBJECT)
            .map_err(Error::load)?;
        let attach = |program: OwnedFd| attach_in_best_mode(program.as_fd(), ifindex, generic_reason);
        let reading_tags =
            (gives_tags && generic_reason.is_none()).then(|| metadata::load(&object, ifindex)).flatten();
        let link = reading_tags.and_then(|it| link::create(it.as_fd(), ifindex, link::NATIVE_MODE).ok());
        let tags = if link.is_some() { StrippedTags::Restored } else { StrippedTags::Lost };
        let ((link, mode), takes_fragments) = match link {
            Some(link) => ((link, Mode::Native), true),
            None => match load(&mut object, "xroce_frags").or_else(|_| load(&mut object, "xroce_helper")) {
                Ok(program) => (attach(program)?, true),
                Err(_) => (attach(load(&mut object, "xroce")?)?, false),
            },
        };
        let mut take_map = |name| object.take_map(name).ok_or_else(|| missing(name));
        let program = Self {
            link,
            sockets: take_map("sockets")?,
            refusals: take_map("refusals")?,
            destinations: Table::new(take_map("destinations")?)?,
            host_addresses: Table::new(take_map("host_addresses")?)?,
            mode,
            takes_fragments,
            is_shared: false,
        };
        Ok((program, tags))
    }

    /// Takes over a program that another process attached, from copies of its
    /// [`descriptors`](Self::descriptors), and has it steer no address.
    pub fn adopt(
        [link, destinations, host_addresses, sockets, refusals]: [OwnedFd; DESCRIPTORS],
        mode: Mode,
        takes_fragments: bool,
    ) -> Result<Self, Error> {
        let map = |descriptor| MapData::from_fd(descriptor).map_err(Error::update);
        let mut destinations = Table::new(Map::HashMap(map(destinations)?))?;
        destinations.replace(&BTreeSet::new())?;
        Ok(Self {
            link,
            sockets: Map::XskMap(map(sockets)?),
            refusals: Map::Array(map(refusals)?),
            destinations,
            host_addresses: Table::new(Map::HashMap(map(host_addresses)?))?,
            mode,
            takes_fragments,
            is_shared: true,
        })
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

    /// Steers frames for `address` that arrive on `vlan`: an IP address, a multicast group or a RoCEv1
    /// GID. Adding it twice is the same as once.
    pub fn add_address(&mut self, address: IpAddr, vlan: Option<u16>) -> Result<(), Error> {
        let key = destination_key(address, vlan)?;
        if self.destinations.overflows(&key, MAX_ADDRESSES) {
            return Err(Error::TooManyAddresses(MAX_ADDRESSES));
        }
        self.destinations.add(key)
    }

    /// Undoes [`add_address`](Self::add_address). An address that was never added is ignored.
    pub fn remove_address(&mut self, address: IpAddr, vlan: Option<u16>) -> Result<(), Error> {
        destination_key(address, vlan).map_or(Ok(()), |key| self.destinations.remove(key))
    }

    /// Says which sources are forged on the wire, besides the loopback addresses. Of too many, the first count.
    pub fn set_host_addresses(&mut self, addresses: &[IpAddr]) -> Result<(), Error> {
        let keys = addresses.iter().copied().map(address_key).take(MAX_HOST_ADDRESSES);
        self.host_addresses.replace(&keys.collect())?;
        match addresses.len() > MAX_HOST_ADDRESSES {
            true => Err(Error::TooManyHostAddresses(MAX_HOST_ADDRESSES)),
            false => Ok(()),
        }
    }

    /// Starts the count of refused frames from zero.
    pub fn count_refusals(&self) -> Result<Refusals, Error> {
        let map = link::descriptor_of(&self.refusals).ok_or_else(|| missing("refusals"))?;
        Refusals::start(map.as_fd().try_clone_to_owned().map_err(Error::load)?)
    }

    /// Copies its [`descriptors`](Self::descriptors), which keep it attached for another process.
    pub fn share(&mut self) -> io::Result<Vec<OwnedFd>> {
        self.is_shared = true;
        self.descriptors().map(|descriptor| descriptor.try_clone_to_owned()).collect()
    }

    /// Every descriptor that this holds, the link's first. All are close-on-exec.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let others =
            [&self.sockets, &self.refusals].into_iter().filter_map(link::descriptor_of).map(AsFd::as_fd);
        [self.link.as_fd(), self.destinations.as_fd(), self.host_addresses.as_fd()].into_iter().chain(others)
    }
}

impl Drop for Program {
    /// Closing is not enough while a child that is about to execute has the link too.
    fn drop(&mut self) {
        if !self.is_shared {
            link::detach(self.link.as_fd());
        }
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

fn attach_in_best_mode(
    program: BorrowedFd<'_>,
    ifindex: u32,
    generic_reason: Option<&str>,
) -> Result<(OwnedFd, Mode), Error> {
    match generic_reason.map(str::to_owned).map_or_else(|| attach_natively(program, ifindex), Err) {
        Ok(link) => Ok((link, Mode::Native)),
        Err(reason) => Ok((
            link::create(program, ifindex, link::GENERIC_MODE).map_err(attach_error)?,
            Mode::Generic { reason },
        )),
    }
}

fn attach_natively(program: BorrowedFd<'_>, ifindex: u32) -> Result<OwnedFd, String> {
    link::create(program, ifindex, link::NATIVE_MODE).map_err(|error| match error.raw_os_error() {
        Some(libc::EOPNOTSUPP) => {
            "the driver has no native XDP, or none with its present settings".to_owned()
        }
        _ => format!("the driver refused native XDP: {error}; `xroce doctor` names the setting"),
    })
}

fn attach_error(error: io::Error) -> Error {
    match error.raw_os_error() {
        Some(libc::ENODEV) => Error::NoSuchInterface,
        Some(libc::EPERM) => Error::NotPermitted,
        Some(libc::EMFILE | libc::ENFILE) => Error::Exhausted(error),
        _ => Error::Attach(error),
    }
}

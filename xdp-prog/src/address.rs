//! The destinations that the program steers.
//!
//! A NIC may strip the VLAN tag before XDP sees the frame, so an address on a VLAN is in the
//! kernel's map twice: under its VLAN, and untagged. The untagged entry stays for as long as the
//! address is on any VLAN or on none.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd};

use aya::maps::{HashMap, IterableMap, MapData};

use crate::Error;

/// The most addresses and multicast groups that one program steers.
pub const MAX_ADDRESSES: usize = 2048;

/// The entries that the kernel's map needs for them.
pub(crate) const MAP_ENTRIES: u32 = 2 * MAX_ADDRESSES as u32;

const UNTAGGED: u16 = 0;
const MAX_VLAN: u16 = 4094;

/// An address on a VLAN: a key of the program's `destinations` map.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    address: Ipv6Addr,
    vlan: u16,
}

impl Key {
    /// The key of `address`, which may be a GID. VLAN 0 is the same as none.
    pub fn new(address: IpAddr, vlan: Option<u16>) -> Self {
        let address = match address {
            IpAddr::V4(address) => address.to_ipv6_mapped(),
            IpAddr::V6(address) => address,
        };
        Self { address, vlan: vlan.unwrap_or(UNTAGGED) }
    }

    /// The key as the program's `struct destination`.
    pub fn to_bytes(self) -> [u8; 18] {
        let mut bytes = [0; 18];
        bytes[..16].copy_from_slice(&self.address.octets());
        bytes[16..].copy_from_slice(&self.vlan.to_ne_bytes());
        bytes
    }

    fn on(self, vlan: u16) -> Self {
        Self { vlan, ..self }
    }
}

/// The kernel's map, and the keys that were asked for.
pub(crate) struct Destinations {
    map: HashMap<MapData, [u8; 18], u8>,
    added: BTreeSet<Key>,
}

impl Destinations {
    pub(crate) fn new(map: HashMap<MapData, [u8; 18], u8>) -> Self {
        Self { map, added: BTreeSet::new() }
    }

    /// Removes what an earlier holder of the map left in it.
    pub(crate) fn clear(&mut self) -> Result<(), Error> {
        let entries: Vec<_> = self.map.keys().collect::<Result<_, _>>().map_err(Error::update)?;
        entries.iter().try_for_each(|entry| self.map.remove(entry).map_err(Error::update))
    }

    pub(crate) fn add(&mut self, key: Key) -> Result<(), Error> {
        if key.vlan > MAX_VLAN {
            return Err(Error::InvalidVlan(key.vlan));
        }
        if self.added.contains(&key) {
            return Ok(());
        }
        if self.added.len() == MAX_ADDRESSES {
            return Err(Error::TooManyAddresses(MAX_ADDRESSES));
        }
        for entry in [key.on(UNTAGGED), key] {
            self.map.insert(entry.to_bytes(), 1, 0).map_err(Error::update)?;
        }
        self.added.insert(key);
        Ok(())
    }

    pub(crate) fn remove(&mut self, key: Key) -> Result<(), Error> {
        if !self.added.remove(&key) {
            return Ok(());
        }
        if key.vlan != UNTAGGED {
            self.map.remove(&key.to_bytes()).map_err(Error::update)?;
        }
        if self.added.range(key.on(UNTAGGED)..=key.on(MAX_VLAN)).next().is_none() {
            self.map.remove(&key.on(UNTAGGED).to_bytes()).map_err(Error::update)?;
        }
        Ok(())
    }
}

impl AsFd for Destinations {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.map().fd().as_fd()
    }
}

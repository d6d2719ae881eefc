//! The program's two tables: the destinations that it steers, and the addresses of this host.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use aya::maps::{HashMap, IterableMap, Map, MapData};

use crate::Error;

/// The most addresses and multicast groups that one program steers.
pub const MAX_ADDRESSES: usize = 2048;
/// The most addresses that a program knows for this host's.
pub const MAX_HOST_ADDRESSES: usize = 65536;

const MAX_VLAN: u16 = 4094;

/// An address as the program's `struct address`: a GID.
pub fn address_key(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

/// An address on a VLAN, as the program's `struct destination`. VLAN 0 is the same as none.
pub fn destination_key(address: IpAddr, vlan: Option<u16>) -> Result<[u8; 18], Error> {
    let vlan = vlan.unwrap_or(0);
    let mut key = [0; 18];
    key[..16].copy_from_slice(&address_key(address));
    key[16..].copy_from_slice(&vlan.to_ne_bytes());
    if vlan > MAX_VLAN { Err(Error::InvalidVlan(vlan)) } else { Ok(key) }
}

/// A map of the kernel's that serves as a set, and a copy of its keys.
pub(crate) struct Table<const KEY_BYTES: usize> {
    map: HashMap<MapData, [u8; KEY_BYTES], u8>,
    keys: BTreeSet<[u8; KEY_BYTES]>,
}

impl<const KEY_BYTES: usize> Table<KEY_BYTES> {
    /// The map, with whatever an earlier holder left in it.
    pub(crate) fn new(map: Map) -> Result<Self, Error> {
        let map: HashMap<_, _, _> = map.try_into().map_err(Error::update)?;
        Ok(Self { keys: map.keys().collect::<Result<_, _>>().map_err(Error::update)?, map })
    }

    /// Whether it would have more than `limit` keys with this one.
    pub(crate) fn overflows(&self, key: &[u8; KEY_BYTES], limit: usize) -> bool {
        self.keys.len() >= limit && !self.keys.contains(key)
    }

    pub(crate) fn add(&mut self, key: [u8; KEY_BYTES]) -> Result<(), Error> {
        if !self.keys.contains(&key) {
            self.map.insert(key, 1, 0).map_err(Error::update)?;
            self.keys.insert(key);
        }
        Ok(())
    }

    pub(crate) fn remove(&mut self, key: [u8; KEY_BYTES]) -> Result<(), Error> {
        if self.keys.remove(&key) { self.map.remove(&key).map_err(Error::update) } else { Ok(()) }
    }

    /// Makes these its keys. One that stays is never missing meanwhile.
    pub(crate) fn replace(&mut self, keys: &BTreeSet<[u8; KEY_BYTES]>) -> Result<(), Error> {
        (&self.keys - keys).into_iter().try_for_each(|key| self.remove(key))?;
        keys.iter().try_for_each(|&key| self.add(key))
    }
}

impl<const KEY_BYTES: usize> AsFd for Table<KEY_BYTES> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.map().fd().as_fd()
    }
}

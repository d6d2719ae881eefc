//! The GID table, which follows the interface's addresses.
//!
//! Indexes 0, 1 and 3 are all the primary address over RoCEv2, since programs default to 0, and scripts say 1 for
//! rxe and 3 for ConnectX. It stays for as long as the interface has it. Every other entry keeps its index while its
//! address is away, as IPv6 ones are during a link flap, unless the table runs out of room.

use std::collections::BTreeMap;
use std::fmt;

use xroce_datapath::wire::Gid;
use xroce_netdev::{LinkState, LocalAddress};

use crate::{Backend, Limits};

const PRIMARY_INDEXES: [u32; 3] = [0, 1, 3];

/// How a GID's packets are carried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RoceVersion {
    /// Straight over Ethernet, for older adapters. It crosses no router.
    V1,
    /// Over UDP.
    V2,
}

/// A source address that the device can use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GidEntry {
    /// Its place in the table, which a [`source_index`](crate::Address::source_index) names.
    pub index: u32,
    /// The IP address, as RoCE writes it.
    pub gid: Gid,
    /// How its packets are carried.
    pub version: RoceVersion,
    pub(crate) address: LocalAddress,
}

impl GidEntry {
    /// The table of a device that was opened on this link now.
    #[doc(hidden)]
    pub fn table_of(link: &LinkState, backend: Option<Backend>) -> Vec<Self> {
        let mut table = GidTable::new(backend);
        table.update(&link.addresses);
        table.entries().cloned().collect()
    }

    /// Which of a link's addresses `table` has no room for, if any, and what to do about it.
    #[doc(hidden)]
    pub fn complaint_about(link: &LinkState, table: &[Self]) -> Option<(String, &'static str)> {
        if table.len() < Limits::DEVICE.gid_entries as usize {
            return None;
        }
        let lacking = |version| {
            let mut lacking =
                link.addresses.iter().filter(|it| !table.iter().any(|entry| entry.is(it, version)));
            let first = lacking.next()?.ip;
            Some(match lacking.count() {
                0 => format!("{first} gets"),
                more => format!("{first} and {more} more get"),
            })
        };
        let loss = match lacking(RoceVersion::V2) {
            Some(addresses) => format!("{addresses} no entry, and no RoCEv2"),
            None => format!("{} no entry for RoCEv1", lacking(RoceVersion::V1)?),
        };
        let (name, entries) = (link.name.escape_debug(), Limits::DEVICE.gid_entries);
        let detail = format!("the {entries} GIDs of {name} are taken, so {loss}");
        Some((detail, "remove addresses from the interface and its VLANs"))
    }

    /// The VLAN that its frames are tagged for.
    pub fn vlan(&self) -> Option<u16> {
        self.address.vlan
    }

    /// The interface that holds the address: the device's own, or a VLAN above it.
    pub fn interface(&self) -> &str {
        &self.address.interface
    }

    /// The kernel's index of that interface.
    pub fn interface_index(&self) -> u32 {
        self.address.ifindex
    }

    fn is(&self, address: &LocalAddress, version: RoceVersion) -> bool {
        (self.address.ip, self.address.vlan, self.version) == (address.ip, address.vlan, version)
    }
}

impl fmt::Display for GidEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}", self.index, self.gid)?;
        if let Some(vlan) = self.vlan() {
            write!(f, ", VLAN {vlan}")?;
        }
        f.write_str(if self.version == RoceVersion::V1 { ", RoCEv1)" } else { ")" })
    }
}

pub(super) struct GidTable {
    /// Each index that was ever filled, and whether its address is there now.
    filled: BTreeMap<u32, (GidEntry, bool)>,
    /// The primary address. While it is away, or there is none yet, the interface's first stands in.
    primary: Option<LocalAddress>,
    has_opened: bool,
    versions: &'static [RoceVersion],
}

impl GidTable {
    /// RoCEv2 comes first, so that a scan for a usable entry meets no RoCEv1 before it. UDP cannot carry that.
    pub fn new(backend: Option<Backend>) -> Self {
        let versions = &[RoceVersion::V2, RoceVersion::V1];
        Self {
            filled: BTreeMap::new(),
            primary: None,
            has_opened: false,
            versions: if backend == Some(Backend::Udp) { &versions[..1] } else { versions },
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = &GidEntry> {
        self.filled.values().filter_map(|(entry, present)| present.then_some(entry))
    }

    /// Takes the interface's addresses, primary first. Returns whether the table changed.
    pub fn update(&mut self, addresses: &[LocalAddress]) -> bool {
        let before: Vec<_> = self.entries().cloned().collect();
        for (entry, present) in self.filled.values_mut() {
            let current = addresses.iter().find(|address| entry.is(address, entry.version));
            *present = current.is_some();
            entry.address = current.unwrap_or(&entry.address).clone();
        }
        if let Some(primary) = self.choose_primary(addresses) {
            PRIMARY_INDEXES.into_iter().for_each(|index| self.put(index, primary, RoceVersion::V2));
        }
        self.has_opened = true;
        for &version in self.versions {
            for address in addresses {
                if !self.entries().any(|entry| entry.is(address, version))
                    && let Some(index) = self.vacancy()
                {
                    self.put(index, address, version);
                }
            }
        }
        !self.entries().eq(&before)
    }

    fn choose_primary<'a>(&mut self, addresses: &'a [LocalAddress]) -> Option<&'a LocalAddress> {
        let first = addresses.first()?;
        let is_primary = |it: &&LocalAddress| {
            self.primary.as_ref().is_some_and(|old| (old.ip, old.vlan) == (it.ip, it.vlan))
        };
        let (present, kind) = (addresses.iter().find(is_primary), |it: &LocalAddress| {
            (it.vlan, it.ip.is_ipv4(), it.is_link_scoped)
        });
        let takes_over = match &self.primary {
            // One of link scope is only the first to come.
            None => !self.has_opened || !first.is_link_scoped,
            // A VLAN's address leads if the VLAN was opened by name.
            Some(old) if old.vlan.is_none() && first.vlan.is_some() && present.is_some() => true,
            Some(old) => present.is_none() && kind(old) == kind(first),
        };
        if takes_over {
            self.primary = Some(first.clone());
        }
        Some(present.filter(|_| !takes_over).unwrap_or(first))
    }

    fn vacancy(&self) -> Option<u32> {
        let unused = (0..Limits::DEVICE.gid_entries).find(|index| !self.filled.contains_key(index));
        unused.or_else(|| Some(*self.filled.iter().rfind(|(_, (_, present))| !present)?.0))
    }

    fn put(&mut self, index: u32, address: &LocalAddress, version: RoceVersion) {
        self.filled.insert(
            index,
            (GidEntry { index, gid: address.ip.into(), version, address: address.clone() }, true),
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::Link;

    /// Hosts from 200 up are of link scope, and 100 is on a VLAN. Returns those at indexes 0 to 3 after each change.
    fn tables(changes: &[&[u8]]) -> Vec<String> {
        let address = |&host: &u8| LocalAddress {
            is_link_scoped: host >= 200,
            vlan: (host == 100).then_some(5),
            ..Link::memory(host).state().addresses[0].clone()
        };
        let mut table = GidTable::new(Some(Backend::Udp));
        let after = |hosts: &&[u8]| {
            table.update(&hosts.iter().map(address).collect::<Vec<_>>());
            let host =
                |index| table.entries().find(|it| it.index == index).map_or(0, |it| it.gid.octets()[15]);
            format!("{:?}", [0, 1, 2, 3].map(host))
        };
        changes.iter().map(after).collect()
    }

    #[test]
    fn the_primary_address_stays_while_it_is_there() {
        assert_eq!(tables(&[&[1], &[2, 1], &[2]]), ["[1, 1, 0, 1]", "[1, 1, 2, 1]", "[2, 2, 2, 2]"]);
        assert_eq!(tables(&[&[200], &[1, 200]])[1], "[200, 200, 1, 200]");
    }

    #[test]
    fn a_named_vlans_address_takes_over_from_its_parents() {
        assert_eq!(tables(&[&[1], &[100, 1]])[1], "[100, 100, 1, 100]");
        assert_eq!(tables(&[&[100, 1], &[1], &[100, 1]])[2], "[100, 100, 1, 100]");
    }

    #[test]
    fn one_of_link_scope_that_is_only_the_first_to_come_gives_way() {
        assert_eq!(tables(&[&[], &[200], &[1, 200]])[2], "[1, 1, 200, 1]");
        assert_eq!(tables(&[&[1, 200], &[], &[200], &[1, 200]])[3], "[1, 1, 200, 1]");
    }
}

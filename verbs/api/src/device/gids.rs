//! The GID table, which follows the interface's addresses.
//!
//! Indexes 0 and 1 are both the primary address over RoCEv2, since programs default to 0 and scripts
//! written for rxe say 1. Every other entry keeps its index while its address is away, as IPv6 ones
//! are during a link flap, unless the table runs out of room.

use std::fmt;

use xroce_datapath::wire::Gid;
use xroce_netdev::{LinkState, LocalAddress};

use super::Limits;
use crate::Backend;

const PRIMARY_ENTRIES: usize = 2;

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
#[doc(alias = "ibv_gid_entry")]
pub struct GidEntry {
    /// Its place in the table.
    pub index: u32,
    /// The address.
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

    /// That interface's index.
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
    filled: Vec<(GidEntry, bool)>,
    versions: &'static [RoceVersion],
}

impl GidTable {
    /// RoCEv2 comes first, so that a scan for a usable entry meets no RoCEv1 before it. UDP cannot carry that.
    pub fn new(backend: Option<Backend>) -> Self {
        let versions = &[RoceVersion::V2, RoceVersion::V1];
        Self {
            filled: Vec::new(),
            versions: if backend == Some(Backend::Udp) { &versions[..1] } else { versions },
        }
    }

    pub fn entries(&self) -> impl Iterator<Item = &GidEntry> {
        self.filled.iter().filter_map(|(entry, present)| present.then_some(entry))
    }

    /// Takes the interface's addresses, primary first. Returns whether the table changed.
    pub fn update(&mut self, addresses: &[LocalAddress]) -> bool {
        let before: Vec<_> = self.entries().cloned().collect();
        for (entry, present) in &mut self.filled {
            let current = addresses.iter().find(|address| entry.is(address, entry.version));
            *present = current.is_some();
            entry.address = current.unwrap_or(&entry.address).clone();
        }
        if let Some(primary) = addresses.first() {
            (0..PRIMARY_ENTRIES).for_each(|index| self.put(index, primary, RoceVersion::V2));
        }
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

    fn vacancy(&self) -> Option<usize> {
        let unused = (self.filled.len() < Limits::DEVICE.gid_entries as usize).then_some(self.filled.len());
        unused.or_else(|| self.filled.iter().rposition(|(_, present)| !present))
    }

    fn put(&mut self, index: usize, address: &LocalAddress, version: RoceVersion) {
        let entry = (
            GidEntry { index: index as u32, gid: address.ip.into(), version, address: address.clone() },
            true,
        );
        match self.filled.get_mut(index) {
            Some(place) => *place = entry,
            None => self.filled.push(entry),
        }
    }
}

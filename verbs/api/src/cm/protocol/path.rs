//! Where management datagrams go.

use std::net::IpAddr;

use super::mad::Route;

/// The addresses that management datagrams travel between.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Path {
    pub local: IpAddr,
    pub remote: IpAddr,
    /// The GID table's entry for `local`, which also decides VLAN and RoCE version.
    pub gid_index: u32,
    /// A connection's messages go as its packets do, and any other is answered in the class that it came in.
    pub traffic_class: u8,
    pub service_level: u8,
}

impl Path {
    /// In the device's default class.
    pub fn new(local: IpAddr, remote: IpAddr, gid_index: u32) -> Self {
        Self { local, remote, gid_index, traffic_class: 0, service_level: 0 }
    }

    pub(super) fn marked_as(self, Route { traffic_class, service_level, .. }: Route) -> Self {
        Self { traffic_class, service_level, ..self }
    }
}

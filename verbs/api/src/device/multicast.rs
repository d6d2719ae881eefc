//! Multicast groups: which queue pairs are attached, and the IP membership behind each group.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use xroce_datapath::engine::Engine;
use xroce_datapath::sync::Mutex;
use xroce_datapath::wire::{Gid, Qpn};
use xroce_netdev::Membership;
use xroce_share::{GROUP_DELAY, Hold};

use super::Link;
use crate::error::Explain;
use crate::{Error, ErrorKind, Limits, Result};

#[derive(Default)]
pub(crate) struct Groups(Mutex<HashMap<Gid, Group>>);

struct Group {
    members: Vec<Qpn>,
    /// For each VLAN, the kernel's membership, and what tells the other processes on the interface.
    joined: HashMap<Option<u16>, (Option<Membership>, Hold)>,
}

impl Groups {
    /// Attaching twice is the same as once.
    pub fn attach(&self, link: &Link, engine: &Engine, gid: Gid, queue_pair: Qpn) -> Result<()> {
        let full = |what: &str, limit: u32| {
            Err(Error::new(
                ErrorKind::Exhausted,
                format!("the limit of {limit} {what} is reached; detach some first"),
            ))
        };
        let (mut groups, limits) = (self.0.lock(), Limits::DEVICE);
        let room = groups.len() < limits.multicast_groups as usize;
        let group = match groups.entry(gid) {
            Entry::Occupied(group) => group.into_mut(),
            Entry::Vacant(place) if room => place.insert(Self::join(link, gid)?),
            Entry::Vacant(_) => return full("multicast groups", limits.multicast_groups),
        };
        if !group.members.contains(&queue_pair) {
            if group.members.len() == limits.multicast_members as usize {
                return full("queue pairs in one group", limits.multicast_members);
            }
            group.members.push(queue_pair);
            engine.set_group(gid, &group.members);
        }
        Ok(())
    }

    pub fn detach(&self, engine: &Engine, gid: Gid, queue_pair: Qpn) -> Result<()> {
        let mut groups = self.0.lock();
        let Some(group) = groups.get_mut(&gid).filter(|group| group.members.contains(&queue_pair)) else {
            return Err(Error::invalid(format!("QP {queue_pair} is not attached to {gid}")));
        };
        group.members.retain(|&member| member != queue_pair);
        engine.set_group(gid, &group.members);
        if group.members.is_empty() {
            groups.remove(&gid);
        }
        Ok(())
    }

    /// Joins on every interface of the device that has an address of the group's family, since an
    /// attach does not say which it means.
    fn join(link: &Link, gid: Gid) -> Result<Group> {
        let (ip, mut group) = (gid.ip(), Group { members: Vec::new(), joined: HashMap::new() });
        if !ip.is_multicast() {
            return Err(Error::invalid(format!(
                "{gid} is not a multicast GID; use one in ff00::/8, or 224.0.0.0/4 mapped into IPv6"
            )));
        }
        let Link::Network { interface, share, .. } = link else { return Ok(group) };
        let state = interface.state();
        if state.loopback {
            group.joined.insert(None, (None, share.handle.claim_group(ip, None).map_err(Explain::explain)?));
        }
        for source in state.addresses.iter().filter(|source| source.ip.is_ipv4() == ip.is_ipv4()) {
            if let Entry::Vacant(place) = group.joined.entry(source.vlan) {
                let membership = interface.join_multicast(ip, source).map_err(Explain::explain)?;
                let hold = share.handle.claim_group(ip, source.vlan).map_err(Explain::explain)?;
                place.insert((Some(membership), hold));
            }
        }
        // After this, no sender in any process remembers the group without us.
        std::thread::sleep(GROUP_DELAY.into());
        Ok(group)
    }
}

//! An owner's AF_XDP sockets: on one interface, or on every port of an active-backup bond.
//!
//! The workers hold the sockets of all ports, so a failover needs no privilege and restarts no NIC. It only changes
//! which program steers, and which socket each worker sends on.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::Arc;

use xroce_datapath::port::FramePool;
use xroce_datapath::port::xsk::{
    self, Attachment, Netdev, ProgramDescriptors, XskConfig, XskPort, XskReport,
};

use crate::error::{Error, Result};
use crate::local::Local;
use crate::socket::Descriptor;

/// An address or a group, with its VLAN.
pub(crate) type Steered = (IpAddr, Option<u16>);

pub(crate) struct XdpUplink {
    config: XskConfig,
    /// The active one is first.
    legs: Vec<Leg>,
    /// New ports that did not open. They are tried once, since each try may restart the NIC.
    refused: HashSet<u32>,
    /// For each worker, the interface of each of its ports.
    held: Vec<Vec<u32>>,
}

struct Leg {
    ifindex: u32,
    attachment: Attachment,
    /// What its program redirects.
    steered: HashSet<Steered>,
    /// Those that the workers have yet to be given, and how many they were given before.
    ports: Vec<XskPort>,
    given: usize,
}

impl XdpUplink {
    /// An earlier owner's program is kept, if there is one.
    pub fn open(
        local: &Local,
        config: XskConfig,
        mut earlier: Option<(&ProgramDescriptors, &XskReport)>,
    ) -> Result<Self> {
        let config = XskConfig { interfaces: local.link.netdevs.len(), ..config };
        let mut uplink = Self {
            config,
            legs: Vec::new(),
            refused: HashSet::new(),
            held: vec![Vec::new(); local.engine.workers()],
        };
        local
            .link
            .netdevs
            .iter()
            .try_for_each(|netdev| uplink.add_leg(netdev, earlier.take()))
            .map(|()| uplink)
    }

    fn add_leg(&mut self, netdev: &Netdev, earlier: Option<(&ProgramDescriptors, &XskReport)>) -> Result<()> {
        let (attachment, ports) = match earlier {
            Some(earlier) => xsk::take_over(netdev, &self.config, earlier)?,
            None => xsk::open(netdev, &self.config)?,
        };
        let (workers, queues, name) = (self.held.len(), ports.len(), netdev.name.escape_debug());
        if queues < workers {
            return Err(Error::Invalid(format!(
                "{workers} workers need a queue each, and {name} has {queues} in use; use fewer workers or add queues with `ethtool -L`"
            )));
        }
        // A device has one pool, whose frames the other ports copy.
        self.config.pool_chunks = 0;
        self.legs.push(Leg { ifindex: netdev.ifindex, attachment, steered: HashSet::new(), ports, given: 0 });
        Ok(())
    }

    /// Gives the workers the ports that they lack, and has them send on the active interface.
    pub fn connect(&mut self, local: &Local) {
        for leg in &mut self.legs {
            for port in leg.ports.drain(..) {
                local.switch.add_port(leg.given, Box::new(port));
                self.held[leg.given % local.engine.workers()].push(leg.ifindex);
                leg.given += 1;
            }
        }
        for (worker, held) in self.held.iter_mut().enumerate() {
            let places =
                |leg: &Leg| Vec::from_iter((0..held.len()).filter(|&place| held[place] == leg.ifindex));
            let order: Vec<_> = self.legs.iter().flat_map(places).collect();
            if !order.iter().copied().eq(0..held.len()) {
                *held = order.iter().map(|&place| held[place]).collect();
                local.switch.arrange_ports(worker, order);
            }
        }
    }

    /// Follows a failover, ports that come and go, new queues, and the host's addresses. The caller then steers.
    pub fn follow_link(&mut self, local: &Local) -> Result<()> {
        let (link, grown) = (&local.link, self.grow(local));
        let place = |leg: &Leg| link.netdevs.iter().position(|netdev| netdev.ifindex == leg.ifindex);
        // With none left there is no carrier, and the old ones stand for the report.
        if self.legs.iter().any(|leg| place(leg).is_some()) {
            self.legs.retain(|leg| place(leg).is_some());
            self.legs.sort_by_key(place);
        }
        let told =
            self.legs.iter().try_for_each(|leg| leg.attachment.set_host_addresses(&link.host_addresses));
        // Until the owner has connected them, it has yet to say whether it has company.
        if !self.held[0].is_empty() {
            self.connect(local);
        }
        grown.and(told.map_err(Error::from))
    }

    fn grow(&mut self, local: &Local) -> Result<()> {
        let link = &local.link;
        self.refused.retain(|&ifindex| link.netdevs.iter().any(|netdev| netdev.ifindex == ifindex));
        let check_rights = |what: &str| match local.serving {
            Some(_) => Err(Error::Outgrown(format!(
                "{} has {what}, and the server has given up the right to bind sockets; start it again",
                local.name()
            ))),
            None => Ok(()),
        };
        for netdev in link.netdevs.iter().filter(|_| link.xdp_obstacle.is_none()) {
            let is_active = netdev == link.netdev();
            match self.legs.iter_mut().find(|leg| leg.ifindex == netdev.ifindex) {
                Some(leg)
                    if is_active
                        && self.config.queues.is_none()
                        && leg.given + leg.ports.len() < link.receive_queues as usize =>
                {
                    check_rights("new queues")?;
                    leg.ports.extend(leg.attachment.grow(netdev)?);
                }
                Some(_) => {}
                None if self.refused.contains(&netdev.ifindex) => {}
                None => {
                    check_rights("a new port")?;
                    self.add_leg(netdev, None).inspect_err(|_| _ = self.refused.insert(netdev.ifindex))?;
                }
            }
        }
        Ok(())
    }

    /// Has just these come to the active interface's ports. The bond drops what reaches a standby.
    pub fn steer(&mut self, wanted: &[Steered]) -> Result<()> {
        for (place, Leg { attachment, steered, .. }) in self.legs.iter_mut().enumerate() {
            let wanted = if place == 0 { wanted } else { &[] };
            let kept: HashSet<_> = wanted.iter().collect();
            for (ip, vlan) in steered.extract_if(|steered| !kept.contains(steered)) {
                attachment.remove_address(ip, vlan)?;
            }
            for &(ip, vlan) in wanted {
                if !steered.contains(&(ip, vlan)) {
                    attachment.add_address(ip, vlan)?;
                    steered.insert((ip, vlan));
                }
            }
        }
        Ok(())
    }

    pub fn report(&self) -> XskReport {
        self.legs[0].attachment.report()
    }

    pub fn frame_pool(&self) -> Option<&Arc<FramePool>> {
        self.legs.iter().map(|leg| leg.attachment.frame_pool()).find(|pool| pool.capacity() != 0)
    }

    /// What a successor needs to take over without restarting the NIC. On a bond it attaches anew.
    pub fn share(&self, local: &Local) -> std::io::Result<Vec<Descriptor>> {
        let leg = self.legs.iter().find(|leg| leg.ifindex == local.link.ifindex);
        leg.map_or(Ok(Vec::new()), |leg| leg.attachment.share())
    }
}

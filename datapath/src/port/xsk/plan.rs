//! A configuration, checked against its interface and the process's rights. Nothing here touches the interface.

use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;

use super::error::Blame;
use super::layout::{CHUNK_BYTES, Demand, Layout, SEGMENT_BYTES};
use super::{XskConfig, XskError};
use crate::netdev::{Nic, XdpSupport, attached_program};
use crate::port::LINK_HEADER_BYTES;
/// For a zero-copy driver that does not say.
const USUAL_NIC_RING: u32 = 1024;

/// An interface of the calling thread's network namespace that frames pass through.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Netdev {
    pub name: String,
    pub ifindex: u32,
    pub mtu: u32,
}

/// What opening would take.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Needs {
    /// The receive queues that it would bind.
    pub queues: Vec<u32>,
    /// The locked memory, where there is no limit.
    pub locked_bytes: usize,
    /// The least with which it opens, in copy mode.
    pub least_bytes: usize,
}

/// Checks a configuration against an interface as opening does.
pub fn needs(netdev: &Netdev, config: &XskConfig) -> Result<Needs, XskError> {
    let plan = Plan { lockable_bytes: None, ..Plan::new(netdev, config)? };
    let copying = plan.layout(false)?;
    let zero_copy = plan.xdp.filter(|xdp| xdp.zero_copy).and_then(|_| plan.layout(true).ok());
    let bytes = |layout| plan.demand(false).bytes(layout) + plan.pool_bytes();
    let least = config
        .memory_budget_bytes
        .map_or(plan.demand(false).least_bytes() + plan.pool_bytes(), |_| bytes(copying));
    let [locked_bytes, least_bytes] =
        [bytes(zero_copy.unwrap_or(copying)), least].map(|it| it * config.interfaces);
    Ok(Needs { locked_bytes, least_bytes, queues: plan.queues })
}

/// Fails as opening would, as far as that can be told beforehand.
pub fn check(netdev: &Netdev, config: &XskConfig) -> Result<(), XskError> {
    check_capabilities()?;
    let plan = Plan::new(netdev, config)?;
    plan.layout(false).and_then(|_| plan.check_vacant())
}

pub(super) struct Plan {
    pub netdev: Netdev,
    pub config: XskConfig,
    pub blame: Blame,
    pub nic: Nic,
    pub xdp: Option<XdpSupport>,
    pub queues: Vec<u32>,
    lockable_bytes: Option<usize>,
}

impl Plan {
    pub fn new(netdev: &Netdev, config: &XskConfig) -> Result<Self, XskError> {
        let blame = Blame::new(&netdev.name);
        let nic = Nic::query(&netdev.name)
            .map_err(|cause| blame.system("count the queues", cause, "see whether `ethtool -l` can"))?;
        let queues = config.queues.clone().unwrap_or_else(|| (0..nic.receive_queues).collect());
        let (xdp, lockable_bytes) =
            (XdpSupport::query(netdev.ifindex), lockable_bytes().map(|bytes| bytes / config.interfaces));
        let plan =
            Self { netdev: netdev.clone(), config: config.clone(), blame, nic, xdp, queues, lockable_bytes };
        plan.check_queues().map(|()| plan)
    }

    /// How many of the queues transmit.
    pub fn senders(&self) -> usize {
        self.config.workers.min(self.queues.len())
    }

    /// Whether the longest frame on the link takes two chunks.
    pub fn has_long_frames(&self) -> bool {
        self.netdev.mtu as usize + LINK_HEADER_BYTES > SEGMENT_BYTES
    }

    pub fn pool_bytes(&self) -> usize {
        self.config.pool_chunks as usize * CHUNK_BYTES
    }

    pub fn demand(&self, zero_copy: bool) -> Demand {
        Demand {
            queues: self.queues.len(),
            senders: self.senders(),
            nic_ring: if zero_copy { self.nic.receive_ring.unwrap_or(USUAL_NIC_RING) } else { 0 },
            frame_chunks: 1 + u32::from(self.has_long_frames()),
        }
    }

    /// The most to lock, beside the pool.
    pub fn budget_bytes(&self, zero_copy: bool) -> usize {
        let lockable_bytes = self.lockable_bytes.unwrap_or(usize::MAX).saturating_sub(self.pool_bytes());
        let share = self.config.memory_budget_bytes.map(|bytes| bytes / self.config.interfaces);
        share.unwrap_or_else(|| self.demand(zero_copy).usual_budget(lockable_bytes))
    }

    pub fn layout(&self, zero_copy: bool) -> Result<Layout, XskError> {
        let (demand, budget_bytes) = (self.demand(zero_copy), self.budget_bytes(zero_copy));
        let layout = demand.fit(budget_bytes);
        let bytes = layout.map_or(demand.least_bytes(), |layout| demand.bytes(layout));
        self.check_budget(bytes)?;
        let is_lockable = self.lockable_bytes.is_none_or(|limit| bytes + self.pool_bytes() <= limit);
        layout.filter(|_| is_lockable).ok_or_else(|| self.over_limit(bytes))
    }

    /// Refuses frames of so many bytes, if a budget was given and this interface's share of it is less.
    pub fn check_budget(&self, bytes: usize) -> Result<(), XskError> {
        let [queues, needed_bytes] = [self.queues.len(), bytes].map(|it| it * self.config.interfaces);
        match self.config.memory_budget_bytes {
            Some(budget_bytes) if budget_bytes < needed_bytes => Err(XskError::BudgetTooSmall {
                budget_bytes,
                queues,
                needed_mib: needed_bytes.div_ceil(1 << 20),
            }),
            _ => Ok(()),
        }
    }

    /// The error for frames of so many bytes that cannot be locked.
    pub fn over_limit(&self, bytes: usize) -> XskError {
        let [needed_kib, limit_kib] = [bytes + self.pool_bytes(), self.lockable_bytes.unwrap_or(0)]
            .map(|it| (it * self.config.interfaces) >> 10);
        XskError::LockedMemoryLimit { needed_kib, limit_kib }
    }

    /// The kernel would refuse too, except beside an offloaded program; this is also quicker.
    pub fn check_vacant(&self) -> Result<(), XskError> {
        match attached_program(self.netdev.ifindex) {
            Ok(None) => Ok(()),
            Ok(Some(program)) => Err(XskError::InterfaceHeld { interface: self.blame.interface(), program }),
            Err(cause) => Err(self.blame.system("look for an XDP program", cause, "allow netlink sockets")),
        }
    }

    fn check_queues(&self) -> Result<(), XskError> {
        if self.queues.is_empty() {
            return Err(XskError::NoQueues);
        }
        for (position, &queue) in self.queues.iter().enumerate() {
            let interface = self.blame.interface();
            if queue >= self.nic.receive_queues {
                return Err(XskError::NoSuchQueue {
                    interface,
                    wanted: queue,
                    queues: self.nic.receive_queues,
                });
            }
            // The kernel would bind it, and then leave its transmit ring untouched for ever.
            if position < self.senders() && queue >= self.nic.transmit_queues {
                return Err(XskError::NoTransmitQueue { interface, queue });
            }
            if self.queues[..position].contains(&queue) {
                return Err(XskError::RepeatedQueue { queue });
            }
        }
        Ok(())
    }
}

/// `None` if there is no limit, or CAP_IPC_LOCK lifts it.
pub fn lockable_bytes() -> Option<usize> {
    let is_exempt =
        rustix::thread::capabilities(None).is_ok_and(|held| held.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !is_exempt).map(|limit| limit as usize)
}

/// Names everything that is missing at once, where the kernel would give one bare EPERM at a time.
pub fn check_capabilities() -> Result<(), XskError> {
    if cfg!(not(feature = "xdp")) {
        return Err(XskError::NotBuilt);
    }
    let Ok(held) = rustix::thread::capabilities(None) else { return Ok(()) };
    let needed = [
        ("CAP_NET_RAW", CapabilitySet::NET_RAW),
        ("CAP_NET_ADMIN", CapabilitySet::NET_ADMIN),
        ("CAP_BPF", CapabilitySet::BPF | CapabilitySet::SYS_ADMIN),
    ];
    let missing: Vec<_> = needed
        .iter()
        .filter(|(_, any_of)| !held.effective.intersects(*any_of))
        .map(|(name, _)| *name)
        .collect();
    if missing.is_empty() { Ok(()) } else { Err(XskError::MissingCapability { missing: missing.join(", ") }) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interfaces_that_share_a_budget_each_keep_to_their_part() {
        let config = XskConfig { memory_budget_bytes: Some(8 << 20), interfaces: 2, ..XskConfig::default() };
        let plan = Plan::new(&Netdev { name: "lo".into(), ifindex: 1, mtu: 1500 }, &config).unwrap();
        assert!(plan.check_budget(4 << 20).is_ok());
        let refusal = plan.check_budget(5 << 20);
        assert!(
            matches!(refusal, Err(XskError::BudgetTooSmall { queues: 2, needed_mib: 10, .. })),
            "{refusal:?}"
        );
    }
}

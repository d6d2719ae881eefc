//! Faults on demand: what can be asked for, and how that is written. The device brings them about.

mod spec;
#[cfg(test)]
mod tests;

use xroce_datapath::link::PacketFault;
use xroce_datapath::trigger::{Pick, Schedule};

use crate::limits::Resource;

/// Faults for a device to inject, with the seed of their choices.
///
/// They are parsed from what `xroce run --inject` takes, which `docs/developing.md` describes. Text that names no
/// seed gets a random one. They are displayed with their seed, as text that repeats the same choices.
///
/// ```
/// let mut config = xroce::Config::default();
/// config.inject = Some("reg_mr=2nd, loss=2%, blackhole after 5s for 1s".parse()?);
/// let [device, _peer] = xroce::Device::memory_pair(&config, &xroce::Config::default())?;
/// let domain = device.create_domain()?;
/// assert!(domain.register(vec![0; 64], xroce::Access::LOCAL_WRITE).is_ok());
/// assert!(domain.register(vec![0; 64], xroce::Access::LOCAL_WRITE).is_err());
/// # Ok::<(), xroce::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Faults {
    pub(crate) clauses: Vec<Clause>,
    pub(crate) seed: u64,
    /// Whether the text named the seed, so that its author knows it.
    pub(crate) is_seed_given: bool,
}

/// One fault, and when it strikes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Clause {
    pub fault: Fault,
    pub pick: Pick,
    pub schedule: Schedule,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Packet(PacketFault),
    /// An outage that the port reports.
    Flap,
    QueuePairError,
    ConnectRejection,
    ConnectTimeout,
    /// Of the call that makes such an object.
    Creation(Resource),
    Transition,
    SilentDeath,
}

impl Fault {
    /// What it does to packets.
    pub fn on_link(self) -> Option<PacketFault> {
        match self {
            Self::Packet(fault) => Some(fault),
            Self::Flap => Some(PacketFault::Outage),
            _ => None,
        }
    }
}

impl Faults {
    /// Whether they can keep a peer's answer from coming.
    pub(crate) fn may_silence_peers(&self) -> bool {
        self.clauses
            .iter()
            .any(|clause| clause.fault.on_link().is_some() || clause.fault == Fault::SilentDeath)
    }
}

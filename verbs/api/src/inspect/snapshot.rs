//! A device's counters at one moment. They travel by name, so that a tool can show counters that are
//! newer than it is.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xroce_datapath::engine::Engine;
use xroce_datapath::transport::QueuePair;
use xroce_datapath::wire::Qpn;
use xroce_share::ShareHandle;

use crate::device::PortState;

/// Counts by name. A name holds only lower-case letters, digits and underscores.
pub type Counts = BTreeMap<String, u64>;

/// What a device has counted since it was opened.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// Its workers, in order.
    pub workers: Vec<WorkerSnapshot>,
    /// Its queue pairs, in order of number.
    pub queue_pairs: Vec<QueuePairSnapshot>,
    /// Its port. A device of version 0.1.0 does not say.
    pub port: Option<PortSnapshot>,
    /// The processes whose frames it passes on, if it owns its interface.
    pub members: Option<Vec<MemberSnapshot>>,
}

/// A device's port.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PortSnapshot {
    /// Whether it is up, has carrier, and has an owner.
    pub up: bool,
    /// The largest path MTU that it carries.
    pub mtu_bytes: u32,
}

/// A member, by the numbers that it has in its owner's namespaces.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MemberSnapshot {
    /// The top byte of its queue pairs' numbers, which no other member has.
    pub block: u8,
    /// 0 if the owner cannot see the process.
    pub pid: u32,
    /// Its user.
    pub uid: Option<u32>,
}

/// The counts of one worker, or their sum.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WorkerSnapshot {
    /// The fields of [`Counters`](crate::Counters).
    pub counters: Counts,
    /// Dropped frames, by the name of their [`DropReason`](crate::DropReason).
    pub drops: Counts,
}

/// One queue pair.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct QueuePairSnapshot {
    /// Its number.
    pub number: u32,
    /// `RC`, `UC` or `UD`.
    pub service: String,
    /// Its state, such as `RTS`.
    pub state: String,
    /// The worker that it lives on.
    pub worker: usize,
    /// The address that it is connected to.
    pub peer: Option<String>,
    /// The queue pair that it is connected to.
    pub peer_number: Option<u32>,
    /// The fields of [`QueuePairCounters`](crate::QueuePairCounters).
    pub counters: Counts,
}

pub(super) fn counts(named: impl Iterator<Item = (&'static str, u64)>) -> Counts {
    named.map(|(name, count)| (name.to_owned(), count)).collect()
}

/// The parts of a device that snapshots are taken of.
pub(crate) struct Subject {
    pub engine: Arc<Engine>,
    pub port: Arc<PortState>,
    pub share: Arc<ShareHandle>,
}

impl Subject {
    pub(super) fn snapshot(&self) -> Snapshot {
        let totals = self.totals();
        let copies = self.engine.with_each_queue_pair(|worker, it| (worker, QueuePairSnapshot::copy(it)));
        let mut queue_pairs: Vec<_> = copies.into_iter().map(|(worker, finish)| finish(worker)).collect();
        queue_pairs.sort_by_key(|queue_pair| queue_pair.number);
        Snapshot { queue_pairs, ..totals }
    }

    /// A snapshot without the queue pairs, which costs the workers the same however many they have.
    pub(super) fn totals(&self) -> Snapshot {
        let workers = self.engine.counters().into_iter().map(|counters| WorkerSnapshot {
            counters: counts(counters.iter()),
            drops: counts(counters.drops.iter().map(|(reason, count)| (reason.name(), count))),
        });
        let members = self.share.members().map(|mut members| {
            members.sort();
            members
                .iter()
                .map(|&(block, it)| MemberSnapshot { block, pid: it.process, uid: it.user })
                .collect()
        });
        let status = self.port.status();
        let port = Some(PortSnapshot { up: status.up, mtu_bytes: status.mtu.bytes() });
        Snapshot { workers: workers.collect(), queue_pairs: Vec::new(), port, members }
    }
}

impl QueuePairSnapshot {
    pub(super) fn take(engine: &Engine, number: Qpn) -> Self {
        engine.with_queue_pair(number, |it| Self::copy(it))(engine.home_of(number))
    }

    /// A worker only copies numbers. The result makes the text on another thread, given the worker's index.
    fn copy(it: &QueuePair) -> impl FnOnce(usize) -> Self + Send + use<> {
        let settings = it.settings();
        let peer = settings.path.as_ref().map(|path| (path.envelope.addressing().destination, settings.peer));
        let (number, service, state, counters) = (it.number(), it.service(), it.state(), it.counters());
        move |worker| Self {
            number: number.get(),
            service: service.to_string(),
            state: state.to_string(),
            worker,
            peer: peer.map(|(gid, _)| gid.ip().to_string()),
            peer_number: peer.map(|(_, number)| number.get()),
            counters: counts(counters.iter()),
        }
    }
}

impl Snapshot {
    /// The sum over the workers.
    pub fn total(&self) -> WorkerSnapshot {
        let mut total = WorkerSnapshot::default();
        for worker in &self.workers {
            for (sums, counts) in [(&mut total.counters, &worker.counters), (&mut total.drops, &worker.drops)]
            {
                for (name, &count) in counts {
                    let sum = sums.entry(name.clone()).or_default();
                    *sum = sum.saturating_add(count);
                }
            }
        }
        total
    }

    /// Root may read a snapshot that any user made, and prints these names as they are.
    pub(super) fn has_plain_names(&self) -> bool {
        let of_workers = self.workers.iter().flat_map(|worker| [&worker.counters, &worker.drops]);
        let all = of_workers.chain(self.queue_pairs.iter().map(|queue_pair| &queue_pair.counters));
        all.flat_map(Counts::keys)
            .flat_map(|name| name.bytes())
            .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
    }
}

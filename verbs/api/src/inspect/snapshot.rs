//! A device's counters at one moment. They travel by name, so that a tool can show counters that are
//! newer than it is.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::device::{Adapter, QueuePairRecord};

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
    /// The state of its one port.
    pub port: PortSnapshot,
    /// The processes whose frames it passes on, if it owns its interface.
    pub members: Option<Vec<MemberSnapshot>>,
}

/// A device's port.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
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
    /// `None` if the owner's user namespace does not map the user.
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
    /// The QPN, whose top byte is its process's block.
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

impl From<QueuePairRecord> for QueuePairSnapshot {
    fn from(QueuePairRecord { number, service, state, worker, peer, counters }: QueuePairRecord) -> Self {
        Self {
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
    /// Of a device with the queue pairs that it has now, and those that it had `before`.
    pub(super) fn take(adapter: &Adapter, before: Vec<QueuePairRecord>) -> Self {
        let totals = Self::take_totals(adapter);
        let mut records = adapter.engine.with_each_queue_pair(|worker, it| QueuePairRecord::of(worker, it));
        records.extend(before);
        records.sort_by_key(|record| record.number.get());
        Self { queue_pairs: records.into_iter().map(Into::into).collect(), ..totals }
    }

    /// Without the queue pairs, so it costs the workers the same however many they have.
    pub(super) fn take_totals(adapter: &Adapter) -> Self {
        let workers = adapter.engine.counters().into_iter().map(|counters| WorkerSnapshot {
            counters: counts(counters.iter()),
            drops: counts(counters.drops.iter().map(|(reason, count)| (reason.name(), count))),
        });
        let members = adapter.link.share().and_then(|share| share.members()).map(|mut members| {
            members.sort();
            members
                .iter()
                .map(|&(block, it)| MemberSnapshot { block, pid: it.process, uid: it.user })
                .collect()
        });
        let status = adapter.port.status();
        let port = PortSnapshot { up: status.up, mtu_bytes: status.mtu.bytes() };
        Self { workers: workers.collect(), queue_pairs: Vec::new(), port, members }
    }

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

//! A device's counters at one moment. They travel by name, so that a tool can show counters that are
//! newer than it is.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use xroce_datapath::engine::Engine;

/// Counts by name. A name holds only lower-case letters, digits and underscores.
pub type Counts = BTreeMap<String, u64>;

/// What a device has counted since it was opened.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Snapshot {
    /// Its workers, in order.
    pub workers: Vec<WorkerSnapshot>,
    /// Its queue pairs, in order of number.
    pub queue_pairs: Vec<QueuePairSnapshot>,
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

fn counts(named: impl Iterator<Item = (&'static str, u64)>) -> Counts {
    named.map(|(name, count)| (name.to_owned(), count)).collect()
}

impl Snapshot {
    /// Workers only copy numbers; the text is made on the calling thread.
    pub(super) fn take(engine: &Engine) -> Self {
        let workers = engine.counters().into_iter().map(|counters| WorkerSnapshot {
            counters: counts(counters.iter()),
            drops: counts(counters.drops.iter().map(|(reason, count)| (reason.name(), count))),
        });
        let copies = engine.with_each_queue_pair(|worker, it| {
            let settings = it.settings();
            let peer =
                settings.path.as_ref().map(|path| (path.envelope.addressing().destination, settings.peer));
            (worker, it.number(), it.service(), it.state(), peer, it.counters())
        });
        let mut queue_pairs: Vec<_> = copies
            .into_iter()
            .map(|(worker, number, service, state, peer, counters)| QueuePairSnapshot {
                number: number.get(),
                service: service.to_string(),
                state: state.to_string(),
                worker,
                peer: peer.map(|(gid, _)| gid.ip().to_string()),
                peer_number: peer.map(|(_, number)| number.get()),
                counters: counts(counters.iter()),
            })
            .collect();
        queue_pairs.sort_by_key(|queue_pair| queue_pair.number);
        Self { workers: workers.collect(), queue_pairs }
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

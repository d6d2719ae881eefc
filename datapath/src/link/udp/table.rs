//! The device's addresses, which change while workers read them.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::sync::Mutex;
use crate::wire::Gid;

/// An interface that holds addresses of the device: its own, a VLAN above it, or its bridge or bond.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Holder {
    pub ifindex: u32,
    pub vlan: Option<u16>,
    pub mac: [u8; 6],
}

/// The addresses at one moment.
#[derive(Default)]
pub struct Table {
    /// The index of the holder of each, by the address and its VLAN.
    pub own: FxHashMap<(Gid, Option<u16>), u32>,
    /// What no datagram from the network may have as its source.
    pub host: FxHashSet<Gid>,
}

#[derive(Default)]
pub(super) struct Published {
    latest: Mutex<Arc<Table>>,
    version: AtomicU64,
}

impl Published {
    pub fn set(&self, table: Table) {
        *self.latest.lock() = Arc::new(table);
        self.version.fetch_add(1, Release);
    }
}

/// A worker's hold on the table, which takes a lock only after a change.
pub(super) struct View {
    published: Arc<Published>,
    table: Arc<Table>,
    version: u64,
}

impl View {
    pub fn new(published: &Arc<Published>) -> Self {
        Self { published: Arc::clone(published), table: Arc::default(), version: 0 }
    }

    #[inline]
    pub fn get(&mut self) -> &Table {
        let version = self.published.version.load(Acquire);
        if version != self.version {
            (self.version, self.table) = (version, Arc::clone(&self.published.latest.lock()));
        }
        &self.table
    }
}

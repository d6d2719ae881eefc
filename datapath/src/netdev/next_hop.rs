//! The MAC that frames to a peer go to, shared between the monitor thread and the workers.
//!
//! Workers only load and set atomics. A MAC, once known, is replaced but never forgotten: the kernel
//! sees none of our traffic, so it ages out entries that are in full use.

use std::net::IpAddr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Condvar, PoisonError};
use std::time::Duration;

use crate::sync::Mutex;
use crate::thread::Waker;

/// An Ethernet address.
pub type Mac = [u8; 6];

/// A MAC as `ip` prints it.
pub fn mac_text(mac: Mac) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}

/// A neighbour that does not answer.
#[derive(Debug, thiserror::Error)]
#[error(
    "{address} does not answer on {} ({}); check that it is up, and on the same network and VLAN",
    .interface.escape_debug(), .vlan.map_or("untagged".to_owned(), |id| format!("VLAN {id}"))
)]
pub struct NoNeighbour {
    address: IpAddr,
    interface: String,
    vlan: Option<u16>,
}

/// A neighbour: the peer itself, or the gateway that leads to it.
#[derive(Debug)]
pub struct NextHop {
    ip: Mutex<IpAddr>,
    /// Six bytes of MAC, then a byte that is 1 once they are known.
    mac: AtomicU64,
    failed: AtomicBool,
    /// Set until the probe that it asks for is over, which is what limits the rate.
    suspected: AtomicBool,
    /// Counts failures, so that a waiter sees one even if a new attempt has begun since.
    failures: Mutex<u64>,
    settled: Condvar,
    interface: String,
    vlan: Option<u16>,
    monitor: Option<Arc<Waker>>,
}

impl NextHop {
    /// Longer than the kernel takes to give up on a neighbour.
    pub const PATIENCE: Duration = Duration::from_secs(4);

    /// A next hop that never changes, and involves no kernel.
    pub fn fixed(ip: IpAddr, mac: Mac) -> Arc<Self> {
        let hop = Self::new(ip, String::new(), None, None);
        hop.learn(mac);
        hop
    }

    /// One that a monitor resolves, which is woken whenever it is suspected.
    pub fn unresolved(ip: IpAddr, interface: &str, vlan: Option<u16>, monitor: Arc<Waker>) -> Arc<Self> {
        Self::new(ip, interface.to_owned(), vlan, Some(monitor))
    }

    fn new(ip: IpAddr, interface: String, vlan: Option<u16>, monitor: Option<Arc<Waker>>) -> Arc<Self> {
        let (mac, failed, suspected, failures, settled) = Default::default();
        Arc::new(Self {
            ip: Mutex::new(ip),
            mac,
            failed,
            suspected,
            failures,
            settled,
            interface,
            vlan,
            monitor,
        })
    }

    /// It changes when the route [moves](Self::move_to).
    pub fn ip(&self) -> IpAddr {
        *self.ip.lock()
    }

    /// The route now leads through another neighbour. Frames go to the old one until its MAC is known.
    pub fn move_to(&self, ip: IpAddr) {
        *self.ip.lock() = ip;
        self.start_afresh();
    }

    /// The last MAC that the neighbour was known by.
    #[inline]
    pub fn mac(&self) -> Option<Mac> {
        let [mac @ .., known, _] = self.mac_word().to_le_bytes();
        (known != 0).then_some(mac)
    }

    /// The same in the six low bytes of a word, which are zeros until it is known.
    #[inline]
    pub(crate) fn mac_word(&self) -> u64 {
        self.mac.load(Relaxed)
    }

    /// Whether the neighbour has never answered, and three seconds of asking are over. It stays so
    /// until an answer comes, or a new route to the neighbour starts afresh.
    #[inline]
    pub fn failed(&self) -> bool {
        self.failed.load(Acquire)
    }

    /// Blocks until the MAC is known, resolution fails or `timeout` passes.
    pub fn wait(&self, timeout: Duration) -> Result<Mac, NoNeighbour> {
        let failures = self.failures.lock();
        let before = *failures;
        let pending = |failures: &mut u64| self.mac().is_none() && !self.failed() && *failures == before;
        drop(
            self.settled
                .wait_timeout_while(failures, timeout, pending)
                .unwrap_or_else(PoisonError::into_inner),
        );
        self.mac().ok_or_else(|| self.absent())
    }

    /// The error that describes this neighbour not answering.
    pub fn absent(&self) -> NoNeighbour {
        NoNeighbour { address: self.ip(), interface: self.interface.clone(), vlan: self.vlan }
    }

    /// Has the kernel ask for the MAC again. It neither blocks nor allocates, and while a probe is
    /// under way or recent it is a single load.
    #[inline]
    pub fn suspect(&self) {
        if let Some(monitor) = &self.monitor
            && !self.suspected.load(Relaxed)
            && !self.suspected.swap(true, Release)
        {
            monitor.wake();
        }
    }

    /// Whether it asks for a probe.
    pub fn is_suspected(&self) -> bool {
        self.suspected.load(Acquire)
    }

    /// Takes the MAC that the kernel has found.
    pub fn learn(&self, [a, b, c, d, e, f]: Mac) {
        let _failures = self.failures.lock();
        self.mac.store(u64::from_le_bytes([a, b, c, d, e, f, 1, 0]), Relaxed);
        self.failed.store(false, Release);
        self.settled.notify_all();
    }

    /// Ends a probe, as a failure if there is still no MAC.
    pub fn conclude(&self) {
        let mut failures = self.failures.lock();
        self.suspected.store(false, Release);
        if self.mac().is_none() {
            *failures += 1;
            self.failed.store(true, Release);
            self.settled.notify_all();
        }
    }

    /// Forgets an earlier failure, and probes.
    pub fn start_afresh(&self) {
        let _failures = self.failures.lock();
        self.failed.store(false, Release);
        self.suspect();
    }
}

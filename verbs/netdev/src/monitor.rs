//! The thread that keeps an interface's state and next hops current.
//!
//! A notification about links, addresses, routes or channels is only a hint to read the tables again, so a lost one is
//! handled like any other. The subscription precedes the first reading, so no change falls between.

use std::collections::HashSet;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fs, io};

use xroce_datapath::descriptors::Kept;
use xroce_datapath::netdev::netlink::Netlink;
use xroce_datapath::netdev::{receive_queues, speed_mbps};
use xroce_datapath::sync::Mutex;
use xroce_datapath::thread::{Sleeper, Waker};
use xroce_datapath::time::Nanos;

use crate::link::{Address, Link, is_link_local, open_netlink};
use crate::neighbour::{Entry, Neighbours};
use crate::topology::{Device, Topology};
use crate::{LinkState, NetdevError, sys};

/// The pause before reading the tables again after a failure.
const RETRY: Duration = Duration::from_millis(100);

/// The least time between two look-ups of every route in use, since a router's tables never rest.
const REROUTE_INTERVAL: Duration = Duration::from_millis(100);

/// Datagrams taken in one turn, so that a storm of them cannot hold up probes or shutdown.
const NOTIFICATION_BATCH: usize = 256;

/// One lock covers both, so that a MAC read by request cannot overwrite a newer announced one.
pub(crate) struct Kernel {
    pub netlink: Netlink,
    pub neighbours: Neighbours,
}

type Watcher = Arc<dyn Fn(&LinkState) + Send + Sync>;

/// What an interface and its thread share. No lock is held while another is taken, or a watcher runs.
pub(crate) struct Shared {
    pub kernel: Mutex<Kernel>,
    pub state: Mutex<LinkState>,
    pub watchers: Mutex<Vec<Watcher>>,
    pub alarm: Arc<Waker>,
    /// Sends nothing: it is asked for the namespace's default TTL.
    pub ipv4_socket: Kept<OwnedFd>,
    device: Device,
    stopping: AtomicBool,
}

impl Shared {
    /// The state now, unless the device has gone, and the interfaces that it depends on.
    pub fn read(&self, netlink: &mut Netlink) -> Result<(Option<LinkState>, Vec<u32>), NetdevError> {
        let topology = Topology::read(netlink)?;
        Ok((state_of(&topology, self.device, netlink), topology.related(self.device)))
    }
}

/// Stops the thread on drop.
pub(crate) struct Monitor {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
    process: u32,
}

impl Monitor {
    pub fn start(name: &str) -> Result<(Arc<Shared>, Self), NetdevError> {
        let notifications = open_netlink(&[
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_NEIGH,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV6_RULE,
            libc::RTNLGRP_NEXTHOP,
        ])?;
        let settings = Netlink::ethtool_monitor().ok();
        let mut netlink = open_netlink(&[])?;
        let topology = Topology::read(&mut netlink)?;
        let device = topology.device(name)?;
        let state = state_of(&topology, device, &netlink);
        let shared = Arc::new(Shared {
            kernel: Mutex::new(Kernel { netlink, neighbours: Neighbours::default() }),
            state: Mutex::new(state.ok_or_else(|| NetdevError::Removed { interface: name.to_owned() })?),
            watchers: Mutex::default(),
            alarm: Arc::new(Waker::new().map_err(NetdevError::system("make an eventfd"))?),
            ipv4_socket: sys::udp_socket([0; 4].into()).map_err(NetdevError::system("open a UDP socket"))?,
            device,
            stopping: AtomicBool::new(false),
        });
        let related = topology.related(device);
        let follower = Follower {
            shared: Arc::clone(&shared),
            notifications,
            settings,
            related,
            outdated: false,
            reroute_at: None,
        };
        let thread = xroce_datapath::thread::spawn("xroce-netdev".into(), || follower.run())
            .map_err(NetdevError::system("start a thread"))?;
        Ok((Arc::clone(&shared), Self { shared, thread: Some(thread), process: std::process::id() }))
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if self.process != std::process::id() {
            // A forked child has the handle but not the thread.
            return std::mem::forget(thread);
        }
        self.shared.stopping.store(true, Ordering::Release);
        self.shared.alarm.wake();
        // A watcher may hold the last reference to the interface.
        if thread.thread().id() != thread::current().id() {
            let _ = thread.join();
        }
    }
}

pub(crate) fn state_of(topology: &Topology, device: Device, netlink: &Netlink) -> Option<LinkState> {
    let mut state = topology.state(device)?;
    if accepts_local(&state) {
        state.host_addresses.retain(|&ip| state.addresses.iter().any(|own| own.ip == ip));
    }
    let receive_queues = receive_queues(netlink, &state.netdev().name);
    Some(LinkState { speed_mbps: speed_mbps(netlink, &state.name), receive_queues, ..state })
}

/// Whether the host is set up to hear its other interfaces over the wire, as when a cable joins two ports.
fn accepts_local(state: &LinkState) -> bool {
    let names: HashSet<_> = state.addresses.iter().map(|own| own.interface.as_str()).chain(["all"]).collect();
    let setting = |name| fs::read(format!("/proc/sys/net/ipv4/conf/{name}/accept_local"));
    names.into_iter().flat_map(setting).any(|value| value != b"0\n")
}

/// The thread's own half.
struct Follower {
    shared: Arc<Shared>,
    notifications: Netlink,
    /// Tells of what `ethtool` changes, where the kernel can.
    settings: Option<Netlink>,
    /// The interfaces whose news matters. A host of containers has much that does not.
    related: Vec<u32>,
    outdated: bool,
    /// When to look the routes up again, if any may have changed.
    reroute_at: Option<Instant>,
}

impl Follower {
    fn run(mut self) {
        let mut sleeper = Sleeper::default();
        loop {
            if self.shared.stopping.load(Ordering::Acquire) {
                return self.shared.kernel.lock().neighbours.abandon();
            }
            self.take_settings();
            self.take_notifications();
            if self.outdated {
                self.outdated = self.read_again().is_err();
            }
            let next_step = {
                let Kernel { netlink, neighbours } = &mut *self.shared.kernel.lock();
                if self.reroute_at.take_if(|due| *due <= Instant::now()).is_some() {
                    neighbours.reroute(netlink);
                }
                neighbours.probe(netlink, Instant::now())
            };
            let until_step = next_step
                .into_iter()
                .chain(self.reroute_at)
                .min()
                .map(|due| due.saturating_duration_since(Instant::now()));
            let limit = until_step.into_iter().chain(self.outdated.then_some(RETRY)).min();
            for netlink in self.settings.iter().chain([&self.notifications]) {
                sleeper.watch(netlink.as_fd().as_raw_fd());
            }
            sleeper.sleep(&self.shared.alarm, limit.map_or(Nanos::FOREVER, |it| Nanos(it.as_nanos() as u64)));
        }
    }

    /// What has changed does not matter: any news, or the loss of some, is a reason to read again.
    fn take_settings(&mut self) {
        let Some(settings) = &mut self.settings else { return };
        for _ in 0..NOTIFICATION_BATCH {
            match settings.notifications(|_, _| ()) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                _ => self.outdated = true,
            }
        }
    }

    fn take_notifications(&mut self) {
        let Self { shared, notifications, related, outdated, reroute_at, .. } = self;
        let mut overran = false;
        for taken in 0.. {
            // After an overrun the queue holds news older than what was lost, and the kernel reports
            // no further loss until it is empty. It adds nothing meanwhile, so this ends.
            if taken >= NOTIFICATION_BATCH && !overran {
                return;
            }
            let result = notifications.notifications(|kind, payload| match kind {
                libc::RTM_NEWLINK | libc::RTM_DELLINK => {
                    let links = Link::parse(payload)
                        .into_iter()
                        .flat_map(|link| [Some(link.ifindex), link.parent(), link.master]);
                    *outdated |= links.flatten().any(|ifindex| related.contains(&ifindex));
                }
                libc::RTM_NEWADDR | libc::RTM_DELADDR => {
                    *outdated |= Address::parse(payload)
                        .is_some_and(|it| related.contains(&it.ifindex) || !is_link_local(it.ip));
                }
                libc::RTM_NEWNEIGH => {
                    if let Some(entry) = Entry::parse(payload) {
                        shared.kernel.lock().neighbours.update(&entry);
                    }
                }
                libc::RTM_DELNEIGH | libc::RTM_GETNEIGH => {}
                _ => _ = reroute_at.get_or_insert_with(|| Instant::now() + REROUTE_INTERVAL),
            });
            match result {
                Ok(()) => {}
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(error) => {
                    *outdated = true;
                    if overran || error.raw_os_error() != Some(libc::ENOBUFS) {
                        return;
                    }
                    overran = true;
                }
            }
        }
    }

    fn read_again(&mut self) -> Result<(), NetdevError> {
        let old = self.shared.state.lock().clone();
        // An interface that comes back under the same index has lost its program and its sockets.
        if !old.exists {
            return Ok(());
        }
        let new = {
            let Kernel { netlink, neighbours } = &mut *self.shared.kernel.lock();
            let new;
            (new, self.related) = self.shared.read(netlink)?;
            neighbours.refresh(netlink);
            self.reroute_at.get_or_insert_with(Instant::now);
            new
        };
        let gone = || LinkState {
            up: false,
            is_retraining: false,
            exists: false,
            speed_mbps: None,
            addresses: Vec::new(),
            ..old.clone()
        };
        let new = new.unwrap_or_else(gone);
        if new != old {
            self.shared.state.lock().clone_from(&new);
            let watchers = self.shared.watchers.lock().clone();
            watchers.iter().for_each(|watcher| watcher(&new));
        }
        Ok(())
    }
}

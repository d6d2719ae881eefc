//! The device's one port, kept in step with the kernel's view of the interface.

use std::sync::{Arc, Weak};

use xroce_datapath::engine::Engine;
use xroce_datapath::queue::{Cause, Event};
use xroce_datapath::sync::Mutex;
use xroce_datapath::wire::Mtu;
use xroce_netdev::{LinkState, LocalAddress, Route};
use xroce_share::ShareHandle;

use super::gids::{GidEntry, GidTable};
use super::link::Link;
use crate::error::Explain;
use crate::events::EventQueue;
use crate::{AsyncEvent, Error, ErrorKind, Result, Source, diagnostics};

/// The state of a device's port.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortStatus {
    /// The interface that frames pass through, or its active-backup bond.
    pub interface: String,
    /// The kernel's index of that interface.
    pub interface_index: u32,
    /// The interface's Ethernet address.
    pub mac: [u8; 6],
    /// Whether it is up, has carrier, and has an owner.
    pub up: bool,
    /// The largest path MTU that it carries.
    #[doc(alias = "active_mtu")]
    pub mtu: Mtu,
    /// The interface's MTU, as `ip link` shows it.
    pub link_mtu_bytes: u32,
    /// Its speed, when the driver knows it.
    pub speed_mbps: Option<u32>,
    /// How many receive queues it has, which is the most [workers](crate::Config::workers) on AF_XDP.
    pub receive_queues: u32,
}

impl PortStatus {
    /// The device's GUID: the modified EUI-64 of its MAC.
    #[doc(alias("ibv_get_device_guid", "node_guid"))]
    pub fn guid(&self) -> u64 {
        let [a, b, c, d, e, f] = self.mac;
        u64::from_be_bytes([a ^ 2, b, c, 0xff, 0xfe, d, e, f])
    }

    pub(super) fn of(link: &LinkState, max_packet_bytes: u32) -> Self {
        Self {
            interface: link.name.clone(),
            interface_index: link.ifindex,
            mac: link.mac,
            up: link.up && link.exists,
            mtu: Mtu::largest_for_link(link.mtu.min(max_packet_bytes)).unwrap_or(Mtu::Bytes256),
            link_mtu_bytes: link.mtu,
            speed_mbps: link.speed_mbps,
            receive_queues: link.receive_queues,
        }
    }
}

pub(crate) struct PortState {
    engine: Arc<Engine>,
    share: Option<Arc<ShareHandle>>,
    max_packet_bytes: u32,
    known: Mutex<Known>,
    subscribers: Mutex<Vec<Weak<EventQueue<AsyncEvent>>>>,
}

struct Known {
    link: LinkState,
    gids: GidTable,
    /// About the addresses that the table has no room for.
    gid_complaint: Option<String>,
    /// Why a server cannot go on.
    outgrown: Option<String>,
    /// False while the interface has no owner that will carry our frames.
    in_reach: bool,
    /// By an injected flap.
    is_held_down: bool,
}

impl Known {
    fn is_up(&self) -> bool {
        self.link.up && self.link.exists && self.in_reach && !self.is_held_down
    }
}

impl PortState {
    pub(super) fn follow(link: &Link, engine: &Arc<Engine>) -> Result<Arc<Self>> {
        let port = Arc::new(Self {
            engine: Arc::clone(engine),
            share: link.share().cloned(),
            max_packet_bytes: link.max_packet_bytes(),
            known: Mutex::new(Known {
                link: link.state(),
                gids: GidTable::new(link.backend()),
                gid_complaint: None,
                outgrown: None,
                in_reach: true,
                is_held_down: false,
            }),
            subscribers: Mutex::default(),
        });
        // Holding the lock makes a change that comes meanwhile wait its turn.
        let mut known = port.known.lock();
        if let Link::Network { interface, share, .. } = link {
            let weak = Arc::downgrade(&port);
            share.handle.watch(move |in_reach| {
                weak.upgrade()
                    .inspect(|port| port.change(&mut port.known.lock(), |known| known.in_reach = in_reach));
            });
            let port = Arc::clone(&port);
            interface.watch(Box::new(move |state| {
                port.update(&mut port.known.lock(), state).unwrap_or_else(diagnostics::say)
            }));
        }
        port.update(&mut known, &link.state())?;
        drop(known);
        port.check_mtu(Mtu::Bytes256, None)?;
        Ok(port)
    }

    pub(super) fn subscribe(&self, events: &Arc<EventQueue<AsyncEvent>>) {
        let mut subscribers = self.subscribers.lock();
        subscribers.retain(|subscriber| subscriber.strong_count() != 0);
        subscribers.push(Arc::downgrade(events));
    }

    fn update(&self, known: &mut Known, link: &LinkState) -> Result<()> {
        let existed = known.link.exists;
        let changed = known.gids.update(&link.addresses);
        let table: Vec<_> = known.gids.entries().cloned().collect();
        let complaint =
            GidEntry::complaint_about(link, &table).map(|(detail, remedy)| format!("{detail}; {remedy}"));
        if complaint != known.gid_complaint {
            complaint.iter().for_each(diagnostics::say);
            known.gid_complaint = complaint;
        }
        let addresses = table.into_iter().map(|entry| entry.address).collect();
        let steered = self
            .share
            .as_ref()
            .map_or(Ok(()), |share| share.set_link(LinkState { addresses, ..link.clone() }));
        let steered = match steered {
            Err(xroce_share::Error::Outgrown(message)) => {
                known.outgrown = Some(message);
                self.raise(Event::DeviceFatal);
                Ok(())
            }
            steered => steered.map_err(Explain::explain),
        };
        self.change(known, |known| known.link = link.clone());
        if changed {
            self.raise(Event::GidChange);
        }
        if existed && !link.exists {
            self.engine.with_each_queue_pair(|_, queue_pair| queue_pair.abort(Cause::InterfaceGone));
            self.raise(Event::DeviceFatal);
        }
        steered
    }

    /// Makes a change that may take the port up or down.
    fn change(&self, known: &mut Known, change: impl FnOnce(&mut Known)) {
        let (was_up, old_mtu) = (known.is_up(), known.link.mtu);
        change(known);
        // Without an owner the engine has no ports, which it sees for itself.
        self.engine.set_link_up(known.link.up && known.link.exists);
        // No event is defined for a new MTU, and this is the one that makes programs query the port.
        if known.is_up() != was_up || was_up && known.link.mtu != old_mtu {
            self.raise(if known.is_up() { Event::PortActive } else { Event::PortDown });
        }
    }

    /// Changes only what the port reports. The link keeps its carrier, which other processes may depend on.
    pub fn hold_down(&self, is_held_down: bool) {
        self.change(&mut self.known.lock(), |known| known.is_held_down = is_held_down);
    }

    pub fn is_held_down(&self) -> bool {
        self.known.lock().is_held_down
    }

    fn raise(&self, event: Event) {
        for events in self.subscribers.lock().iter().filter_map(Weak::upgrade) {
            events.post(0, AsyncEvent { event, source: Source::Device });
        }
    }

    pub fn status(&self) -> PortStatus {
        let known = self.known.lock();
        PortStatus { up: known.is_up(), ..PortStatus::of(&known.link, self.max_packet_bytes) }
    }

    pub fn is_removed(&self) -> bool {
        !self.known.lock().link.exists
    }

    pub fn outgrown(&self) -> Option<String> {
        self.known.lock().outgrown.clone()
    }

    pub fn gids(&self) -> Vec<GidEntry> {
        self.known.lock().gids.entries().cloned().collect()
    }

    /// Refuses to send from an address that has no entry, since no answer would be steered to it.
    pub fn check_source(&self, source: &LocalAddress) -> Result<()> {
        let known = self.known.lock();
        let is_listed =
            || known.gids.entries().any(|it| (it.address.ip, it.vlan()) == (source.ip, source.vlan));
        match &known.gid_complaint {
            Some(complaint) if !is_listed() => Err(Error::new(
                ErrorKind::AddressNotAvailable,
                format!("cannot send from {}: {complaint}", source.ip),
            )),
            _ => Ok(()),
        }
    }

    pub fn gid(&self, index: u32) -> Result<GidEntry> {
        let known = self.known.lock();
        if let Some(entry) = known.gids.entries().find(|entry| entry.index == index) {
            return Ok(entry.clone());
        }
        let existing: Vec<_> = known.gids.entries().map(GidEntry::to_string).collect();
        if existing.is_empty() {
            known.link.check_usable().map_err(Explain::explain)?;
        }
        Err(Error::invalid(format!("GID index {index} does not exist; use one of {}", existing.join(", "))))
    }

    /// The largest path MTU for frames from `source`, or from the interface itself.
    pub fn largest_mtu(&self, source: Option<&LocalAddress>) -> Option<Mtu> {
        Mtu::largest_for_link(self.link_mtu(source).1.min(self.max_packet_bytes))
    }

    /// The same for frames that take this route, or the smallest of all if none fits.
    pub fn largest_mtu_by(&self, route: &Route) -> Mtu {
        self.largest_mtu(Some(&route.source)).min(Mtu::largest_for_link(route.mtu)).unwrap_or(Mtu::Bytes256)
    }

    /// Refuses a path MTU that the interface or the route has no room for.
    pub fn check_route_mtu(&self, mtu: Mtu, route: &Route, destination: std::net::IpAddr) -> Result<()> {
        self.check_mtu(mtu, Some(&route.source))?;
        if mtu.link_mtu_bytes() <= route.mtu {
            return Ok(());
        }
        let fits = Mtu::largest_for_link(route.mtu).map_or("none".to_owned(), |largest| largest.to_string());
        Err(Error::invalid(format!(
            "path MTU {mtu} does not fit the route to {destination}, whose MTU is {}; the largest that fits is {fits}, \
             and `ip route get {destination}` shows the route",
            route.mtu
        )))
    }

    fn check_mtu(&self, mtu: Mtu, source: Option<&LocalAddress>) -> Result<()> {
        let largest = self.largest_mtu(source);
        if largest >= Some(mtu) {
            return Ok(());
        }
        let ((name, link_mtu), needed) = (self.link_mtu(source), mtu.link_mtu_bytes());
        let (name, fits) =
            (name.escape_debug(), largest.map_or("none".to_owned(), |largest| largest.to_string()));
        Err(match link_mtu < needed {
            true => Error::invalid(format!(
                "path MTU {mtu} does not fit {name}, whose MTU is {link_mtu}; the largest that fits is {fits}, \
                 and {mtu} needs a link MTU of {needed} (`ip link set {name} mtu {needed}` on both ends)"
            )),
            false => Error::invalid(format!(
                "path MTU {mtu} needs multi-buffer AF_XDP, which {name} was opened without; the largest that fits is {fits}, \
                 and {mtu} needs Linux 6.6, and in zero-copy mode a link MTU of {needed} from the start"
            )),
        })
    }

    fn link_mtu(&self, source: Option<&LocalAddress>) -> (String, u32) {
        let link = &self.known.lock().link;
        match source {
            Some(source) if source.mtu < link.mtu => (source.interface.clone(), source.mtu),
            _ => (link.name.clone(), link.mtu),
        }
    }
}

//! Hosts, and the three ways to join them: back to back, by a bridge, and by a router.
//!
//! Host `n` of subnet `s` is 198.18.`s`.`n`/24 and 2001:db8:0:`s`::`n`/64. Only a router has a second
//! subnet. A constructor returns when frames flow, and neighbour tables are still cold then.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::Deref;
use std::sync::atomic::{AtomicU8, Ordering};

use crate::{Capture, LIMIT, Namespace, Process, eventually};

/// The name of every host's interface.
pub const INTERFACE: &str = "eth0";

/// The shape of a veth pair.
#[derive(Clone, Copy, Debug)]
pub struct Wire {
    /// The IP MTU.
    pub mtu: u32,
    /// Receive and transmit queues at each end.
    pub queues: u32,
}

impl Default for Wire {
    /// One queue, with room for RoCE MTU 4096.
    fn default() -> Self {
        Self { mtu: 4200, queues: 1 }
    }
}

/// A namespace with one interface, [`INTERFACE`].
#[derive(Debug)]
pub struct Host {
    namespace: Namespace,
    /// In 198.18.0.0/15, which is reserved for benchmarks.
    pub ipv4: Ipv4Addr,
    /// In 2001:db8::/32, which is reserved for documentation.
    pub ipv6: Ipv6Addr,
    /// The link-local address that the kernel derives from the MAC.
    pub link_local: Ipv6Addr,
    /// It ends in the subnet and the host's number.
    pub mac: [u8; 6],
}

impl Deref for Host {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

impl Host {
    fn new(subnet: u8, number: u8) -> Self {
        let (ipv4, ipv6) = addresses(subnet, number);
        Self {
            namespace: Namespace::new(&format!("host{number}")),
            ipv4,
            ipv6,
            link_local: Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0xff, 0xfe00, u16::from_be_bytes([subnet, number])),
            mac: [2, 0, 0, 0, subnet, number],
        }
    }

    /// Makes the host's interface, whose other end is `port` in `far`, and leaves that end down.
    fn plug(&self, far: &Namespace, port: &str, Wire { mtu, queues }: Wire) {
        let shape = format!("mtu {mtu} numtxqueues {queues} numrxqueues {queues}");
        self.ip(&format!(
            "link add {INTERFACE} {shape} type veth peer name {port} {shape} netns {}",
            far.name()
        ));
        self.raise();
    }

    fn raise(&self) {
        let mac = self.mac.map(|byte| format!("{byte:02x}")).join(":");
        // A link flap would otherwise take the IPv6 address away.
        self.sysctl(&format!("net/ipv6/conf/{INTERFACE}/keep_addr_on_down"), "1");
        self.ip(&format!("link set {INTERFACE} address {mac} up"));
        assign(self, INTERFACE, (self.ipv4, self.ipv6));
    }
}

pub(crate) fn addresses(subnet: u8, number: u8) -> (Ipv4Addr, Ipv6Addr) {
    let ipv6 = Ipv6Addr::new(0x2001, 0xdb8, 0, subnet.into(), 0, 0, 0, number.into());
    (Ipv4Addr::new(198, 18, subnet, number), ipv6)
}

fn assign(namespace: &Namespace, interface: &str, (ipv4, ipv6): (Ipv4Addr, Ipv6Addr)) {
    namespace.ip(&format!("address add {ipv4}/24 dev {interface}"));
    namespace.ip(&format!("address add {ipv6}/64 dev {interface} nodad"));
}

/// Waits for carrier and for the link-local address, the last thing to follow it.
fn settle(namespace: &Namespace, interface: &str) {
    namespace.wait_for_carrier(interface);
    let show = format!("-6 address show dev {interface} scope link -tentative");
    eventually("a link-local address", || namespace.ip(&show).contains("fe80"));
}

/// Hosts 1 and 2, back to back.
pub fn veth_pair(wire: Wire) -> [Host; 2] {
    let [a, b] = [1, 2].map(|number| Host::new(0, number));
    a.plug(&b, INTERFACE, wire);
    b.raise();
    settle(&a, INTERFACE);
    settle(&b, INTERFACE);
    [a, b]
}

/// A namespace with the bridge `br0`, where frames can be lost and captured. Host `n` is on `port<n>`.
#[derive(Debug)]
pub struct Bridge {
    namespace: Namespace,
    pub(crate) wire: Wire,
    hosts: AtomicU8,
}

impl Deref for Bridge {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

impl Bridge {
    /// A bridge with nothing on it. It floods multicast.
    pub fn new(wire: Wire) -> Self {
        let namespace = Namespace::new("bridge");
        // The bridge is only a wire, and must add no chatter of its own.
        namespace.sysctl("net/ipv6/conf/default/disable_ipv6", "1");
        namespace.ip("link add br0 up type bridge mcast_snooping 0");
        Self { namespace, wire, hosts: AtomicU8::new(0) }
    }

    /// A bridge with hosts 1 to `N`.
    pub fn with_hosts<const N: usize>(wire: Wire) -> (Self, [Host; N]) {
        let bridge = Self::new(wire);
        let hosts = std::array::from_fn(|_| bridge.add_host());
        (bridge, hosts)
    }

    fn add_host(&self) -> Host {
        let (number, port) = self.next_port();
        let host = Host::new(0, number);
        host.plug(self, &port, self.wire);
        self.ip(&format!("link set {port} master br0 up"));
        settle(&host, INTERFACE);
        self.wait_for_forwarding(&port);
        host
    }

    pub(crate) fn next_port(&self) -> (u8, String) {
        let number = self.hosts.fetch_add(1, Ordering::Relaxed) + 1;
        (number, format!("port{number}"))
    }

    pub(crate) fn wait_for_forwarding(&self, port: &str) {
        let show = format!("-details link show dev {port}");
        eventually("the bridge to forward", || self.ip(&show).contains("state forwarding"));
    }

    /// From now on drops `percent` of RoCEv2 frames at random, in every direction. Needs `nft`.
    pub fn set_loss(&self, percent: f64) {
        const SCALE: u32 = 100_000;
        let kept = SCALE - (percent / 100.0 * f64::from(SCALE)).round() as u32;
        let chance = if kept == 0 { String::new() } else { format!("numgen random mod {SCALE} >= {kept}") };
        let rule =
            if kept == SCALE { String::new() } else { format!("udp dport 4791 {chance} counter drop") };
        let script = format!(
            "add table bridge lab; delete table bridge lab; \
             table bridge lab {{ chain loss {{ type filter hook forward priority 0; {rule}\n }}\n }}"
        );
        Process::spawn(self.command("nft").arg(script)).succeed(LIMIT);
    }

    /// How many frames were dropped since the last [`set_loss`](Self::set_loss).
    pub fn lost_frames(&self) -> u64 {
        let rules = self.sh("nft list table bridge lab");
        let count = rules.split_whitespace().skip_while(|word| *word != "packets").nth(1);
        count.map_or(0, |count| count.parse().expect("nft prints a number"))
    }

    /// Captures what crosses the bridge and matches a tcpdump `filter`, lost frames included.
    pub fn capture(&self, filter: &str) -> Capture {
        Capture::start(self, "br0", filter)
    }
}

/// A namespace that forwards between two subnets, as number 254 of each, on `port0` and `port1`.
#[derive(Debug)]
pub struct Router {
    namespace: Namespace,
}

impl Deref for Router {
    type Target = Namespace;

    fn deref(&self) -> &Namespace {
        &self.namespace
    }
}

impl Router {
    /// The router, with host 1 of subnet 0 and host 2 of subnet 1, whose default routes lead to it.
    pub fn with_hosts(wire: Wire) -> (Self, [Host; 2]) {
        let namespace = Namespace::new("router");
        namespace.sysctl("net/ipv4/ip_forward", "1");
        namespace.sysctl("net/ipv6/conf/all/forwarding", "1");
        let hosts = [0, 1].map(|subnet| {
            let (host, port) = (Host::new(subnet, subnet + 1), format!("port{subnet}"));
            let gateway = addresses(subnet, 254);
            host.plug(&namespace, &port, wire);
            namespace.ip(&format!("link set {port} address 02:00:00:00:{subnet:02x}:fe up"));
            assign(&namespace, &port, gateway);
            settle(&namespace, &port);
            settle(&host, INTERFACE);
            host.ip(&format!("route add default via {}", gateway.0));
            host.ip(&format!("route add default via {}", gateway.1));
            host
        });
        (Self { namespace }, hosts)
    }
}

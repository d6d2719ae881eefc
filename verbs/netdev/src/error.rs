//! What can be wrong with a network set-up, each in one line with its remedy.

use std::io;
use std::net::IpAddr;

/// Why an interface, a route or a neighbour cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its variant and fields are")]
pub enum NetdevError {
    #[error("there is no interface named {name:?}; choose one of {}", names(.existing))]
    NoSuchInterface { name: String, existing: Vec<String> },

    #[error("the sandbox's kernel has no XDP; use `--backend udp`")]
    Sandbox,

    #[error("{} is not an Ethernet interface, which AF_XDP needs; use `--backend udp`", text(.interface))]
    NotEthernet { interface: String },

    #[error(
        "{} is an ipvlan in L3 mode, which carries no Ethernet frames; use `--backend udp`, or L2 mode",
        text(.interface)
    )]
    RoutedIpvlan { interface: String },

    #[error("{} is a {kind}, and AF_XDP gets frames only on its ports; use {} instead", text(.interface), ports_or_advice(.ports))]
    Master { interface: String, kind: &'static str, ports: Vec<String> },

    #[error(
        "{} spreads traffic over its ports, and AF_XDP sees only one; use `--backend udp` or active-backup mode, \
         or free a port with `ip link set {port} nomaster` and use {port}",
        text(.bond), port = text(.port)
    )]
    BalancedBond { bond: String, port: String },

    #[error("{} was deleted or moved to another namespace; open it again once it is back", text(.interface))]
    Removed { interface: String },

    #[error(
        "the link on {name} is down; run `ip link set {name} up`, and check the cable and the other end",
        name = text(.interface)
    )]
    LinkDown { interface: String },

    #[error("{name} has no IP address; add one with `ip address add ADDRESS/PREFIX dev {name}`", name = text(.interface))]
    NoAddress { interface: String },

    #[error(
        "{name} has no {} address to reach {destination} from; add one with `ip address add ADDRESS/PREFIX dev {name}`",
        family(.destination), name = text(.interface)
    )]
    NoAddressOfFamily { interface: String, destination: IpAddr },

    #[error("{address} is not an address of {name}; choose one from `ip address show dev {name}`", name = text(.interface))]
    ForeignSource { address: IpAddr, interface: String },

    #[error(
        "the source {from} is {} and the destination {destination} is {}; use addresses of one family",
        family(.from), family(.destination)
    )]
    MixedFamilies { from: IpAddr, destination: IpAddr },

    #[error("{destination} is not the address of a host or a multicast group; give the peer's own address")]
    NotAHost { destination: IpAddr },

    #[error(
        "there is no route to {destination} through {name}; check the address, \
         or add one with `ip route add {destination} via GATEWAY dev {name}`",
        name = text(.interface)
    )]
    NoRoute { destination: IpAddr, interface: String },

    #[error(
        "the route to {destination} leaves by {other}, not {name}; use {other}, \
         or add a route with `ip route add {destination} via GATEWAY dev {name}`",
        name = text(.interface), other = text(.other)
    )]
    OtherInterface { destination: IpAddr, interface: String, other: String },

    #[error(
        "{destination} belongs to this host but not to {}; use the interface that holds it",
        text(.interface)
    )]
    OtherLocalAddress { destination: IpAddr, interface: String },

    #[error("{group} is not a multicast address; use one in 224.0.0.0/4 or ff00::/8")]
    NotMulticast { group: IpAddr },

    #[error("no permission to {action}; run as root, or with CAP_SYS_ADMIN and CAP_NET_ADMIN")]
    NotPermitted { action: &'static str },

    #[error(
        "a veth pair cannot have MTU {mtu} and {queues} queues; use an MTU of 68 to 65535 and 1 to 4096 queues"
    )]
    VethShape { mtu: u32, queues: u32 },

    #[error("cannot {action}: {error}")]
    System { action: &'static str, error: io::Error },
}

impl NetdevError {
    /// For `map_err`: a system call failed while trying to `action`.
    pub(crate) fn system<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Self {
        move |error| Self::System { action, error: error.into() }
    }

    /// The same, for a call that needs privileges.
    pub(crate) fn privileged<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Self {
        move |error| match error.into() {
            error if error.kind() == io::ErrorKind::PermissionDenied => Self::NotPermitted { action },
            error => Self::System { action, error },
        }
    }
}

/// The kernel allows control characters in an interface's name.
fn text(name: &str) -> String {
    name.escape_debug().to_string()
}

fn names(names: &[String]) -> String {
    const SHOWN: usize = 16;
    let shown = names.iter().take(SHOWN).map(|name| text(name)).collect::<Vec<_>>().join(", ");
    if names.len() > SHOWN { format!("{shown} and {} more", names.len() - SHOWN) } else { shown }
}

fn ports_or_advice(ports: &[String]) -> String {
    match ports {
        [] => "an Ethernet interface".to_owned(),
        [port] => text(port),
        _ => format!("the one of {} that leads to the peer", names(ports)),
    }
}

fn family(address: &IpAddr) -> &'static str {
    if address.is_ipv4() { "IPv4" } else { "IPv6" }
}

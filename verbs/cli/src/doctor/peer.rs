//! The checks of the way to a peer. Each is made only if the one before it passed.

use std::net::{IpAddr, ToSocketAddrs};

use xroce::Mtu;
use xroce_datapath::netdev::{NextHop, mac_text};
use xroce_netdev::{Interface, Route, echo};

use super::checks::word;
use super::finding::Finding;
use super::probe;

/// The way to `udp_port` is probed too, if one is given.
pub fn check(interface: &Interface, name: &str, udp_port: Option<u16>) -> Vec<(&'static str, Finding)> {
    let (peer, route) = match find_route(interface, name) {
        Ok(found) => found,
        Err(finding) => return vec![("route", finding)],
    };
    if route.local {
        return vec![("route", Finding::ok(format!("{peer} is this host")))];
    }
    let (source, next_hop) = (&route.source, route.next_hop.ip());
    let way = if next_hop == peer { "directly".to_owned() } else { format!("through {next_hop}") };
    let vlan = source.vlan.map_or(String::new(), |id| format!(" on VLAN {id}"));
    let mut findings = vec![("route", Finding::ok(format!("{} reaches {peer} {way}{vlan}", source.ip)))];
    match route.next_hop.wait(NextHop::PATIENCE) {
        Ok(mac) => {
            let mac = mac_text(mac);
            findings.push(("neighbour", Finding::ok(format!("{next_hop} is at {mac}"))));
            findings.push(("path_mtu", path_mtu(&route, peer)));
            findings.extend(udp_port.map(|port| ("udp_path", probe::check(source, peer, port))));
        }
        Err(error) => findings.push(("neighbour", Finding::from_error(error))),
    }
    findings
}

/// The first of the name's addresses that has a route.
fn find_route(interface: &Interface, name: &str) -> Result<(IpAddr, Route), Finding> {
    let mut outcome =
        Err(Finding::failure(format!("{name:?} is no known host"), "give the peer's IP address"));
    for peer in (name, 0).to_socket_addrs().into_iter().flatten().map(|address| address.ip().to_canonical()) {
        match interface.route(None, peer) {
            _ if peer.is_multicast() => {
                outcome = Err(Finding::failure(format!("{peer} is a group"), "give one host's address"))
            }
            Ok(route) => return Ok((peer, route)),
            Err(error) => outcome = Err(Finding::from_error(error)),
        }
    }
    outcome
}

fn path_mtu(route: &Route, peer: IpAddr) -> Finding {
    let (name, link_mtu) = (word(&route.source.interface), route.mtu);
    let sizes = (1..).map_while(Mtu::from_code).map(Mtu::link_mtu_bytes);
    let sizes: Vec<_> = sizes.filter(|&bytes| bytes <= link_mtu).collect();
    let carried = match echo::largest_answered(&route.source, peer, &sizes) {
        Ok(bytes) => bytes.and_then(Mtu::largest_for_link),
        Err(error) => {
            return Finding::warning(
                format!("not checked, since ping failed: {error}"),
                "run this with sudo",
            );
        }
    };
    match carried.zip(Mtu::largest_for_link(link_mtu)) {
        Some((carried, wanted)) if carried == wanted => {
            Finding::ok(format!("the path carries RoCE MTU {carried}"))
        }
        Some((carried, wanted)) => Finding::failure(
            format!("{name} offers RoCE MTU {wanted}, and the path carries only {carried}"),
            format!(
                "give the peer and every switch and router an MTU of {}, or run `ip link set {name} mtu {}`",
                wanted.link_mtu_bytes(),
                carried.link_mtu_bytes().max(link_mtu.min(1500))
            ),
        ),
        None => Finding::warning(
            format!("not checked, since {peer} answers no ping"),
            format!("see that it is up and admits ICMP, with `ping -M do -s 300 {peer}`"),
        ),
    }
}

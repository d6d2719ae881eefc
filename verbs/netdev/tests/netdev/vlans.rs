//! Many development kernels lack 802.1Q and bonding, so this binary runs itself in the guest.

use xroce_lab::{Bridge, GUEST_LIMIT, Guest, LIMIT, Wire, eventually, require_guest, veth_pair};

use crate::{assert_says, ip, open};

#[test]
fn vlans_and_bonds_work_in_the_guest() {
    require_guest!();
    let bridge = Bridge::new(Wire::default());
    let guest = Guest::boot(&bridge);
    let this = std::env::current_exe().unwrap();
    let output = guest.spawn(&format!("{this:?} --ignored vlans::")).succeed(GUEST_LIMIT);
    assert!(output.stdout.contains("2 passed"), "{output}");
}

#[test]
#[ignore = "runs in the guest"]
fn the_tag_follows_the_route() {
    let [a, b] = veth_pair(Wire::default());
    let parent = open(&a, "eth0");
    for (host, number) in [(&a, 1), (&b, 2)] {
        host.ip("link add link eth0 name eth0.7 mtu 1500 up type vlan id 7");
        host.ip(&format!("address add 198.18.7.{number}/24 dev eth0.7"));
    }
    eventually("the VLAN's two addresses", || parent.state().addresses.len() == 5);
    assert_eq!(parent.state().addresses[0].ip, a.ipv4);
    let route = parent.route(None, ip("198.18.7.2")).unwrap();
    assert_eq!((route.source.ip, route.source.vlan, route.source.mtu), (ip("198.18.7.1"), Some(7), 1500));
    assert_eq!(route.next_hop.wait(LIMIT).unwrap(), b.mac);
    assert_says(parent.route(Some(a.ipv4.into()), ip("198.18.7.2")), "leaves by eth0.7, not eth0");

    let vlan = open(&a, "eth0.7");
    let state = vlan.state();
    assert_eq!((&*state.name, &state.addresses[0]), ("eth0", &route.source));
    assert_eq!(
        parent
            .route_from(Some(&state.addresses[1]), b.link_local.into(), Default::default())
            .unwrap()
            .source
            .vlan,
        Some(7)
    );
    assert_says(vlan.route(None, ip("198.18.7.9")).unwrap().next_hop.wait(LIMIT), "on eth0.7 (VLAN 7)");

    a.ip("link delete eth0.7");
    eventually("the VLAN's addresses to go", || parent.state().addresses.len() == 3);
}

#[test]
#[ignore = "runs in the guest"]
fn a_bond_and_its_port_are_one_device() {
    let [a, b] = veth_pair(Wire::default());
    a.sh("ip address flush dev eth0; ip link set eth0 down
          ip link add bond7 up type bond mode active-backup; ip link set eth0 master bond7
          ip address add 198.18.0.1/24 dev bond7");
    a.wait_for_carrier("bond7");
    let (bond, port) = (open(&a, "bond7").state(), open(&a, "eth0"));
    assert_eq!(
        (&bond.xdp_obstacle, &*bond.netdev().name, port.state().ifindex),
        (&None, "eth0", bond.ifindex)
    );
    assert_eq!(port.route(None, b.ipv4.into()).unwrap().next_hop.wait(LIMIT).unwrap(), b.mac);

    a.sh("ip link add bond8 type bond mode balance-xor; ip link add eth1 master bond8 type veth peer name eth2");
    assert!(open(&a, "eth1").state().xdp_obstacle.unwrap().contains("`ip link set eth1 nomaster`"));
}

use super::*;

/// Links are numbered from 1, and given as name, kind, master and addresses.
fn topology(rows: &[(&str, Kind, Option<u32>, &[&str])]) -> Topology {
    let mut topology =
        Topology { links: Vec::new(), addresses: Vec::new(), bridge_vlans: Vec::new(), is_sandboxed: false };
    for (ifindex, &(name, kind, master, addresses)) in (1..).zip(rows) {
        let mac = [ifindex as u8; 6];
        topology.links.push(Link { ifindex, name: name.to_owned(), kind, master, mac, ..Link::default() });
        let address = |ip: &&str| Address {
            ifindex,
            ip: ip.parse().unwrap(),
            tentative: false,
            is_link_scoped: ip.starts_with("fe80"),
            is_deprecated: false,
            is_secondary: false,
        };
        topology.addresses.extend(addresses.iter().map(address));
    }
    topology
}

fn addresses(topology: &Topology, name: &str) -> Vec<String> {
    let state = topology.state(topology.device(name).unwrap()).unwrap();
    state.addresses.iter().map(|own| format!("{} {} {:?}", own.ip, own.interface, own.vlan)).collect()
}

fn refusal(topology: &Topology, name: &str) -> String {
    let obstacle = |device| topology.state(device).unwrap().xdp_obstacle.unwrap();
    topology.device(name).map_or_else(|error| error.to_string(), obstacle)
}

fn trunk() -> Topology {
    topology(&[
        ("eth0", Kind::Ethernet, None, &["fe80::1", "2001:db8::1", "198.18.0.9", "198.18.0.1"]),
        ("eth0.7", Kind::Vlan { parent: 1, id: 7 }, None, &["fe80::1", "198.18.7.1"]),
        ("eth0.7.8", Kind::Vlan { parent: 2, id: 8 }, None, &["198.18.8.1"]),
        ("eth1", Kind::Ethernet, None, &["198.19.0.1"]),
    ])
}

#[test]
fn a_device_lists_its_own_addresses_before_those_of_its_vlans() {
    let expected = [
        "198.18.0.9 eth0 None",
        "198.18.0.1 eth0 None",
        "2001:db8::1 eth0 None",
        "198.18.7.1 eth0.7 Some(7)",
        "fe80::1 eth0 None",
        "fe80::1 eth0.7 Some(7)",
    ];
    assert_eq!(addresses(&trunk(), "eth0"), expected);
}

#[test]
fn a_vlan_opens_its_parent_and_leads_the_addresses() {
    let trunk = trunk();
    assert_eq!(trunk.device("eth0.7").unwrap(), Device { ifindex: 1, named_vlan: Some(2) });
    let expected = ["198.18.7.1 eth0.7 Some(7)", "fe80::1 eth0.7 Some(7)", "198.18.0.9 eth0 None"];
    assert_eq!(addresses(&trunk, "eth0.7")[..3], expected);
}

#[test]
fn the_outer_tag_of_two_is_left_to_the_kernel() {
    assert_eq!(trunk().device("eth0.7.8").unwrap().ifindex, 2);
    assert_eq!(addresses(&trunk(), "eth0.7.8")[0], "198.18.8.1 eth0.7.8 Some(8)");
}

#[test]
fn the_hosts_addresses_leave_out_other_links_and_other_vrfs() {
    let host = topology(&[
        ("eth0", Kind::Ethernet, None, &["fe80::1", "198.18.0.1"]),
        ("eth1", Kind::Ethernet, None, &["fe80::2", "198.18.1.1", "2001:db8::1"]),
        ("eth2", Kind::Ethernet, Some(4), &["198.18.2.1"]),
        ("vrf", Kind::Ethernet, None, &[]),
    ]);
    let of = |name| format!("{:?}", host.state(host.device(name).unwrap()).unwrap().host_addresses);
    assert_eq!(of("eth0"), "[198.18.0.1, fe80::1, 198.18.1.1, 2001:db8::1]");
    assert_eq!(of("eth2"), "[198.18.2.1]");
}

fn bonded(kind: Kind) -> Topology {
    topology(&[
        ("eth0", Kind::Ethernet, Some(3), &["fe80::1"]),
        ("eth1", Kind::Ethernet, Some(3), &[]),
        ("bond0", kind, None, &["198.18.0.1"]),
        ("bond0.7", Kind::Vlan { parent: 3, id: 7 }, None, &["198.18.7.1"]),
    ])
}

#[test]
fn an_active_backup_bond_is_one_device_by_any_name_with_its_active_port_first() {
    let bonded = bonded(Kind::ActiveBackupBond { active: Some(2) });
    assert_eq!(addresses(&bonded, "eth0"), ["198.18.0.1 bond0 None", "198.18.7.1 bond0.7 Some(7)"]);
    for name in ["eth0", "eth1", "bond0", "bond0.7"] {
        let state = bonded.state(bonded.device(name).unwrap()).unwrap();
        let ports: Vec<_> = state.netdevs.iter().map(|it| &*it.name).collect();
        assert_eq!((&*state.name, &ports[..], state.xdp_obstacle), ("bond0", &["eth1", "eth0"][..], None));
    }
}

#[test]
fn a_port_of_a_vlan_aware_bridge_has_each_address_as_it_tags_that_vlan() {
    let mut bridged = topology(&[
        ("eth0", Kind::Ethernet, Some(2), &[]),
        ("br0", Kind::Bridge { is_vlan_aware: true }, None, &["198.18.1.1"]),
        ("br0.7", Kind::Vlan { parent: 2, id: 7 }, None, &["198.18.7.1"]),
        ("br0.8", Kind::Vlan { parent: 2, id: 8 }, None, &["198.18.8.1"]),
    ]);
    let vlan = |(ifindex, id, is_default)| BridgeVlan { ifindex, id, is_default, is_untagged: is_default };
    bridged.bridge_vlans =
        [(2, 1, true), (2, 7, false), (2, 8, false), (1, 7, true), (1, 1, false)].map(vlan).into();
    assert_eq!(addresses(&bridged, "eth0"), ["198.18.7.1 br0.7 None", "198.18.1.1 br0 Some(1)"]);
}

#[test]
fn a_balanced_bond_is_refused_with_the_way_to_free_a_port() {
    for name in ["eth0", "bond0"] {
        assert!(refusal(&bonded(Kind::BalancedBond), name).contains("`ip link set eth0 nomaster`"));
    }
}

#[test]
fn names_in_errors_are_escaped_and_bounded() {
    let many = topology(&[("a\x1b[2J", Kind::Ethernet, None, &[][..]); 20]);
    let message = refusal(&many, "b\n");
    assert!(!message.contains(char::is_control) && message.ends_with("and 4 more"), "{message}");
}

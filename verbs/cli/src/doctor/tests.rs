//! The findings that need hardware, on readings such as that hardware gives.

use xroce::{Backend, Config};
use xroce_datapath::netdev::{Nic, Stripping, XdpSupport};
use xroce_datapath::port::xsk::Needs;

use super::facts::Facts;
use super::{Verdict, checks};

/// A ConnectX with eight queues and nothing wrong with it, and then `change`.
fn connectx(change: impl FnOnce(&mut Facts)) -> Facts {
    let mut link = xroce_netdev::interfaces().unwrap().swap_remove(0);
    (link.name, link.mtu, link.loopback) = ("eth0".into(), 3498, false);
    let mut facts = Facts {
        config: Config::default(),
        link,
        nic: Nic {
            driver: Some("mlx5_core".into()),
            pci_address: Some("0000:41:00.0".into()),
            numa_node: Some(1),
            rss_queues: (0..8).collect(),
            hashes_udp_ports: Some(true),
            vlan_stripping: Stripping::On,
            ..Nic::default()
        },
        xdp: Some(XdpSupport {
            native: true,
            multi_buffer: true,
            zero_copy: true,
            zero_copy_multi_buffer: false,
            gives_vlan_tags: true,
        }),
        needs: Ok(Needs { queues: (0..8).collect(), locked_bytes: 64 << 20 }),
        kernel_release: "6.12.0-rc1".into(),
        is_sandboxed: false,
        missing_capabilities: None,
        lockable_bytes: None,
        xdp_program_id: None,
        users: Vec::new(),
        is_udp_port_bound: false,
        backend: Backend::Xdp,
        udp_reason: None,
        udp_error: None,
        is_another_users: false,
        receive_buffer_bytes: 8 << 20,
        rxe_devices: Vec::new(),
        hardware_rdma_devices: Vec::new(),
        cores: vec![8, 9],
        near_cores: Some((8..16).collect()),
    };
    change(&mut facts);
    facts
}

#[track_caller]
fn assert_finds(check: &str, verdict: Verdict, remedy: &str, change: impl FnOnce(&mut Facts)) {
    let find = |facts: Facts| checks::all(&facts).into_iter().find(|(name, _)| *name == check).unwrap().1;
    assert_eq!(find(connectx(|_| ())).verdict, Verdict::Ok);
    let finding = find(connectx(change));
    assert!(finding.verdict == verdict && finding.remedy.as_ref().unwrap().contains(remedy), "{finding:?}");
}

#[test]
fn hardware_roce_is_turned_off_in_its_drivers_way() {
    assert_finds("udp_port", Verdict::Failure, "pci/0000:41:00.0 name enable_roce value false", |facts| {
        facts.hardware_rdma_devices.push("mlx5_0".into());
    });
    assert_finds("udp_port", Verdict::Warning, "modprobe -r bnxt_re", |facts| {
        facts.hardware_rdma_devices.push("bnxt_re0".into());
        facts.nic.driver = Some("bnxt_en".into());
    });
}

#[test]
fn hardware_roce_is_in_the_way_of_udp_sockets_too() {
    assert_finds("udp_port", Verdict::Failure, "enable_roce value false", |facts| {
        facts.hardware_rdma_devices.push("mlx5_0".into());
        facts.backend = Backend::Udp;
    });
}

#[test]
fn jumbo_frames_cost_zero_copy_or_a_newer_kernel() {
    assert_finds("mtu", Verdict::Warning, "ip link set eth0 mtu 3498", |facts| facts.link.mtu = 9000);
    assert_finds("kernel", Verdict::Warning, "6.6", |facts| {
        (facts.link.mtu, facts.kernel_release) = (9000, "6.1.0-18-amd64".into());
    });
}

#[test]
fn tags_that_xdp_cannot_learn_are_noticed() {
    let blind = |facts: &mut Facts| (facts.nic.vlan_stripping, facts.xdp) = (Stripping::Always, None);
    assert_finds("vlan", Verdict::Warning, "only untagged", blind);
    assert_finds("vlan", Verdict::Failure, "txvlan off", |facts| {
        blind(facts);
        (facts.nic.driver, facts.link.addresses[0].vlan) = (Some("veth".into()), Some(7));
    });
}

#[test]
fn rss_must_hash_ports_and_reach_only_bound_queues() {
    assert_finds("queues", Verdict::Warning, "udp4 sdfn", |facts| facts.nic.hashes_udp_ports = Some(false));
    assert_finds("queues", Verdict::Failure, "dst-port 4791 action 0", |facts| facts.nic.rss_queues.push(8));
}

#[test]
fn cores_of_another_node_are_noticed() {
    assert_finds("numa", Verdict::Warning, "taskset -c 8-15", |facts| facts.cores.push(0));
}

#[test]
fn a_name_stays_one_word_of_a_command() {
    assert_eq!(checks::word("a;b'\x1b"), r"$'a;b\'\x1b'");
}

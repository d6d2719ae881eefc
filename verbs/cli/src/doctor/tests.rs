//! The findings that need hardware, on readings such as that hardware gives.

use xroce::{Backend, Config};
use xroce_datapath::netdev::{AttachedProgram, Channels, Nic, PortRule, Stripping, XdpSupport};
use xroce_datapath::port::xsk::Needs;

use super::facts::Facts;
use super::{Verdict, checks};

/// A ConnectX with eight queues and nothing wrong with it, and then `change`.
fn connectx(change: impl FnOnce(&mut Facts)) -> Facts {
    let mut link = xroce_netdev::interfaces().unwrap().swap_remove(0);
    (link.name, link.mtu, link.loopback) = ("eth0".into(), 3498, false);
    link.netdevs[0].name = "eth0".into();
    link.addresses.truncate(1);
    let mut facts = Facts {
        config: Config::default(),
        link,
        nic: Nic {
            driver: Some("mlx5_core".into()),
            pci_address: Some("0000:41:00.0".into()),
            numa_node: Some(1),
            receive_queues: 8,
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
        needs: Ok(Needs { queues: (0..8).collect(), locked_bytes: 64 << 20, least_bytes: 4 << 20 }),
        port_rules: Vec::new(),
        interrupts: vec![(70, vec![8]), (71, vec![9])],
        kernel_release: "6.12.0-rc1".into(),
        is_sandboxed: false,
        missing_capabilities: None,
        lockable_bytes: None,
        xdp_program: None,
        users: Vec::new(),
        is_udp_port_bound: false,
        backend: Backend::Xdp,
        udp_reason: None,
        udp_error: None,
        is_another_users: false,
        user: 1000,
        ownership: None,
        receive_buffer_bytes: 8 << 20,
        rxe_devices: Vec::new(),
        hardware_rdma_devices: Vec::new(),
        allowed_cores: (8..12).collect(),
        refused_cores: Vec::new(),
        taken_cores: Vec::new(),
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
fn a_standby_port_adds_only_its_own_faults() {
    let faulty = || connectx(|facts| facts.hardware_rdma_devices.push("mlx5_1".into()));
    let verdicts =
        |ports: &[Facts]| Vec::from_iter(checks::of_ports(ports).iter().map(|it| (it.0, it.1.verdict)));
    let healthy = verdicts(&[connectx(|_| ())]);
    let found = verdicts(&[connectx(|_| ()), faulty(), faulty()]);
    assert_eq!(found, [&healthy[..], &[("udp_port", Verdict::Failure)]].concat());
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
    assert_finds("numa", Verdict::Warning, "taskset -c 8-15", |facts| facts.allowed_cores.push(0));
}

fn drive(facts: &mut Facts, driver: &str, release: &str) {
    (facts.nic.driver, facts.kernel_release) = (Some(driver.into()), release.into());
}

fn all_is_well(change: impl FnOnce(&mut Facts)) -> bool {
    checks::all(&connectx(change)).iter().all(|(_, finding)| finding.verdict == Verdict::Ok)
}

#[test]
fn each_driver_is_told_what_its_native_xdp_needs() {
    let combined = |combined| Channels { combined, ..Channels::default() };
    let apart = |receive, transmit| Channels { receive, transmit, combined: 0 };
    for (driver, now, most, remedy) in [
        ("ena", combined(8), combined(8), "`ethtool -L eth0 combined 4`"),
        ("gve", apart(8, 8), apart(8, 8), "`ethtool -L eth0 rx 4 tx 4`"),
        ("gve", apart(2, 4), apart(8, 8), "`ethtool -L eth0 rx 2 tx 2`"),
        ("bnxt_en", apart(4, 4), combined(16), "`ethtool -L eth0 rx 0 tx 0 combined 4`"),
    ] {
        assert_finds("xdp", Verdict::Warning, remedy, |facts| {
            drive(facts, driver, "6.12");
            (facts.nic.channels, facts.nic.most_channels) = (now, most);
        });
    }
    assert_finds("xdp", Verdict::Warning, "`ethtool -K eth0 rx-lro off rx-gro-hw off`", |facts| {
        (facts.nic.features, facts.xdp) =
            (vec!["rx-gro-hw".into(), "rx-lro".into()], Some(XdpSupport::default()));
    });
    for (driver, release, remedy) in [
        ("ena", "6.12", "mtu 3498`"),
        ("mana", "7.3", "mtu 3498`"),
        ("gve", "6.12", "mtu 1500`, for RoCE MTU 1024"),
        ("ice", "6.1", "mtu 3046`"),
        ("i40e", "6.1", "mtu 3046`"),
        ("igb", "7.3", "mtu 3046`"),
        ("mlx5_core", "6.1", "rx_striding_rq off"),
    ] {
        assert_finds("mtu", Verdict::Warning, remedy, |facts| {
            drive(facts, driver, release);
            (facts.link.mtu, facts.xdp) = (9000, None);
        });
    }
    assert!(all_is_well(|facts| {
        drive(facts, "hv_netvsc", "6.12");
        (facts.link.mtu, facts.xdp) = (9000, Some(XdpSupport::default()));
    }));
}

#[test]
fn a_program_is_taken_off_in_its_own_mode() {
    assert_finds("xdp", Verdict::Failure, "dev eth0 xdpgeneric off", |facts| {
        facts.xdp_program = Some(AttachedProgram { id: 7, mode: "xdpgeneric" });
    });
}

#[test]
fn rules_are_read_and_advised_only_where_the_driver_has_them() {
    let steer = |facts: &mut Facts, port, queues: &[u32]| {
        facts.needs.as_mut().unwrap().queues = vec![6, 7];
        facts.port_rules.push(PortRule { is_ipv6: false, port, queues: queues.into() });
    };
    assert!(all_is_well(|facts| steer(facts, 4791, &[6, 7])));
    assert_finds("queues", Verdict::Failure, "4791 action 6", |facts| steer(facts, 4791, &[5]));
    assert_finds("queues", Verdict::Failure, "4791 action 6", |facts| steer(facts, 53, &[6]));
    for (driver, release) in [("ena", "7.3"), ("mana", "7.3"), ("virtio_net", "7.3"), ("bnxt_en", "6.1")] {
        assert_finds("queues", Verdict::Failure, "cannot steer by port", |facts| {
            drive(facts, driver, release);
            steer(facts, 53, &[6]);
        });
    }
}

#[test]
fn what_delays_a_frame_is_named() {
    assert_finds("interrupts", Verdict::Warning, "`ethtool -C eth0 adaptive-rx off rx-usecs 0`", |facts| {
        (facts.nic.moderation, facts.config.cores) = (Some((16, true)), vec![11]);
    });
    assert_finds("interrupts", Verdict::Warning, "unset XROCE_BUSY_POLL", |facts| {
        drive(facts, "i40e", "7.3");
        facts.config.busy_poll_micros = 20;
    });
}

#[test]
fn a_low_limit_of_locked_memory_slows_and_a_lower_one_fails() {
    assert_finds("locked_memory", Verdict::Warning, "=67108864`", |facts| {
        facts.lockable_bytes = Some(8 << 20)
    });
    assert_finds("locked_memory", Verdict::Failure, "=67108864`", |facts| {
        facts.lockable_bytes = Some(1 << 20)
    });
}

#[test]
fn cores_that_cannot_work_are_noticed() {
    assert_finds("cores", Verdict::Failure, "among 8-11", |facts| facts.refused_cores = vec![99]);
    assert_finds("cores", Verdict::Warning, "cores of its own", |facts| facts.taken_cores = vec![11]);
    assert_finds("cores", Verdict::Warning, "fewer workers", |facts| facts.config.cores = (8..12).collect());
    assert_finds("cores", Verdict::Warning, "fewer workers", |facts| facts.config.workers = 4);
    assert_finds("cores", Verdict::Warning, "--pin", |facts| facts.config.cores = vec![9]);
}

#[test]
fn the_recipe_for_pinned_cores_fits_the_driver() {
    let commands = |driver: &str, workers| {
        let facts = connectx(|facts| {
            drive(facts, driver, "6.12");
            facts.config.workers = workers;
        });
        facts.pinning().map_err(|error| error.to_string())
    };
    let spread = commands("mlx5_core", 2).unwrap();
    for line in [
        "ethtool -X eth0 equal 6\n",
        "start 6 equal 2 context new",
        "flow-type udp4 dst-port 4791 context \"$context\"\n",
        "echo 9 > /proc/irq/71/smp_affinity_list\n",
        "XROCE_CPUS=10-11 XROCE_QUEUES=6-7 taskset -c 8-9 xroce run -d eth0 --",
    ] {
        assert!(spread.contains(line), "{line} in {spread}");
    }
    assert!(commands("ice", 1).unwrap().contains("dst-port 4791 action 7\n"));
    for unsteered in [commands("ena", 1), commands("ice", 2)] {
        assert!(!unsteered.as_ref().unwrap().contains("QUEUES") && !unsteered.unwrap().contains("ntuple"));
    }
    assert!(commands("ice", 4).unwrap_err().contains("leave the program none"));
}

#[test]
fn a_name_stays_one_word_of_a_command() {
    assert_eq!(checks::word("a;b'\x1b"), r"$'a;b\'\x1b'");
}

//! The modes that are chosen, and what the report says of them.

use std::net::Ipv4Addr;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::thread::CapabilitySet;
use xroce_datapath::port::xsk::{self, BusyPoll, XdpMode, XskConfig, XskPort};
use xroce_datapath::port::{MAX_FRAME_BYTES, Port};
use xroce_lab::{Bridge, INTERFACE, Namespace, Wire, eventually, require, veth_pair};

use crate::support::{assert_carried, frame, netdev, open, open_here, program_id, receive, send, try_open};

#[test]
fn veth_is_native_and_copies_and_is_left_clean() {
    require!();
    let [a, _b] = veth_pair(Wire::default());
    // The second round binds a queue that the kernel may still be freeing.
    for _ in 0..2 {
        let opened = open(&a);
        let report = opened.0.report();
        assert_eq!((report.xdp_mode, report.zero_copy), (XdpMode::Native, false));
        assert!(report.copy_reason.unwrap().starts_with("the driver has no zero-copy"));
        assert_eq!((report.multi_buffer, report.max_frame_bytes), (true, MAX_FRAME_BYTES));
        assert_eq!((report.umem_bytes, report.receive_frames_per_queue), (10 << 20, 1024));
        assert!(a.ip(&format!("link show {INTERFACE}")).contains(" xdp "));
        drop(opened);
        assert_eq!(program_id(&a), None);
    }
}

#[test]
fn the_mtu_may_rise_while_it_is_open() {
    require!();
    let [a, b] = veth_pair(Wire { mtu: 1500, queues: 1 });
    let open = || xsk::open(&netdev(INTERFACE, 1500), &XskConfig::default()).unwrap();
    let ((_a, mut from), (attachment, mut to)) = (a.run(open), b.run(open));
    attachment.add_address(b.ipv4.into(), None).unwrap();
    [&a, &b].into_iter().for_each(|host| _ = host.ip("link set eth0 mtu 4200"));
    assert_carried(&mut from[0], &mut to[0], &[frame(b.ipv4, 4170, 0)]);
}

#[test]
fn generic_mode_can_be_asked_for() {
    require!();
    let [a, b] = veth_pair(Wire::default());
    let ((_a, mut from), (attachment, mut to)) =
        (open(&a), try_open(&b, &XskConfig { generic: true, ..Default::default() }).unwrap());
    attachment.add_address(b.ipv4.into(), None).unwrap();
    assert!(b.ip("link show eth0").contains(" xdpgeneric "));
    assert_carried(&mut from[0], &mut to[0], &[frame(b.ipv4, 2122, 0)]);
}

#[test]
fn any_of_128_queues_ends_a_sleep_on_two_descriptors() {
    require!();
    let [a, b] = veth_pair(Wire { queues: 128, ..Wire::default() });
    let some = XskConfig { queues: Some(vec![0, 1, 127]), ..Default::default() };
    let (_a, mut from) = try_open(&a, &some).unwrap();
    let (attachment, mut to) = b.run(|| xsk::open(&netdev(INTERFACE, 4200), &XskConfig::default())).unwrap();
    attachment.add_address(b.ipv4.into(), None).unwrap();
    assert_eq!((to.len(), attachment.report().receive_frames_per_queue), (128, 256));
    let ready = |ports: &[XskPort]| {
        let descriptors: Vec<_> = ports.iter().filter_map(Port::descriptor).collect();
        let mut watched: Vec<_> = descriptors.iter().map(|it| PollFd::new(it, PollFlags::IN)).collect();
        (watched.len(), poll(&mut watched, Some(&Default::default())).unwrap())
    };
    for port in &mut from {
        assert_eq!(ready(&to), (2, 0));
        send(port, &[frame(b.ipv4, 4170, 0)]);
        eventually("a descriptor", || ready(&to) == (2, 1));
        receive(&mut to[port.queue() as usize], 1);
    }
}

#[test]
fn a_window_of_long_frames_waits_in_a_slow_qdisc() {
    require!("tc");
    let (bridge, [a, b]) = Bridge::with_hosts(Wire::default());
    bridge.sh("tc qdisc add dev port2 root tbf rate 8bit burst 5000 limit 10000000");
    let (_a, mut from) = open(&a);
    let mut long = frame(b.ipv4, 4170, 0);
    long[6..12].copy_from_slice(&a.mac);
    // A bridge that filters would drop it as IP, whose header is not whole.
    long[12..14].copy_from_slice(&0x8915_u16.to_be_bytes());
    send(&mut from[0], &vec![long; 256]);
    let statistics = bridge.sh("tc -s -j qdisc show dev port2");
    let waiting: u32 = statistics
        .split("\"qlen\":")
        .nth(1)
        .unwrap()
        .trim_end_matches(|c: char| !c.is_numeric())
        .parse()
        .unwrap();
    assert!(waiting >= 255, "{statistics}");
}

#[test]
fn a_driver_without_xdp_gets_generic_mode_and_the_reason() {
    require!();
    let namespace = Namespace::new("generic");
    let (attachment, mut ports) = namespace.run(|| open_here("lo", &XskConfig::default())).unwrap();
    let report = attachment.report();
    assert!(report.xdp_mode.to_string().starts_with("generic (the driver has no native XDP"));
    assert_eq!(report.copy_reason.unwrap(), "XDP runs in generic mode");

    let address = Ipv4Addr::new(198, 18, 0, 1);
    attachment.add_address(address.into(), None).unwrap();
    let frames = [frame(address, 60, 0), frame(address, 4170, 1)];
    send(&mut ports[0], &frames);
    assert!(receive(&mut ports[0], 2) == frames);
}

#[test]
fn the_documented_capabilities_are_enough_even_to_busy_poll() {
    require!();
    let [a, b] = veth_pair(Wire::default());
    let open = || {
        let mut capabilities = rustix::thread::capabilities(None).unwrap();
        capabilities.effective =
            CapabilitySet::NET_RAW | CapabilitySet::NET_ADMIN | CapabilitySet::BPF | CapabilitySet::IPC_LOCK;
        rustix::thread::set_capabilities(None, capabilities).unwrap();
        let busy_poll = Some(BusyPoll { microseconds: 20, budget: 64 });
        open_here(INTERFACE, &XskConfig { busy_poll, ..Default::default() }).unwrap()
    };
    let ((_a, mut from), (attachment, mut to)) = (a.run(open), b.run(open));
    attachment.add_address(b.ipv4.into(), None).unwrap();
    assert_carried(&mut from[0], &mut to[0], &[frame(b.ipv4, 2122, 0)]);
}

//! What arrives where.

use std::net::{IpAddr, UdpSocket};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use xroce_datapath::port::xsk::{XskConfig, XskPort};
use xroce_datapath::port::{Port, PortDrops};
use xroce_lab::{INTERFACE, LIMIT, Wire, eventually, require, veth_pair};

use crate::support::{HEADER_BYTES, assert_carried, frame, open, receive, send, try_open};

#[test]
fn frames_of_every_size_cross_unchanged() {
    require!();
    let [a, b] = veth_pair(Wire::default());
    let ((_a, mut from), (_b, mut to)) = (open(&a), open(&b));
    // More frames than either end has chunks.
    let frames: Vec<_> = (HEADER_BYTES..=4214).map(|bytes| frame(b.ipv4, bytes, bytes as u64)).collect();
    for batch in frames.chunks(100) {
        assert_carried(&mut from[0], &mut to[0], batch);
    }
    assert_eq!([from[0].drops(), to[0].drops()], [PortDrops::default(); 2]);
}

#[test]
fn each_queue_has_its_own_port_and_lends_to_other_threads() {
    require!();
    let [a, b] = veth_pair(Wire { queues: 4, ..Wire::default() });
    let ((_a, mut from), (_b, mut to)) = (open(&a), open(&b));
    assert_eq!(to.iter().map(XskPort::queue).collect::<Vec<_>>(), [0, 1, 2, 3]);
    let frames: Vec<_> = (0..4).map(|queue| frame(b.ipv4, 4170, queue)).collect();
    for (port, frame) in from.iter_mut().zip(frames.chunks(1)) {
        send(port, frame);
    }
    let mut loans = Vec::new();
    for port in &mut to {
        eventually("a frame", || port.receive(8) == 1);
        loans.push(port.lend(0).unwrap());
    }
    drop(to);
    let read = move || loans.iter().map(|loan| loan.frame().to_vec()).collect::<Vec<_>>();
    assert!(std::thread::spawn(read).join().unwrap() == frames);
}

#[test]
fn only_the_chosen_queues_are_bound() {
    require!();
    let [a, b] = veth_pair(Wire { queues: 4, ..Wire::default() });
    let (_a, mut from) = open(&a);
    let (attachment, mut to) =
        try_open(&b, &XskConfig { queues: Some(vec![3, 1]), ..Default::default() }).unwrap();
    attachment.add_address(b.ipv4.into(), None).unwrap();
    assert_eq!(attachment.report().queues, [3, 1]);
    send(&mut from[0], &[frame(b.ipv4, 100, 0)]);
    assert_carried(&mut from[3], &mut to[0], &[frame(b.ipv4, 100, 3)]);
    assert_carried(&mut from[1], &mut to[1], &[frame(b.ipv4, 100, 1)]);
    xroce_lab::eventually("the first to be counted", || to[0].drops().unbound_queue == 1);
}

#[test]
fn the_kernel_keeps_all_other_traffic() {
    require!("ping");
    let [a, b] = veth_pair(Wire::default());
    let (attachment, mut ports) = try_open(&b, &XskConfig { udp_port: 5000, ..Default::default() }).unwrap();
    let sender = a.run(|| UdpSocket::bind("[::]:0")).unwrap();
    let kernel = b.run(|| UdpSocket::bind("[::]:4791")).unwrap();
    kernel.set_read_timeout(Some(LIMIT)).unwrap();
    for address in [IpAddr::from(b.ipv4), b.ipv6.into()] {
        attachment.add_address(address, None).unwrap();
        a.sh(&format!("ping -c 1 -w 30 -s 4100 {address}"));
        sender.send_to(b"steered", (address, 5000)).unwrap();
        sender.send_to(b"passed", (address, 4791)).unwrap();
        assert!(receive(&mut ports[0], 1)[0].ends_with(b"steered"));
        assert_eq!(kernel.recv(&mut [0; 16]).unwrap(), b"passed".len());
    }
    assert_eq!(ports[0].receive(8), 0);
}

#[test]
fn the_descriptor_is_readable_while_a_frame_waits() {
    require!();
    let [a, b] = veth_pair(Wire::default());
    let ((_a, mut from), (_b, mut to)) = (open(&a), open(&b));
    let readable = |port: &XskPort| {
        let descriptor = port.descriptor().unwrap();
        poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&Timespec::default())).unwrap() == 1
    };
    to[0].watch(true);
    assert!(!readable(&to[0]));
    send(&mut from[0], &[frame(b.ipv4, 4170, 0), frame(b.ipv4, 4170, 1)]);
    for _ in 0..2 {
        eventually("the descriptor", || readable(&to[0]));
        receive(&mut to[0], 1);
    }
    assert!(!readable(&to[0]));
}

#[test]
fn frames_beyond_the_reported_capacity_are_counted() {
    require!();
    let [a, b] = veth_pair(Wire::default());
    let (_a, mut from) = open(&a);
    let config = XskConfig { memory_budget_bytes: Some(1 << 20), ..Default::default() };
    let (attachment, mut to) = try_open(&b, &config).unwrap();
    attachment.add_address(b.ipv4.into(), None).unwrap();
    let capacity = attachment.report().receive_frames_per_queue;
    let frames: Vec<_> = (0..capacity + 5).map(|seed| frame(b.ipv4, 4170, seed as u64)).collect();
    send(&mut from[0], &frames);
    eventually("five drops", || to[0].drops().no_receive_buffer == 5);
    assert!(receive(&mut to[0], capacity) == frames[..capacity]);
    assert_carried(&mut from[0], &mut to[0], &frames[..capacity]);
}

#[test]
fn a_port_outlives_a_link_flap_and_does_not_spin_on_a_deleted_interface() {
    require!();
    let [a, b] = veth_pair(Wire::default());
    let ((_a, mut from), (_b, mut to)) = (open(&a), open(&b));
    let frames = [frame(b.ipv4, 4170, 0), frame(b.ipv4, 60, 1)];
    b.ip(&format!("link set {INTERFACE} down"));
    send(&mut from[0], &frames);
    assert_eq!(from[0].drops().transmit_failed, 2);

    b.ip(&format!("link set {INTERFACE} up"));
    a.wait_for_carrier(INTERFACE);
    assert_carried(&mut from[0], &mut to[0], &frames);

    a.ip(&format!("link delete {INTERFACE}"));
    send(&mut from[0], &frames);
    assert_eq!(from[0].receive(8), 0);
}

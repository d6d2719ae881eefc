//! The modes that are chosen, and what the report says of them.

use std::net::Ipv4Addr;

use rustix::thread::CapabilitySet;
use xroce_datapath::port::MAX_FRAME_BYTES;
use xroce_datapath::port::xsk::{self, BusyPoll, XdpMode, XskConfig};
use xroce_lab::{INTERFACE, Namespace, Wire, require, veth_pair};

use crate::support::{assert_carried, frame, ifindex, open, open_here, program_id, receive, send};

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
fn a_small_mtu_does_without_multi_buffer() {
    require!();
    let [a, b] = veth_pair(Wire { mtu: 3822, queues: 1 });
    let open = || xsk::open(INTERFACE, ifindex(INTERFACE), 3822, &XskConfig::default()).unwrap();
    let ((_a, mut from), (attachment, mut to)) = (a.run(open), b.run(open));
    attachment.add_address(b.ipv4.into(), None).unwrap();
    let report = attachment.report();
    assert_eq!((report.multi_buffer, report.max_frame_bytes), (false, 3072));
    assert_carried(&mut from[0], &mut to[0], &[frame(b.ipv4, report.max_frame_bytes, 0)]);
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

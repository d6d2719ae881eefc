//! VLANs and forged sources.
//!
//! A bridge takes a frame's tag out and keeps it beside the frame, and a veth with `txvlan` on passes it
//! on like that, just as a NIC that strips tags does. So none of this needs a kernel with 802.1Q.

use std::net::Ipv4Addr;

use rustix::thread::CapabilitySet;
use xroce_datapath::netdev::XdpSupport;
use xroce_datapath::port::Port;
use xroce_datapath::port::xsk::{Attachment, XdpMode, XskConfig, XskPort};
use xroce_lab::{Bridge, Host, INTERFACE, Wire, require, skip};

use crate::support::{Opened, frame, ifindex, open, open_here, receive, send};

const ON_VLAN: Ipv4Addr = Ipv4Addr::new(198, 18, 7, 1);
const TAGS: [&[u8]; 6] = [
    &[],
    &[0x81, 0, 0xa0, 0],
    &[0x81, 0, 0xa0, 7],
    &[0x81, 0, 0, 8],
    &[0x88, 0xa8, 0, 7],
    &[0x81, 0, 0, 8, 0x81, 0, 0, 7],
];
const UNTAGGED_ONLY: [bool; 6] = [true, true, false, false, false, false];
const VLAN_7_ONLY: [bool; 6] = [false, false, true, false, false, false];

fn tagged(tags: &[u8], frame: Vec<u8>) -> Vec<u8> {
    [&frame[..12], tags, &frame[12..]].concat()
}

struct Path {
    sender: Opened,
    attachment: Attachment,
    port: XskPort,
    host: Host,
    _sending_host: Host,
    bridge: Bridge,
}

impl Path {
    /// The receiver has only the documented capabilities.
    fn new(queues: u32, prepare: &str) -> Self {
        let (bridge, [sending_host, host]) = Bridge::with_hosts(Wire { queues, ..Wire::default() });
        // Otherwise the bridge would want frames whose IP checksum is right.
        bridge.sh(
            "for table in /proc/sys/net/bridge/bridge-nf-call-*; do [ ! -e $table ] || echo 0 >$table; done",
        );
        host.sh(prepare);
        let (attachment, mut ports) = host.run(|| {
            let mut capabilities = rustix::thread::capabilities(None).unwrap();
            capabilities.effective = CapabilitySet::NET_RAW
                | CapabilitySet::NET_ADMIN
                | CapabilitySet::BPF
                | CapabilitySet::IPC_LOCK;
            rustix::thread::set_capabilities(None, capabilities).unwrap();
            open_here(INTERFACE, &XskConfig::default()).unwrap()
        });
        attachment.add_address(host.ipv4.into(), None).unwrap();
        attachment.add_address(ON_VLAN.into(), Some(7)).unwrap();
        attachment.set_host_addresses(&[host.ipv4.into(), ON_VLAN.into()]).unwrap();
        Self {
            sender: open(&sending_host),
            attachment,
            port: ports.remove(0),
            host,
            _sending_host: sending_host,
            bridge,
        }
    }

    /// Whether it arrives, which it must do unchanged. Frames keep their order, so one that has not come
    /// before the marker was not steered.
    fn carries(&mut self, probe: Vec<u8>) -> bool {
        let frames = [probe, frame(self.host.ipv4, 60, 0)].map(|mut frame| {
            // A bridge wants a source that is one station's.
            frame[6..12].copy_from_slice(&[2, 0, 0, 0, 0, 1]);
            frame
        });
        send(&mut self.sender.1[0], &frames);
        let first = receive(&mut self.port, 1);
        first != frames[1..] && {
            assert!([first, receive(&mut self.port, 1)].concat() == frames, "a frame changed on the way");
            true
        }
    }

    /// Which of the [`TAGS`] reach an address.
    fn reaching(&mut self, address: Ipv4Addr, bytes: usize) -> [bool; 6] {
        TAGS.map(|tags| self.carries(tagged(tags, frame(address, bytes, 1))))
    }

    #[track_caller]
    fn assert_vlans_are_apart(&mut self) {
        for bytes in [100, 4170.min(self.attachment.report().max_frame_bytes - 8)] {
            assert_eq!(self.reaching(self.host.ipv4, bytes), UNTAGGED_ONLY);
            assert_eq!(self.reaching(ON_VLAN, bytes), VLAN_7_ONLY);
        }
    }

    fn leave_tags_in_frames(&self) {
        self.bridge.sh("ethtool -K port2 txvlan off tx-vlan-stag-hw-insert off");
    }

    fn strips(&self) -> bool {
        let features = self.host.sh("ethtool -k eth0");
        features.contains("rx-vlan-offload: on") || features.contains("rx-vlan-stag-hw-parse: on")
    }
}

#[test]
fn a_tag_in_the_frame_must_name_the_addresses_vlan() {
    require!("ethtool");
    let mut path = Path::new(1, ":");
    path.leave_tags_in_frames();
    path.assert_vlans_are_apart();
    assert_eq!(path.port.drops().no_gid, 2 * (2 + 3));

    path.attachment.add_address(ON_VLAN.into(), Some(8)).unwrap();
    path.attachment.remove_address(ON_VLAN.into(), Some(7)).unwrap();
    path.attachment.remove_address(ON_VLAN.into(), None).unwrap();
    assert_eq!(path.reaching(ON_VLAN, 100), [false, false, false, true, false, false]);
}

#[test]
fn a_stripped_tag_is_read_from_the_driver_and_put_back() {
    require!("ethtool");
    let mut path = Path::new(1, ":");
    if !path.host.run(|| XdpSupport::query(ifindex(INTERFACE))).is_some_and(|xdp| xdp.gives_vlan_tags) {
        return skip("veth gives XDP no tags before Linux 6.8");
    }
    path.assert_vlans_are_apart();
    assert!(path.strips(), "the interface's settings were changed without need");
}

#[test]
fn without_the_drivers_word_stripping_is_turned_off_and_a_vlan_needs_its_tag() {
    require!("ethtool");
    // veth refuses native XDP if it has fewer queues than its peer.
    let mut path = Path::new(2, "ethtool -L eth0 rx 1 tx 1");
    assert!(matches!(path.attachment.report().xdp_mode, XdpMode::Generic { .. }));
    assert!(!path.strips());
    // Unlike a NIC, veth does not heed that.
    assert!(TAGS[..5].iter().all(|tags| !path.carries(tagged(tags, frame(ON_VLAN, 100, 1)))));
    path.leave_tags_in_frames();
    path.assert_vlans_are_apart();
}

#[test]
fn a_frame_from_one_of_the_hosts_addresses_is_dropped_and_counted() {
    require!();
    let mut path = Path::new(1, ":");
    let (own, other) = (path.host.ipv4, Ipv4Addr::new(198, 19, 0, 1));
    let mut arriving = |host_addresses: &[Ipv4Addr]| {
        path.attachment
            .set_host_addresses(&host_addresses.iter().map(|&ip| ip.into()).collect::<Vec<_>>())
            .unwrap();
        let arriving = [own, other, Ipv4Addr::LOCALHOST].map(|source| {
            let mut probe = frame(own, 100, 1);
            probe[26..30].copy_from_slice(&source.octets());
            path.carries(probe)
        });
        (arriving, path.port.drops().forged_source)
    };
    assert_eq!(arriving(&[own, other]), ([false; 3], 3));
    assert_eq!(arriving(&[own]), ([false, true, false], 5));
}

//! Feeds frames to the compiled program through libbpf and `BPF_PROG_TEST_RUN`.

use std::ffi::OsStr;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::num::NonZeroU32;
use std::os::fd::AsRawFd;

use libbpf_rs::{MapCore, MapFlags, Object, ObjectBuilder, ProgramInput};
use rustix::thread::CapabilitySet;
use xroce_lab::{Namespace, require};
use xroce_xdp::{OBJECT, address_key, destination_key};
use xsk_rs::config::{LibxdpFlags, SocketConfig, UmemConfig};
use xsk_rs::{RxQueue, Socket, Umem};

const XDP_DROP: u32 = 1;
const XDP_PASS: u32 = 2;
const XDP_REDIRECT: u32 = 4;
const ROCE_PORT: u16 = 4791;
const OWN_V4: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const OWN_V6: Ipv6Addr = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, 1);
const ON_VLAN_7: Ipv4Addr = Ipv4Addr::new(198, 18, 7, 1);

/// The loaded object. A redirect needs a socket in the map, so it has one.
struct Loaded {
    object: Object,
    _socket: RxQueue,
}

impl Loaded {
    fn new(udp_port: u16) -> Self {
        let mut object = ObjectBuilder::default().open_memory(OBJECT).unwrap();
        for mut map in object.maps_mut() {
            match map.name().to_str().unwrap() {
                "destinations" | "host_addresses" => map.set_max_entries(8).unwrap(),
                "sockets" | "refusals" => {}
                _ => map.set_initial_value(&udp_port.to_ne_bytes()).unwrap(),
            }
        }
        // The kernel runs no program that is bound to a device on a frame of ours; it is tested on veth.
        object.progs_mut().for_each(|mut program| program.set_autoload(program.name() != "xroce_metadata"));
        let (object, socket) = (object.load().unwrap(), Namespace::new("steering").run(loopback_socket));
        let map = |name: &str| object.maps().find(|map| map.name() == OsStr::new(name)).unwrap();
        map("sockets").update(&[0; 4], &socket.fd().as_raw_fd().to_ne_bytes(), MapFlags::ANY).unwrap();
        let own: [(IpAddr, _); 3] =
            [(OWN_V4.into(), None), (OWN_V6.into(), None), (ON_VLAN_7.into(), Some(7))];
        for (address, vlan) in own {
            map("destinations")
                .update(&destination_key(address, vlan).unwrap(), &[1], MapFlags::ANY)
                .unwrap();
            map("host_addresses").update(&address_key(address), &[1], MapFlags::ANY).unwrap();
        }
        Self { object, _socket: socket }
    }

    /// Every variant of the program must agree.
    fn verdict(&self, frame: &[u8]) -> u32 {
        let input = || ProgramInput { data_in: Some(frame), ..ProgramInput::default() };
        let loaded = self.object.progs_mut().filter(|program| program.autoload());
        let verdicts: Vec<_> =
            loaded.map(|program| program.test_run(input()).unwrap().return_value).collect();
        assert_eq!(verdicts, [verdicts[0]; 3]);
        verdicts[0]
    }

    /// Whether the frame is redirected, or else goes to the kernel.
    fn steers(&self, frame: &[u8]) -> bool {
        let verdict = self.verdict(frame);
        assert_ne!(verdict, XDP_DROP);
        verdict == XDP_REDIRECT
    }
}

#[allow(unsafe_code)]
fn loopback_socket() -> RxQueue {
    let (umem, _) = Umem::new(UmemConfig::default(), NonZeroU32::MIN, false).unwrap();
    let config =
        SocketConfig::builder().libxdp_flags(LibxdpFlags::XSK_LIBXDP_FLAGS_INHIBIT_PROG_LOAD).build();
    // SAFETY: the UMEM is not shared, and libxdp loads no program.
    unsafe { Socket::new(config, &umem, &"lo".parse().unwrap(), 0) }.unwrap().1
}

fn ethernet(ethertype: u16, parts: &[&[u8]]) -> Vec<u8> {
    [&[2; 12][..], &ethertype.to_be_bytes(), &parts.concat()].concat()
}

fn udp(port: u16) -> Vec<u8> {
    [&[0xc0, 0][..], &port.to_be_bytes(), &[0, 24], &[0; 18]].concat()
}

fn ipv4(to: Ipv4Addr, port: u16) -> Vec<u8> {
    ethernet(
        0x0800,
        &[&[0x45, 0, 0, 44, 0, 1, 0x40, 0, 64, 17, 0, 0, 198, 18, 0, 2], &to.octets(), &udp(port)],
    )
}

fn ipv6(to: Ipv6Addr, port: u16) -> Vec<u8> {
    ethernet(0x86dd, &[&[0x60, 0, 0, 0, 0, 24, 17, 64], &[9; 16], &to.octets(), &udp(port)])
}

fn roce_v1(to: Ipv6Addr) -> Vec<u8> {
    ethernet(0x8915, &[&[0x60, 0, 0, 0, 0, 16, 0x1b, 64], &[9; 16], &to.octets(), &[0; 16]])
}

fn tagged(control: u16, frame: Vec<u8>) -> Vec<u8> {
    ethernet(0x8100, &[&control.to_be_bytes(), &frame[12..]])
}

fn with(mut frame: Vec<u8>, at: usize, byte: u8) -> Vec<u8> {
    frame[at] = byte;
    frame
}

#[test]
fn roce_for_an_own_address_is_redirected() {
    require!();
    let program = Loaded::new(ROCE_PORT);
    for (what, frame) in [
        ("IPv4", ipv4(OWN_V4, ROCE_PORT)),
        ("IPv4 that may be fragmented", with(ipv4(OWN_V4, ROCE_PORT), 20, 0)),
        ("IPv6", ipv6(OWN_V6, ROCE_PORT)),
        ("RoCEv1", roce_v1(OWN_V6)),
        ("RoCEv1 to an IPv4 GID", roce_v1(OWN_V4.to_ipv6_mapped())),
        ("a VLAN with a priority", tagged(0x6007, ipv4(ON_VLAN_7, ROCE_PORT))),
        ("RoCEv1 on a VLAN", tagged(7, roce_v1(ON_VLAN_7.to_ipv6_mapped()))),
        ("a priority tag", tagged(0x6000, ipv6(OWN_V6, ROCE_PORT))),
    ] {
        assert!(program.steers(&frame), "{what}");
    }
}

#[test]
fn everything_else_goes_to_the_kernel() {
    require!();
    let program = Loaded::new(ROCE_PORT);
    let (v4, v6) = (|| ipv4(OWN_V4, ROCE_PORT), || ipv6(OWN_V6, ROCE_PORT));
    for (what, frame) in [
        ("ARP", with(v4(), 13, 0x06)),
        ("TCP", with(v4(), 23, 6)),
        ("another port", ipv4(OWN_V4, ROCE_PORT + 1)),
        ("another IPv4 address", with(v4(), 33, 9)),
        ("IPv4 options", with(v4(), 14, 0x46)),
        ("a first fragment", with(v4(), 20, 0x20)),
        ("a later fragment", with(v4(), 21, 1)),
        ("an IPv6 fragment", with(v6(), 20, 44)),
        ("another port over IPv6", ipv6(OWN_V6, 53)),
        ("another IPv6 address", with(v6(), 53, 9)),
        ("another GID", with(roce_v1(OWN_V6), 38, 0xfe)),
        ("another VLAN", tagged(8, ipv4(ON_VLAN_7, ROCE_PORT))),
        ("an untagged address on a VLAN", tagged(7, v4())),
        ("no tag, for an address on a VLAN", ipv4(ON_VLAN_7, ROCE_PORT)),
        ("a priority tag, for an address on a VLAN", tagged(0x6000, ipv4(ON_VLAN_7, ROCE_PORT))),
        ("two tags", tagged(7, tagged(7, ipv4(ON_VLAN_7, ROCE_PORT)))),
    ] {
        assert!(!program.steers(&frame), "{what}");
    }
}

#[test]
fn roce_that_claims_an_address_of_this_host_is_dropped() {
    require!();
    let program = Loaded::new(ROCE_PORT);
    let from = |source: &[u8], at: usize, mut frame: Vec<u8>| {
        frame[at..at + source.len()].copy_from_slice(source);
        frame
    };
    let v4 = |source: Ipv4Addr, to| from(&source.octets(), 26, ipv4(to, ROCE_PORT));
    let v6 = |source: Ipv6Addr| from(&source.octets(), 22, ipv6(OWN_V6, ROCE_PORT));
    for (what, frame, verdict) in [
        ("its destination", v4(OWN_V4, OWN_V4), XDP_DROP),
        ("an address of another VLAN", tagged(7, v4(OWN_V4, ON_VLAN_7)), XDP_DROP),
        ("IPv6", v6(OWN_V6), XDP_DROP),
        ("IPv4 in IPv6", v6(OWN_V4.to_ipv6_mapped()), XDP_DROP),
        ("RoCEv1", from(&OWN_V6.octets(), 22, roce_v1(OWN_V6)), XDP_DROP),
        ("IPv4's loopback", v4([127, 1, 2, 3].into(), OWN_V4), XDP_DROP),
        ("IPv6's loopback", v6(Ipv6Addr::LOCALHOST), XDP_DROP),
        ("a neighbour that ends like it", v6("2001:db8:1::ffff:7f00:1".parse().unwrap()), XDP_REDIRECT),
        ("for another host", v4(OWN_V4, [198, 18, 0, 9].into()), XDP_PASS),
    ] {
        assert_eq!(program.verdict(&frame), verdict, "{what}");
    }
}

#[test]
fn a_frame_that_ends_within_its_headers_goes_to_the_kernel() {
    require!();
    let program = Loaded::new(ROCE_PORT);
    for frame in [ipv4(OWN_V4, ROCE_PORT), tagged(0, ipv6(OWN_V6, ROCE_PORT))] {
        let header_bytes = frame.len() - 16;
        for bytes in 14..frame.len() {
            assert_eq!(program.steers(&frame[..bytes]), bytes >= header_bytes, "{bytes} bytes");
        }
    }
}

#[test]
fn the_udp_port_can_be_set() {
    require!();
    let program = Loaded::new(5000);
    assert!(program.steers(&ipv4(OWN_V4, 5000)) && program.steers(&ipv6(OWN_V6, 5000)));
    assert!(!program.steers(&ipv4(OWN_V4, ROCE_PORT)));
}

#[test]
fn the_verifier_takes_the_helper_variant_without_cap_perfmon() {
    require!();
    let load = || {
        let mut capabilities = rustix::thread::capabilities(None).unwrap();
        capabilities.effective = CapabilitySet::BPF | CapabilitySet::NET_ADMIN;
        rustix::thread::set_capabilities(None, capabilities).unwrap();
        let mut object = ObjectBuilder::default().open_memory(OBJECT).unwrap();
        object.progs_mut().for_each(|mut program| program.set_autoload(program.name() == "xroce_helper"));
        object.load().map(drop)
    };
    std::thread::spawn(load).join().unwrap().unwrap();
}

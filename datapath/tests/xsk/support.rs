//! Opening ports in the lab, and frames for them to carry.

use std::net::Ipv4Addr;

use xroce_datapath::port::Port;
use xroce_datapath::port::xsk::{self, Attachment, Netdev, XskConfig, XskError, XskPort};
use xroce_lab::{Host, INTERFACE, Namespace, eventually};

pub type Opened = (Attachment, Vec<XskPort>);

/// The Ethernet, IPv4 and UDP headers.
pub const HEADER_BYTES: usize = 42;

/// An interface's index in the calling thread's namespace, or 0 if there is none of that name.
pub fn ifindex(interface: &str) -> u32 {
    let socket = std::os::unix::net::UnixDatagram::unbound().unwrap();
    rustix::net::netdevice::name_to_index(&socket, interface).unwrap_or(0)
}

pub fn netdev(name: &str, mtu: u32) -> Netdev {
    Netdev { name: name.into(), ifindex: ifindex(name), mtu }
}

/// Opens an interface of the calling thread's namespace, so that every port transmits.
pub fn open_here(interface: &str, config: &XskConfig) -> Result<Opened, XskError> {
    xsk::open(&netdev(interface, 4200), &XskConfig { workers: usize::MAX, ..config.clone() })
}

pub fn try_open(host: &Host, config: &XskConfig) -> Result<Opened, XskError> {
    host.run(|| open_here(INTERFACE, config))
}

/// Opens the host's interface, and steers its IPv4 address.
pub fn open(host: &Host) -> Opened {
    let opened = try_open(host, &XskConfig::default()).unwrap();
    opened.0.add_address(host.ipv4.into(), None).unwrap();
    opened
}

pub fn program_id(namespace: &Namespace) -> Option<u32> {
    namespace.run(|| xroce_datapath::netdev::attached_program(ifindex(INTERFACE))).unwrap().map(|it| it.id)
}

/// A frame that the program takes for RoCEv2, with a payload that depends on `seed`.
pub fn frame(to: Ipv4Addr, bytes: usize, seed: u64) -> Vec<u8> {
    let mut frame = vec![0; bytes];
    fastrand::Rng::with_seed(seed).fill(&mut frame[HEADER_BYTES..]);
    frame[..6].fill(0xff);
    frame[12..15].copy_from_slice(&[0x08, 0x00, 0x45]);
    frame[23] = 17;
    frame[26..30].copy_from_slice(&[198, 18, 0, 99]);
    frame[30..34].copy_from_slice(&to.octets());
    frame[36..38].copy_from_slice(&4791_u16.to_be_bytes());
    frame
}

pub fn send(port: &mut XskPort, frames: &[Vec<u8>]) {
    for frame in frames {
        eventually("room to send", || {
            port.reserve(frame.len()).map(|mut room| room.write(0, frame)).is_some()
        });
        port.commit();
    }
    eventually("the frames to leave", || !port.flush());
}

pub fn receive(port: &mut XskPort, count: usize) -> Vec<Vec<u8>> {
    let mut frames = Vec::new();
    eventually("frames to arrive", || {
        let batch = port.receive(count - frames.len());
        frames.extend((0..batch).map(|index| port.frame(index).to_vec()));
        port.release();
        frames.len() == count
    });
    frames
}

#[track_caller]
pub fn assert_carried(from: &mut XskPort, to: &mut XskPort, frames: &[Vec<u8>]) {
    send(from, frames);
    for (sent, received) in frames.iter().zip(receive(to, frames.len())) {
        assert!(*sent == received, "a frame of {} bytes changed on the way", sent.len());
    }
}

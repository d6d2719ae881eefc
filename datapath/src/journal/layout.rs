//! The journal's bytes: an [`Ack`] for each slot of a queue pair, and then any number of [`Record`]s.
//!
//! The closer is built from this file too, so it uses only the standard library.

use std::net::{IpAddr, Ipv6Addr};

pub const SLOTS: usize = 1 << 16;
pub const ACK_BYTES: usize = size_of::<[u64; 2]>();
pub const TABLE_BYTES: usize = SLOTS * ACK_BYTES;

/// It divides a page, so no death can leave a record half written.
pub const RECORD_BYTES: usize = 128;
/// All that is not zero in an ACK, a DREQ or a REJ.
pub const HEAD_BYTES: usize = 74;

const LOW_24: u64 = 0xff_ffff;
/// Times are kept in units of about a millisecond.
const TIME_SHIFT: u32 = 20;

/// The acknowledgement that covers the last message that a queue pair took.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ack {
    /// The queue pair that sent the message.
    pub peer: u32,
    /// The PSN of the message's last packet.
    pub psn: u32,
    /// How many messages the queue pair had taken by then.
    pub msn: u32,
    /// When the message came, on the monotonic clock.
    pub at_nanos: u64,
}

impl Ack {
    /// The first word is what the ACK says. The second is zero while there is none.
    #[inline]
    pub(super) fn to_words(self) -> [u64; 2] {
        let says = u64::from(self.psn) << 32 | u64::from(self.msn);
        [says, self.at_nanos >> TIME_SHIFT << 24 | u64::from(self.peer)]
    }

    pub(super) fn from_words([says, stamp]: [u64; 2]) -> Option<Self> {
        let [peer, psn, msn] = [stamp, says >> 32, says].map(|field| (field & LOW_24) as u32);
        (stamp != 0).then_some(Self { peer, psn, msn, at_nanos: stamp >> 24 << TIME_SHIFT })
    }
}

/// The way to another host, in the kernel's terms.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// The name, padded with zeros.
    pub interface: [u8; 15],
    pub traffic_class: u8,
    pub udp_port: u16,
}

/// A packet that is owed to another host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub flow: Flow,
    /// For an ACK, the slot that has its PSN and MSN. Otherwise 0, which no reliable queue pair has.
    pub slot: u16,
    /// From the BTH up to the ICRC. It is 0 in a record that was struck out.
    pub packet_bytes: u16,
    /// The packet's start. The rest of it is zeros.
    pub head: [u8; HEAD_BYTES],
}

impl Record {
    pub fn to_bytes(self) -> Vec<u8> {
        let Flow { source, destination, interface, traffic_class, udp_port } = self.flow;
        let [source, destination] = [source, destination].map(|ip| match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
            IpAddr::V6(ip) => ip.octets(),
        });
        let numbers = [udp_port, self.slot, self.packet_bytes].map(u16::to_ne_bytes);
        [&source[..], &destination, &interface, &[traffic_class], numbers.as_flattened(), &self.head].concat()
    }

    #[cfg_attr(not(test), allow(dead_code, reason = "only the closer reads records"))]
    pub fn from_bytes(mut bytes: &[u8]) -> Option<Self> {
        fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
            bytes.split_off(..N)?.try_into().ok()
        }
        let bytes = &mut bytes;
        let [source, destination] =
            [take(bytes)?, take(bytes)?].map(|octets: [u8; 16]| Ipv6Addr::from(octets).to_canonical());
        let (interface, [traffic_class]) = (take(bytes)?, take(bytes)?);
        let [udp_port, slot, packet_bytes] =
            [take(bytes)?, take(bytes)?, take(bytes)?].map(u16::from_ne_bytes);
        let (flow, head) = (Flow { source, destination, interface, traffic_class, udp_port }, take(bytes)?);
        (packet_bytes != 0).then_some(Self { flow, slot, packet_bytes, head })
    }
}

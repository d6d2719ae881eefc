//! Writing a frame's outer headers, which are laid out once for a flow.

use std::convert::Infallible;
use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering};

use zerocopy::IntoBytes;
use zerocopy::byteorder::network_endian::U16;

use super::outer::{
    DONT_FRAGMENT, ETHERNET_BYTES, ETHERTYPE_VLAN, IPV4_NO_OPTIONS, Ipv4, Ipv6, NEXT_HEADER_BTH,
    PROTOCOL_UDP, TAG_BYTES, Udp,
};
use super::room::Room;
use super::{Framing, Gid, Header, ICRC_BYTES, Icrc, Vlan};
use crate::port::FrameMut;

/// The longest outer headers. No frame is shorter than the first part, nor one with longer headers
/// than both, so they are copied whole, at sizes that the compiler knows.
pub(crate) const MAX_OUTER_BYTES: usize = ETHERNET_BYTES + TAG_BYTES + Framing::Ipv6.header_bytes();
const FIRST_PART_BYTES: usize = 48;

/// Everything about a flow that its envelope states, but for the next hop's MAC, which may change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Addressing {
    pub framing: Framing,
    pub source_mac: [u8; 6],
    pub vlan: Option<Vlan>,
    pub source: Gid,
    pub destination: Gid,
    /// DSCP and ECN.
    pub traffic_class: u8,
    pub flow_label: u32,
    pub hop_limit: u8,
    pub source_port: u16,
    pub destination_port: u16,
}

/// A number that stands for two addresses, where no header carries them. Every build must agree on it.
pub fn flow_digest(source: Gid, destination: Gid) -> u32 {
    let words: [[u64; 2]; 2] = zerocopy::transmute!([source.octets(), destination.octets()]);
    let mix = |digest: u64, word: u64| (digest ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32);
    words.into_iter().flatten().fold(1, mix) as u32
}

/// A flow's outer headers, from which each frame differs only in its lengths.
#[derive(Clone, Debug)]
pub struct Envelope {
    addressing: Addressing,
    serial: u64,
    headers: [u8; MAX_OUTER_BYTES],
    /// Where the IP header or GRH starts, and where the BTH does.
    network_at: u8,
    transport_at: u8,
    /// The IPv4 header's ones' complement sum, with no length in it.
    partial_sum: u32,
    /// Of this flow, and of the one that answers it.
    digests: [u32; 2],
}

impl Envelope {
    /// Lays the headers out.
    pub fn new(addressing: Addressing) -> Self {
        static LAID_OUT: AtomicU64 = AtomicU64::new(1);
        let Addressing { framing, source, destination, traffic_class, hop_limit, .. } = addressing;
        let ethertype = (framing as u16).to_be_bytes();
        let (link, link_bytes): ([u8; 12], _) = match addressing.vlan {
            Some(Vlan { id, priority }) => {
                let tag = (u16::from(priority) << 13 | id).to_be_bytes();
                (
                    joined(&[&addressing.source_mac, &ETHERTYPE_VLAN.to_be_bytes(), &tag, &ethertype]),
                    ETHERNET_BYTES + TAG_BYTES,
                )
            }
            None => (joined(&[&addressing.source_mac, &ethertype]), ETHERNET_BYTES),
        };

        // The UDP checksum stays zero, over IPv6 too: the ICRC covers the same bytes (A17.3.2.4).
        let ports = [U16::new(addressing.source_port), U16::new(addressing.destination_port)];
        let ipv4 = |gid: Gid| std::array::from_fn(|index| gid.octets()[12 + index]);
        let network: [u8; Framing::Ipv6.header_bytes()] = match framing {
            Framing::Ipv4 => joined(&[
                Ipv4 {
                    version: IPV4_NO_OPTIONS,
                    traffic_class,
                    length: U16::ZERO,
                    identification: U16::ZERO,
                    fragment: DONT_FRAGMENT.into(),
                    hop_limit,
                    protocol: PROTOCOL_UDP,
                    checksum: U16::ZERO,
                    source: ipv4(source),
                    destination: ipv4(destination),
                }
                .as_bytes(),
                ports.as_bytes(),
            ]),
            Framing::Ipv6 | Framing::Grh => joined(&[
                Ipv6 {
                    version_class_flow: (6 << 28
                        | u32::from(traffic_class) << 20
                        | addressing.flow_label & 0xf_ffff)
                        .into(),
                    payload_length: U16::ZERO,
                    next_header: if framing == Framing::Grh { NEXT_HEADER_BTH } else { PROTOCOL_UDP },
                    hop_limit,
                    source: source.octets(),
                    destination: destination.octets(),
                }
                .as_bytes(),
                ports.as_bytes(),
            ]),
        };
        let words = network[..size_of::<Ipv4>()].chunks(2);
        let partial_sum = words.map(|word| u32::from(word[0]) << 8 | u32::from(word[1])).sum();
        Self {
            addressing,
            serial: LAID_OUT.fetch_add(1, Ordering::Relaxed),
            headers: joined(&[&[0; 6], &link[..link_bytes - 6], &network]),
            network_at: link_bytes as u8,
            transport_at: (link_bytes + framing.header_bytes()) as u8,
            partial_sum,
            digests: [flow_digest(source, destination), flow_digest(destination, source)],
        }
    }

    /// The same flow in another traffic class, and perhaps with another VLAN priority.
    pub fn remarked(&self, traffic_class: u8, priority: Option<u8>) -> Self {
        let vlan =
            self.addressing.vlan.map(|vlan| Vlan { priority: priority.unwrap_or(vlan.priority), ..vlan });
        Self::new(Addressing { traffic_class, vlan, ..self.addressing })
    }

    /// A number other than zero that only its clones have.
    #[inline]
    pub(crate) fn serial(&self) -> u64 {
        self.serial
    }

    #[inline]
    pub(crate) fn digest(&self) -> u32 {
        self.digests[0]
    }

    #[inline]
    pub(crate) fn reply_digest(&self) -> u32 {
        self.digests[1]
    }

    /// What it was made from.
    #[inline]
    pub fn addressing(&self) -> &Addressing {
        &self.addressing
    }

    /// What a frame has beside its packet: the outer headers and the ICRC.
    #[inline]
    pub fn outer_bytes(&self) -> usize {
        usize::from(self.transport_at) + ICRC_BYTES
    }

    /// Where the payload of a packet with this header starts.
    #[inline]
    pub fn payload_offset(&self, header: &Header) -> usize {
        usize::from(self.transport_at) + header.opcode.header_bytes()
    }

    /// The size of the frame that carries this header and payload.
    #[inline]
    pub fn frame_bytes(&self, header: &Header, payload_bytes: usize) -> usize {
        self.outer_bytes() + header.opcode.packet_bytes(payload_bytes)
    }

    /// A whole frame on the heap, off the packet path.
    pub fn frame(&self, next_hop: [u8; 6], header: &Header, payload: &[u8]) -> Vec<u8> {
        let mut frame = vec![0; self.frame_bytes(header, payload.len())];
        frame[self.payload_offset(header)..][..payload.len()].copy_from_slice(payload);
        self.seal(&mut frame.as_mut_slice().into(), next_hop, header, payload.len());
        frame
    }

    /// Completes a frame of [`frame_bytes`](Self::frame_bytes) whose payload is already in place.
    pub fn seal(&self, frame: &mut FrameMut<'_>, next_hop: [u8; 6], header: &Header, payload_bytes: usize) {
        let template = self.template(next_hop, header.opcode.packet_bytes(payload_bytes));
        let mut room = template.begin(FrameMut { head: frame.head, tail: frame.tail });
        let Ok(()) = room.write::<Infallible>(header, payload_bytes, |payload, icrc| {
            icrc.into_iter().for_each(|icrc| icrc.update(payload.as_frame()));
            Ok(())
        });
    }

    /// The outer headers of any packet that has `packet_bytes` from its BTH through its padding.
    #[inline]
    pub fn template(&self, next_hop: [u8; 6], packet_bytes: usize) -> Template {
        let (framing, transport_at) = (self.addressing.framing, usize::from(self.transport_at));
        let (mut bytes, frame_bytes) = (self.headers, transport_at + packet_bytes + ICRC_BYTES);
        bytes[..6].copy_from_slice(&next_hop);
        // The bound changes nothing, but spares each field below its own check.
        let network = &mut bytes[usize::from(self.network_at).min(ETHERNET_BYTES + TAG_BYTES)..];
        let mut set =
            |field: usize, value: usize| network[field..][..2].copy_from_slice(&(value as u16).to_be_bytes());
        let length = frame_bytes - usize::from(self.network_at);
        if framing == Framing::Ipv4 {
            let sum = self.partial_sum as usize + length;
            let sum = (sum & 0xffff) + (sum >> 16);
            set(offset_of!(Ipv4, length), length);
            set(offset_of!(Ipv4, checksum), !(sum + (sum >> 16)));
            set(size_of::<Ipv4>() + offset_of!(Udp, length), length - size_of::<Ipv4>());
        } else {
            // Behind a GRH the second lands on the BTH, which is written later.
            set(offset_of!(Ipv6, payload_length), length - size_of::<Ipv6>());
            set(size_of::<Ipv6>() + offset_of!(Udp, length), length - size_of::<Ipv6>());
        }
        let icrc = Icrc::of_envelope(framing, &network[..framing.header_bytes()]);
        Template { bytes, transport_at, frame_bytes, icrc }
    }
}

/// The outer headers that all frames of one flow and size share, and the ICRC over them.
#[derive(Clone, Copy)]
pub struct Template {
    bytes: [u8; MAX_OUTER_BYTES],
    pub(super) transport_at: usize,
    frame_bytes: usize,
    pub(super) icrc: Icrc,
}

impl Template {
    /// The size of each frame.
    #[inline]
    pub fn frame_bytes(&self) -> usize {
        self.frame_bytes
    }

    /// Starts a frame of that size.
    #[inline]
    pub fn begin<'a>(&self, frame: FrameMut<'a>) -> Room<'a> {
        frame.head[..FIRST_PART_BYTES].copy_from_slice(&self.bytes[..FIRST_PART_BYTES]);
        if self.transport_at > FIRST_PART_BYTES {
            frame.head[FIRST_PART_BYTES..MAX_OUTER_BYTES].copy_from_slice(&self.bytes[FIRST_PART_BYTES..]);
        }
        Room { frame, transport_at: self.transport_at, icrc: self.icrc }
    }
}

/// The parts one after another, and then zeros.
fn joined<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    let mut bytes = parts.iter().copied().flatten();
    std::array::from_fn(|_| bytes.next().copied().unwrap_or(0))
}

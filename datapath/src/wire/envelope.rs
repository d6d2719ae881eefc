//! Writing a frame's outer headers, from a template that is laid out once for a flow.

use std::mem::offset_of;

use zerocopy::IntoBytes;
use zerocopy::byteorder::network_endian::U16;

use super::outer::{
    DONT_FRAGMENT, ETHERNET_BYTES, ETHERTYPE_VLAN, IPV4_NO_OPTIONS, Ipv4, Ipv6, NEXT_HEADER_BTH,
    PROTOCOL_UDP, TAG_BYTES, Udp,
};
use super::{Framing, Gid, Header, ICRC_BYTES, Icrc, Vlan};
use crate::port::{Frame, FrameMut};

/// The longest outer headers, and the longest with IPv4. No frame is shorter than its template, so
/// that is copied whole, at a size that the compiler knows.
const TEMPLATE_BYTES: usize = ETHERNET_BYTES + TAG_BYTES + Framing::Ipv6.header_bytes();
const IPV4_TEMPLATE_BYTES: usize = ETHERNET_BYTES + TAG_BYTES + Framing::Ipv4.header_bytes();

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

/// A template of a flow's outer headers, from which each frame differs only in its lengths.
#[derive(Clone, Debug)]
pub struct Envelope {
    addressing: Addressing,
    template: [u8; TEMPLATE_BYTES],
    /// Where the IP header or GRH starts, and where the BTH does.
    network_at: u8,
    transport_at: u8,
    /// The IPv4 header's ones' complement sum, with no length in it.
    partial_sum: u32,
}

impl Envelope {
    /// Lays out the template.
    pub fn new(addressing: Addressing) -> Self {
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
            template: joined(&[&[0; 6], &link[..link_bytes - 6], &network]),
            network_at: link_bytes as u8,
            transport_at: (link_bytes + framing.header_bytes()) as u8,
            partial_sum,
        }
    }

    /// The same flow in another traffic class.
    pub fn with_traffic_class(&self, traffic_class: u8) -> Self {
        Self::new(Addressing { traffic_class, ..self.addressing })
    }

    /// What the template was made from.
    #[inline]
    pub fn addressing(&self) -> &Addressing {
        &self.addressing
    }

    /// Where the payload of a packet with this header starts.
    #[inline]
    pub fn payload_offset(&self, header: &Header) -> usize {
        usize::from(self.transport_at) + header.opcode.header_bytes()
    }

    /// The size of the frame that carries this header and payload.
    #[inline]
    pub fn frame_bytes(&self, header: &Header, payload_bytes: usize) -> usize {
        self.payload_offset(header) + payload_bytes.next_multiple_of(4) + ICRC_BYTES
    }

    /// Completes a frame of [`frame_bytes`](Self::frame_bytes) whose payload is already in place.
    pub fn seal(&self, frame: &mut FrameMut<'_>, next_hop: [u8; 6], header: &Header, payload_bytes: usize) {
        self.write_headers(frame, next_hop, header, payload_bytes);
        self.close(frame, payload_bytes, None);
    }

    /// Starts a frame of [`frame_bytes`](Self::frame_bytes) with its headers. If it returns an ICRC,
    /// that is to take in the payload as it is copied.
    #[inline(always)]
    pub fn open(
        &self,
        frame: &mut FrameMut<'_>,
        next_hop: [u8; 6],
        header: &Header,
        payload_bytes: usize,
    ) -> Option<Icrc> {
        self.write_headers(frame, next_hop, header, payload_bytes);
        let headers = || frame.head[self.network_at.into()..self.payload_offset(header)].into();
        Icrc::fuses(payload_bytes).then(|| Icrc::of(self.addressing.framing, headers()))
    }

    /// Ends a frame with its padding and ICRC, given what [`open`](Self::open) returned.
    #[inline(always)]
    pub fn close(&self, frame: &mut FrameMut<'_>, payload_bytes: usize, so_far: Option<Icrc>) {
        let (icrc_at, pad_bytes) = (frame.len() - ICRC_BYTES, pad_bytes(payload_bytes));
        if pad_bytes != 0 {
            frame.write(icrc_at - pad_bytes, &[0; 3]);
        }
        let icrc = match so_far {
            Some(mut icrc) => {
                icrc.update(Frame::from(&[0; 3][..pad_bytes]));
                icrc
            }
            None => {
                Icrc::of(self.addressing.framing, frame.as_frame().slice(self.network_at.into()..icrc_at))
            }
        };
        frame.write(icrc_at, &icrc.to_bytes());
    }

    #[inline(always)]
    fn write_headers(
        &self,
        frame: &mut FrameMut<'_>,
        next_hop: [u8; 6],
        header: &Header,
        payload_bytes: usize,
    ) {
        // The bound changes nothing, but spares each field below its own check.
        let at = usize::from(self.network_at).min(ETHERNET_BYTES + TAG_BYTES);
        let length = (frame.len() - at) as u16;
        let set = |outer: &mut [u8], field: usize, value: u16| {
            outer[at + field..][..2].copy_from_slice(&value.to_be_bytes());
        };
        if self.addressing.framing == Framing::Ipv4 {
            let outer = &mut frame.head[..IPV4_TEMPLATE_BYTES];
            outer.copy_from_slice(&self.template[..IPV4_TEMPLATE_BYTES]);
            let sum = self.partial_sum + u32::from(length);
            let sum = (sum & 0xffff) + (sum >> 16);
            set(outer, offset_of!(Ipv4, length), length);
            set(outer, offset_of!(Ipv4, checksum), !((sum + (sum >> 16)) as u16));
            set(outer, size_of::<Ipv4>() + offset_of!(Udp, length), length - size_of::<Ipv4>() as u16);
        } else {
            let (outer, length) = (&mut frame.head[..TEMPLATE_BYTES], length - size_of::<Ipv6>() as u16);
            outer.copy_from_slice(&self.template);
            set(outer, offset_of!(Ipv6, payload_length), length);
            if self.addressing.framing == Framing::Ipv6 {
                set(outer, size_of::<Ipv6>() + offset_of!(Udp, length), length);
            }
        }
        frame.head[..6].copy_from_slice(&next_hop);
        header.write(&mut frame.head[self.transport_at.into()..], pad_bytes(payload_bytes));
    }
}

#[inline]
fn pad_bytes(payload_bytes: usize) -> usize {
    payload_bytes.wrapping_neg() % 4
}

/// The parts one after another, and then zeros.
fn joined<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    let mut bytes = parts.iter().copied().flatten();
    std::array::from_fn(|_| bytes.next().copied().unwrap_or(0))
}

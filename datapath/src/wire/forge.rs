//! Whole frames from any header and payload, for tests and fuzzers that play a peer.

use super::{Addressing, Envelope, FIRST_SOURCE_PORT, Framing, Gid, Header, ROCE_UDP_PORT};

/// Both MACs of a frame, unless they matter.
const ANY_MAC: [u8; 6] = [2; 6];

/// An untagged IPv4 flow.
pub fn flow(source: Gid, destination: Gid) -> Addressing {
    Addressing {
        framing: Framing::Ipv4,
        source_mac: ANY_MAC,
        vlan: None,
        source,
        destination,
        traffic_class: 0,
        flow_label: 0,
        hop_limit: 64,
        source_port: FIRST_SOURCE_PORT,
        destination_port: ROCE_UDP_PORT,
    }
}

/// A well-formed frame, for a receiver that does not look at MACs.
pub fn frame(flow: Addressing, header: &Header, payload: &[u8]) -> Vec<u8> {
    frame_to(ANY_MAC, flow, header, payload)
}

/// A well-formed frame for the host with this MAC.
pub fn frame_to(mac: [u8; 6], flow: Addressing, header: &Header, payload: &[u8]) -> Vec<u8> {
    Envelope::new(flow).frame(mac, header, payload)
}

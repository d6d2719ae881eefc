//! The frame parser, on any bytes, whole and cut in two as multi-buffer AF_XDP cuts them.
//!
//! Besides not panicking: the cut changes nothing, a second reading in plain offsets finds the same payload
//! and the same verdict on the ICRC, and what was parsed can be written and parsed again.
#![no_main]

use std::net::{IpAddr, Ipv4Addr};

use xroce_datapath::port::{Frame, MAX_FRAME_BYTES, MIN_HEAD_BYTES};
use xroce_datapath::wire::forge::{self, flow};
use xroce_datapath::wire::{Addressing, Framing, Gid, Header, Kind, Opcode, Packet, Psn, Qpn, Vlan};
use xroce_fuzz::reference::{Outline, extension_bytes, mend_icrc, mend_length};
use xroce_fuzz::{Input, reached};

const MEND_LENGTH: u8 = 1;
const MEND_ICRC: u8 = 2;

fn summary(packet: &Packet) -> impl PartialEq + std::fmt::Debug + use<> {
    let network = packet.network;
    let outer =
        (network.framing, network.vlan(), network.source(), network.destination(), network.met_congestion());
    (outer, packet.header, packet.payload.to_vec())
}

fn check(frame: &[u8], packet: &Packet) {
    let outline = Outline::of(frame).expect("a packet has an outline");
    let (opcode, pad_bytes) = (frame[outline.bth], usize::from(frame[outline.bth + 1] >> 4 & 3));
    let payload = &frame[outline.bth + 12 + extension_bytes(opcode)..outline.end - 4 - pad_bytes];
    assert_eq!((packet.header.opcode.code, packet.payload.head), (opcode, payload));
    assert_eq!(packet.is_intact(), outline.icrc(frame).unwrap() == frame[outline.end - 4..outline.end]);

    let (network, grh) = (packet.network, packet.network.grh());
    assert!(frame[outline.network..].starts_with(if network.framing == Framing::Ipv4 {
        &grh[20..]
    } else {
        &grh
    }));
    assert_eq!(network.destination_port().is_none(), network.framing == Framing::Grh);
    let flow = Addressing {
        framing: network.framing,
        vlan: network.vlan(),
        traffic_class: network.traffic_class(),
        ..flow(network.source(), network.destination())
    };
    let written = forge::frame(flow, &packet.header, payload);
    let again = Packet::parse(written[..].into()).expect("what was written can be read");
    assert_eq!((summary(&again), again.is_intact()), (summary(packet), true));
    reached(format_args!("{:?}, intact: {}", network.framing, packet.is_intact()));
}

fn run(mut input: Input) {
    let (mends, cut) = (input.byte(), usize::from(input.u16()));
    let mut frame = input.bytes(MAX_FRAME_BYTES).to_vec();
    if mends & MEND_LENGTH != 0 {
        mend_length(&mut frame);
    }
    if mends & MEND_ICRC != 0 {
        mend_icrc(&mut frame);
    }
    let whole = Packet::parse(frame[..].into());
    match &whole {
        Ok(packet) => check(&frame, packet),
        Err(malformed) => reached(format_args!("{malformed:?}")),
    }
    let (head, tail) = frame.split_at(cut.min(frame.len()));
    let [whole, halves] = [whole, Packet::parse(Frame { head, tail })]
        .map(|parsed| parsed.map(|packet| (summary(&packet), packet.is_intact())));
    // No port cuts inside the headers. Even then, the frame may only be refused.
    assert!(whole == halves || head.len() < MIN_HEAD_BYTES && halves.is_err(), "{whole:?} became {halves:?}");
}

/// Every known opcode, in the framings by turns.
fn seeds() -> Vec<Vec<u8>> {
    let [source, destination] = [1, 2].map(|host| Gid::from(IpAddr::V4(Ipv4Addr::new(198, 18, 0, host))));
    let opcodes = (0..=u8::MAX).map(Opcode::from_code).filter(|opcode| opcode.kind != Kind::Unsupported);
    let seed = |(index, opcode): (usize, Opcode)| {
        let flow = Addressing {
            framing: [Framing::Ipv4, Framing::Ipv6, Framing::Grh][index % 3],
            vlan: (index % 2 == 0).then_some(Vlan { id: 5, priority: 3 }),
            ..flow(source, destination)
        };
        let payload = vec![1; [0, 5, 8, 256, 4096][index % 5]];
        let frame = forge::frame(flow, &Header::new(opcode, Qpn::new(0x11), Psn::new(1)), &payload);
        [vec![MEND_LENGTH | MEND_ICRC, 200, 0], frame].concat()
    };
    opcodes.enumerate().map(seed).collect()
}

xroce_fuzz::target!(run, seeds);

//! The wire format against frames that others made: rxe's, and real adapters' where they are at hand.

use std::fs::File;
use std::path::{Path, PathBuf};

use pcap_file::pcap::PcapReader;

use super::*;
use crate::port::{Frame, FrameMut, MIN_HEAD_BYTES};

const MIGRATION_REQUEST: u8 = 0x40;

/// Every frame of a folder's captures, with a name for messages.
fn frames_in(folder: PathBuf) -> Vec<(String, Vec<u8>)> {
    let mut frames = Vec::new();
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.extension().is_some_and(|extension| extension == "pcap") {
            let (mut reader, before) = (PcapReader::new(File::open(&path).unwrap()).unwrap(), frames.len());
            while let Some(frame) = reader.next_packet() {
                let name = format!("{} frame {}", path.display(), frames.len() - before + 1);
                frames.push((name, frame.unwrap().data.into_owned()));
            }
        }
    }
    frames
}

fn rxe() -> Vec<(String, Vec<u8>)> {
    let frames = frames_in(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/rxe"));
    assert_eq!(frames.len(), 272);
    frames
}

fn parse(frame: &[u8]) -> Result<Packet<'_>, Malformed> {
    Packet::parse(frame.into())
}

fn is_accepted(frame: &[u8]) -> bool {
    parse(frame).is_ok_and(|packet| packet.is_intact())
}

fn network_offset(packet: &Packet<'_>) -> usize {
    if packet.network.vlan().is_some() { 18 } else { 14 }
}

/// The flow of a frame, with the fields that parsing has no use for read by hand.
fn addressing(frame: &[u8]) -> Addressing {
    let packet = parse(frame).unwrap();
    let (network, framing, ip) = (packet.network, packet.network.framing, &frame[network_offset(&packet)..]);
    let port = |back: usize| u16::from_be_bytes(*ip[framing.header_bytes() - back..].first_chunk().unwrap());
    Addressing {
        framing,
        source_mac: *frame[6..].first_chunk().unwrap(),
        vlan: network.vlan(),
        source: network.source(),
        destination: network.destination(),
        traffic_class: network.traffic_class(),
        flow_label: u32::from_be_bytes([0, ip[1] & 0xf, ip[2], ip[3]]),
        hop_limit: ip[if framing == Framing::Ipv4 { 8 } else { 7 }],
        source_port: port(8),
        destination_port: port(6),
    }
}

/// Builds the same packet with our own code, in dirty room that is cut in two at `head_bytes`.
fn rebuild(frame: &[u8], addressing: Addressing, head_bytes: usize) -> Vec<u8> {
    let (Packet { header, payload, .. }, envelope) = (parse(frame).unwrap(), Envelope::new(addressing));
    let mut rebuilt = vec![0xee; envelope.frame_bytes(&header, payload.len())];
    let head_bytes = head_bytes.min(rebuilt.len());
    let (head, tail) = rebuilt.split_at_mut(head_bytes);
    let mut room = FrameMut { head, tail };
    room.write(envelope.payload_offset(&header), payload.head);
    envelope.seal(&mut room, *frame.first_chunk().unwrap(), &header, payload.len());
    rebuilt
}

/// A captured frame with our choices where a sender has one: the IP id, MigReq, the credit count,
/// and the ICRC and checksum that follow from them.
fn in_our_dialect(captured: &[u8]) -> Vec<u8> {
    let (packet, mut frame) = (parse(captured).unwrap(), captured.to_vec());
    let (framing, opcode, ip) = (packet.network.framing, packet.header.opcode, network_offset(&packet));
    let (bth, icrc_at) = (ip + framing.header_bytes(), frame.len() - ICRC_BYTES);
    if framing == Framing::Ipv4 {
        [4, 5, 10, 11].into_iter().for_each(|at| frame[ip + at] = 0);
        let sum: u32 = frame[ip..ip + 20].chunks(2).map(|it| u32::from(it[0]) * 256 + u32::from(it[1])).sum();
        frame[ip + 10..ip + 12].copy_from_slice(&(!((sum % 0xffff) as u16)).to_be_bytes());
    }
    if opcode.kind != Kind::Congestion {
        frame[bth + 1] |= MIGRATION_REQUEST;
    }
    if opcode.kind == Kind::Acknowledge && frame[bth + 12] == 0 {
        frame[bth + 12] = 0x1f;
    }
    let icrc = Icrc::of(framing, frame[ip..icrc_at].into());
    frame[icrc_at..].copy_from_slice(&icrc.to_bytes());
    frame
}

fn check_reading_and_writing(frames: &[(String, Vec<u8>)]) {
    for (name, frame) in frames {
        let whole = parse(frame).unwrap_or_else(|malformed| panic!("{name}: {malformed:?}"));
        assert_ne!(whole.header.opcode.kind, Kind::Unsupported, "{name}");
        let expected = in_our_dialect(frame);
        // The last few cuts go through the padding and the ICRC.
        for cut in (frame.len() - 8..=frame.len()).chain([0]).map(|cut| cut.max(MIN_HEAD_BYTES)) {
            let (head, tail) = frame.split_at(cut.min(frame.len()));
            let packet = Packet::parse(Frame { head, tail }).unwrap();
            assert!(packet.is_intact(), "{name} cut at {cut}");
            assert_eq!((packet.header, packet.payload.to_vec()), (whole.header, whole.payload.to_vec()));
            assert_eq!(rebuild(frame, addressing(frame), cut), expected, "{name} cut at {cut}");
        }
    }
}

#[test]
fn frames_of_rxe_pass_the_icrc_and_are_rebuilt_byte_for_byte() {
    check_reading_and_writing(&rxe());
}

#[test]
fn frames_of_hardware_pass_the_icrc_and_are_rebuilt_byte_for_byte() {
    let Some(frames) = xroce_lab::shared("captures/hardware").map(frames_in) else { return };
    assert!(frames.iter().any(|(_, frame)| addressing(frame).framing == Framing::Grh));
    check_reading_and_writing(&frames);
}

#[test]
fn sealing_leaves_a_payload_of_any_length_as_it_lies() {
    let (_, frame) = &rxe()[0];
    let (envelope, mut header) = (Envelope::new(addressing(frame)), parse(frame).unwrap().header);
    header.opcode = Opcode::reliable(Kind::Send);
    for bytes in (0..9).chain(253..265) {
        let mut frame = vec![0xee; envelope.frame_bytes(&header, bytes)];
        envelope.seal(&mut frame.as_mut_slice().into(), [2; 6], &header, bytes);
        assert!(is_accepted(&frame));
        assert_eq!(parse(&frame).unwrap().payload.to_vec(), vec![0xee; bytes]);
    }
}

/// Offsets from the IP header or GRH, each with a mask.
type Bits = &'static [(usize, u8)];

/// A padded WRITE of rxe's, in each framing, with the bits of its outer headers that may change on the way.
fn each_framing() -> [(Vec<u8>, Bits); 3] {
    let is_padded_write =
        |packet: Packet<'_>| packet.header.opcode.code == 0x0a && packet.payload.len() == 63;
    let (_, frame) = rxe().into_iter().find(|(_, frame)| is_padded_write(parse(frame).unwrap())).unwrap();
    let framed = |framing| rebuild(&frame, Addressing { framing, ..addressing(&frame) }, usize::MAX);
    [
        (framed(Framing::Ipv4), &[(1, 255), (8, 255), (10, 255), (11, 255), (26, 255), (27, 255), (32, 255)]),
        (
            framed(Framing::Ipv6),
            &[(0, 15), (1, 255), (2, 255), (3, 255), (7, 255), (46, 255), (47, 255), (52, 255)],
        ),
        (framed(Framing::Grh), &[(0, 15), (1, 255), (2, 255), (3, 255), (7, 255), (44, 255)]),
    ]
}

#[test]
fn the_icrc_covers_every_bit_but_those_that_routers_change() {
    for (mut frame, variant) in each_framing() {
        for (at, bit) in (0..frame.len() - 14).flat_map(|at| (0..8).map(move |bit| (at, 1 << bit))) {
            frame[14 + at] ^= bit;
            let may_change = variant.iter().any(|&(place, bits)| place == at && bits & bit != 0);
            assert_eq!(is_accepted(&frame), may_change, "byte {at}, bit {bit:#x}");
            frame[14 + at] ^= bit;
        }
    }
}

#[test]
fn a_short_frame_is_truncated_and_ethernet_padding_is_ignored() {
    for (mut frame, _) in each_framing() {
        for bytes in 0..frame.len() {
            assert_eq!(parse(&frame[..bytes]).err(), Some(Malformed::Truncated), "{bytes} bytes");
        }
        frame.extend([0x55; 7]);
        assert!(is_accepted(&frame));
        assert_eq!(parse(&frame).unwrap().payload.len(), 63);
    }
}

#[test]
fn what_is_not_ours_is_named() {
    let [(frame, _), ..] = each_framing();
    for (at, value, reason) in [
        (13, 0x06, Malformed::NotRoce),
        (14, 0x46, Malformed::NotRoce),
        (20, 0x20, Malformed::NotRoce),
        (23, 6, Malformed::NotRoce),
        (43, 0x01, Malformed::UnknownVersion),
        (45, 0x01, Malformed::WrongPartition),
    ] {
        let mut frame = frame.clone();
        frame[at] = value;
        assert_eq!(parse(&frame).err(), Some(reason), "byte {at}");
    }
}

#[test]
fn no_damage_makes_parsing_panic() {
    let (mut random, frames, mut parsed) = (fastrand::Rng::with_seed(1), each_framing(), 0);
    for _ in 0..200_000 {
        let mut frame = frames[random.usize(..3)].0.clone();
        for _ in 0..random.u8(1..5) {
            // Small values make lengths that are almost right.
            frame[random.usize(12..80)] = random.u8(..) >> random.u8(..8);
        }
        frame.truncate(random.usize(..2 * frame.len()));
        let (head, tail) = frame.split_at(frame.len().min(MIN_HEAD_BYTES));
        if let Ok(packet) = Packet::parse(Frame { head, tail }) {
            assert!(packet.payload.len() + packet.header.opcode.header_bytes() < frame.len());
            std::hint::black_box((packet.is_intact(), packet.network.grh()));
            parsed += 1;
        }
    }
    assert!(parsed > 10_000);
}

#[test]
fn psns_are_compared_on_a_circle() {
    for (psn, sequence, ahead) in
        [(0, 0xff_ffff, 1), (0xff_ffff, 1 << 24, -1), (0x7f_ffff, 0, 0x7f_ffff), (0x80_0000, 0, -0x80_0000)]
    {
        assert_eq!(Psn::new(psn).ahead_of(sequence), ahead);
    }
}

//! Takes each side of rxe's recorded conversations, and says what rxe said.

use std::collections::VecDeque;
use std::fs::File;

use pcap_file::pcap::PcapReader;
use xroce_datapath::time::Nanos;
use xroce_datapath::wire::{Header, Kind, Packet, Trailer};

use super::harness::*;
use super::puppet::{BTH, IP};
use crate::*;

const MIGRATION_REQUEST: u8 = 0x40;
const WORD: u64 = 0x0102_0304_0506_0708;

/// The conversations in which every packet was seen, and how their requests ended.
const COMPLETE: [(&str, Status); 10] = [
    ("rc-send-single", Status::Success),
    ("rc-send-multi", Status::Success),
    ("rc-send-imm", Status::Success),
    ("rc-write", Status::Success),
    ("rc-write-imm", Status::Success),
    ("rc-read", Status::Success),
    ("rc-fetch-add", Status::Success),
    ("rc-compare-swap", Status::Success),
    ("nak-rnr", Status::Success),
    ("nak-remote-access", Status::RemoteAccess),
];

fn conversation(name: &str) -> Vec<Vec<u8>> {
    let path = xroce_lab::workspace().join(format!("datapath/tests/fixtures/rxe/{name}.pcap"));
    let mut reader = PcapReader::new(File::open(path).unwrap()).unwrap();
    std::iter::from_fn(|| Some(reader.next_packet()?.unwrap().data.into_owned())).collect()
}

fn parse(frame: &[u8]) -> Packet<'_> {
    Packet::parse(frame.into()).unwrap()
}

fn is_response(frame: &[u8]) -> bool {
    parse(frame).header.opcode.is_response()
}

/// From the BTH through the padding, without the one bit in which we differ from rxe.
fn transport(frame: &[u8]) -> Vec<u8> {
    let mut bytes = frame[BTH..frame.len() - 4].to_vec();
    bytes[1] &= !MIGRATION_REQUEST;
    bytes
}

/// Sends a recorded frame to our queue pair, as rxe would or as a ConnectX would: with MigReq,
/// ECN-capable, another IP id and a credit count of zero.
fn readdress(recorded: &[u8], end: &End, key: Option<u32>, as_hardware: bool) -> Vec<u8> {
    let (mut frame, header) = (recorded.to_vec(), parse(recorded).header);
    frame[BTH + 5..BTH + 8].copy_from_slice(&end.queue_pair.number().get().to_be_bytes()[1..]);
    if let Some(key) = key.filter(|_| header.remote.key != 0) {
        frame[BTH + 20..BTH + 24].copy_from_slice(&key.to_be_bytes());
    }
    if as_hardware {
        (frame[IP + 1], frame[IP + 4], frame[BTH + 1]) =
            (2, !frame[IP + 4], frame[BTH + 1] | MIGRATION_REQUEST);
        if header.opcode.is_response() && header.opcode.header_bytes() > 12 && frame[BTH + 12] == 0x1f {
            frame[BTH + 12] = 0;
        }
    }
    mend(&mut frame);
    frame
}

fn terms(first: &Header, mtu: Mtu) -> Terms {
    Terms { psn: first.psn, ..Terms::with(|it| (it.mtu, it.min_rnr_timer) = (Some(mtu), 26)) }
}

fn respond(name: &str, as_hardware: bool) {
    let (replies, requests): (Vec<_>, Vec<_>) =
        conversation(name).into_iter().partition(|it| is_response(it));
    let (sim, first) = (Sim::new(1, 2, 1), parse(&requests[0]).header);
    let end = sim.hosts[1].end(Service::ReliableConnected, |_| {});
    let mtu = if name == "rc-write-long" { Mtu::Bytes256 } else { Mtu::Bytes1024 };
    end.connect_to(sim.hosts[0].gid(), parse(&replies[0]).header.destination, &terms(&first, mtu));
    let memory = (0..40_000).map(|index| 255 - (index % 251) as u8).collect();
    let region = end.host.domain.register_at(memory, first.remote.address, Access::FULL).unwrap();
    if matches!(first.opcode.kind, Kind::FetchAdd | Kind::CompareSwap) {
        region.write_at(0, &WORD.to_ne_bytes());
    }

    sim.network.record();
    for (index, request) in requests.iter().enumerate() {
        if name != "nak-rnr" || index == 3 {
            let _full = end.queue_pair.post_receive(0, &[region.slice(..)]);
        }
        let key = (name != "nak-remote-access").then(|| region.key());
        sim.network.inject(1, &readdress(request, &end, key, as_hardware));
        sim.settle();
    }
    let mut ours: Vec<_> = sim.network.take_log().iter().map(|sent| transport(&sent.bytes)).collect();
    if name == "nak-sequence" {
        // We kept the packet after the gap, so its second coming is a duplicate and gets the ACK again.
        assert_eq!(ours.pop().as_ref(), ours.last());
    }
    assert_eq!(ours, replies.iter().map(|reply| transport(reply)).collect::<Vec<_>>(), "{name}");

    let received = end.completions().iter().map(|completion| completion.bytes).max();
    let written = requests.iter().map(|request| parse(request).header.message_bytes).max();
    if first.opcode.kind.is_acknowledged() && name != "nak-remote-access" {
        let placed = &contents(&region)[..received.max(written).unwrap() as usize];
        assert!(
            placed.len() > 60 && placed.iter().zip((0..251).cycle()).all(|(&is, due)| is == due),
            "{name}"
        );
    }
}

#[test]
fn fed_the_requests_of_rxe_the_responder_gives_its_replies() {
    for name in COMPLETE.map(|(name, _)| name).into_iter().chain(["rc-write-long", "nak-sequence"]) {
        respond(name, false);
        respond(name, true);
    }
}

/// Posts the work request whose packets start `frames`, and returns its local memory.
fn post_like(end: &End, frames: &[Vec<u8>]) -> MemoryRegion {
    let packets = frames.iter().position(|frame| parse(frame).header.opcode.position.ends()).unwrap();
    let (first, last) = (parse(&frames[0]).header, parse(&frames[packets]).header);
    let region = end.host.register(match first.opcode.kind {
        Kind::Send | Kind::Write => {
            frames[..=packets].iter().flat_map(|it| parse(it).payload.to_vec()).collect()
        }
        Kind::Read => vec![0; first.message_bytes as usize],
        _ => vec![0; 8],
    });
    let (data, remote) = (region.slice(..), first.remote);
    end.post(match (first.opcode.kind, last.opcode.trailer) {
        (Kind::Send, Trailer::None) => SendRequest::send(data),
        (Kind::Send, _) => SendRequest::send_with_immediate(data, 0x1122_3344),
        (Kind::Write, Trailer::None) => SendRequest::write(data, remote),
        (Kind::Write, _) => SendRequest::write_with_immediate(data, remote, 0x1122_3344),
        (Kind::Read, _) => SendRequest::read(data, remote),
        (Kind::FetchAdd, _) => SendRequest::fetch_add(data, remote, 0x10),
        _ => SendRequest::compare_swap(data, remote, WORD, 0x1112_1314_1516_1718),
    });
    region
}

fn request(name: &str, service: Service, status: Status, as_hardware: bool) {
    let (frames, sim) = (conversation(name), Sim::new(1, 2, 1));
    let (first, end) = (parse(&frames[0]).header, sim.hosts[0].end(service, |_| {}));
    end.connect_to(sim.hosts[1].gid(), first.destination, &terms(&first, Mtu::Bytes1024));
    sim.network.record();
    let (mut regions, mut ours) = (Vec::new(), VecDeque::new());
    for (index, frame) in frames.iter().enumerate() {
        if is_response(frame) {
            sim.network.inject(0, &readdress(frame, &end, None, as_hardware));
            sim.run_for(Nanos::micros(10));
            continue;
        }
        let header = parse(frame).header;
        if index == 0 || header.opcode.position.starts() && header.psn != first.psn {
            regions.push(post_like(&end, &frames[index..]));
        }
        sim.run_until(|| {
            ours.extend(sim.network.take_log());
            !ours.is_empty()
        });
        assert_eq!(
            transport(&ours.pop_front().unwrap().bytes),
            transport(frame),
            "{name} frame {}",
            index + 1
        );
    }
    sim.settle();
    assert_eq!(end.statuses(), vec![status; regions.len()], "{name}");
    match first.opcode.kind {
        Kind::Read => assert!(contents(&regions[0]).into_iter().eq((5..=255).rev().cycle().take(3501))),
        Kind::FetchAdd | Kind::CompareSwap => assert_eq!(word(&regions[0], 0), WORD),
        _ => {}
    }
}

#[test]
fn the_requester_sends_the_requests_of_rxe_and_takes_its_replies() {
    for (name, status) in COMPLETE {
        request(name, Service::ReliableConnected, status, false);
        request(name, Service::ReliableConnected, status, true);
    }
    request("uc-send", Service::UnreliableConnected, Status::Success, false);
}

//! What the closer reads and makes of it, against the datapath's own parser and ICRC.

use std::net::IpAddr;
use std::time::Duration;

use super::*;
use crate::netdev::NextHop;
use crate::wire::{Addressing, Aeth, Envelope, Framing, Kind, Opcode, Psn};

const SOURCE_PORT: u16 = 0xc123;
const PEER: Qpn = Qpn::new(0x12_3456);

fn path(source: &str, destination: &str) -> Path {
    let [source, destination]: [IpAddr; 2] = [source, destination].map(|ip| ip.parse().unwrap());
    let envelope = Envelope::new(Addressing {
        framing: if source.is_ipv4() { Framing::Ipv4 } else { Framing::Ipv6 },
        source_mac: [2; 6],
        vlan: None,
        source: source.into(),
        destination: destination.into(),
        traffic_class: 0x68,
        flow_label: 7,
        hop_limit: 64,
        source_port: SOURCE_PORT,
        destination_port: 4791,
    });
    Path {
        static_rate_kbps: 0,
        audience: Default::default(),
        envelope,
        next_hop: NextHop::fixed(destination, [4; 6]),
        local: false,
        interface: "absent0".into(),
    }
}

/// A journal that starts no process.
fn journal() -> Journal {
    let journal = Journal::new().unwrap();
    journal.index.lock().closer = Closer::Impossible;
    journal
}

fn owed(journal: &Journal, now_seconds: u64) -> (Vec<Record>, Vec<Record>) {
    let mut bytes = vec![0; 2 * TABLE_BYTES];
    let length = rustix::io::pread(&journal.memory, &mut bytes, 0).unwrap();
    closer::read(&bytes[..length], Duration::from_secs(now_seconds))
}

fn ack_header(psn: u32, msn: u32) -> Header {
    let header = Header::new(Opcode::reliable(Kind::Acknowledge), PEER, Psn::new(psn));
    Header { aeth: Aeth { msn, ..header.aeth }, ..header }
}

#[test]
fn the_closer_sends_the_ack_that_the_queue_pair_would_have() {
    for path in [path("198.18.0.1", "198.18.0.2"), path("2001:db8::1", "2001:db8::2")] {
        let (journal, number) = (journal(), Qpn::new(0x07_fffe));
        journal.enter(Subject::QueuePair(number), &path, &ack_header(0, 0), &[]).unwrap();
        assert_eq!(owed(&journal, 0).0, [], "nothing has arrived yet");
        journal.acks().set(number, Ack { peer: PEER.get(), psn: 0xab_cdef, msn: 0x0165_4321, at_nanos: 0 });

        let header = ack_header(0xab_cdef, 0x65_4321);
        let mut frame = vec![0; path.envelope.frame_bytes(&header, 0)];
        path.envelope.seal(&mut frame.as_mut_slice().into(), [4; 6], &header, 0);
        assert_eq!(closer::seal(&owed(&journal, 0).0[0], SOURCE_PORT), frame[frame.len() - 20..]);
    }
}

#[test]
fn acks_go_latest_first_and_old_ones_not_at_all() {
    let (journal, path) = (journal(), path("198.18.0.1", "198.18.0.2"));
    for (slot, seconds) in [(20, 95), (21, 80), (22, 99), (23, 97)] {
        let (number, at_nanos) = (Qpn::new(slot), seconds * 1_000_000_000);
        journal.enter(Subject::QueuePair(number), &path, &ack_header(0, 0), &[]).unwrap();
        journal.acks().set(number, Ack { peer: PEER.get(), psn: 0, msn: 1, at_nanos });
    }
    journal.acks().clear(Qpn::new(23));
    assert_eq!(Vec::from_iter(owed(&journal, 100).0.iter().map(|record| record.slot)), [22, 20]);
}

#[test]
fn an_entry_is_replaced_or_struck_out_and_its_place_is_used_again() {
    let (journal, path) = (journal(), path("198.18.0.1", "198.18.0.2"));
    let enter =
        |id, mark| journal.enter(Subject::Connection(id), &path, &ack_header(0, 0), &[mark; 4]).unwrap();
    let marks = || Vec::from_iter(owed(&journal, 0).1.iter().map(|record| record.head[16]));
    [(1, 10), (2, 20), (3, 30), (2, 21)].into_iter().for_each(|(id, mark)| enter(id, mark));
    journal.strike(Subject::Connection(1));
    assert_eq!(marks(), [21, 30]);
    enter(4, 40);
    assert_eq!(marks(), [40, 21, 30]);
}

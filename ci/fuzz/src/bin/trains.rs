//! Cutting what a UDP socket gives into frames: trains of any segment size, with good datagrams among any bytes.
//!
//! Besides not panicking: every datagram becomes one frame that ends in its bytes, or is counted. The splitter
//! vouches for a frame just if a second reading finds its ICRC right, and finds the identification of a good one.
//! Taken as runs, just the intact ones come, in order.
#![no_main]

use std::net::IpAddr;

use xroce_datapath::counters::Drops;
use xroce_datapath::link::udp::{Arrival, Holder, Splitter, Table};
use xroce_datapath::link::{Run, Sink};
use xroce_datapath::port::MAX_FRAME_BYTES;
use xroce_datapath::wire::forge::{self, flow};
use xroce_datapath::wire::{Addressing, Framing, Gid, Header, Opcode, Packet, Psn, Qpn, ROCE_UDP_PORT, Vlan};
use xroce_fuzz::reference::{Outline, mend_icrc};
use xroce_fuzz::{Input, reached};

struct Packets(Vec<Vec<u8>>);

impl Sink for Packets {
    fn take(&mut self, run: &Run<'_>) {
        let first = run.packets[0];
        assert!(run.packets.iter().all(|it| (it.len(), &it.head[..8]) == (first.len(), &first.head[..8])));
        self.0.extend(run.packets.iter().map(|packet| packet.to_vec()));
    }

    fn room(&self) -> usize {
        usize::MAX
    }
}

fn run(mut input: Input) {
    let [source, destination] =
        if input.flag() { ["198.18.0.1", "198.18.0.2"] } else { ["2001:db8::1", "2001:db8::2"] }
            .map(|ip| Gid::from(ip.parse::<IpAddr>().unwrap()));
    let (vlan, is_ipv4) = (input.flag().then_some(7), source.ip().is_ipv4());
    let framing = if is_ipv4 { Framing::Ipv4 } else { Framing::Ipv6 };
    let flow =
        Addressing { framing, vlan: vlan.map(|id| Vlan { id, priority: 0 }), ..flow(source, destination) };
    let (outer_bytes, payload_bytes) =
        (14 + vlan.map_or(0, |_| 4) + if is_ipv4 { 28 } else { 48 }, input.u16() % 4097);

    let (mut memory, mut good) = (Vec::new(), Vec::new());
    for number in 0..input.byte() % 80 {
        let header = Header::new(Opcode::from_code(4), Qpn::new(9), Psn::new(number.into()));
        let mut frame = forge::frame(flow, &header, &vec![number; payload_bytes.into()]);
        if is_ipv4 {
            let identification = if input.rarely() { input.u16() } else { number.into() };
            frame[outer_bytes - 24..][..2].copy_from_slice(&identification.to_be_bytes());
            mend_icrc(&mut frame);
        }
        memory.extend(&frame[outer_bytes..]);
        good.push(frame);
    }
    let whole_bytes = good.first().map_or(0, |frame| frame.len() - outer_bytes);
    let segment_bytes = if input.rarely() { input.u16().into() } else { whole_bytes };
    if input.flag() {
        let (at, bits) = (usize::from(input.u16()), input.byte());
        memory.get_mut(at).into_iter().for_each(|byte| *byte ^= bits);
    }
    memory.truncate(if input.rarely() { input.u16().into() } else { usize::from(u16::MAX) });

    let table = Table { own: [((destination, vlan), 1)].into_iter().collect(), ..Table::default() };
    let holder = Holder { ifindex: 1, vlan, mac: [0; 6] };
    let arrival =
        Arrival { source, destination, source_port: flow.source_port, segment_bytes, ..Arrival::default() };
    let (mut splitter, mut left, mut packets) =
        (Splitter::new(holder.clone(), ROCE_UDP_PORT), 0..memory.len(), Packets(Vec::new()));
    while !left.is_empty() {
        splitter.take_run(
            &table,
            &arrival,
            (&memory, &mut left),
            (&mut packets, &mut Drops::default()),
            false,
        );
    }
    let (mut splitter, mut left, mut frames) =
        (Splitter::new(holder, ROCE_UDP_PORT), 0..memory.len(), Vec::new());
    loop {
        splitter.clear();
        let is_done = splitter.take(&table, &arrival, (&memory, &mut left), usize::from(input.byte()) + 1);
        for index in 0..splitter.frames() {
            let frame = splitter.frame(&memory, index);
            let _ = Packet::parse(frame).map(|packet| packet.is_intact());
            frames.push((frame.to_vec(), splitter.is_intact(index)));
        }
        if is_done {
            break;
        }
    }

    let intact = frames.iter().filter(|(_, is_intact)| *is_intact);
    assert!(intact.map(|(frame, _)| &frame[outer_bytes..frame.len() - 4]).eq(&packets.0));

    let whole = segment_bytes == 0 || memory.is_empty();
    let datagrams: Vec<_> = if whole { vec![&memory[..]] } else { memory.chunks(segment_bytes).collect() };
    let (fitting, long): (Vec<&[u8]>, _) =
        datagrams.iter().partition(|it| outer_bytes + it.len() <= MAX_FRAME_BYTES);
    assert_eq!((frames.len(), splitter.drops.oversize), (fitting.len(), long.len() as u64));
    for ((frame, is_vouched_for), datagram) in frames.iter().zip(fitting) {
        assert_eq!(&frame[outer_bytes..], datagram);
        let is_whole = datagram.len() >= 16 && datagram.len() % 4 == 0;
        let icrc = is_whole.then(|| Outline::of(frame)?.icrc(frame)).flatten();
        assert_eq!(*is_vouched_for, icrc.is_some_and(|icrc| frame.ends_with(&icrc)));
        assert!(*is_vouched_for || !good.iter().any(|good| good[outer_bytes..] == *datagram));
        reached(format_args!("IPv4: {is_ipv4}, whole: {is_whole}, intact: {is_vouched_for}"));
    }
}

/// Trains of each family, with and without a tag, of short and of full packets.
fn seeds() -> Vec<Vec<u8>> {
    let sizes =
        |flags: u8| [[8, 0], [0, 4], [0, 16]].map(|[low, high]| vec![flags & 1, flags >> 1, low, high, 15]);
    (0..4).flat_map(sizes).collect()
}

xroce_fuzz::target!(run, seeds);

//! Whatever arrives, nothing panics and no byte outside a grant is written or read.

use std::collections::BTreeSet;

use fastrand::Rng;
use xroce_datapath::port::MAX_FRAME_BYTES;
use xroce_datapath::time::Nanos;
use xroce_datapath::wire::{Aeth, Header, Nak, Opcode, Syndrome};

use super::guarded::GuardedPage;
use super::harness::*;
use super::puppet::*;
use crate::*;

const GUARD: u8 = 0xa5;
const GUARD_BYTES: usize = 8192;
const GRANT_BYTES: usize = 4096;
const START: u64 = 0x1_0000;
const QUEUE_KEY: u32 = 7;

/// A size at or near one of the edges that checks care about.
fn edge(random: &mut Rng) -> u32 {
    let edges = [0, 8, 8, 256, 256, 512, GRANT_BYTES as u32 - 256, GRANT_BYTES as u32, 1 << 31];
    edges[random.usize(..edges.len())].wrapping_add_signed([0, 0, 0, 0, 1, -1, -8][random.usize(..7)])
}

/// A packet that is right in most ways, so that it gets past the first checks.
fn plausible(random: &mut Rng, end: &End, grant: Remote) -> (Header, Vec<u8>) {
    let service = end.queue_pair.options().service;
    let code = match service {
        Service::ReliableConnected => random.u8(..0x20),
        Service::UnreliableConnected => random.u8(..0x0d),
        _ => random.u8(3..7),
    };
    let (opcode, attributes) = (Opcode::from_code(service as u8 | code), end.queue_pair.attributes());
    let (next, off) = match opcode.is_response() {
        true => (attributes.send_psn, -random.i32(0..8)),
        false => (attributes.receive_psn, [0, 0, 0, 0, 1, 2, -1, -2][random.usize(..8)]),
    };
    let syndromes = [Syndrome::Nak(Nak::Sequence), Syndrome::ReceiverNotReady(1), Syndrome::Reserved];
    let bytes = edge(random);
    let header = Header {
        ack_request: random.bool(),
        remote: grant.offset(i64::from(edge(random) as i32) as u64),
        message_bytes: if random.bool() { bytes } else { edge(random) },
        operand: 1,
        aeth: Aeth { syndrome: syndromes.get(random.usize(..9)).copied().unwrap_or_default(), msn: 0 },
        queue_key: QUEUE_KEY,
        ..Header::new(opcode, end.queue_pair.number(), Psn::new(next.unwrap().get().wrapping_add_signed(off)))
    };
    let is_bare = matches!(code, 0x0c | 0x11..=0x14) && random.u8(..8) != 0;
    (header, vec![1; if is_bare { 0 } else { bytes.min(256 + random.u32(..8) / 7) as usize }])
}

/// A queue pair with receives posted and requests outstanding, all within the grant.
fn busy_end(sim: &Sim, random: &mut Rng, grant: Remote) -> End {
    use Service::*;
    let service =
        [ReliableConnected, ReliableConnected, UnreliableConnected, UnreliableDatagram][random.usize(..4)];
    let end = sim.hosts[1].end(service, |_| {});
    let piece = |at: usize, length| Slice { address: grant.address + at as u64, length, key: grant.key };
    match service {
        UnreliableDatagram => end.queue_pair.activate(QUEUE_KEY).unwrap(),
        _ => end.connect_to(sim.hosts[0].gid(), PUPPET, &Terms::with(|it| it.mtu = Some(Mtu::Bytes256))),
    }
    for length in [300, 8, 1024, 256] {
        end.queue_pair.post_receive(0, &[piece(GRANT_BYTES - length, length as u32)]).unwrap();
    }
    for _ in 0..if service == ReliableConnected { 4 } else { 0 } {
        end.post(match random.u8(..3) {
            0 => SendRequest::read(piece(GRANT_BYTES - 520, 520), grant),
            1 => SendRequest::fetch_add(piece(0, 8), grant, 1),
            _ => SendRequest::send(piece(0, 300)),
        });
    }
    end
}

/// Sends host 1 plausible packets for the grant, some with bits flipped, and shows `inspect` its answers.
fn bombard(sim: &Sim, grant: Remote, packets: u32, inspect: impl Fn(&Header, &[u8])) {
    let mut random = Rng::with_seed(1);
    sim.network.record();
    let mut end = busy_end(sim, &mut random, grant);
    for _ in 0..packets {
        if end.queue_pair.state() == State::Error || random.u8(..40) == 0 {
            end = busy_end(sim, &mut random, grant);
        }
        let (header, payload) = plausible(&mut random, &end, grant);
        let mut frame = sim.frame([0, 1], &header, &payload);
        for _ in 0..random.u8(..8).saturating_sub(5) {
            let at = random.usize(IP..frame.len().min(BTH + 40));
            frame[at] ^= 1 << random.u8(..8);
        }
        mend(&mut frame);
        sim.network.inject(1, &frame);
        sim.run_for(Nanos::micros(random.u64(1..4)));
        sim.network.take_log().iter().for_each(|sent| inspect(&header, &sent.bytes));
    }
    let counters = sim.hosts[1].device.counters();
    assert!(
        counters.drops.get(DropReason::AccessDenied) > 100 && counters.kept_packets > 100,
        "{counters:?}"
    );
}

#[test]
#[allow(unsafe_code)]
fn mutated_packets_with_a_right_icrc_stay_inside_the_grant() {
    let sim = Sim::new(1, 2, 1);
    let host = &sim.hosts[1];
    let arena = host.register(vec![GUARD; 2 * GUARD_BYTES + GRANT_BYTES]);
    arena.write_at(GUARD_BYTES, &[0; GRANT_BYTES]);
    let inside = arena.as_ptr().wrapping_add(GUARD_BYTES);
    // SAFETY: the arena outlives the region, and lends no reference to its bytes.
    let region = unsafe { host.domain.register_raw(inside, GRANT_BYTES, START, Access::FULL) }.unwrap();
    bombard(&sim, Remote { address: START, key: region.key() }, 40_000, |header, answer| {
        assert!(!answer.windows(8).any(|bytes| bytes == [GUARD; 8]), "{header:?} read outside the grant");
    });
    let after = contents(&arena);
    assert!(
        after[..GUARD_BYTES].iter().chain(&after[GUARD_BYTES + GRANT_BYTES..]).all(|&byte| byte == GUARD)
    );
    // The packets came right up to both edges.
    assert!(after[GUARD_BYTES] != 0 && after[GUARD_BYTES + GRANT_BYTES - 1] != 0);
}

/// Unlike a pattern, a guard page shows a read of a single byte, and one whose result is thrown away.
#[test]
fn no_packet_touches_the_guard_page_at_either_end_of_a_region() {
    // Where pages are larger than the packets' reach, each end takes a run of its own.
    for offset in BTreeSet::from([0, GuardedPage::bytes() - GRANT_BYTES]) {
        let (sim, page) = (Sim::new(1, 2, 1), GuardedPage::leak());
        let region = page.register(&sim.hosts[1].domain, 0, START, Access::FULL);
        page.fill(0..GuardedPage::bytes(), GUARD);
        bombard(&sim, Remote { address: START + offset as u64, key: region.key() }, 40_000, |_, _| {});
        let after = page.contents();
        assert!(after[offset] != GUARD && after[offset + GRANT_BYTES - 1] != GUARD);
    }
}

#[test]
fn noise_is_counted_and_leaves_a_connection_working() {
    let ((sim, a, b), mut random) = (Sim::connected(&Terms::default()), Rng::with_seed(1));
    let genuine = sim.frame([0, 1], &header_for(&b, 0x04, 0), &[0; 64]);
    for seed in 0..5000 {
        let mut frame = pattern(seed, random.usize(..=MAX_FRAME_BYTES) >> random.u8(..6));
        let kept = random.usize(..BTH + 20).min(frame.len());
        frame[..kept].copy_from_slice(&genuine[..kept]);
        sim.network.inject(1, &frame);
        sim.settle();
    }
    assert_eq!(b.host.device.counters().drops.total(), 5000);
    let target = b.expect(8);
    a.post(SendRequest::send(Data::Word(3)));
    sim.settle();
    assert_eq!((a.statuses(), word(&target, 0)), (vec![Status::Success], 3));
}

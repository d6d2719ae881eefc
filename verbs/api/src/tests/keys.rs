//! Key, domain, range and rights, on every access and on both sides.

use xroce_datapath::time::Nanos;

use super::harness::*;
use crate::*;

const BYTES: usize = 4096;

type Verb = fn(Slice, Remote) -> SendRequest<'static>;

/// Each remote operation, with the right that it needs and its size.
const VERBS: [(Verb, Access, usize); 6] = [
    (SendRequest::write, Access::REMOTE_WRITE, 8),
    (SendRequest::write, Access::REMOTE_WRITE, 3000),
    (SendRequest::read, Access::REMOTE_READ, 3000),
    (|local, remote| SendRequest::fetch_add(local, remote, 1), Access::REMOTE_ATOMIC, 8),
    (|local, remote| SendRequest::compare_swap(local, remote, 0, 1), Access::REMOTE_ATOMIC, 8),
    (|_, remote| SendRequest::atomic_write(1, remote), Access::REMOTE_WRITE, 8),
];

#[test]
fn a_peer_is_refused_without_the_key_domain_range_and_right() {
    let sim = Sim::new(1, 2, 1);
    let (host, local) = (&sim.hosts[1], sim.hosts[0].register(vec![1; BYTES]));
    let register = |domain: &ProtectionDomain, access| domain.register(vec![0; BYTES], access).unwrap();
    for (verb, right, bytes) in VERBS {
        let open = register(&host.domain, Access::FULL);
        let lacking = register(&host.domain, Access::FULL - right);
        let foreign = register(&host.device.create_domain().unwrap(), Access::FULL);
        let short = host.register(vec![0; bytes - 1]);
        let stale = register(&host.domain, Access::FULL).remote(0);
        let all = Access::REMOTE;
        for (remote, enabled, reason) in [
            (Remote { key: open.key() ^ 1, ..open.remote(0) }, all, "names no registered region"),
            (stale, all, "no longer valid"),
            (foreign.remote(0), all, "another protection domain"),
            (short.remote(0), all, "reach outside"),
            (open.remote(0).offset(8u64.wrapping_neg()), all, "reach outside"),
            (Remote { address: u64::MAX - 7, ..open.remote(0) }, all, "reach outside"),
            (lacking.remote(0), all, &format!("lacks the right {right}")),
            (open.remote(0), all - right, &format!("access flags lack {right}")),
        ] {
            let [a, b] = sim.connect([0, 1], &Terms::with(|it| it.access = enabled));
            a.post(verb(local.slice(..bytes), remote));
            sim.settle();
            let (status, event) = match enabled == all {
                true => (Status::RemoteAccess, Event::AccessViolation),
                false => (Status::RemoteInvalidRequest, Event::InvalidRequest),
            };
            assert_eq!((a.statuses(), host.events()), (vec![status], vec![event]));
            assert_says(b.fault(), &[reason]);
        }
        assert!([open, lacking, foreign, short].iter().flat_map(contents).all(|byte| byte == 0));
        assert_eq!(contents(&local), [1; BYTES]);
    }
}

#[test]
fn the_one_right_that_is_needed_reaches_the_last_byte() {
    let (sim, a, b) = Sim::connected(&Terms::default());
    let local = a.host.register(vec![1; BYTES]);
    for (verb, right, bytes) in VERBS {
        let region = b.host.domain.register(vec![0; BYTES], Access::LOCAL_WRITE | right).unwrap();
        a.post(verb(local.slice(..bytes), region.remote(BYTES - bytes)));
        sim.settle();
        assert_eq!(a.statuses(), [Status::Success]);
    }
}

#[test]
fn bad_local_memory_fails_in_its_turn_without_waiting_and_has_no_effect() {
    let sim = Sim::new(1, 2, 1);
    let (host, target) = (&sim.hosts[0], sim.hosts[1].register(vec![0; 16]));
    let open = host.register(vec![1; 8]);
    let foreign = host.device.create_domain().unwrap().register(vec![1; 8], Access::FULL).unwrap();
    let read_only = host.domain.register(vec![1; 8], Access::empty()).unwrap();
    let stale = host.register(vec![1; 8]).slice(..);
    let (write, add) = (VERBS[0].0, VERBS[3].0);
    for (verb, slice, reason) in [
        (write, stale, "no longer valid"),
        (write, foreign.slice(..), "another protection domain"),
        (write, Slice { length: 9, ..open.slice(..) }, "reach outside"),
        (add, read_only.slice(..), "lacks the right LOCAL_WRITE"),
    ] {
        let [a, _b] = sim.connect([0, 1], &Terms::default());
        a.queue_pair.post_send(SendRequest::write(Data::Word(7), target.remote(8))).unwrap();
        a.post(verb(slice, target.remote(0)));
        a.post(SendRequest::write(Data::Word(9), target.remote(0)));
        sim.run_for(Nanos::micros(100));
        assert_eq!(a.statuses(), [Status::LocalProtection, Status::Flushed], "{reason}");
        assert_eq!([word(&target, 0), word(&target, 8)], [0, 7]);
        assert_says(a.fault(), &[reason]);
    }
}

#[test]
fn no_bytes_need_no_key() {
    let (sim, a, b) = Sim::connected(&Terms::default());
    let nowhere = Remote { address: 1, key: 2 };
    b.queue_pair.post_receive(0, &[]).unwrap();
    a.post(SendRequest::write(&[], nowhere));
    a.post(SendRequest::read(&[], nowhere));
    a.post(SendRequest::write_with_immediate(Slice::default(), nowhere, 5));
    sim.settle();
    assert_eq!((a.statuses(), b.completions()[0].immediate()), (vec![Status::Success; 3], Some(5)));
}

#[test]
fn memory_that_goes_in_the_middle_of_a_message_fails_it() {
    for verb in [SendRequest::write, SendRequest::read] {
        for (side, status) in [(0, Status::LocalProtection), (1, Status::RemoteAccess)] {
            let (sim, a, b) = Sim::connected(&Terms::default());
            let mut regions = vec![a.host.register(vec![0; 1 << 20]), b.host.register(vec![0; 1 << 20])];
            a.post(verb(regions[0].slice(..), regions[1].remote(0)));
            sim.run_for(Nanos::micros(20));
            drop(regions.remove(side));
            sim.settle();
            assert_eq!(a.statuses(), [status]);
        }
    }
}

#[test]
fn a_region_is_addressed_from_its_own_base() {
    let (sim, a, b) = Sim::connected(&Terms::default());
    let source = a.host.domain.register_at(pattern(1, 16), 0x7000, Access::empty()).unwrap();
    let based = b.host.domain.register_at(vec![0; 16], u64::MAX - 16, Access::FULL).unwrap();
    let zeroed = b.host.domain.register(vec![0; 16], Access::FULL | Access::ZERO_BASED).unwrap();
    let piece = Slice { address: 0x7008, length: 8, key: source.key() };
    a.post(SendRequest::write(piece, Remote { address: u64::MAX - 8, key: based.key() }));
    a.post(SendRequest::write(piece, Remote { address: 8, key: zeroed.key() }));
    sim.settle();
    assert_eq!([word(&based, 8), word(&zeroed, 8)], [word(&source, 8); 2]);
    assert_says(b.host.domain.register_at(vec![0; 16], u64::MAX - 8, Access::FULL).unwrap_err(), &["wrap"]);
}

#[test]
fn reregistering_changes_rights_and_domain_under_the_same_key() {
    let sim = Sim::new(1, 2, 1);
    let write = |remote| {
        let [a, _b] = sim.connect([0, 1], &Terms::default());
        a.post(SendRequest::write(Data::Word(1), remote));
        sim.settle();
        a.statuses()[0]
    };
    let host = &sim.hosts[1];
    let mut region = host.register(vec![0; 8]);
    let first = region.remote(0);
    assert!(region.reregister(&host.domain, Access::REMOTE_WRITE).is_err());
    assert!(region.reregister(&sim.hosts[0].domain, Access::FULL).is_err());
    assert_eq!(write(first), Status::Success);

    for (domain, access, status) in [
        (&host.domain, Access::REMOTE_READ, Status::RemoteAccess),
        (&host.device.create_domain().unwrap(), Access::FULL, Status::RemoteAccess),
        (&host.domain, Access::FULL, Status::Success),
    ] {
        region.reregister(domain, access).unwrap();
        assert_eq!([write(first), write(region.remote(0))], [status, status]);
    }
}

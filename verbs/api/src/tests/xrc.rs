//! What XRC adds to RC: a request's shared receive queue decides where it completes and which keys it may use.

use xroce_datapath::port::sim::Conditions;
use xroce_datapath::time::Nanos;
use xroce_datapath::wire::{Header, Nak, Syndrome};

use super::harness::*;
use super::puppet::*;
use crate::*;

/// A shared receive queue with a protection domain, a completion queue and memory of its own.
struct Tenant {
    srq: SharedReceiveQueue,
    completions: CompletionQueue,
    region: MemoryRegion,
}

impl Tenant {
    fn new(host: &Host, xrc: &XrcDomain, seed: u64) -> Self {
        let (domain, completions) =
            (host.device.create_domain().unwrap(), host.device.create_completion_queue(8).unwrap());
        let srq = xrc.create_shared_receive_queue(&domain, &completions, 8, 1, 0).unwrap();
        let region = domain.register(pattern(seed, 16384), Access::FULL).unwrap();
        srq.post_receive(seed, &[region.slice(8192..)]).unwrap();
        Self { srq, completions, region }
    }

    fn number(&self) -> u32 {
        self.srq.xrc_number().unwrap()
    }
}

struct Setting {
    sim: Sim,
    near: End,
    far: End,
    domain: XrcDomain,
    tenants: [Tenant; 2],
    _target: XrcTarget,
}

fn connected(seed: u64) -> Setting {
    let sim = Sim::new(seed, 2, 1);
    sim.network.record();
    let (near, host) = (sim.hosts[0].end(Service::XrcInitiator, |_| {}), &sim.hosts[1]);
    let domain = host.device.create_xrc_domain().unwrap();
    let ((far, _target), tenants) =
        (host.target(&domain), [1, 2].map(|seed| Tenant::new(host, &domain, seed)));
    near.join(&far, &Terms::with(|it| it.timeout = 20));
    Setting { sim, near, far, domain, tenants, _target }
}

#[test]
fn each_request_uses_the_queue_and_the_keys_that_it_names_under_loss() {
    for seed in seeds(20) {
        let Setting { sim, near, far, tenants, .. } = &connected(seed);
        sim.network.set_conditions(Conditions {
            loss: 0.15,
            duplication: 0.1,
            reordering: 0.2,
            ..Conditions::default()
        });
        let buffers = [3, 4].map(|seed| near.host.register(pattern(seed, 16384)));
        for (tenant, buffer) in tenants.iter().zip(&buffers) {
            near.post(
                SendRequest::read(buffer.slice(8192..), tenant.region.remote(0)).to_srq(tenant.number()),
            );
            near.post(SendRequest::send(buffer.slice(..5000)).to_srq(tenant.number()));
        }
        sim.settle();
        assert_eq!(near.statuses(), [Status::Success; 4], "seed {seed}");
        for (id, (tenant, buffer)) in (1..).zip(tenants.iter().zip(&buffers)) {
            let done = tenant.completions.poll().unwrap().unwrap();
            assert_eq!((done.id, done.bytes, done.queue_pair), (id, 5000, far.queue_pair.number()));
            let (here, there) = (contents(buffer), contents(&tenant.region));
            assert!(here[8192..] == there[..8192] && here[..5000] == there[8192..][..5000], "seed {seed}");
        }
    }
}

#[test]
fn every_request_packet_has_an_xrceth_behind_its_bth_and_no_response_has() {
    let Setting { sim, near, tenants: [tenant, _], .. } = &connected(1);
    let (buffer, at) = (near.host.register(vec![0; 3000]), tenant.region.remote(0));
    for request in [SendRequest::write(buffer.slice(..), at), SendRequest::flush(at, 8)] {
        near.post(request.to_srq(tenant.number()));
        sim.settle();
    }
    let log = sim.network.take_log();
    let sent = |host| log.iter().filter(move |it| it.from == host).map(|it| &it.bytes[BTH..]);
    assert!(sent(0).all(|packet| packet[12..16] == tenant.number().to_be_bytes()));
    let shapes = |host| sent(host).map(|packet| (packet[0], packet.len() - 12 - 4)).collect::<Vec<_>>();
    assert_eq!(shapes(0), [(0xa6, 4 + 16 + 1024), (0xa7, 4 + 1024), (0xa8, 4 + 952), (0xbc, 4 + 4 + 16)]);
    assert_eq!(shapes(1), [(0xb1, 4), (0xb0, 4)]);
}

#[test]
fn a_key_of_another_queues_domain_is_refused() {
    let Setting { sim, near, tenants: [one, other], .. } = &connected(1);
    near.post(SendRequest::write(Data::Word(1), other.region.remote(0)).to_srq(one.number()));
    sim.settle();
    assert_eq!(near.statuses(), [Status::RemoteAccess]);
    assert!(contents(&other.region) == pattern(2, 16384));
}

#[test]
fn a_queue_of_another_xrc_domain_is_refused_and_every_handle_hears() {
    let Setting { sim, near, far, domain, .. } = &connected(1);
    let stranger = Tenant::new(&far.host, &far.host.device.create_xrc_domain().unwrap(), 3);
    let other = Host { device: far.host.device.with_own_events().unwrap(), ..far.host.clone() };
    let _opened = domain.open_on(&other.device).unwrap().open_target(far.queue_pair.number(), 0).unwrap();
    near.post(SendRequest::send(Data::Word(1)).to_srq(stranger.number()));
    sim.settle();
    assert_eq!(near.statuses(), [Status::RemoteInvalidRequest]);
    assert_says(far.fault(), &["SRQ", "XRC domain"]);
    assert!(stranger.completions.poll().unwrap().is_none());
    for host in [&far.host, &other] {
        assert_eq!(host.events(), [Event::InvalidRequest, Event::LastReceiveReached]);
    }
}

#[test]
fn a_message_cannot_change_its_queue_or_outlive_it() {
    for is_destroyed in [false, true] {
        let Setting { sim, near: _near, far, tenants: [first, second], _target, .. } = connected(1);
        let numbers = [first.number(), if is_destroyed { first.number() } else { second.number() }];
        sim.puppet_sends(&Header { srq: numbers[0], ..header_for(&far, 0xa0, 0) }, &[1; 1024]);
        sim.settle();
        let _kept = (!is_destroyed).then_some(first.srq);
        sim.puppet_sends(&Header { srq: numbers[1], ..header_for(&far, 0xa2, 1) }, &[1; 8]);
        sim.settle();
        assert_eq!(sim.sent_by(1).last().unwrap().1.aeth.syndrome, Syndrome::Nak(Nak::InvalidRequest));
        let statuses =
            [&first.completions, &second.completions].map(|it| it.poll().unwrap().map(|it| it.status));
        assert_eq!(statuses, [(!is_destroyed).then_some(Status::RemoteInvalidRequest), None]);
    }
}

#[test]
fn a_refusal_after_a_queue_is_destroyed_is_an_event_and_no_completion_of_that_queue() {
    let Setting { sim, near: _near, far, tenants: [Tenant { srq, completions, region }, _], _target, .. } =
        connected(1);
    let header = |code, packets| Header { srq: srq.xrc_number().unwrap(), ..header_for(&far, code, packets) };
    // The reply to a READ cannot leave yet, and the SEND behind it has taken a receive.
    sim.network.set_conditions(Conditions { backpressure: 1.0, ..Conditions::default() });
    sim.puppet_sends(&Header { remote: region.remote(0), message_bytes: 8, ..header(0xac, 0) }, &[]);
    sim.puppet_sends(&header(0xa0, 1), &[1; 1024]);
    sim.run_for(Nanos::micros(10));
    assert!(region.deregister()[8192..][..1024] == [1; 1024]);
    drop(srq);

    sim.network.set_conditions(Conditions::default());
    sim.settle();
    assert_eq!(sim.sent_by(1).last().unwrap().1.aeth.syndrome, Syndrome::Nak(Nak::RemoteAccess));
    assert_eq!(far.host.events(), [Event::AccessViolation, Event::LastReceiveReached]);
    assert!(completions.poll().unwrap().is_none());
}

#[test]
fn each_end_takes_only_the_packets_and_posts_of_its_role() {
    let Setting { sim, near, far, .. } = &connected(1);
    sim.puppet_sends(&header_for(far, 0x04, 0), &[]);
    sim.network.inject(0, &sim.frame([1, 0], &header_for(near, 0xa4, 0), &[]));
    sim.settle();
    assert_eq!([near, far].map(|end| end.host.drops(DropReason::WrongService)), [1, 1]);
    assert_says(far.queue_pair.post_send(SendRequest::send(Data::Word(1))).unwrap_err(), &["only responds"]);
}

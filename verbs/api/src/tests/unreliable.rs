//! UC, UD and multicast.

use std::net::IpAddr;

use xroce_datapath::port::sim::Conditions;

use super::harness::*;
use crate::*;

const QUEUE_KEY: u32 = 0x1111_1111;

fn unreliable() -> Terms {
    Terms { service: Service::UnreliableConnected, ..Terms::default() }
}

fn datagram_end(host: &Host) -> End {
    let end = host.end(Service::UnreliableDatagram, |_| {});
    end.queue_pair.activate(QUEUE_KEY).unwrap();
    end
}

fn handle(from: &End, to: Gid) -> AddressHandle {
    from.host.domain.create_address_handle(&Address::new(to)).unwrap()
}

#[test]
fn uc_sends_and_writes_without_acknowledgements() {
    let (sim, a, b) = Sim::connected(&unreliable());
    let (source, received) = (a.host.register(pattern(1, 5000)), b.expect(5000));
    let written = b.expect(5000);
    a.post(SendRequest::send(source.slice(..)));
    a.post(SendRequest::write_with_immediate(source.slice(..), written.remote(0), 7));
    sim.settle();

    let seen: Vec<_> = b.completions().iter().map(|it| (it.kind, it.bytes, it.immediate())).collect();
    assert_eq!(seen, [(CompletionKind::Receive, 5000, None), (CompletionKind::ReceiveWrite, 5000, Some(7))]);
    assert!(contents(&received) == contents(&source) && contents(&written) == contents(&source));
    assert_eq!((a.statuses(), sim.sent_by(1)), (vec![Status::Success; 2], vec![]));
    assert_says(a.queue_pair.post_send(SendRequest::read(&[], written.remote(0))).unwrap_err(), &["use RC"]);
}

#[test]
fn uc_delivers_whole_messages_or_nothing() {
    let (sim, a, b) = Sim::connected(&unreliable());
    sim.network.set_conditions(Conditions { loss: 0.1, reordering: 0.05, ..Conditions::default() });
    let sources: Vec<_> = (0..100).map(|seed| a.host.register(pattern(seed, 3000))).collect();
    let targets: Vec<_> = (0..100).map(|_| b.expect(3000)).collect();
    (0..).zip(&sources).for_each(|(index, it)| a.post(SendRequest::send_with_immediate(it.slice(..), index)));
    sim.settle();

    let delivered = b.completions();
    assert!((30..100).contains(&delivered.len()), "{}", delivered.len());
    for (completion, target) in delivered.iter().zip(&targets) {
        assert!(contents(target) == contents(&sources[completion.immediate().unwrap() as usize]));
    }
}

#[test]
fn uc_drops_a_refused_message_and_goes_on() {
    let (sim, a, b) = Sim::connected(&unreliable());
    let target = b.host.register(vec![0; 8]);
    a.post(SendRequest::send(Data::Word(1)));
    a.post(SendRequest::write(Data::Word(2), target.remote(1)));
    a.post(SendRequest::write(Data::Word(3), target.remote(0)));
    sim.settle();
    assert_eq!([DropReason::NoReceive, DropReason::AccessDenied].map(|it| b.host.drops(it)), [1, 1]);
    assert_eq!((b.queue_pair.state(), word(&target, 0)), (State::ReadyToSend, 3));
}

#[test]
fn a_datagram_comes_behind_its_ip_header_which_leads_back_to_the_sender() {
    let sim = Sim::new(1, 2, 1);
    let [a, b] = [0, 1].map(|host| datagram_end(&sim.hosts[host]));
    let (there, request, reply) = (handle(&a, b.host.gid()), b.expect(48), a.expect(48));
    a.post(SendRequest::send_with_immediate(Data::Word(5), 9).to(&there, b.queue_pair.number(), QUEUE_KEY));
    sim.settle();

    let (arrived, bytes) = (b.completions().remove(0), contents(&request));
    assert_eq!(
        (arrived.bytes, arrived.immediate(), arrived.source()),
        (48, Some(9), Some(a.queue_pair.number()))
    );
    assert_eq!(
        (bytes[20], &bytes[32..40], word(&request, 40)),
        (0x45, &[198, 18, 0, 1, 198, 18, 0, 2][..], 5)
    );
    let back = b.host.device.reply_address(bytes.first_chunk().unwrap()).unwrap();
    let back = b.host.domain.create_address_handle(&back).unwrap();
    b.post(SendRequest::send(Data::Word(6)).to(&back, arrived.source().unwrap(), QUEUE_KEY));
    sim.settle();
    assert_eq!(word(&reply, 40), 6);
}

#[test]
fn a_datagram_needs_the_queue_key_and_room() {
    let sim = Sim::new(1, 2, 1);
    let [a, b] = [0, 1].map(|host| datagram_end(&sim.hosts[host]));
    let there = handle(&a, b.host.gid());
    let send = |value, key| {
        a.post(SendRequest::send(Data::Word(value)).to(&there, b.queue_pair.number(), key));
        sim.settle();
        b.statuses()
    };
    assert_eq!((send(1, QUEUE_KEY), b.host.drops(DropReason::NoReceive)), (vec![], 1));
    let (short, target) = (b.expect(47), b.expect(48));
    assert_eq!((send(2, QUEUE_KEY + 1), b.host.drops(DropReason::WrongQueueKey)), (vec![], 1));
    assert_eq!((send(3, QUEUE_KEY), contents(&short)), (vec![], vec![0; 47]));
    a.post(SendRequest::send(&[]).to(&there, b.queue_pair.number(), QUEUE_KEY));
    sim.settle();
    assert_eq!((b.statuses(), b.host.drops(DropReason::Invalid)), (vec![Status::Success], 1));
    // The top bit asks for the sender's own key.
    assert_eq!((send(4, 1 << 31), word(&target, 40)), (vec![Status::Success], 4));
    assert_says(a.queue_pair.post_send(SendRequest::send(&[])).unwrap_err(), &["address handle"]);
}

#[test]
fn a_failed_send_stops_only_the_send_queue_until_it_is_restarted() {
    let sim = Sim::new(1, 1, 1);
    let [a, b] = [0, 0].map(|host| datagram_end(&sim.hosts[host]));
    let (here, long) = (handle(&a, a.host.gid()), a.host.register(vec![0; 4097]));
    let send = |from: &End, to: &End, bytes| {
        from.post(SendRequest::send(long.slice(..bytes)).to(&here, to.queue_pair.number(), QUEUE_KEY));
    };
    let _targets = (a.expect(5000), b.expect(5000));
    send(&a, &b, 4097);
    send(&a, &b, 1);
    sim.settle();
    assert_eq!(
        (a.statuses(), a.queue_pair.state()),
        (vec![Status::LocalLength, Status::Flushed], State::SendQueueError)
    );

    send(&b, &a, 1);
    sim.settle();
    assert_eq!((a.statuses(), b.statuses()), (vec![Status::Success], vec![Status::Success]));
    a.queue_pair.modify(&Attributes::to(State::ReadyToSend)).unwrap();
    send(&a, &b, 4096);
    sim.settle();
    assert_eq!(b.completions()[0].bytes, 4136);
}

#[test]
fn a_sender_may_go_without_its_own_copy_of_a_groups_datagram() {
    let (sim, group) = (Sim::new(1, 2, 1), Gid::from(IpAddr::from([239, 1, 2, 3])));
    let ends = [0, 0, 1].map(|host| {
        let end = sim.hosts[host].end(Service::UnreliableDatagram, |it| it.blocks_own_multicast = true);
        end.queue_pair.activate(QUEUE_KEY).and_then(|()| end.queue_pair.attach(group)).unwrap();
        (end.expect(100), end)
    });
    let to_all = handle(&ends[0].1, group);
    ends[0].1.post(SendRequest::send(Data::Inline(b"hello")).to(&to_all, Qpn::MULTICAST, QUEUE_KEY));
    sim.settle();
    let kinds = ends.each_ref().map(|(_, end)| Vec::from_iter(end.completions().iter().map(|it| it.kind)));
    assert_eq!(kinds, [[CompletionKind::Send], [CompletionKind::Receive], [CompletionKind::Receive]]);
}

#[test]
fn each_attached_queue_pair_gets_one_copy_on_any_host_and_worker() {
    let (sim, group) = (Sim::new(1, 3, 2), Gid::from(IpAddr::from([239, 1, 2, 3])));
    let ends = [0, 0, 1, 1, 1, 2].map(|host| datagram_end(&sim.hosts[host]));
    let _targets: Vec<_> = ends.iter().flat_map(|end| [(); 3].map(|()| end.expect(48))).collect();
    [0, 1, 2, 3, 3, 5].into_iter().for_each(|index| ends[index].queue_pair.attach(group).unwrap());
    let to_all = handle(&ends[0], group);
    let copies = || {
        let request = SendRequest::send(Data::Word(1)).to(&to_all, Qpn::MULTICAST, QUEUE_KEY);
        ends[0].queue_pair.post_send(request).unwrap();
        sim.settle();
        ends.each_ref().map(|end| end.statuses().len())
    };
    assert_eq!(copies(), [1, 1, 1, 1, 0, 1]);
    [0, 3, 5].into_iter().for_each(|index| ends[index].queue_pair.detach(group).unwrap());
    assert_eq!(copies(), [0, 1, 1, 0, 0, 0]);

    assert_says(ends[4].queue_pair.detach(group).unwrap_err(), &["not attached"]);
    assert_says(ends[4].queue_pair.attach(sim.hosts[0].gid()).unwrap_err(), &["not a multicast GID"]);
}

//! One behaviour at a time.

use super::super::mad::{Ids, Rej, Subject};
use super::super::manager::MAX_CONNECTIONS;
use super::*;

fn rejection(reason: RejectReason, private_data: &[u8]) -> Notice {
    Notice::Rejected { reason, private_data: padded(private_data, 148) }
}

#[test]
fn both_sides_end_up_with_mirrored_terms() {
    let mut link = Link::new();
    let asked =
        Offer { responder_resources: 4, initiator_depth: 9, retry_count: 5, rnr_retry_count: 2, ..offer(10) };
    let client = link.connect(PortSpace::Tcp, Offer { private_data: b"hello".to_vec(), ..asked.clone() });
    link.deliver();
    let (server, notice) = link.last_notice(SERVER);
    let (listener, seen) = (binding(PortSpace::Tcp), Offer { private_data: padded(b"hello", 56), ..asked });
    let path = Path { traffic_class: 106, service_level: 3, ..path(SERVER) };
    assert_eq!(notice, Notice::Requested { listener, path, remote_port: 40_000, offer: seen });
    let granted = Offer { responder_resources: 8, initiator_depth: 3, rnr_retry_count: 6, ..offer(20) };
    link.sides[SERVER].accept(link.now, server, granted).unwrap();
    link.deliver();

    let [a, b] = [link.sides[CLIENT].terms(client).unwrap(), link.sides[SERVER].terms(server).unwrap()];
    assert_eq!((a.send_psn, a.receive_psn), (b.receive_psn, b.send_psn));
    // The client allows for the server's ACK delay.
    assert_eq!((a.route, b.route), (Route { ack_timeout: 16, ..ROUTE }, ROUTE));
    assert_eq!([a, b].map(|it| it.remote_queue_pair.get()), [20, 10]);
    assert_eq!([a, b].map(|it| (it.initiator_depth, it.responder_resources)), [(8, 3), (3, 8)]);
    assert_eq!([a, b].map(|it| (it.retry_count, it.rnr_retry_count)), [(5, 6), (5, 2)]);
    assert_eq!([client, server].map(|id| id.0 >> 24), [0x5a; 2], "ids carry the block");
}

#[test]
fn ipv6_addresses_survive_the_wire() {
    let (local, remote) = ("2001:db8::1".parse().unwrap(), "fe80::2".parse().unwrap());
    let mut client = manager(1);
    let path = Path::new(local, remote, 2);
    client.connect(Instant::now(), PortSpace::Tcp, path, (1, 2), ROUTE, offer(5)).unwrap();
    let [Body::Req(request)] = &sent(&mut client)[..] else { panic!("one REQ") };
    let addressing = request.addressing.unwrap();
    assert_eq!((addressing.source, addressing.destination), ((local, 1).into(), (remote, 2).into()));
    assert_eq!((request.sender_gid, request.receiver_gid), (local, remote));
}

#[test]
fn private_data_beyond_the_limits_is_refused_and_changes_nothing() {
    let too_long = |limit| Refusal::PrivateDataTooLong { bytes: limit + 1, limit };
    let with = |bytes| Offer { private_data: vec![1; bytes], ..offer(5) };
    for (space, connect, accept, reject) in [(PortSpace::Tcp, 56, 196, 148), (PortSpace::Udp, 180, 136, 136)]
    {
        let mut link = Link::new();
        let refused =
            link.sides[CLIENT].connect(link.now, space, path(CLIENT), (1, PORT), ROUTE, with(connect + 1));
        assert_eq!(refused, Err(too_long(connect)));
        link.connect(space, with(connect));
        link.deliver();
        let (id, Notice::Requested { offer, .. }) = link.last_notice(SERVER) else { panic!("no request") };
        assert_eq!(offer.private_data, vec![1; connect]);
        let server = &mut link.sides[SERVER];
        assert_eq!(server.reject(id, &vec![1; reject + 1]), Err(too_long(reject)));
        assert_eq!(server.accept(link.now, id, with(accept + 1)), Err(too_long(accept)));
        assert_eq!(server.accept(link.now, id, with(accept)), Ok(()));
    }
}

#[test]
fn listener_hears_only_its_address_family_and_port_space() {
    let elsewhere = Scope::Address([198, 18, 0, 9].into());
    for (space, scope) in
        [(PortSpace::Tcp, elsewhere), (PortSpace::Tcp, Scope::AnyIpv6), (PortSpace::Udp, Scope::Any)]
    {
        let mut link = Link::new();
        link.sides[SERVER] = manager(2);
        link.sides[SERVER].listen(link.now, Binding { space, scope, port: PORT }, 0);
        let client = link.connect(PortSpace::Tcp, offer(5));
        link.deliver();
        assert_eq!(link.last_notice(CLIENT), (client, rejection(RejectReason::NO_LISTENER, &[])));
    }
}

#[test]
fn request_for_a_port_that_just_closed_waits_half_a_second_for_it_to_reopen() {
    for reopens in [true, false] {
        let mut link = Link::new();
        let start = link.now;
        link.sides[SERVER].stop_listening(start, binding(PortSpace::Tcp));
        let client = link.connect(PortSpace::Tcp, offer(5));
        link.deliver();
        link.advance(None);
        assert_eq!(link.notices, [[], []]);
        if reopens {
            link.sides[SERVER].listen(link.now, binding(PortSpace::Tcp), 0);
            link.deliver();
            assert!(matches!(link.notices[SERVER][..], [(_, Notice::Requested { .. })]));
        } else {
            assert!((0..9).any(|_| link.advance(None) && !link.notices[CLIENT].is_empty()));
            assert_eq!(link.notices[CLIENT], [(client, rejection(RejectReason::NO_LISTENER, &[]))]);
            assert_eq!(link.now - start, Duration::from_millis(500));
        }
    }
}

#[test]
fn request_that_names_a_third_host_is_rejected() {
    let mut link = Link::new();
    let forged = Path { local: [198, 18, 0, 9].into(), ..path(CLIENT) };
    let client =
        link.sides[CLIENT].connect(link.now, PortSpace::Tcp, forged, (1, PORT), ROUTE, offer(5)).unwrap();
    link.deliver();
    assert_eq!(link.last_notice(CLIENT), (client, rejection(RejectReason::INVALID_GID, &[])));
}

#[test]
fn only_the_peer_can_disconnect() {
    let mut link = Link::new();
    let [client, _] = link.establish(10, 20);
    link.sides[CLIENT].disconnect(link.now, client).unwrap();
    let dreq = link.sides[CLIENT].poll_transmit().unwrap().bytes;
    let stranger = Path { remote: [198, 18, 0, 9].into(), ..path(SERVER) };
    link.sides[SERVER].handle_datagram(link.now, stranger, &dreq);
    assert_eq!(link.sides[SERVER].poll_notice(), None);
}

#[test]
fn sides_with_different_links_settle_on_the_smaller_mtu_at_once() {
    let mut link = Link::new();
    let start = link.now;
    link.sides[SERVER].set_largest_mtu(Mtu::Bytes1024);
    let client = link.connect(PortSpace::Tcp, offer(10));
    link.deliver();
    link.advance(None);
    let (server, _) = link.last_notice(SERVER);
    link.sides[SERVER].accept(link.now, server, offer(20)).unwrap();
    link.deliver();
    assert_eq!(link.sides[CLIENT].terms(client).unwrap().route.mtu, Mtu::Bytes1024);
    assert_eq!(link.sides[SERVER].terms(server).unwrap().route.mtu, Mtu::Bytes1024);
    assert_eq!(link.now, start);
}

#[test]
fn silent_host_times_out_after_fifteen_retries() {
    for space in [PortSpace::Tcp, PortSpace::Udp] {
        let mut link = Link::new();
        let start = link.now;
        link.fates = Box::new(std::iter::repeat(Fate::Lose));
        let client = link.connect(space, offer(5));
        link.run_until_idle();
        assert_eq!(link.notices[CLIENT], [(client, Notice::TimedOut)]);
        assert_eq!(link.sides[CLIENT].counters().retransmitted, 15);
        assert_eq!((link.now - start).as_secs(), 14);
    }
}

#[test]
fn first_packet_stands_in_for_a_lost_rtu() {
    let mut link = Link::new();
    link.connect(PortSpace::Tcp, offer(10));
    link.deliver();
    let (id, _) = link.last_notice(SERVER);
    let server = &mut link.sides[SERVER];
    server.accept(link.now, id, offer(20)).unwrap();
    assert!(server.handle_first_packet(id));
    assert!(!server.handle_first_packet(id));
    assert_eq!((server.poll_notice(), server.poll_notice()), (Some((id, Notice::Established)), None));
    assert_eq!(server.next_deadline(), None);
}

#[test]
fn disconnect_from_a_peer_that_restarted_is_answered_at_once() {
    let mut link = Link::new();
    let [client, _] = link.establish(10, 20);
    link.sides[SERVER] = manager(3);
    link.sides[CLIENT].disconnect(link.now, client).unwrap();
    link.deliver();
    assert_eq!(link.last_notice(CLIENT), (client, Notice::Disconnected));
}

#[test]
fn disconnect_from_a_dead_peer_ends_by_itself() {
    let mut link = Link::new();
    let [client, _] = link.establish(10, 20);
    link.fates = Box::new(std::iter::repeat(Fate::Lose));
    link.sides[CLIENT].disconnect(link.now, client).unwrap();
    link.run_until_idle();
    assert_eq!(link.notices[CLIENT], [(client, Notice::Disconnected), (client, Notice::Drained)]);
    assert!(link.sides[CLIENT].has_disconnect_timed_out(client));
}

#[test]
fn killed_peer_that_restarts_with_the_same_numbers_is_accepted_at_once() {
    for (killed, same_id) in [(CLIENT, false), (CLIENT, true), (SERVER, false)] {
        let mut link = Link::new();
        let old = link.establish(10, 20);
        link.sides[killed] = manager(3);
        link.sides[killed].listen(link.now, binding(PortSpace::Tcp), 0);
        if same_id {
            link.sides[killed].last_id = old[killed].0 - 1;
        }
        link.establish(10, 20);
        assert_eq!(link.notices[1 - killed], [(old[1 - killed], Notice::Disconnected)]);
    }
}

#[test]
fn stale_rejection_by_linux_is_waited_out() {
    let mut link = Link::new();
    let client = link.connect(PortSpace::Tcp, offer(10));
    link.sides[CLIENT].poll_transmit();
    let ids = Ids { sender: CommunicationId(9), receiver: client };
    let body = Body::Rej(Rej::new(ids, Subject::Req, RejectReason::STALE_CONNECTION));
    link.sides[CLIENT].handle_datagram(link.now, path(CLIENT), &Mad { transaction: 0, body }.encode());
    link.advance(None);
    assert_eq!(link.notices[CLIENT], []);
    assert!(matches!(link.last_notice(SERVER), (_, Notice::Requested { .. })));
}

#[test]
fn flood_fills_the_backlog_and_nothing_else() {
    let mut link = Link::new();
    link.sides[SERVER].listen(link.now, binding(PortSpace::Tcp), 8);
    for queue_pair in 0..5000 {
        // Giving up does not free a place: the application has still to see the request.
        let client = link.connect(PortSpace::Tcp, offer(queue_pair));
        link.sides[CLIENT].release(link.now, client);
        link.deliver();
    }
    let counters = link.sides[SERVER].counters();
    assert_eq!((counters.connections, counters.backlog_full), (8, 4992));

    let client = link.connect(PortSpace::Tcp, offer(9999));
    link.deliver();
    let (oldest, _) = std::mem::take(&mut link.notices[SERVER]).remove(0);
    link.sides[SERVER].release(link.now, oldest);
    link.advance(None);
    let (server, _) = link.last_notice(SERVER);
    link.sides[SERVER].reject(server, b"busy").unwrap();
    link.deliver();
    assert_eq!(link.last_notice(CLIENT), (client, rejection(RejectReason::REFUSED, b"busy")));
}

#[test]
fn ten_thousand_cycles_on_one_queue_pair_leave_nothing_behind() {
    let mut link = Link::new();
    link.sides[CLIENT].last_id = 0xff_f000;
    for _ in 0..10_000 {
        let [client, server] = link.establish(10, 20);
        link.sides[CLIENT].release(link.now, client);
        link.deliver();
        assert_eq!(link.last_notice(SERVER), (server, Notice::Disconnected));
        link.sides[SERVER].release(link.now, server);
    }
    link.assert_nothing_is_left();
    assert_eq!((link.messages, link.sides[SERVER].counters().stale), (50_000, 0));
}

#[test]
fn port_that_still_serves_this_side_is_asked_again_for_two_seconds() {
    for (stands, rejections) in [(true, 5), (false, 1)] {
        let mut link = Link::new();
        let [first, _] = link.establish(10, 20);
        if !stands {
            link.sides[CLIENT].release(link.now, first);
            link.run_until_idle();
        }
        link.notices = Default::default();
        // As on Linux, nothing is kept for a listener that has closed.
        link.sides[SERVER].context.listeners.remove(binding(PortSpace::Tcp));
        let (start, second) = (link.now, link.connect(PortSpace::Tcp, offer(11)));
        link.deliver();
        assert!((0..9).any(|_| !link.notices[CLIENT].is_empty() || !link.advance(None)));
        assert_eq!(link.notices[CLIENT], [(second, rejection(RejectReason::NO_LISTENER, &[]))]);
        assert_eq!(link.sides[SERVER].counters().no_listener, rejections);
        assert_eq!((link.now - start).as_secs(), if stands { 2 } else { 0 });
    }
}

/// perftest's second listener, for datagrams, is in the other port space.
#[test]
fn a_lookup_outlasts_the_gap_between_two_listeners_whichever_side_is_patient() {
    for is_server_linux in [false, true] {
        let mut link = Link::new();
        link.sides[SERVER].context.listeners.remove(binding(PortSpace::Udp));
        if is_server_linux {
            link.establish(10, 20);
        } else {
            link.sides[SERVER].stop_listening(link.now, binding(PortSpace::Tcp));
        }
        link.connect(PortSpace::Udp, offer(11));
        link.deliver();
        link.sides[SERVER].listen(link.now, binding(PortSpace::Udp), 0);
        link.advance(None);
        assert!(matches!(link.last_notice(SERVER), (_, Notice::Requested { .. })));
        assert_eq!(link.notices[CLIENT], []);
    }
}

#[test]
fn the_largest_backlog_fills_and_a_larger_is_cut_to_it() {
    let mut link = Link::new();
    link.sides[SERVER].listen(link.now, binding(PortSpace::Tcp), MAX_BACKLOG + 1);
    for queue_pair in 0..=MAX_BACKLOG as u32 {
        link.connect(PortSpace::Tcp, offer(queue_pair));
        link.deliver();
    }
    let counters = link.sides[SERVER].counters();
    assert_eq!((counters.connections, counters.backlog_full), (MAX_BACKLOG as u64, 1));
}

#[test]
fn a_device_has_the_most_connections_and_no_more() {
    xroce_lab::capped(1024, 20, || {
        let (now, mut client) = (Instant::now(), manager(1));
        let mut connect = || client.connect(now, PortSpace::Tcp, path(CLIENT), (1, PORT), ROUTE, offer(5));
        assert!((0..MAX_CONNECTIONS).all(|_| connect().is_ok()));
        assert_eq!(connect(), Err(Refusal::TooManyConnections { limit: 131_072 }));
    });
}

#[test]
fn a_reply_cannot_claim_responder_resources_that_were_not_offered() {
    let mut link = Link::new();
    let client = link.connect(PortSpace::Tcp, offer(10));
    link.deliver();
    let (server, _) = link.last_notice(SERVER);
    link.sides[SERVER].accept(link.now, server, Offer { initiator_depth: 16, ..offer(20) }).unwrap();
    link.deliver();
    assert_eq!(link.sides[CLIENT].terms(client).unwrap().responder_resources, 0);
}

#[test]
fn a_hurried_acceptance_is_given_up_after_five_seconds_though_the_client_asks_for_more() {
    let mut link = Link::new();
    let (start, client) = (link.now, link.connect(PortSpace::Tcp, offer(10)));
    link.deliver();
    let (server, _) = link.last_notice(SERVER);
    link.sides[SERVER].accept(link.now, server, offer(20)).unwrap();
    link.sides[SERVER].hurry(link.now, server);
    link.run_until_idle();
    assert_eq!(link.notices[SERVER], [(server, Notice::TimedOut)]);
    assert_eq!(link.last_notice(CLIENT), (client, rejection(RejectReason::TIMEOUT, &[])));
    assert_eq!((link.now - start).as_secs(), 5);
}

#[test]
fn a_peers_ack_delay_lengthens_the_timeout() {
    let cases = [(17, 15), (17, 16), (17, 17), (14, 15), (10, 20), (31, 31), (0, 20)];
    assert_eq!(
        cases.map(|(timeout, delay)| receive::with_ack_delay(timeout, mad::Timeout(delay))),
        [17, 18, 18, 16, 20, 31, 0]
    );
}

//! Requests that come again after their connection is over.

use super::*;

/// Sends a request, has `finish` deal with it and the server let go, and returns its datagram.
fn finished_request(
    link: &mut Link,
    space: PortSpace,
    finish: impl FnOnce(&mut Link, [CommunicationId; 2]),
) -> [u8; DATAGRAM_BYTES] {
    let client = link.connect(space, offer(10));
    link.collect();
    let (.., request) = link.in_flight[0];
    link.deliver();
    let (server, _) = link.last_notice(SERVER);
    finish(link, [client, server]);
    link.sides[SERVER].release(link.now, server);
    link.deliver();
    link.sides[CLIENT].release(link.now, client);
    link.deliver();
    link.notices = Default::default();
    request
}

fn refuse(_: &mut Link, _: [CommunicationId; 2]) {}

fn confirm(link: &mut Link, [client, server]: [CommunicationId; 2]) {
    link.sides[SERVER].accept(link.now, server, offer(20)).unwrap();
    link.deliver();
    link.sides[CLIENT].establish(client).unwrap();
    link.deliver();
}

fn is_admitted(link: &mut Link, request: &[u8]) -> bool {
    link.sides[SERVER].handle_datagram(link.now, path(SERVER), request);
    link.deliver();
    !std::mem::take(&mut link.notices)[SERVER].is_empty()
}

#[test]
fn a_duplicate_is_known_after_many_other_requests_and_for_as_long_as_it_is_repeated() {
    let mut link = Link::new();
    let requests = [
        finished_request(&mut link, PortSpace::Tcp, confirm),
        finished_request(&mut link, PortSpace::Tcp, refuse),
        finished_request(&mut link, PortSpace::Udp, refuse),
    ];
    for _ in 0..5 {
        link.now += timewait::MEMORY - Duration::from_secs(1);
        for _ in 0..timewait::MAX_ANSWERS {
            finished_request(&mut link, PortSpace::Tcp, refuse);
        }
        // It names the same queue pair, so a duplicate that was admitted would also end this one.
        finished_request(&mut link, PortSpace::Tcp, |link, ids| {
            confirm(link, ids);
            link.notices = Default::default();
            assert_eq!(requests.map(|request| is_admitted(link, &request)), [false; 3]);
        });
    }
    link.assert_nothing_is_left();
}

#[test]
fn a_flood_makes_new_requests_wait_and_is_forgotten_no_sooner() {
    for (confirmed, wait) in [(true, Duration::from_secs(10)), (false, timewait::MEMORY)] {
        let mut link = Link::new();
        let old = finished_request(&mut link, PortSpace::Tcp, if confirmed { confirm } else { refuse });
        link.sides[SERVER].context.timewait.flood(confirmed);
        link.connect(PortSpace::Tcp, offer(11));
        let new = link.sides[CLIENT].poll_transmit().unwrap().bytes;
        assert!(!is_admitted(&mut link, &new));
        assert_eq!(link.sides[SERVER].counters().backlog_full, 1);
        link.now += wait;
        assert_eq!([new, old].map(|request| is_admitted(&mut link, &request)), [true, false]);
    }
}

//! Traffic reaches the right process, whoever owns the interface.

use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::{Resource, getrlimit};
use xroce_lab::{Wire, eventually, exclusive, require, veth_pair};

use super::*;
use crate::support::inline;

#[test]
fn members_reach_remote_peers_and_each_other_and_only_the_first_uses_the_nic() {
    require!();
    let (_alone, [a, b]) = (exclusive(), veth_pair(Wire { queues: 2, ..Wire::default() }));
    // No two have the same number of workers.
    let [owner, member, third] =
        [2, 1, 3].map(|workers| a.run(|| Device::open(INTERFACE, &inline(workers))).unwrap());
    let remote = open(&b, ROOT).unwrap();
    assert_eq!([&owner, &member].map(|it| it.path_report().owner_process), [None, Some(std::process::id())]);

    let sent_frames = || a.sh("cat /sys/class/net/eth0/statistics/tx_packets").trim().parse::<u64>().unwrap();
    let before = sent_frames();
    for (one, other) in [(&owner, &member), (&member, &third), (&third, &owner), (&third, &member)] {
        let [one, other] = End::connected(one, other);
        one.write_to(&other, 1);
        other.write_to(&one, 2);
    }
    // The kernel has a few words of its own on a new link; a single write is 256 frames.
    assert!(sent_frames() - before < 32 && owner.counters().relayed_packets == 0);

    for device in [&owner, &member, &third, &third] {
        let [here, there] = End::connected(device, &remote);
        here.write_to(&there, 3);
        there.write_to(&here, 4);
    }
}

#[test]
fn requests_and_datagrams_find_their_process() {
    require!();
    let (_alone, [a, b]) = (exclusive(), veth_pair(Wire::default()));
    let [owner, first, second, remote] = [&a, &a, &a, &b].map(|host| open(host, ROOT).unwrap());
    let (sender, receiver) = (End::datagram(&first), End::datagram(&second));
    sender.send_datagram(std::net::IpAddr::from(a.ipv4), receiver.queue_pair.number(), 33);
    assert_eq!(receiver.next_datagram(), 33, "it was the first frame between the two");

    for (client, server) in [(&remote, &first), (&remote, &owner), (&owner, &second), (&second, &first)] {
        meet(client, server, &a);
    }
    meet(&second, &remote, &b);
    multicast_among(&[&owner, &first, &second, &remote]);

    let listener = cm::Listener::bind(&first, "0.0.0.0:7471").unwrap();
    assert_eq!(cm::Listener::bind(&second, (a.ipv4, 7471)).err().unwrap().errno(), libc::EADDRINUSE);
    drop(listener);
    for (client, port) in [(&remote, 9), (&second, 9), (&remote, 7471)] {
        let failure = cm::connect(&End::reliable(client).queue_pair, (a.ipv4, port)).err().unwrap();
        assert!(matches!(failure, cm::Failure::Rejected { .. }), "{failure}");
    }
    cm::Listener::bind(&second, (a.ipv4, 7471)).unwrap();
}

#[test]
fn requests_still_go_to_a_member_that_may_listen_a_second_time() {
    require!();
    let (_alone, [a, b]) = (exclusive(), veth_pair(Wire::default()));
    let [_owner, member, remote] = [&a, &a, &b].map(|host| open(host, ROOT).unwrap());
    drop(cm::Listener::bind(&member, "0.0.0.0:7471").unwrap());
    let _ = cm::connect(&End::reliable(&remote).queue_pair, (a.ipv4, 7471));
    assert_ne!(cm::counters(&member).received, 0);
}

#[test]
fn members_wait_for_the_server_to_return_with_their_port_down() {
    require!();
    let (_alone, [a, b]) = (exclusive(), veth_pair(Wire::default()));
    let server = serve(&a);
    let (member, remote) = (open(&a, 61001).unwrap(), open(&b, ROOT).unwrap());
    let [here, there] = End::connected(&member, &remote);
    let next_event = || member.next_event(Some(LIMIT)).unwrap().event;
    drop(server);
    assert_eq!((next_event(), member.port().up), (Event::PortDown, false));

    // An application of root's comes in between, and gives way.
    let application = open(&a, ROOT).unwrap();
    let [its_here, its_there] = End::connected(&application, &remote);
    assert_eq!(
        (application.path_report().owner_process, member.next_event(Some(Duration::ZERO))),
        (None, None)
    );
    let _server = serve(&a);
    assert_eq!((next_event(), member.port().up), (Event::PortActive, true));
    eventually("the application to join", || application.port().up);
    here.write_to(&there, 1);
    its_there.write_to(&its_here, 2);
}

/// Leaves more of the calling user's descriptors in flight than the kernel allows, until this is dropped.
fn use_up_descriptors_in_flight() -> Vec<UnixDatagram> {
    let (file, mut sockets) = (std::fs::File::open("/").unwrap(), Vec::new());
    let (copies, mut space) = ([file.as_fd(); 250], [MaybeUninit::uninit(); 2048]);
    loop {
        let (sender, receiver) = UnixDatagram::pair().unwrap();
        let failure = std::iter::repeat_with(|| {
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&copies));
            sendmsg(&sender, &[], &mut control, SendFlags::DONTWAIT)
        })
        .find_map(|sent| sent.err());
        sockets.push(receiver);
        if failure != Some(Errno::AGAIN) {
            assert_eq!(failure, Some(Errno::TOOMANYREFS));
            return sockets;
        }
    }
}

#[test]
fn a_link_waits_while_its_user_has_too_many_descriptors_in_flight() {
    require!();
    if getrlimit(Resource::Nofile).current.is_none_or(|limit| limit > 1 << 20) {
        return xroce_lab::skip("`ulimit -n` is too high to use up");
    }
    let [a, _b] = veth_pair(Wire::default());
    as_user(&a, 61077, || {
        let [one, other] = [(); 2].map(|()| Device::open("lo", &Config::default()).unwrap());
        let in_flight = use_up_descriptors_in_flight();
        let [here, there] = End::connected(&one, &other);
        // Time to try, and to take the failure for the peer's death.
        std::thread::sleep(Duration::from_millis(100));
        drop(in_flight);
        here.write_to(&there, 1);
    });
}

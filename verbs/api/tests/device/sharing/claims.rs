//! What one user holds no other can take or disturb, and under a server all of it has a limit.

use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};
use serde_json::json;
use xroce_lab::{Wire, eventually, exclusive, require, veth_pair};

use super::mock::*;
use super::*;

fn bind(device: &Device, port: u16) -> Result<cm::Listener> {
    cm::Listener::bind(device, ("0.0.0.0", port))
}

#[track_caller]
fn assert_in_use(device: &Device, port: u16) {
    assert_eq!(bind(device, port).err().unwrap().kind(), ErrorKind::AddressInUse);
}

/// As a program that was given them with `setcap`.
fn as_user_with_capabilities<T: Send>(host: &Host, user: u32, body: impl FnOnce() -> T + Send) -> T {
    host.run(|| {
        let held = rustix::thread::capabilities(None).unwrap();
        rustix::thread::set_keep_capabilities(true).unwrap();
        as_user(host, user, || {
            rustix::thread::set_capabilities(None, held).unwrap();
            body()
        })
    })
}

/// Every byte of its file, which is every claim in the directory.
#[allow(unsafe_code)]
fn lock_the_namespace() -> std::fs::File {
    let file = std::fs::File::open("/proc/thread-self/ns/net").unwrap();
    let all = libc::flock { l_type: libc::F_RDLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
    // SAFETY: the kernel only reads `all`.
    assert_eq!(unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &raw const all) }, 0);
    file
}

#[test]
fn one_outside_the_group_holds_every_open_name_and_lock_to_no_effect() {
    require!();
    let (_alone, [a, b]) = (exclusive(), veth_pair(Wire::default()));
    let _held = as_outsider(&a, || {
        let names = (1..=254).map(|block| format!("block/{block}")).chain(["owner".to_owned()]);
        (lock_the_namespace(), names.map(|name| listen(&name)).collect::<Vec<_>>())
    });
    let server = serve(&a);
    let [first, twin, second] = [61001, 61001, 61002].map(|user| open(&a, user).unwrap());
    // It would keep the XDP program attached, and cannot take the interface over.
    let (root, remote) = (open(&a, ROOT).unwrap(), open(&b, ROOT).unwrap());
    drop(server);
    let directory = a.run(run_directory);
    as_outsider(&a, || {
        let address = SocketAddrUnix::new(directory.join("server")).unwrap();
        assert_eq!(net::connect(socket(), &address), Err(Errno::ACCESS));
        assert!(std::fs::remove_file(directory.join("server")).is_err() && directory.read_dir().is_err());
    });

    let _server = serve(&a);
    // Binding waits until the device is back with the server.
    for device in [&first, &twin, &second, &root] {
        bind(device, 0).unwrap();
    }
    for (client, server) in [(&remote, &first), (&twin, &first), (&second, &first), (&first, &first)] {
        meet(client, server, &a);
    }
    multicast_among(&[&first, &twin, &second, &root, &remote]);
}

#[test]
fn another_users_locks_do_not_touch_an_interface_that_an_application_owns() {
    require!();
    let (_alone, [a, b]) = (exclusive(), veth_pair(Wire::default()));
    let _lock = as_outsider(&a, lock_the_namespace);
    let [owner, first, second, remote] = [&a, &a, &a, &b].map(|host| open(host, ROOT).unwrap());
    let _listener = bind(&first, 7471).unwrap();
    assert_in_use(&owner, 7471);
    meet(&remote, &second, &a);
    multicast_among(&[&owner, &first, &second, &remote]);

    drop(owner);
    let late = open(&a, ROOT).unwrap();
    assert_in_use(&late, 7471);
    meet(&late, &first, &a);
}

#[test]
fn claims_outlive_the_server_for_as_long_as_their_process_lives() {
    require!();
    let (_alone, [a, b]) = (exclusive(), veth_pair(Wire::default()));
    let server = serve(&a);
    let (sleeper, remote) = (Mock::join(&a), open(&b, ROOT).unwrap());
    let there = End::reliable(&remote);
    sleeper.want(port(7471, "Listening")).unwrap();
    sleeper.want(json!({"Target": {"host": b.ipv4, "number": there.queue_pair.number().get()}})).unwrap();
    let [keeper, other] = [61001, 61002].map(|user| open(&a, user).unwrap());
    let [_kept, given_up] = [7472, 7473].map(|port| bind(&keeper, port).unwrap());
    drop((server, given_up));

    let _server = serve(&a);
    assert_in_use(&other, 7471);
    assert_in_use(&other, 7472);
    assert_eq!(End::reliable(&other).connect(&there).unwrap_err().kind(), ErrorKind::Busy);
    let impostor = as_user(&a, 61002, || hear(&apply(&server_address(), PROTOCOL, Some(sleeper.block), 1)).0);
    assert!(impostor.to_string().contains("is not this process's"), "{impostor}");
    eventually("the port that was given up meanwhile", || bind(&other, 7473).is_ok());

    drop(sleeper);
    bind(&other, 7471).unwrap();
    End::reliable(&other).connect(&there).unwrap();
}

#[test]
fn a_process_that_ends_while_no_server_runs_is_missed_when_one_does() {
    require!();
    let (_alone, [a, _b]) = (exclusive(), veth_pair(Wire::default()));
    let server = serve(&a);
    let [survivor, other] = [61001, 61002].map(|user| open(&a, user).unwrap());
    let [here, there] = End::connected(&survivor, &other);
    here.write_to(&there, 1);
    drop((server, there, other));
    let _server = serve(&a);
    eventually("the queue pair to fail", || here.queue_pair.state() == State::Error);
}

#[test]
fn an_application_that_gives_way_keeps_its_ports() {
    require!();
    let (_alone, [a, b]) = (exclusive(), veth_pair(Wire::default()));
    let [owner, member] = [(); 2].map(|()| open(&a, ROOT).unwrap());
    let _listeners = [(&owner, 7471), (&member, 7472)].map(|(device, port)| bind(device, port).unwrap());
    let server = serve(&a);
    let (user, remote) = (open(&a, 61001).unwrap(), open(&b, ROOT).unwrap());
    assert_in_use(&user, 7471);
    assert_in_use(&user, 7472);

    // And when the server ends, they carry on by themselves.
    drop(server);
    let owners = || [&owner, &member].map(|device| device.path_report().owner_process);
    eventually("a takeover", || owners().contains(&None) && owners().contains(&Some(std::process::id())));
    assert_in_use(&owner, 7472);
    meet(&remote, &member, &a);
}

#[test]
fn a_member_whose_owner_has_ended_joins_a_server_that_comes_later() {
    require!();
    let (_alone, [a, b]) = (exclusive(), veth_pair(Wire::default()));
    let owner = as_user_with_capabilities(&a, 61001, || Device::open(INTERFACE, &Config::default())).unwrap();
    let (member, remote) = (open(&a, 61001).unwrap(), open(&b, ROOT).unwrap());
    let ([here, there], _listener) = (End::connected(&member, &remote), bind(&member, 7471).unwrap());
    let next_event = || member.next_event(Some(LIMIT)).unwrap().event;
    drop(owner);
    assert_eq!(next_event(), Event::PortDown);
    let _server = serve(&a);
    assert_eq!(next_event(), Event::PortActive);
    here.write_to(&there, 1);
    assert_in_use(&open(&a, 61002).unwrap(), 7471);
}

#[test]
fn a_port_is_free_at_once_and_its_requests_go_to_nobody_else() {
    require!();
    let (_alone, [a, b]) = (exclusive(), veth_pair(Wire::default()));
    let _server = serve(&a);
    let ([first, second], remote) =
        ([61001, 61002].map(|user| open(&a, user).unwrap()), open(&b, ROOT).unwrap());
    for device in [&first, &second].repeat(20) {
        bind(device, 7471).unwrap();
    }
    let mut mock = Mock::join(&a);
    assert!(mock.want(port(7000, "Former")).is_err(), "it never listened there");
    mock.want(port(7000, "Listening")).and_then(|()| mock.want(port(7000, "Former"))).unwrap();
    say(&mock.server, PROTOCOL, json!({"Unwant": port(7000, "Listening")}));
    let bound = cm::Id::new(vec![first.clone()], cm::PortSpace::Tcp);
    bound.bind((a.ipv4, 7000).into()).unwrap();
    for client in [&remote, &second] {
        let failure = cm::connect(&End::reliable(client).queue_pair, (a.ipv4, 7000)).err().unwrap();
        assert!(matches!(failure, cm::Failure::Rejected { .. }), "{failure}");
    }
    assert_eq!(xroce_datapath::port::Port::receive(&mut mock.lane, 64), 0);

    assert_eq!(bind(&first, 1023).err().unwrap().kind(), ErrorKind::PermissionDenied);
    bind(&open(&a, ROOT).unwrap(), 1023).unwrap();
}

#[test]
fn requests_for_a_port_with_no_listener_go_only_to_the_user_who_has_bound_it() {
    require!();
    let (_alone, [a, b]) = (exclusive(), veth_pair(Wire::default()));
    let _server = serve(&a);
    let ([holder, other], remote) =
        ([61001, 61002].map(|user| open(&a, user).unwrap()), open(&b, ROOT).unwrap());
    let bound = |space| {
        let id = cm::Id::new(vec![holder.clone()], space);
        id.bind(([0; 4], 0).into()).map(|()| (id.local_address().unwrap().port(), id)).unwrap()
    };
    let is_refused = |space, port| {
        let (id, channel) = (cm::Id::new(vec![remote.clone()], space), cm::Channel::new().unwrap());
        let next = || channel.wait(Some(std::time::Instant::now() + xroce_lab::LIMIT)).unwrap().1;
        id.report_to(&channel);
        id.resolve_address(None, (a.ipv4, port).into(), xroce_lab::LIMIT).map(|()| next()).unwrap();
        id.resolve_route().map(|()| next()).unwrap();
        id.connect(cm::Offer::new(Qpn::new(99))).unwrap();
        matches!(next(), cm::Event::Failed(_))
    };
    let (port, _id) = bound(cm::PortSpace::Tcp);
    assert!(is_refused(cm::PortSpace::Tcp, port) && cm::counters(&holder).no_listener != 0);

    // Later ports take its place among those that expect a listener.
    let ids: Vec<_> = (0..20).map(|_| bound(cm::PortSpace::Udp)).collect();
    let _same_number = bind(&other, ids[0].0).unwrap();
    assert!(is_refused(cm::PortSpace::Udp, ids[0].0) && cm::counters(&other).received == 0);
}

#[test]
fn a_user_gets_ports_groups_and_processes_up_to_the_limits_and_others_still_get_theirs() {
    require!();
    let (_alone, [a, _b]) = (exclusive(), veth_pair(Wire::default()));
    let _server = serve(&a);
    let mut mocks: Vec<_> = (0..192).map(|_| Mock::join(&a)).collect();
    assert!(open(&a, MOCK_USER).unwrap_err().to_string().contains("has the 192 processes"));
    mocks.truncate(2);

    for numbers in Vec::from_iter(32768..49152).chunks(64) {
        numbers.iter().for_each(|&it| say(&mocks[0].server, PROTOCOL, json!({"Want": port(it, "Chosen")})));
        numbers.iter().for_each(|_| mocks[0].next_answer().unwrap());
    }
    assert!(mocks[1].want(port(7471, "Exclusive")).unwrap_err().contains("has the 16384 ports"));

    let group =
        |last: u8, vlan: Option<u16>| json!({"Group": {"group": format!("239.0.0.{last}"), "vlan": vlan}});
    assert!(mocks[0].want(group(0, Some(7))).unwrap_err().contains("no address on that VLAN"));
    (0..128).for_each(|last| mocks[0].want(group(last, None)).unwrap());
    mocks[1].want(group(127, None)).unwrap();
    assert!(mocks[1].want(group(128, None)).unwrap_err().contains("has the 128 multicast groups"));

    let other = open(&a, 61001).unwrap();
    bind(&other, 0).unwrap();
    End::datagram(&other).queue_pair.attach(IpAddr::from([239, 0, 0, 128]).into()).unwrap();
}

#[test]
fn closed_lanes_are_freed_and_those_left_unread_still_count() {
    require!();
    let (_alone, [a, _b]) = (exclusive(), veth_pair(Wire::default()));
    let _server = serve(&a);
    let memory = std::fs::File::from(Mock::join(&a).memory);
    eventually("the memory to be freed", || memory.metadata().unwrap().blocks() == 0);

    let apply = || as_user(&a, MOCK_USER, || apply(&server_address(), PROTOCOL, None, 64));
    let hang_up_unread = |()| {
        let socket = apply();
        assert!(hear(&socket).0.get("Block").is_some());
        net::shutdown(&socket, net::Shutdown::Write).unwrap();
        socket
    };
    let unread = [(); 4].map(hang_up_unread);
    let refusal = hear(&apply()).0.to_string();
    assert!(refusal.contains("has 256 of the 256 lanes"), "{refusal}");
    open(&a, 61001).unwrap();
    drop(unread);
    open(&a, MOCK_USER).unwrap();
}

#[test]
fn unread_answers_count_over_all_of_a_users_processes() {
    require!();
    let (_alone, [a, _b]) = (exclusive(), veth_pair(Wire::default()));
    let _server = serve(&a);
    let [most, fewer] = [(); 2].map(|()| Mock::join(&a));
    let want = json!({"Want": port(7471, "Shared")});
    for (mock, count) in [(&most, 90_000), (&fewer, 45_000)] {
        (0..count).for_each(|_| say(&mock.server, PROTOCOL, want.clone()));
    }
    eventually("one to be cut off", || {
        let mut socket = [PollFd::new(&most.server, PollFlags::HUP)];
        poll(&mut socket, Some(&Default::default())) == Ok(1)
    });
    fewer.next_answer().unwrap();
    say(&fewer.server, PROTOCOL, want);
}

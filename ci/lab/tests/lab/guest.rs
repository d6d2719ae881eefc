use std::process::Command;

use xroce_lab::{Bridge, GUEST_LIMIT, Guest, Process, Wire, require_guest};

#[test]
fn a_guest_runs_many_commands_and_leaves_nothing_behind() {
    require_guest!("rping", "ibv_rc_pingpong");
    let (bridge, [host]) = Bridge::with_hosts(Wire::default());
    let guest = Guest::boot(&bridge);

    let output = guest.spawn("echo out; echo err >&2; exit 3").wait(GUEST_LIMIT);
    assert_eq!((&*output.stdout, &*output.stderr, output.status.code()), ("out\n", "err\n", Some(3)));
    let gids = guest.sh("cd /sys/class/infiniband/rxe0/ports/1/gids; cat 1 2");
    let gids: Vec<_> = gids.lines().map(|gid| gid.parse::<std::net::Ipv6Addr>().unwrap()).collect();
    assert_eq!(gids, [guest.ipv4.to_ipv6_mapped(), guest.ipv6]);

    let server = guest.spawn("ibv_rc_pingpong -g 1");
    server.wait_for_listener(18515, GUEST_LIMIT);
    host.run(|| std::net::TcpStream::connect((guest.ipv4, 18515))).unwrap();

    let listener = guest.spawn("rping -s -p 7174; true");
    listener.wait_for_cm_listener(7174, GUEST_LIMIT);
    drop(listener);
    guest.sh("while rdma resource show cm_id | grep -q LISTEN; do sleep 0.1; done");

    drop(server);
    drop(guest);
    let left = Process::spawn(Command::new("ip").args(["netns", "pids", bridge.name()])).succeed(GUEST_LIMIT);
    assert_eq!(left.stdout, "");
}

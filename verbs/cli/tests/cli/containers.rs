//! The tools and the server, across user and PID namespaces.

use std::fs;

use serde_json::Value;
use xroce_lab::{INTERFACE, LIMIT, Namespace, Process, Wire, eventually, exclusive, require, veth_pair};

use crate::support::{MEETING_PORT, assert_explains, finish, json, xroce_run};
use crate::users::{IN_GROUP, Installation, OUTSIDER, ROOT, as_user, serve};

const OWNER: &str = IN_GROUP;
/// The container's user 1 is this one of the host's, and so on.
const SUBORDINATE_UIDS: u32 = 700_001;
/// The number by which the kernel also reports every user whom a container does not map.
const NOBODY: u32 = 65534;
const PINGPONG: &str = "ibv_rc_pingpong -g 0 -e -n 20";

/// A pingpong server as process 1 of a rootless container, whose root is [`OWNER`] and whose other users are
/// subordinate ones. Also returns its number on the host.
fn contain(xroce: &Installation, namespace: &Namespace, interface: &str, uid: u32) -> (Process, u32) {
    let script = r#"until grep -q . /proc/self/gid_map; do sleep 0.02; done
        exec unshare --pid --fork --mount-proc setpriv --reuid "$0" --pdeathsig KILL "$@""#;
    let mut command = as_user(namespace, OWNER);
    command.args(["unshare", "--user", "sh", "-c", script, &uid.to_string()]);
    command.arg(xroce.path().join("xroce")).args(["run", "-d", interface, "--"]).args(PINGPONG.split(' '));
    let mut container = Process::spawn(command.env("TMPDIR", xroce.path()));
    let file = |name: &str| format!("/proc/{}/{name}", container.id());
    eventually("the user namespace", || fs::read(file("uid_map")).unwrap().is_empty());
    for map in ["uid_map", "gid_map"] {
        fs::write(file(map), format!("0 61001 1\n1 {SUBORDINATE_UIDS} {NOBODY}\n")).unwrap();
    }
    let children = file(&format!("task/{}/children", container.id()));
    container.wait_for_listener(MEETING_PORT, LIMIT);
    (container, fs::read_to_string(children).unwrap().trim().parse().unwrap())
}

#[test]
fn root_and_the_owner_see_into_a_rootless_container_and_nobody_else_does() {
    require!("setpriv", "unshare", "ibv_rc_pingpong");
    [5, NOBODY].into_iter().for_each(look_into);
}

fn look_into(uid: u32) {
    let (namespace, xroce) = (Namespace::new("lo"), Installation::new());
    let (_container, pid) = contain(&xroce, &namespace, "lo", uid);
    let tool = |user: &str, line: &str| finish(xroce.command(&namespace, user).args(line.split(' ')));
    let is_it = |it: &Value| {
        it["pid"] == pid && it["uid"] == SUBORDINATE_UIDS + uid - 1 && it["command"] == "ibv_rc_pingpong"
    };

    for user in [ROOT, OWNER] {
        let report = json(tool(user, &format!("stats --json -p {pid}")));
        assert!(
            is_it(&report["devices"][0]) && report["devices"][0]["queue_pairs"][0].is_object(),
            "{report}"
        );
    }
    let report = json(tool(OUTSIDER, "status lo --json"));
    assert!(is_it(&report["interfaces"][0]["used_by"][0]), "{report}");
    // Neither having the container's inner number, nor being root of another container, is worth anything.
    for stranger in [OUTSIDER, &format!("--reuid {uid}"), &format!("{OUTSIDER} unshare --map-root-user")] {
        for line in ["stats", "capture -w -"] {
            assert_explains(&tool(stranger, line), &[&format!("process {pid} belongs to")]);
        }
    }
    // Process 1 is somebody else to a tool that cannot see the container's.
    let report = json(tool(&format!("{ROOT} unshare --pid --fork --mount-proc"), "status lo --json"));
    let holder = &report["interfaces"][0]["used_by"][0];
    assert!(holder["pid"] == 1 && holder["command"].is_null(), "{report}");
}

#[test]
fn a_containers_frames_go_through_the_hosts_server_and_can_be_captured() {
    require!("setpriv", "unshare", "ibv_rc_pingpong");
    let (_alone, [host, peer], xroce) = (exclusive(), veth_pair(Wire::default()), Installation::new());
    let _server = serve(&host);
    for user in [ROOT, OWNER] {
        let (container, pid) = contain(&xroce, &host, INTERFACE, 5);
        let line = format!("capture --json -w /dev/null -p {pid}");
        let mut capture = Process::spawn(xroce.command(&host, user).args(line.split(' ')));
        capture.wait_for_line(&format!("capturing process {pid}"), LIMIT);
        finish(xroce_run(&peer, "env").args(PINGPONG.split(' ')).arg(host.ipv4.to_string())).succeeded();
        assert_eq!(container.succeed(LIMIT).stderr, "", "UDP sockets would have drawn a line");
        let summary = json(capture.wait(LIMIT));
        assert!(summary["captured_frames"].as_u64() >= Some(40), "{summary}");
    }
}

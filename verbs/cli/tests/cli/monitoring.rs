//! What an operator sees of a served interface: metrics, the server's log, `status` and `doctor`.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use serde_json::Value;
use xroce_lab::{
    Bridge, Host, INTERFACE, LIMIT, Process, Signal, Wire, eventually, exclusive, require, veth_pair,
};

use crate::support::{XROCE, assert_explains, compile, finish, library, start_tcp_server, xroce_run};
use crate::users::{IN_GROUP, Installation, OUTSIDER, ROOT, serve};

/// A name that is neither plain text nor a label's value.
const ODD_NAME: &str = "a\"b\\\n\x1b[0m";

/// A user of the group whose program has connected to `peer`, and writes to it when it gets SIGUSR1.
fn member(xroce: &Installation, host: &Host, peer: &Host) -> Process {
    let program = xroce.path().join(ODD_NAME);
    finish(Command::new("install").arg(compile("brief")).arg(&program)).succeeded();
    let mut command = xroce.command(host, IN_GROUP);
    command.args(["run", INTERFACE, "--"]).arg(program).args(["unanswered", &peer.ipv4.to_string()]);
    let mut member = Process::spawn(&mut command);
    member.wait_for_line("connected", LIMIT);
    member
}

#[test]
fn prometheus_scrapes_a_server_past_clients_that_are_slow_or_rude() {
    require!("cc", "setpriv", "/usr/lib/python3/dist-packages/prometheus_client");
    let (_alone, [host, peer], xroce) = (exclusive(), &veth_pair(Wire::default()), Installation::new());
    let server = serve(host);
    let member = member(&xroce, host, peer);
    let mut exporter = Process::spawn(host.command(XROCE).args(["stats", INTERFACE, "--listen", "9791"]));
    exporter.wait_for_line("http://127.0.0.1:9791/metrics", LIMIT);
    let connect = || host.run(|| TcpStream::connect("127.0.0.1:9791")).unwrap();
    assert!(host.run(|| TcpStream::connect((host.ipv4, 9791))).is_err());

    let mut slow: Vec<_> = (0..200).map(|_| connect()).collect();
    slow.iter_mut().for_each(|client| _ = client.write_all(b"GET /metr"));
    for (request, status) in [
        ("GET / HTTP/1.1\r\n\r\n".to_owned(), "404"),
        ("POST /metrics HTTP/1.1\r\n\r\n".to_owned(), "405"),
        ("\0\u{ff}\r\n\r\n".to_owned(), "400"),
        (format!("GET /{}", "x".repeat(20_000)), "400"),
        ("HEAD /metrics?x HTTP/1.0\r\n\r\n".to_owned(), "200"),
    ] {
        let (mut client, mut response) = (connect(), String::new());
        client.write_all(request.as_bytes()).and_then(|()| client.read_to_string(&mut response)).unwrap();
        assert!(
            response.starts_with(&format!("HTTP/1.1 {status}")) && !response.contains("xroce_"),
            "{response}"
        );
    }

    let script = r#"import http.client, json
from prometheus_client.parser import text_string_to_metric_families as parse
exporter = http.client.HTTPConnection("127.0.0.1", 9791)
exporter.request("GET", "/metrics")
families = parse(exporter.getresponse().read().decode())
print(json.dumps([dict(s.labels, name=s.name, value=s.value) for family in families for s in family.samples]))"#;
    let scrape = |name: &str, process: &Process| {
        let output = finish(host.command("/usr/bin/python3").args(["-c", script])).succeeded();
        let (samples, pid) =
            (serde_json::from_str::<Vec<Value>>(&output.stdout).unwrap(), process.id().to_string());
        samples
            .into_iter()
            .find(|it| it["name"] == name && it["pid"] == pid)
            .unwrap_or_else(|| panic!("{output}"))
    };
    assert_eq!(scrape("xroce_members", &server)["value"], 1.0);
    let info = scrape("xroce_member_info", &server);
    assert_eq!([&info["member_pid"], &info["member_uid"]], [&member.id().to_string(), "61001"]);
    assert_eq!(scrape("xroce_packet_loss_ratio", &member)["value"], 0.0);
    let port = scrape("xroce_port_up", &member);
    assert!(port["value"] == 1.0 && port["command"] == "a\"b\\\n\u{fffd}[0m", "{port}");
    peer.ip("link set eth0 down");
    eventually("the port to go down", || scrape("xroce_port_up", &member)["value"] == 0.0);

    let second = finish(host.command(XROCE).args(["stats", "--listen", "127.0.0.1:9791"]));
    assert_explains(&second, &["cannot listen on 127.0.0.1:9791", "free port"]);
}

#[test]
fn loss_shows_in_the_metrics_and_in_the_summary() {
    require!("ibv_rc_pingpong", "nft");
    let (_alone, (bridge, [host, peer])) = (exclusive(), &Bridge::with_hosts(Wire::default()));
    let endless = "-g 0 -e -m 1024 -s 32768 -n 100000000".split(' ');
    let _server = start_tcp_server(xroce_run(peer, "ibv_rc_pingpong").args(endless.clone()));
    bridge.set_loss(2.0);
    let mut client = host.command(XROCE);
    client.args(["run", INTERFACE, "--summary", "ibv_rc_pingpong"]).args(endless).arg(peer.ipv4.to_string());
    let mut client = Process::spawn(&mut client);
    let sample = |name: &str| {
        let text = host.sh(&format!("{XROCE:?} stats --prometheus"));
        text.lines().find(|line| line.starts_with(name))?.rsplit(' ').next()?.parse::<f64>().ok()
    };
    eventually("many losses", || sample("xroce_lost_packets_total") > Some(200.0));
    let ratio = sample("xroce_packet_loss_ratio").unwrap();
    assert!((0.005..0.04).contains(&ratio), "{ratio}");
    client.signal(Signal::TERM);
    assert_explains(&client.wait(LIMIT), &["ibv_rc_pingpong[", "% of packets lost", "NAKs"]);
}

#[test]
fn a_server_logs_who_joins_leaves_and_is_refused() {
    require!("cc", "setpriv", "ibv_devinfo");
    let (_alone, [host, peer], xroce) = (exclusive(), &veth_pair(Wire::default()), Installation::new());
    let mut server = serve(host);
    let mut member = member(&xroce, host, peer);
    let who = format!("xroce: {}[{}] of user 61001", ODD_NAME.escape_debug(), member.id());
    server.wait_for_line(&format!("{who} joined eth0"), LIMIT);
    member.kill();
    server.wait_for_line(&format!("{who} left eth0 without closing its device"), LIMIT);

    let visit = |user, line: &str| finish(xroce.command(host, user).args(line.split(' ')));
    visit(IN_GROUP, "run eth0 ibv_devinfo").succeeded();
    eventually("a farewell", || server.stderr().contains("of user 61001 left eth0\n"));
    visit(IN_GROUP, "run eth0 --udp-port 5000 ibv_devinfo");
    server.wait_for_line("of user 61001 was refused on eth0: eth0 is open for RoCE on UDP port 4791", LIMIT);
    // Looking leaves no line.
    visit(OUTSIDER, "status");
    visit(OUTSIDER, "run eth0 ibv_devinfo");
    server.wait_for_line("of user 61002 was refused on eth0: the user is not in group 61000", LIMIT);
    assert!(!server.stderr().contains("xroce["), "{server}");
}

#[test]
fn a_member_whose_server_went_does_not_blame_its_peer() {
    require!("cc", "setpriv");
    let (_alone, [host, peer], xroce) = (exclusive(), &veth_pair(Wire::default()), Installation::new());
    let mut server = serve(host);
    let mut member = member(&xroce, host, peer);
    server.kill();
    member.wait_for_line("the port is down", LIMIT);
    member.signal(Signal::USR1);
    let output = member.succeed(LIMIT);
    assert_explains(&output, &["cannot reach QP", "`xroce serve eth0` has ended; start it again"]);
    assert!(!output.stderr.contains("no answer"), "{output}");
}

#[test]
fn status_and_doctor_say_who_owns_an_interface_and_whom_it_admits() {
    require!("cc", "setpriv");
    let (_alone, [host, peer], xroce) = (exclusive(), &veth_pair(Wire::default()), Installation::new());
    let ask = |user, line: &str| finish(xroce.command(host, user).args(line.split(' ')));
    let admission = |user| {
        let report: Value = serde_json::from_str(&ask(user, "doctor -d eth0 --json").stdout).unwrap();
        let finding =
            report["findings"].as_array().unwrap().iter().find(|it| it["check"] == "admission").unwrap();
        format!("{}: {} {}", finding["verdict"].as_str().unwrap(), finding["detail"], finding["remedy"])
    };
    let mut owner = member(&xroce, host, peer);
    assert!(ask(OUTSIDER, "status").stdout.contains(&format!("[{}] (user 61001, owner)", owner.id())));
    assert!(admission(IN_GROUP).starts_with("ok") && admission(OUTSIDER).starts_with("failure"));
    owner.kill();

    let mut server = Process::spawn(xroce.command(host, ROOT).args(["serve", "-d", "eth0", "--group=61000"]));
    server.wait_for_line("serving group", LIMIT);
    let member = member(&xroce, host, peer);
    let (admitted, refused) = (admission(IN_GROUP), admission(OUTSIDER));
    assert!(admitted.starts_with("ok") && admitted.contains("admits user 61001"), "{admitted}");
    assert!(refused.starts_with("failure") && refused.contains("usermod -aG 61000"), "{refused}");
    for user in [ROOT, IN_GROUP, OUTSIDER] {
        let output = ask(user, "status -d eth0");
        for mark in [format!("[{}] (root, server)", server.id()), format!("[{}] (user 61001)", member.id())] {
            assert!(output.stdout.contains(&mark), "{output}");
        }
    }

    let upgrade = || Command::new("install").arg(XROCE).arg(library()).arg(xroce.path()).status();
    assert!(upgrade().unwrap().success());
    for user in [ROOT, IN_GROUP, OUTSIDER] {
        let report: Value = serde_json::from_str(&ask(user, "status eth0 --json").stdout).unwrap();
        let users = report["interfaces"][0]["used_by"].as_array().unwrap();
        assert!(users.len() == 2 && users.iter().all(|it| it["outdated"] == true), "{report}");
    }
    assert_explains(
        &ask(OUTSIDER, "status"),
        &[&format!("xroce[{}]", server.id()), "older than", "restart it"],
    );
}

#[test]
fn every_command_takes_its_interface_either_way() {
    let xroce = |line: &str| finish(Command::new(XROCE).args(line.split(' ')));
    for line in [
        "status _",
        "stats _",
        "capture _ -w -",
        "doctor _ 127.0.0.1",
        "run _ -- true",
        "run -q _ --summary -- true",
    ] {
        let [alone, flagged] = ["nonesuch0", "-d nonesuch0"].map(|it| xroce(&line.replace('_', it)));
        assert!((alone.stdout.clone() + &alone.stderr).contains("nonesuch0"), "{alone}");
        assert_eq!(
            (alone.status, alone.stdout, alone.stderr),
            (flagged.status, flagged.stdout, flagged.stderr)
        );
    }
    for line in [
        "status lo -d lo",
        "serve lo -d lo",
        "doctor -d lo 127.0.0.1 127.0.0.1",
        "serve",
        "doctor",
        "run true",
    ] {
        assert_eq!(xroce(line).status.code(), Some(2), "{line}");
    }
    // A program's own `--` is not taken for the end of an interface.
    let output = finish(Command::new(XROCE).args(["run", "echo", "--", "x"]).env("XROCE_DEVICES", "lo"));
    assert_eq!(output.succeeded().stdout, "-- x\n");
}

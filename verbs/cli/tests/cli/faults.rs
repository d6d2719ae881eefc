//! `xroce run --inject`. The programs are the cases in `c/faults.c`, and run as an ordinary user but on AF_XDP.

use std::process::Command;

use xroce_lab::{Host, INTERFACE, LIMIT, Output, Wire, require, veth_pair};

use crate::support::{XROCE, assert_explains, bystander, compile, finish, start_tcp_server};
use crate::users::{Installation, NOBODY, ROOT};

/// How the client reaches the server.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Loopback,
    Udp,
    Xdp,
    /// On AF_XDP, with both ends members of interfaces that other processes own.
    Members,
}

const WAYS: [Way; 4] = [Way::Loopback, Way::Udp, Way::Xdp, Way::Members];

struct Lab {
    hosts: [Host; 2],
    installed: Installation,
}

impl Lab {
    fn new() -> Self {
        let installed = Installation::new();
        installed.add(compile("faults"));
        Self { hosts: veth_pair(Wire::default()), installed }
    }

    fn command(&self, way: Way, host: &Host, faults: &str, case: &str) -> Command {
        let (user, interface) = match way {
            Way::Loopback => (NOBODY, "lo"),
            Way::Udp => (NOBODY, INTERFACE),
            Way::Xdp | Way::Members => (ROOT, INTERFACE),
        };
        let mut command = self.installed.line(host, user, &format!("run -d {interface} --inject"));
        command.args([faults, "--", "./faults", case]);
        command
    }

    /// Runs a case that needs one process.
    #[track_caller]
    fn alone(&self, faults: &str, case: &str) -> Output {
        finish(&mut self.command(Way::Loopback, &self.hosts[0], faults, case)).succeeded()
    }

    /// Runs a case with the client's faults and the server's, and returns their outputs. The server must succeed.
    #[track_caller]
    fn converse(&self, way: Way, faults: [&str; 2], case: &str, variables: &[(&str, &str)]) -> [Output; 2] {
        let _owners = (way == Way::Members).then(|| self.hosts.each_ref().map(bystander));
        let [near, far] = &self.hosts;
        let (far, address) =
            if way == Way::Loopback { (near, "127.0.0.1".to_owned()) } else { (far, far.ipv4.to_string()) };
        let server = start_tcp_server(&mut self.command(way, far, faults[1], case));
        let client = finish(self.command(way, near, faults[0], case).arg(address).envs(variables.to_vec()));
        assert_ne!(client.status.code(), Some(1), "{way:?}: {client}");
        [client, server.succeed(LIMIT)]
    }

    /// Of 10,000 datagrams between two ends with these faults: how many were missing, repeated and late, and a
    /// digest of which were missing.
    #[track_caller]
    fn tally(&self, way: Way, faults: &str) -> [u32; 4] {
        let [_, server] = self.converse(way, [faults; 2], "datagrams", &[]);
        println!("{way:?}, {faults}: {}", server.stdout.trim());
        numbers(&server).try_into().unwrap()
    }
}

fn numbers(output: &Output) -> Vec<u32> {
    output.stdout.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}

#[track_caller]
fn assert_near(measured: u32, asked: u32) {
    assert!(measured.abs_diff(asked) <= asked / 10, "{measured} is not within a tenth of {asked}");
}

#[test]
fn loss_is_within_a_tenth_of_what_was_asked_on_every_way() {
    require!("cc", "setpriv", "ibv_asyncwatch");
    let lab = Lab::new();
    for way in WAYS {
        let [missing, repeated, late, _] = lab.tally(way, "loss=10%,seed=1");
        assert_near(missing, 1000);
        assert_eq!((repeated, late), (0, 0));
    }
    assert_near(lab.tally(Way::Loopback, "tx-loss=10%,seed=1")[0], 1000);
}

#[test]
fn a_corrupted_packet_is_refused_on_every_way() {
    require!("cc", "setpriv", "ibv_asyncwatch");
    let lab = Lab::new();
    WAYS.into_iter().for_each(|way| assert_near(lab.tally(way, "corrupt=10%,seed=2")[0], 1000));
}

#[test]
fn datagrams_come_twice_and_out_of_order() {
    require!("cc", "setpriv");
    let lab = Lab::new();
    let [missing, repeated, late, _] = lab.tally(Way::Loopback, "duplicate=10%,seed=3");
    assert_near(repeated, 1000);
    assert_eq!((missing, late), (0, 0));
    let [missing, repeated, late, _] = lab.tally(Way::Loopback, "reorder=10%,seed=3");
    assert!(missing < 20 && repeated == 0 && (1..=1100).contains(&late));
}

#[test]
fn the_line_that_a_run_prints_repeats_its_choices() {
    require!("cc", "setpriv");
    let lab = Lab::new();
    let [_, first] = lab.converse(Way::Loopback, ["off", "Loss = 5 %"], "datagrams", &[]);
    let lines: Vec<_> =
        first.stderr.lines().filter_map(|line| line.strip_prefix("xroce: injecting ")).collect();
    let [line] = lines[..] else { panic!("{first}") };
    assert!(line.starts_with("loss=5%,seed="), "{first}");
    assert_eq!(lab.tally(Way::Loopback, line)[..], numbers(&first));
    assert_ne!(lab.tally(Way::Loopback, "loss=5%")[..], numbers(&first));
}

#[test]
fn a_reliable_connection_keeps_its_data_through_every_fault_of_packets() {
    require!("cc", "setpriv", "ibv_asyncwatch");
    let (lab, faults) =
        (Lab::new(), "loss=1% tx-loss=1% corrupt=1% duplicate=2% reorder=2% delay=100us seed=4");
    for way in WAYS {
        let [client, _] = lab.converse(way, [faults; 2], "reliable", &[]);
        client.succeeded();
    }
}

#[test]
fn a_delay_is_added_at_each_end_while_the_programs_sleep() {
    require!("cc", "setpriv");
    let lab = Lab::new();
    for way in [Way::Loopback, Way::Udp] {
        let [client, _] = lab.converse(way, ["delay=100ms"; 2], "round_trip", &[]);
        assert!(numbers(&client)[0] >= 200, "{client}");
    }
}

#[test]
fn a_black_hole_and_a_flap_break_connections_and_end() {
    require!("cc", "setpriv");
    let lab = Lab::new();
    for fault in ["blackhole", "flap"] {
        let output = lab.alone(&format!("{fault} after 300ms for 600ms every 900ms"), "outage");
        assert_explains(&output, &["no answer", "injected"]);
    }
    let output = lab.alone("flap after 200ms for 200ms every 400ms", "port_events");
    assert_explains(&output, &["port goes down", "injected"]);
}

#[test]
fn queue_pairs_calls_and_connections_fail_with_lines_that_say_it_was_injected() {
    require!("cc", "setpriv");
    let lab = Lab::new();
    assert_explains(&lab.alone("qp-error every 100ms", "queue_pair_error"), &["QP 0x", "injected"]);

    let calls = "reg_mr=3rd alloc_pd=2nd alloc_mw=1st create_cq=2nd create_qp=2nd create_srq=1st create_ah=1st modify_qp=2nd";
    let output = lab.alone(calls, "calls");
    calls.split(' ').for_each(|call| assert_explains(&output, &["was injected", call]));

    let output = lab.alone("cm-reject=1st,cm-timeout=1st", "third_time_lucky");
    assert_explains(&output, &["rejection was injected"]);
    assert_explains(&output, &["timeout was injected"]);
}

#[test]
fn a_silent_death_is_found_out_only_by_sending() {
    require!("cc", "setpriv", "ibv_asyncwatch");
    let lab = Lab::new();
    for way in WAYS {
        lab.converse(way, ["silent-death", "off"], "death", &[]);
    }
    lab.converse(Way::Udp, ["silent-death", "off"], "death", &[("EXITS", "1")]);
    lab.converse(Way::Loopback, ["off", "silent-death"], "death", &[]);
}

#[test]
fn a_spec_that_cannot_be_read_is_refused_before_the_program_starts() {
    let (spec, run) = ("loss=2%,dealy=5ms", ["run", "-d", "lo"]);
    let by_flag = finish(Command::new(XROCE).args(run).args(["--inject", spec, "echo", "started"]));
    let by_variable =
        finish(Command::new(XROCE).args(run).env("XROCE_INJECT", spec).args(["echo", "started"]));
    for output in [by_flag, by_variable] {
        assert!(!output.status.success() && output.stdout.is_empty(), "{output}");
        assert!(output.stderr.contains(r#"in "dealy=5ms", "#), "{output}");
        assert!(output.stderr.contains(r#"as in "delay=5ms""#), "{output}");
    }
}

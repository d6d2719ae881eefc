//! The devices' names, and their files in `/sys` and `/dev`.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use xroce_lab::{Host, LIMIT, Process, Signal, Wire, require, veth_pair};

use crate::support::{XROCE, assert_explains, compile_with, finish, start_tcp_server, xroce_run};
use crate::users::{Installation, NOBODY};

/// What a command prints, which must succeed without a word on standard error.
#[track_caller]
fn printed(command: &mut Command) -> String {
    let output = finish(command).succeeded();
    assert_eq!(output.stderr, "", "{output}");
    output.stdout
}

/// `xroce run -d`, for an ordinary user.
fn as_nobody(host: &Host, installation: &Installation) -> Command {
    installation.line(host, NOBODY, "run -q -d")
}

#[test]
fn every_call_of_libc_sees_the_files() {
    require!("cc");
    let [host, _peer] = &veth_pair(Wire::default());
    let program = compile_with("sysfs", &["-O1", "-D_FORTIFY_SOURCE=2", "-libverbs", "-lrdmacm"]);
    for case in ["calls", "gids", "counters", "other_paths"] {
        printed(xroce_run(host, &program).arg(case));
    }
}

#[test]
fn a_script_finds_its_way_and_attaches_nothing() {
    require!();
    let [host, _peer] = &veth_pair(Wire::default());
    let script = r#"ls /sys/class/infiniband; cat /sys/class/infiniband_verbs/*/ibdev; test -c /dev/infiniband/xroce0
        ls -lR /sys/class/infiniband/xroce0/ /dev/infiniband >/dev/null
        readlink /sys/class/infiniband/xroce0; realpath /sys/class/infiniband/xroce0/../..
        cd /sys/class/infiniband/xroce0/ports/1; pwd -P; cat state rate gid_attrs/ndevs/1 ../../node_guid
        read -r layer <link_layer; echo "$layer"; grep -r . pkeys; find gids -type f | wc -l
        cat counters/port_xmit_data hw_counters/sent_packets
        (echo 1 >state) 2>/dev/null || echo read-only
        ip link show eth0 | grep -c xdp || ip link set eth0 down; cat state; ip link set eth0 up"#;
    let expected = "xroce0\nxroce0\n../../devices/virtual/infiniband/xroce0\n/sys/devices/virtual\n\
        /sys/devices/virtual/infiniband/xroce0/ports/1\n4: ACTIVE\n10 Gb/sec (1X QDR)\neth0\n0000:00ff:fe00:0001\n\
        Ethernet\npkeys/0:0xffff\n128\n0\n0\nread-only\n0\n1: DOWN\n";
    for shell in ["sh", "bash"] {
        host.wait_for_carrier("eth0");
        assert_eq!(printed(xroce_run(host, shell).args(["-ec", script])), expected, "{shell}");
    }
}

#[test]
fn counters_are_those_of_the_users_processes_on_the_interface() {
    require!("ibv_rc_pingpong", "setpriv");
    let ([host, peer], installation) = (&veth_pair(Wire::default()), Installation::new());
    let endless = ["eth0", "ibv_rc_pingpong", "-g", "0", "-e", "-n", "1000000000"];
    let _server = start_tcp_server(as_nobody(peer, &installation).args(endless));
    let _client = Process::spawn(as_nobody(host, &installation).args(endless).arg(peer.ipv4.to_string()));
    let [first, second] =
        [0, 1].map(|it| format!("/sys/class/infiniband/xroce{it}/ports/1/counters/port_rcv_data"));
    let script = format!("until [ $(cat {first}) -gt 9999 ]; do :; done; cat {second}");
    assert_eq!(printed(as_nobody(host, &installation).args(["eth0,lo", "sh", "-ec", &script])), "0\n");
    assert_eq!(printed(xroce_run(host, "cat").arg(first)), "0\n");
}

#[test]
fn the_hosts_devices_are_listed_too_and_keep_their_names() {
    require!("unshare");
    let script = r#"mount -t tmpfs none /sys; nic=/sys/devices/pci0000:00/0000:00:07.0
        mkdir -p $nic/infiniband/mlx5_0 /sys/class/infiniband /sys/class/net/lo
        echo 3 >$nic/numa_node; echo theirs >$nic/infiniband/mlx5_0/node_desc
        ln -s $nic/infiniband/mlx5_0 /sys/class/infiniband; ln -s $nic /sys/class/net/lo/device
        "$0" run -q -d lo sh -ec 'cd /sys/class/infiniband; grep . */node_desc; realpath xroce0/../..
            cat xroce0/device/numa_node; rm /sys/class/infiniband/mlx5_0; echo *'
        mkdir /sys/class/infiniband/rxe0; ! "$0" run -d rxe0=lo true"#;
    let output = finish(Command::new("unshare").args(["--mount", "sh", "-ec", script, XROCE])).succeeded();
    let listed =
        "mlx5_0/node_desc:theirs\nxroce0/node_desc:xroce\n/sys/devices/pci0000:00/0000:00:07.0\n3\nxroce0\n";
    assert_eq!(output.stdout, listed);
    assert_explains(&output, &["rxe0 already", "another name"]);
}

#[test]
fn an_ordinary_users_directories_are_private_and_do_not_pile_up() {
    require!("setpriv");
    let ([host, _peer], installation) = (&veth_pair(Wire::default()), Installation::new());
    let run = |program: &[&str]| {
        let mut command = as_nobody(host, &installation);
        command.arg("lo").args(program);
        command
    };
    let shadows = || -> Vec<_> {
        let entries = fs::read_dir(installation.path()).unwrap().flatten();
        let shadows = entries.filter(|it| it.file_name().to_string_lossy().starts_with("xroce-sysfs"));
        shadows.map(|it| it.metadata().unwrap().mode() & 0o777).collect()
    };
    let list = || assert_eq!(printed(&mut run(&["ls", "/sys/class/infiniband/xroce0/ports"])), "1\n");
    let mut waiting = Process::spawn(&mut run(&["sh", "-c", "echo /dev/infiniband/x*; kill -STOP $$"]));
    waiting.wait_for_line("/dev/infiniband/xroce0", LIMIT);
    list();
    assert_eq!(shadows(), [0o700]);
    waiting.signal(Signal::KILL);
    waiting.wait(LIMIT);
    list();
    assert!(shadows().is_empty());

    // `ls` is in the directory of a process that has gone, and removes it.
    let script = "cd /sys/class/infiniband/xroce0; exec sh -c 'ls ports; cat node_type'";
    assert_eq!(printed(&mut run(&["sh", "-c", script])), "1\n1: CA\n");
}

#[test]
fn a_device_has_the_name_that_it_is_given() {
    require!("ibv_devinfo");
    let [host, _peer] = &veth_pair(Wire::default());
    host.ip("link add a=b type veth peer name other");
    let script =
        r#"for name in $(ls /sys/class/infiniband); do ibv_devinfo -d $name | grep -o "$name"; done"#;
    for (flags, names) in [
        ("-d rxe0=lo", "rxe0\n"),
        ("-d lo -d eth0 --name mlx5_0", "mlx5_0\nxroce1\n"),
        ("-d a=b", "xroce0\n"),
        ("-d one=a=b,two=lo", "one\ntwo\n"),
    ] {
        let mut command = host.command(XROCE);
        assert_eq!(
            printed(command.args(["run", "-q"]).args(flags.split(' ')).args(["sh", "-ec", script])),
            names
        );
    }
    let mut nested = Command::new(XROCE);
    nested.args(["run", "-d", "rxe0=lo", XROCE, "run", "-q", "printenv", "XROCE_DEVICES"]);
    assert_eq!(printed(&mut nested), "rxe0=lo\n");

    let refused = finish(Command::new(XROCE).args(["run", "-d", "a/b=lo", "true"]));
    assert_eq!(refused.status.code(), Some(125));
    assert_explains(&refused, &["a/b", "1 to 63"]);
    let changed = finish(xroce_run(host, "env").args(["XROCE_DEVICES=a=lo,a=eth0", "ibv_devinfo"]));
    assert_explains(&changed, &["XROCE_DEVICES", "both be a"]);
}

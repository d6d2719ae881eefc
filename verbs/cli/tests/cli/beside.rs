//! The kernel's devices beside xroce's, and rsocket: what goes on to the system's own libraries.

use std::process::Command;

use xroce_lab::{GUEST_LIMIT, Guest, Host, INTERFACE, LIMIT, Process, Wire, require, veth_pair};

use crate::support::{XROCE, compile, finish, start_cm_server};

/// Joins a second rxe device and xroce by a wire. The rules keep each address from reaching the other through `lo`.
pub fn one_process_moves_data_between_rxe_and_xroce(guest: &Guest) {
    guest.sh(r#"
        ip link add hard type veth peer name soft
        for end in hard soft; do echo 1 >/proc/sys/net/ipv4/conf/$end/accept_local; ip link set $end up; done
        ip address add 198.18.30.1/24 dev hard; ip address add 198.18.30.2/24 dev soft
        ip rule add priority 9 lookup local; ip rule delete priority 0
        ip rule add priority 1 iif lo from 198.18.30.1 to 198.18.30.2 lookup 101; ip route add default dev hard table 101
        ip rule add priority 2 iif lo from 198.18.30.2 to 198.18.30.1 lookup 102; ip route add default dev soft table 102
        rdma link add rxe1 type rxe netdev hard"#);
    let program = guest.shared_dir().join("beside");
    std::fs::copy(compile("beside"), &program).unwrap();
    let outputs = ["verbs", "connections", "endpoints"]
        .map(|case| guest.spawn(&format!("exec {XROCE:?} run -d soft {program:?} {case}")).wait(GUEST_LIMIT));
    guest.sh("rdma link delete rxe1; ip link delete hard");
    outputs.into_iter().for_each(|output| _ = output.succeeded());
}

/// The guest's programs are under `xroce run` too, and reach the host's xroce through rxe.
pub fn stock_programs_still_use_the_kernels_device(guest: &Guest, host: &Host) {
    let through_rxe = |line: String| {
        let output = guest.spawn(&format!("exec {XROCE:?} run -d lo {line}")).succeed(GUEST_LIMIT);
        assert!(!output.stderr.contains("xroce") && !output.stderr.contains("libibverbs"), "{output}");
        output.stdout
    };
    let listed = through_rxe("ibv_devinfo -v".to_owned());
    assert!(listed.find("xroce0").zip(listed.find("rxe0")).is_some_and(|(own, its)| own < its), "{listed}");
    for (line, client, proof) in [
        ("rping -V -C 3", "-v -c -a", "rdma-ping-2:"),
        ("ib_write_bw -R -F -n 10 -u 18", "", "65536"),
        ("udaddy -C 3", "-s", "return status 0"),
        ("rstream -T v -S 3001 -C 3 -I 2", "-s", "custom"),
    ] {
        let server = format!("{line} {}", if line.starts_with("rping") { "-s" } else { "" });
        let server = start_cm_server(&mut launcher(host, "xdp"), &server);
        let said = through_rxe(format!("{line} {client} {}", host.ipv4));
        assert!(said.contains(proof), "{said}");
        server.succeed(LIMIT);
    }
}

fn launcher(host: &Host, backend: &str) -> Command {
    let mut command = host.command(XROCE);
    command.args(["run", "--backend", backend, "-d", INTERFACE, "--"]);
    command
}

/// Returns the server once the client has succeeded, with nothing from xroce.
#[track_caller]
fn converse([client, server]: &[Host; 2], backend: &str, lines: [&str; 2]) -> (String, Process) {
    let served = start_cm_server(&mut launcher(server, backend), lines[1]);
    let line = lines[0].replace("SERVER", &server.ipv4.to_string());
    let output = finish(launcher(client, backend).args(line.split_whitespace())).succeeded();
    assert_eq!(output.stderr, "", "{output}");
    (output.stdout, served)
}

/// Not `-T a`, in which the client fails if the server's shutdown comes with its last message.
#[test]
fn rstream_and_riostream_verify_their_data_blocking_or_not() {
    require!("cc", "rstream", "riostream");
    let hosts = veth_pair(Wire::default());
    for (backend, line) in [
        ("xdp", "rstream -T b"),
        ("xdp", "rstream -T n"),
        ("udp", "rstream -T n"),
        ("udp", "riostream -T b"),
        ("xdp", "riostream -T n"),
    ] {
        let line = format!("{line} -T v -S 70001 -C 5 -I 4");
        let (said, server) = converse(&hosts, backend, [&format!("{line} -s SERVER"), &line]);
        for table in [said, server.succeed(LIMIT).stdout] {
            assert!(table.contains("custom") && !table.contains("failed"), "{line}: {table}");
        }
    }
}

#[test]
fn rcopy_copies_a_file() {
    require!("cc", "rcopy");
    let (hosts, folder) = (veth_pair(Wire::default()), tempfile::tempdir().unwrap());
    let [from, to] = ["from", "to"].map(|name| folder.path().join(name).display().to_string());
    let bytes: Vec<_> = (0..3_000_001u32).map(|place| (place % 251) as u8).collect();
    std::fs::write(&from, &bytes).unwrap();
    let _server = converse(&hosts, "xdp", [&format!("rcopy {from} SERVER:{to}"), "rcopy"]);
    assert!(std::fs::read(to).unwrap() == bytes);
}

/// xroce's own sockets must stay the kernel's, although the library takes over every `socket` call. The firewall proves
/// that the program's did not.
#[test]
fn a_tcp_program_runs_under_librspreload() {
    require!("cc", "nft");
    let located = finish(Command::new("cc").arg("-print-file-name=rsocket/librspreload.so")).succeeded();
    let (hosts, program) = (veth_pair(Wire::default()), crate::support::compile_with("stream", &[]));
    hosts[1].sh("nft 'add table inet t; add chain inet t c { type filter hook input priority 0; }; add rule inet t c meta l4proto tcp drop'");
    for backend in ["xdp", "udp"] {
        let start = |host, arguments: &[String]| {
            let mut command = launcher(host, backend);
            Process::spawn(command.env("LD_PRELOAD", located.stdout.trim()).arg(&program).args(arguments))
        };
        let mut server = start(&hosts[1], &[]);
        server.wait_for_line("listening", LIMIT);
        let client = start(&hosts[0], &[hosts[1].ipv4.to_string()]).succeed(LIMIT);
        assert_eq!((&*client.stdout, &*client.stderr), ("echoed\n", ""));
        assert_eq!(server.succeed(LIMIT).stderr, "");
    }
}

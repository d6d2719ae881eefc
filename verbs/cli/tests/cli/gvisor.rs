//! xroce under gVisor, on the sandbox's own network stack.

use std::path::Path;
use std::process::Command;

use xroce_lab::{Bridge, GUEST_LIMIT, Guest, Kernel, Process, Wire, require, tool};

use crate::support::{XROCE, assert_explains, compile_listening};

#[test]
#[ignore = "it fetches gVisor, and takes minutes"]
fn rping_reaches_udp_sockets_over_ipv4_and_af_xdp_over_ipv6() {
    require!("cc", "rping");
    if !Guest::available_with(Kernel::Stock) {
        return;
    }
    let root =
        Process::spawn(Command::new(tool("debian-root")).args(["trixie", "runsc"])).succeed(GUEST_LIMIT);
    let guest = Guest::boot_with(&Bridge::new(Wire::default()), Kernel::Stock);
    let [runsc, listening] = ["runsc", "listening"].map(|name| guest.shared_dir().join(name));
    std::fs::copy(Path::new(root.stdout.trim()).join("usr/bin/runsc"), &runsc).unwrap();
    std::fs::copy(compile_listening(), &listening).unwrap();
    let rping = "rping -v -V -C 3 -S 9000 -a";
    for (number, backend, address) in [(1, "udp", "198.18.7.2"), (2, "xdp", "2001:db8:7::2")] {
        guest.sh(&format!(
            "ip netns add box{number}; ip netns add peer{number}
            ip -n box{number} link add eth0 up type veth peer name eth0 netns peer{number}
            for end in box{number}:1 peer{number}:2; do
                printf '%s\\n' 'link set eth0 up' 'link set lo up' \"address add 198.18.7.${{end#*:}}/24 dev eth0\" \\
                    \"address add 2001:db8:7::${{end#*:}}/64 dev eth0 nodad\" | ip -n ${{end%:*}} -batch -
            done"
        ));
        // A veth would pass a train whole, and the sandbox stops receiving at a frame beyond its MTU.
        let server = guest.spawn(&format!(
            "ip netns exec peer{number} {XROCE:?} run --backend {backend} --udp-trains off -d eth0 \\
                sh -c 'LD_PRELOAD={listening:?}:$LD_PRELOAD exec {rping} {address} -s'"
        ));
        server.wait_for_line("rdma_listen has returned", GUEST_LIMIT);
        let line = format!("TMPDIR=/var/tmp {XROCE:?} run -d eth0 {rping} {address} -c");
        let client = guest.spawn(&format!("{:?} {runsc:?} box{number} '{line}'", tool("gvisor-run")));
        let client = client.succeed(GUEST_LIMIT);
        assert!(client.stdout.contains("rdma-ping-2:"), "{client}");
        assert_explains(&client, &["using UDP sockets", "sandbox"]);
        assert_explains(&client, &["IPv4 identification"]);
        server.succeed(GUEST_LIMIT);
    }
}

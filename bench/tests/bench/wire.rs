//! What the benchmark puts on the wire, judged by tools that are not ours.

use std::collections::BTreeSet;

use xroce_lab::{LIMIT, require};

use crate::support::{Network, json};

#[test]
fn tshark_decodes_every_frame_and_every_icrc_is_right() {
    require!("tcpdump", "tshark");
    let network = Network::new();
    let capture = network.bridge.capture("udp port 4791");
    for arguments in [
        "write-bw -s 9001",
        "write-lat -s 33",
        "read-bw -s 9001",
        "read-lat -s 1",
        "send-bw -s 9001",
        "send-lat -s 4096",
        "atomic-bw",
        "atomic-lat -A CMP_AND_SWAP",
        "write-bw -c UC -s 33",
        "send-bw -c UD -s 33",
    ] {
        network.run(&format!("{arguments} -n 5 --verify"));
    }
    let pcap = capture.finish();
    pcap.check_icrc();

    // Left on, these would take the patterns for their own protocols and find fault with them.
    let guessers = ["rpcordma", "smb_direct", "iser", "nvme-rdma", "infiniband_sdp", "smc", "lnet", "fcoib"];
    let mut arguments: Vec<_> = guessers.into_iter().flat_map(|name| ["--disable-protocol", name]).collect();
    arguments.extend(["--disable-heuristic", "eth_over_ib", "--disable-heuristic", "mellanox_eoib"]);
    arguments.extend(["-T", "fields", "-e", "infiniband.bth.opcode", "-e", "_ws.malformed"]);
    // A frame that is not InfiniBand, or is malformed, does not read as a bare number.
    let opcode = |line: &str| line.trim().parse().unwrap_or_else(|_| panic!("tshark says {line:?}"));
    let opcodes: BTreeSet<u8> = pcap.tshark(&arguments).lines().map(opcode).collect();
    let expected = [0, 1, 2, 4, 6, 7, 8, 10, 12, 13, 14, 15, 16, 17, 18, 19, 20, 43, 101];
    assert_eq!(opcodes, expected.into());
}

#[test]
fn a_server_follows_its_clients_workload() {
    require!();
    let network = Network::new();
    let server = network.start_server("send-bw -m 1024 --json");
    let client = network.start_client("send-bw -s 3K -n 20 -q 2 --verify --json");
    for document in [client, server].map(|end| json(end.wait(LIMIT))) {
        assert_eq!(document["mtu"], 1024);
        assert_eq!(document["results"][0]["bytes"], 3072);
        assert_eq!(document["results"][0]["verified_messages"], 40);
    }
}

#[test]
fn device_options_reach_the_device() {
    require!("tcpdump", "tshark");
    let network = Network::new();
    let capture = network.bridge.capture("udp");
    network.run("write-bw -n 5 -s 100 --verify --udp-port 4800 --queues 0 -x 1");
    let ports = capture.finish().tshark(&["-T", "fields", "-e", "udp.dstport"]);
    assert_eq!(ports.lines().collect::<BTreeSet<_>>(), ["4800"].into());
}

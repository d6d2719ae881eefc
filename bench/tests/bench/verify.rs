//! `--verify` across a bridge: it passes when the data is right, and only then.

use xroce_lab::{LIMIT, Process, require};

use crate::support::{ATOMIC_TESTS, Network, SIZED_TESTS, assert_refused, json, messages_in};

const MTU: u64 = 4096;

/// Runs every test at every awkward size, and returns how many packets the clients resent.
fn verify_every_test_and_size(network: &Network) -> u64 {
    let sizes = [1, 33, MTU - 1, MTU, MTU + 1, 8 << 20];
    let sized = SIZED_TESTS.into_iter().flat_map(|test| sizes.map(|size| (test, size)));
    let run = |(test, size): (&str, u64)| {
        // Bandwidth tests go round their ring of slots more than once.
        let iterations = match (test.ends_with("bw"), size > 2 * MTU) {
            (true, false) => 300,
            (true, true) => 5,
            (false, false) => 30,
            (false, true) => 3,
        };
        let document = network.run(&format!("{test} --verify -m {MTU} -s {size} -n {iterations}"));
        let result = &document["results"][0];
        assert_eq!(result["bytes"], size, "{test}");
        assert_eq!(result["verified_messages"], messages_in(test, iterations), "{test} of {size} bytes");
        document["counters"]["retransmitted_packets"].as_u64().unwrap()
    };
    sized.chain(ATOMIC_TESTS.map(|test| (test, 8))).map(run).sum()
}

#[test]
fn every_test_verifies_at_every_size() {
    require!();
    verify_every_test_and_size(&Network::new());
}

#[test]
fn every_test_verifies_at_every_size_with_one_percent_lost() {
    require!("nft");
    let network = Network::new();
    network.bridge.set_loss(1.0);
    let resent = verify_every_test_and_size(&network);
    assert!(resent > 100 && network.bridge.lost_frames() > 100);
}

#[test]
fn udp_sockets_verify_under_loss_and_with_the_smallest_buffer() {
    require!("ethtool", "nft");
    let network = Network::new();
    for host in [&network.client, &network.server] {
        host.sh("ethtool -K eth0 tx-udp-segmentation off gro on");
    }
    // That budget gives what an ordinary user gets by default on Linux 6.1.
    for (percent, options) in [(1.0, "--workers 2 -q 4"), (10.0, ""), (0.0, "--memory-budget 425984 -q 4")] {
        network.bridge.set_loss(percent);
        for test in ["write-bw", "read-bw", "send-bw"] {
            let document = network.run(&format!("{test} --backend udp --verify -s 65537 -n 100 {options}"));
            let result = &document["results"][0];
            assert_eq!(result["verified_messages"], result["iterations"], "{test} {options}");
            assert_eq!(document["backend"], "udp");
        }
        assert_eq!(network.bridge.lost_frames() > 10, percent != 0.0);
    }
}

#[test]
fn unreliable_runs_end_and_count_what_was_lost() {
    require!("nft");
    let network = Network::new();
    for (arguments, percent, iterations) in [
        ("send-bw -c UD --verify", 5.0, 600),
        ("send-bw -c UC", 5.0, 600),
        ("write-bw -c UC --verify", 5.0, 600),
        ("write-lat -c UC --verify", 10.0, 30),
        ("send-lat -c UD", 10.0, 30),
    ] {
        network.bridge.set_loss(percent);
        let result = &network.run(&format!("{arguments} -s 100 -n {iterations}"))["results"][0];
        let lost = result["lost_messages"].as_u64().unwrap();
        // A message is one frame here. A busy receiver may lose more than the bridge did.
        assert!((network.bridge.lost_frames()..iterations).contains(&lost), "{arguments}: {result}");
        if arguments.contains("bw") && arguments.contains("verify") {
            assert_eq!(result["verified_messages"], iterations - lost, "{arguments}");
        }
    }
}

#[test]
fn a_verified_run_survives_a_link_flap() {
    require!();
    let network = Network::new();
    let ends = network.start("write-bw --verify -D 1 -u 18 --json");
    network.wait_for_traffic();
    network.bridge.sh("ip link set port2 down; sleep 0.2; ip link set port2 up");
    let [client, _] = ends.map(|end| json(end.wait(LIMIT)));
    assert_eq!(client["results"][0]["verified_messages"], client["results"][0]["iterations"]);
}

/// Packets that the bridge is to spoil.
struct Victims {
    opcode: u8,
    /// The bridge port that they come in by.
    port: &'static str,
    /// Bytes between the BTH and the ICRC.
    body_bytes: usize,
    /// How many of those follow the byte to change.
    bytes_after: usize,
}

/// Has the bridge flip one bit in the packets that `choice` selects, and mend their ICRC. A CRC is
/// linear, so the change to it depends only on how far from the end the bit is.
fn spoil(network: &Network, Victims { opcode, port, body_bytes, bytes_after }: Victims, choice: &str) {
    // Offsets count from the UDP header.
    const BTH_AT: usize = 8;
    let icrc_at = BTH_AT + 12 + body_bytes;
    // nftables rewrites whole 16-bit words.
    let word_at = (icrc_at - 1 - bytes_after) & !1;
    let mut change = vec![0; icrc_at - word_at];
    let unchanged = crc32fast::hash(&change);
    change[icrc_at - 1 - bytes_after - word_at] = 0x10;
    let flip = |at: usize, bits, mask: u32| format!("@th,{0},{bits} set @th,{0},{bits} ^ {mask:#x}", at * 8);
    let rule = format!(
        "iifname {port} udp dport 4791 @th,{},8 {opcode} {choice} {} {}",
        BTH_AT * 8,
        flip(word_at, 16, u16::from_be_bytes([change[0], change[1]]).into()),
        flip(icrc_at, 32, (crc32fast::hash(&change) ^ unchanged).swap_bytes()),
    );
    let script = format!(
        "flush ruleset; table bridge spoil {{ chain spoil {{ type filter hook forward priority 0; {rule}\n}}\n}}"
    );
    Process::spawn(network.bridge.command("nft").arg(script)).succeed(LIMIT);
}

#[test]
fn one_spoilt_byte_in_the_middle_of_a_run_fails_both_ends() {
    require!("nft");
    // After 200 packets, every copy of the next one whose PSN is a multiple of 512. The run cannot get
    // as far as a second such message without checking the first.
    const ONE_MESSAGE: &str = "numgen inc mod 1000000 >= 200 @th,144,16 & 0x1ff == 0";
    let write = |bytes_after| Victims { opcode: 0x0a, port: "port1", body_bytes: 16 + 256, bytes_after };
    let send = |port| Victims { opcode: 0x04, port, body_bytes: 256, bytes_after: 255 };
    let read = || Victims { opcode: 0x10, port: "port2", body_bytes: 4 + 256, bytes_after: 100 };
    let atomic = || Victims { opcode: 0x12, port: "port2", body_bytes: 4 + 8, bytes_after: 3 };
    let network = Network::new();
    for (arguments, victims, finding) in [
        ("write-bw -s 256", write(0), "byte 255 of 256"),
        ("write-bw -s 256 -R", write(0), "byte 255 of 256"),
        ("write-lat -s 256", write(55), "byte 200 of 256"),
        ("write-lat -s 256", write(0), "its last byte"),
        ("send-bw -s 256", send("port1"), "byte 0 of 256"),
        ("send-bw -s 256 -R", send("port1"), "byte 0 of 256"),
        ("send-lat -s 256", send("port2"), "byte 0 of 256"),
        ("read-bw -s 256", read(), "byte 155 of 256"),
        ("read-lat -s 256", read(), "byte 155 of 256"),
        ("atomic-bw", atomic(), "the returned value"),
        ("atomic-lat", atomic(), "the returned value"),
    ] {
        spoil(&network, victims, ONE_MESSAGE);
        for end in network.start(&format!("{arguments} -n 1000 --verify")) {
            assert_refused(&end.wait(LIMIT), &["verification failed", finding]);
        }
    }
}

#[test]
fn a_wrong_final_sum_fails_an_atomic_run() {
    require!("nft");
    let network = Network::new();
    // No later operation returns the damage that a spoilt addend does to the last one.
    spoil(&network, Victims { opcode: 0x14, port: "port1", body_bytes: 28, bytes_after: 8 }, "");
    for end in network.start("atomic-bw -n 1 --verify") {
        assert_refused(&end.wait(LIMIT), &["verification failed", "the final value"]);
    }
}

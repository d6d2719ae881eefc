//! UCX and libfabric, which look for more than libibverbs tells them.

use xroce_lab::{Wire, exclusive, require, veth_pair};

use crate::support::{converse, finish, xroce_run};

#[test]
fn ucx_finds_both_transports() {
    require!("ucx_info");
    let [host, _peer] = &veth_pair(Wire::default());
    let info = finish(xroce_run(host, "ucx_info").arg("-d")).succeeded();
    for fact in ["Transport: rc_verbs", "Transport: ud_verbs", "Device: xroce0:1", "Transport: tcp"] {
        assert!(info.stdout.contains(fact), "no {fact:?}: {info}");
    }
    assert_eq!(info.stderr, "");
}

#[test]
fn ucx_writes_over_rc_verbs() {
    require!("ucx_perftest");
    let (_alone, hosts) = (exclusive(), veth_pair(Wire::default()));
    let arguments = "-d xroce0:1 -x rc_verbs -t put_bw -D zcopy -s 10000 -n 500 -w 10";
    let [client, _] = converse(&hosts, "ucx_perftest", arguments, 13337);
    assert!(client.stdout.contains("Final:"), "{client}");
}

/// It arms its queues and sleeps, without another poll.
#[test]
fn ucx_sleeps_on_events_and_wakes() {
    require!("ucx_perftest");
    let (_alone, hosts) = (exclusive(), veth_pair(Wire::default()));
    let [client, _] =
        converse(&hosts, "env", "UCX_TLS=rc ucx_perftest -t tag_lat -E sleep -n 5000 -w 100", 13337);
    assert!(client.stdout.contains("Final:"), "{client}");
}

#[test]
fn libfabric_finds_the_device() {
    require!("fi_info");
    let [host, _peer] = &veth_pair(Wire::default());
    host.sh("ip link add plain up type veth peer name far && ip link set far up && ip address add 198.19.0.1/24 dev plain");
    let info = finish(xroce_run(host, "fi_info").args(["-p", "verbs"])).succeeded();
    assert!(info.stdout.contains("domain: xroce0"), "{info}");
    assert_eq!(info.stderr, "", "its probing is no mistake");
}

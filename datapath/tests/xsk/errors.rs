//! Each refusal is one line with its cause and remedy, and leaves the interface as it was.

use std::fmt::Debug;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::CapabilitySet;
use xroce_datapath::port::xsk::{XskConfig, XskError, ZeroCopy};
use xroce_lab::{Host, INTERFACE, Namespace, Wire, require, veth_pair};

use crate::support::{open, open_here, program_id, try_open};

#[track_caller]
fn assert_refused(outcome: Result<impl Debug, XskError>, cause: &str, remedy: &str) -> XskError {
    let error = outcome.unwrap_err();
    let line = error.to_string();
    assert!(line.contains(cause) && line.contains(remedy) && !line.contains('\n'), "{line}");
    error
}

fn open_without(host: &Host, dropped: CapabilitySet) -> Result<impl Debug, XskError> {
    host.run(|| {
        let mut capabilities = rustix::thread::capabilities(None).unwrap();
        capabilities.effective -= dropped;
        rustix::thread::set_capabilities(None, capabilities).unwrap();
        open_here(INTERFACE, &XskConfig::default())
    })
}

#[test]
fn a_configuration_that_cannot_work_is_refused() {
    require!("ethtool");
    let [a, _b] = veth_pair(Wire { queues: 2, ..Wire::default() });
    let on = |queues: &[u32]| XskConfig { queues: Some(queues.into()), ..Default::default() };
    for (config, cause, remedy) in [
        (on(&[0, 2]), "has 2 receive queues, so queue 2 does not exist", "ethtool -L"),
        (on(&[]), "empty", "name at least one"),
        (on(&[1, 1]), "queue 1 is listed twice", "once"),
        (XskConfig { memory_budget_bytes: Some(1 << 20), ..Default::default() }, "too small", "2 MiB"),
        // The ports of a bond share the budget.
        (
            XskConfig { memory_budget_bytes: Some(3 << 20), interfaces: 3, ..Default::default() },
            "too small",
            "5 MiB",
        ),
        (XskConfig { zero_copy: ZeroCopy::Require, ..Default::default() }, "no zero-copy", "copy mode"),
    ] {
        assert_refused(try_open(&a, &config), cause, remedy);
        assert_eq!(program_id(&a), None);
    }
    assert_eq!(open(&a).1.len(), 2);
    // The kernel frees a queue some time after its socket has closed.
    a.sh(&format!("for _ in $(seq 200); do ethtool -L {INTERFACE} tx 1 && exit; sleep 0.05; done; exit 1"));
    assert_refused(try_open(&a, &on(&[1])), "cannot transmit", "ethtool -L");
}

#[test]
fn an_interface_that_does_not_exist_is_named_safely() {
    require!();
    let namespace = Namespace::new("empty");
    for (name, shown) in [("eth9", "eth9"), ("a\nb", "a\\nb"), ("far-too-long-for-linux", "far-too-long")] {
        let outcome = namespace.run(|| open_here(name, &XskConfig::default()));
        assert_refused(outcome, &format!("no interface {shown}"), "ip link");
    }
}

#[test]
fn missing_capabilities_are_named() {
    require!();
    let [a, _b] = veth_pair(Wire::default());
    for (dropped, cause) in [
        (CapabilitySet::NET_RAW, "needs CAP_NET_RAW;"),
        (CapabilitySet::NET_ADMIN, "needs CAP_NET_ADMIN;"),
        (CapabilitySet::BPF | CapabilitySet::SYS_ADMIN, "needs CAP_BPF;"),
        (CapabilitySet::all(), "needs CAP_NET_RAW, CAP_NET_ADMIN, CAP_BPF;"),
    ] {
        assert_refused(open_without(&a, dropped), cause, "setcap");
    }
}

#[test]
fn the_usual_locked_memory_limit_holds_two_devices_and_a_lower_one_is_named() {
    require!();
    let ([a, _peer], [b, c]) = (veth_pair(Wire::default()), veth_pair(Wire::default()));
    // The limit is the process's, but every other test keeps CAP_IPC_LOCK and is exempt.
    let before = getrlimit(Resource::Memlock);
    setrlimit(Resource::Memlock, Rlimit { current: Some(64 << 10), ..before }).unwrap();
    let outcome = open_without(&a, CapabilitySet::IPC_LOCK);
    setrlimit(Resource::Memlock, Rlimit { current: Some(8 << 20), ..before }).unwrap();
    let usual = [&b, &c].map(|host| open_without(host, CapabilitySet::IPC_LOCK));
    setrlimit(Resource::Memlock, before).unwrap();
    assert_refused(outcome, "cannot lock 768 KiB", "ulimit -l");
    assert!(usual.iter().all(Result::is_ok), "{usual:?}");
    assert_eq!(program_id(&a), None);
}

#[test]
fn a_program_that_is_there_already_is_named_and_not_displaced() {
    require!();
    let [a, _b] = veth_pair(Wire::default());
    let assert_held = |mode: &str| {
        let id = program_id(&a).unwrap();
        let error = assert_refused(
            try_open(&a, &XskConfig::default()),
            &format!("program {id};"),
            &format!("{mode} off"),
        );
        assert!(matches!(error, XskError::InterfaceHeld { program, .. } if program.id == id));
        assert!(a.ip(&format!("link show {INTERFACE}")).contains(&format!("prog/xdp id {id} ")));
    };
    let first = open(&a);
    assert_held("xdp");
    drop(first);

    // iproute2 attaches over netlink, which is the kind of attachment that can be replaced.
    let object = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&object, xroce_xdp::OBJECT).unwrap();
    for mode in ["xdp", "xdpgeneric"] {
        a.ip(&format!("link set {INTERFACE} {mode} object {} program xroce_frags", object.path().display()));
        assert_held(mode);
        a.ip(&format!("link set {INTERFACE} {mode} off"));
        assert_eq!(program_id(&a), None);
    }
}

#[test]
fn a_queue_that_another_socket_holds_is_named() {
    require!();
    let [a, _b] = veth_pair(Wire { queues: 2, ..Wire::default() });
    let (_, _holder) = try_open(&a, &XskConfig { queues: Some(vec![1]), ..Default::default() }).unwrap();
    let error = assert_refused(try_open(&a, &XskConfig::default()), "queue 1 of eth0 is in use", "ss --xdp");
    assert!(matches!(error, XskError::QueueInUse { queue: 1, .. }));
    try_open(&a, &XskConfig { queues: Some(vec![0]), ..Default::default() }).unwrap();
}

#[test]
fn addresses_beyond_the_limits_are_refused() {
    require!();
    let [a, _b] = veth_pair(Wire::default());
    let (attachment, _ports) = try_open(&a, &XskConfig::default()).unwrap();
    let add = |number: usize, vlan| {
        attachment.add_address([198, 18, (number >> 8) as u8, number as u8].into(), vlan)
    };
    assert_refused(add(0, Some(4095)), "4095 is no VLAN id", "1 to 4094");
    (0..xroce_xdp::MAX_ADDRESSES).try_for_each(|number| add(number, Some(7))).unwrap();
    add(0, Some(7)).unwrap();
    assert_refused(add(0, Some(8)), "at most 2048", "remove some");
}

//! The programs in `c/questions_*.c` ask a device how it behaves in the corners. xroce must answer as `answers.txt`
//! says, and rxe likewise, but for the questions that `docs/differences.md` names.

use std::collections::{BTreeMap, BTreeSet};

use xroce_lab::{GUEST_LIMIT, Guest, LIMIT, Process, Wire, exclusive, require, veth_pair};

use crate::support::{XROCE, compile};

const SUBJECTS: [&str; 8] =
    ["verbs", "traffic", "events", "addresses", "channels", "queue_pairs", "connections", "datagrams"];
const EXPECTED: &str = include_str!("answers.txt");
const DIFFERENCES: &str = include_str!("../../../../docs/differences.md");
/// An interface with no RDMA device.
const PLAIN: &str = "ip link add plain up type veth peer name plainer && ip link set plainer up &&
    ip address add 198.19.255.1/24 dev plain";

fn answers(text: &str) -> BTreeMap<&str, &str> {
    text.lines().map(|line| line.split_once(':').unwrap_or((line, ""))).collect()
}

/// Those in the table's last column.
fn documented() -> BTreeSet<&'static str> {
    let cells = DIFFERENCES.lines().filter_map(|row| row.strip_suffix('|')?.rsplit('|').next());
    cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)).collect()
}

/// A line for each question that is not answered as expected, and has no excuse.
fn surprises(given: &str, excused: &BTreeSet<&str>) -> String {
    let (given, expected) = (answers(given), answers(EXPECTED));
    let names: BTreeSet<_> = given.keys().chain(expected.keys()).copied().collect();
    let differing = names.difference(excused).filter(|name| given.get(*name) != expected.get(*name));
    differing.map(|name| format!("{name}: {:?}, not {:?}\n", given.get(name), expected.get(name))).collect()
}

#[test]
fn xroce_gives_the_expected_answers() {
    require!("cc");
    let (_alone, [host, _peer]) = (exclusive(), &veth_pair(Wire { mtu: 1500, ..Wire::default() }));
    host.sh(PLAIN);
    let ask = |subject| {
        // Each question opens the device anew, which is quickest on UDP.
        let mut command = host.command(XROCE);
        command.args(["run", "-q", "--backend", "udp", "-d", "eth0"]);
        command.arg(compile(&format!("questions_{subject}"))).arg(host.ipv4.to_string());
        Process::spawn(&mut command).succeed(3 * LIMIT).stdout
    };
    let surprises = surprises(&SUBJECTS.map(ask).concat(), &BTreeSet::new());
    assert!(surprises.is_empty(), "{surprises}");
}

#[test]
fn the_table_of_differences_names_only_real_questions() {
    let (documented, expected) = (documented(), answers(EXPECTED));
    assert!(!documented.is_empty());
    assert_eq!(Vec::from_iter(documented.iter().filter(|name| !expected.contains_key(*name))), [&""; 0]);
}

/// One of the runs in [`crate::rxe`].
pub fn rxe_differs_only_as_documented(guest: &Guest) {
    guest.sh(&format!("ip link set eth0 mtu 1500 && {PLAIN}"));
    let ask = |subject| {
        let program = guest.shared_dir().join(subject);
        std::fs::copy(compile(&format!("questions_{subject}")), &program).unwrap();
        guest.spawn(&format!("{program:?} {}", guest.ipv4)).succeed(GUEST_LIMIT).stdout
    };
    let surprises = surprises(&SUBJECTS.map(ask).concat(), &documented());
    assert!(surprises.is_empty(), "{surprises}");
}

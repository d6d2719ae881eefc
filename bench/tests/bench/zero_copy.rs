//! `--zero-copy` and `--lock-memory`.

use xroce_lab::{exclusive, require};

use crate::support::{assert_refused, bench, json, messages_in};

#[test]
fn verified_messages_leave_lent_frames_with_no_copy() {
    require!();
    let _processors = exclusive();
    for (test, options) in [
        ("write-bw", "--zero-copy=1M -q 2 -l 2 --lock-memory"),
        ("send-bw", "--zero-copy=8M -b -s 5001 -m 1024"),
        ("write-lat", "--zero-copy=1M -s 8000"),
    ] {
        let document = json(bench(&format!("{test} --local --link veth --verify -n 100 --json {options}")));
        let (counters, verified) = (&document["counters"], &document["results"][0]["verified_messages"]);
        assert!(verified.as_u64().unwrap() >= messages_in(test, 100), "{document}");
        assert!(counters["copied_bytes"] == 0 && counters["sent_bytes"].as_u64().unwrap() > 0, "{document}");
    }
}

#[test]
fn zero_copy_is_refused_where_it_would_copy() {
    for (arguments, words) in [
        ("read-bw --zero-copy", "write and send"),
        ("send-bw -c UD --zero-copy", "RC or UC"),
        ("send-bw -I 64 --zero-copy", "-I"),
        ("write-bw --zero-copy=64K", "--zero-copy=SIZE"),
        ("write-bw --zero-copy=1M", "--link veth"),
    ] {
        assert_refused(&bench(&format!("{arguments} --local --link memory")), &[words]);
    }
}

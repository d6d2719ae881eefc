use std::time::Duration;

use super::spec::KINDS;
use crate::*;

fn read(text: &str) -> String {
    let faults: Faults = format!("{text},seed=1").parse().unwrap_or_else(|error| panic!("{text}: {error}"));
    faults.to_string().strip_suffix(",seed=1").unwrap().to_owned()
}

#[test]
fn every_example_reads_back_as_it_is_written() {
    for (_, example, _) in KINDS {
        assert_eq!(read(example), example);
    }
}

#[test]
fn faults_are_read_as_people_type_them() {
    for (typed, meant) in [
        (" LOSS = 2 % ,\r", "loss=2%"),
        ("drop:0.25 percent; Delay 1.5 ms", "loss=0.25%,delay=1500us"),
        ("loss=2% dup=1% delay=50µs", "loss=2%,duplicate=1%,delay=50us"),
        ("Black Hole from 2 seconds for 0.5s", "blackhole after 2s for 500ms"),
        ("blackhole:for=1s:every=1min:after=0", "blackhole for 1s every 60s"),
        ("port_flap@3s", "flap after 3s for 1s"),
        ("fail=ibv_reg_mr:third, fail create-qp 12th", "reg_mr=3rd,create_qp=12th"),
        ("QP error=50% every 2s", "qp-error=50% after 0s every 2s"),
        ("'cm reject' silent death", "cm-reject,silent-death"),
        ("loss=all after 1s,tx_loss=101st", "loss=all after 1s,tx-loss=101st"),
    ] {
        assert_eq!((read(typed), read(meant)), (meant.to_owned(), meant.to_owned()));
    }
}

#[test]
fn a_refusal_names_the_part_at_fault_and_gives_an_example() {
    for (part, why) in [
        ("los=2%", "did you mean loss"),
        ("fail=regmem", "did you mean reg_mr"),
        ("gremlins", "with any of loss, tx-loss"),
        ("loss", "needs a value"),
        ("loss=0.02", "neither a share"),
        ("loss=101%", "0% to 100%"),
        ("loss=nan%", "0% to 100%"),
        ("loss=1e-9%", "less than"),
        ("reg_mr=3", "ordinal such as 3rd"),
        ("reg_mr=0th", "ordinal such as 3rd"),
        ("delay=5", "with a unit"),
        ("delay=2min", "longest delay"),
        ("blackhole=2s", "takes no value"),
        ("blackhole after", "needs a time"),
        ("blackhole after 1s after 2s", "twice"),
        ("blackhole after 999999d", "not a time"),
        ("blackhole every 1s", "shorter"),
        ("blackhole for 0s", "no time"),
        ("for 1s", "with no comma"),
        ("qp-error", "at a moment"),
        ("qp-error every 1ms", "at most every 10ms"),
        ("silent-death after 1s", "no times"),
        ("seed=x", "whole number"),
    ] {
        let error = format!("dup=1%, {part}").parse::<Faults>().unwrap_err().to_string();
        let has_example = error.contains("write it like \"") || error.contains("as in \"");
        assert!(
            error.starts_with(&format!("in {part:?}, ")) && error.contains(why) && has_example,
            "{error}"
        );
    }
    for (text, why) in
        [(" , ", "no fault"), ("seed=1", "no fault"), ("dup=1%,".repeat(33).as_str(), "at most 32")]
    {
        assert!(text.parse::<Faults>().unwrap_err().to_string().contains(why), "{text}");
    }
}

#[test]
fn whatever_is_read_is_displayed_as_text_that_means_the_same() {
    let words: Vec<_> =
        "loss delay flap qp-error reg_mr fail seed after for every @ = , % 0 3 2% .1% 3rd 20ms 2s s é"
            .split(' ')
            .collect();
    let (mut random, mut accepted) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..3000 {
        let text: Vec<_> = (0..random.usize(1..6)).map(|_| words[random.usize(..words.len())]).collect();
        if let Ok(faults) = text.join(" ").parse::<Faults>() {
            assert_eq!(faults.to_string().parse(), Ok(Faults { is_seed_given: true, ..faults }), "{text:?}");
            accepted += 1;
        }
    }
    assert!(accepted > 30, "{accepted}");
}

#[test]
fn faults_are_counted_under_their_own_names_on_devices_with_several_workers() {
    let faults = "loss=1% tx-loss=1% corrupt=1% duplicate=2% reorder=2% delay=50us reg_mr=1st seed=1";
    let config = Config { workers: 2, inject: Some(faults.parse().unwrap()), ..Config::default() };
    let devices = Device::memory_pair(&config, &config).unwrap();
    let data: Vec<u8> = (0..4 << 20).map(|index: u32| (index % 251) as u8).collect();
    let [(queue, ours, source), (_, theirs, target)] =
        [(0, data.clone()), (1, vec![0; data.len()])].map(|(end, bytes)| {
            let (domain, queue) =
                (devices[end].create_domain().unwrap(), devices[end].create_completion_queue(4).unwrap());
            assert_eq!(
                domain.register(vec![0], Access::FULL).err().map(|error| error.kind()),
                Some(ErrorKind::Exhausted)
            );
            let queue_pair = domain.create_queue_pair(&QueuePairOptions::reliable(&queue)).unwrap();
            (queue, queue_pair, domain.register(bytes, Access::FULL).unwrap())
        });
    ours.connect(theirs.endpoint().unwrap(), &ConnectOptions::default()).unwrap();
    theirs.connect(ours.endpoint().unwrap(), &ConnectOptions::default()).unwrap();
    ours.post_send(SendRequest::write(source.slice(..), target.remote(0)).signaled()).unwrap();
    queue.wait(Duration::from_secs(60)).unwrap();
    assert!(target.deregister() == data);

    let [sender, receiver] = devices.each_ref().map(Device::counters);
    let counts = [
        sender.injected_corruptions,
        receiver.drops.get(DropReason::BadIcrc),
        receiver.drops.get(DropReason::InjectedLoss),
        receiver.injected_duplicates,
        receiver.injected_reorders,
        receiver.injected_delays,
    ];
    assert!(!counts.contains(&0), "{counts:?}");
    assert_eq!((sender.injected_failures, receiver.injected_failures), (1, 1));
}

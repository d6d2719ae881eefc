//! Two devices on `lo`, which talk over a lane: bare packets, spans and pulls.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use xroce_lab::{Wire, exclusive, require, veth_pair};

use super::*;
use crate::support::{inline, next};

const USER: u32 = 61041;
const BYTES: usize = 1 << 20;

fn on_lo<const N: usize>(config: &Config) -> [Device; N] {
    let [host, _] = veth_pair(Wire::default());
    [(); N].map(|()| as_user(&host, ROOT, || Device::open("lo", config).unwrap()))
}

fn end(device: &Device) -> End {
    let End { queue_pair, queue, region } = End::reliable(device);
    let mut options = queue_pair.options().clone();
    (options.capacities.send_pieces, options.capacities.receive_pieces) = (3, 3);
    End { queue_pair: queue_pair.domain().create_queue_pair(&options).unwrap(), queue, region }
}

fn connected([one, other]: &[Device; 2], change: impl FnOnce(&mut ConnectOptions)) -> [End; 2] {
    let (ends, mut options) = ([one, other].map(end), ConnectOptions::default());
    change(&mut options);
    for (near, far) in [(0, 1), (1, 0)] {
        ends[near].queue_pair.connect(ends[far].queue_pair.endpoint().unwrap(), &options).unwrap();
    }
    // With this each has said what it takes.
    ends[0].write_to(&ends[1], 1);
    ends[1].write_to(&ends[0], 2);
    ends
}

/// `bytes` of a region from `start` on, as three pieces in a row.
fn pieces(region: &MemoryRegion, start: usize, bytes: usize, rng: &mut fastrand::Rng) -> [Slice; 3] {
    let mut cuts = [(); 2].map(|()| start + if rng.bool() { bytes } else { rng.usize(..=bytes) });
    cuts.sort_unstable();
    [start..cuts[0], cuts[0]..cuts[1], cuts[1]..start + bytes].map(|range| region.slice(range))
}

#[test]
fn messages_of_any_shape_land_exactly_and_take_their_psns_on_every_path() {
    require!();
    let _alone = exclusive();
    let shapes = [
        (true, 1, Mtu::Bytes4096),
        (true, 2, Mtu::Bytes1024),
        (false, 1, Mtu::Bytes256),
        (false, 2, Mtu::Bytes4096),
    ];
    for (seed, (pull, workers, mtu)) in (0..).zip(shapes) {
        let (mut rng, mut config) = (fastrand::Rng::with_seed(seed), inline(workers));
        config.pull = pull;
        let devices = on_lo(&config);
        let [near, far] = connected(&devices, |options| options.mtu = Some(mtu));
        let (source, pulled) =
            (pattern(seed, BYTES), || devices.each_ref().map(|it| it.counters().pulled_bytes));
        let pulled_before = pulled();
        for round in 0..60 {
            let bytes = rng.usize(..BYTES - 64) >> [0, 0, 3, 7][rng.usize(..4)];
            let [from, to] = [(); 2].map(|()| if rng.bool() { 16 } else { rng.usize(..64) });
            let (giver, taker) = if round % 3 == 2 { (&far, &near) } else { (&near, &far) };
            giver.region.write_at(0, &source);
            taker.region.write_at(0, &vec![0; BYTES]);
            let (gather, scatter) =
                (pieces(&giver.region, from, bytes, &mut rng), pieces(&taker.region, to, bytes, &mut rng));
            let request = match round % 3 {
                0 => SendRequest::write(&gather, far.region.remote(to)),
                1 => far
                    .queue_pair
                    .post_receive(0, &scatter)
                    .map(|()| SendRequest::send_with_immediate(&gather, 9))
                    .unwrap(),
                _ => SendRequest::read(&scatter, far.region.remote(from)),
            };
            let psn = near.queue_pair.attributes().send_psn.unwrap().get();
            near.queue_pair.post_send(request.signaled()).unwrap();
            succeed(&near.queue);
            if round % 3 == 1 {
                assert_eq!(succeed(&far.queue).bytes as usize, bytes);
            }
            let expected = [&vec![0; to], &source[from..][..bytes], &vec![0; BYTES - to - bytes]].concat();
            assert!(contents(&taker.region) == expected, "seed {seed}, round {round}");
            let next = Some(Psn::new(psn + (bytes as u32).div_ceil(mtu.bytes()).max(1)));
            assert_eq!(
                (near.queue_pair.attributes().send_psn, far.queue_pair.attributes().receive_psn),
                (next, next)
            );
        }
        assert_eq!([0, 1].map(|end| pulled()[end] > pulled_before[end]), [pull; 2], "seed {seed}");
        assert_eq!(devices.each_ref().map(|it| it.counters().drops.get(DropReason::NotPulled)), [0; 2]);
    }
}

#[test]
fn a_long_send_waits_for_its_receive_and_is_refused_by_a_short_one() {
    require!();
    for bytes in [40_000, BYTES] {
        let devices = on_lo(&Config::default());
        let ([near, far], message) = (connected(&devices, |_| ()), pattern(3, bytes));
        near.region.write_at(0, &message);
        let send =
            || near.queue_pair.post_send(SendRequest::send(near.region.slice(..bytes)).signaled()).unwrap();
        send();
        xroce_lab::eventually("an RNR NAK", || devices[0].counters().received_rnr_naks != 0);
        far.queue_pair.post_receive(0, &[far.region.slice(..)]).unwrap();
        assert_eq!(
            (succeed(&near.queue).status, succeed(&far.queue).bytes as usize),
            (Status::Success, bytes)
        );
        assert!(contents(&far.region)[..bytes] == message);

        far.region.write_at(bytes - 1, &[0]);
        far.queue_pair.post_receive(0, &[far.region.slice(..bytes - 1)]).unwrap();
        send();
        assert_eq!(
            [&near, &far].map(|it| next(&it.queue).status),
            [Status::RemoteInvalidRequest, Status::LocalLength]
        );
        assert_eq!(contents(&far.region)[bytes - 1], 0);
    }
}

#[test]
fn keys_ranges_and_rights_hold_for_long_messages() {
    require!();
    let devices = on_lo(&Config::default());
    for (bytes, is_read, is_beyond) in
        (0..8).map(|case| ([40_000, BYTES][case & 1], case & 2 != 0, case & 4 != 0))
    {
        let [near, far] = connected(&devices, |_| ());
        let access = if is_beyond { Access::FULL } else { Access::LOCAL_WRITE };
        let secret = far.queue_pair.domain().register(vec![7; bytes], access).unwrap();
        near.region.write_at(0, &vec![0; BYTES]);
        let (local, remote) =
            (near.region.slice(..bytes), secret.remote(0).offset(if is_beyond { 8 } else { 0 }));
        let request =
            if is_read { SendRequest::read(local, remote) } else { SendRequest::write(local, remote) };
        near.queue_pair.post_send(request.signaled()).unwrap();
        assert_eq!(next(&near.queue).status, Status::RemoteAccess);
        assert!(!contents(&secret).contains(&0) && !contents(&near.region).contains(&7));
    }
}

#[test]
fn a_write_behind_a_pulled_read_does_not_change_what_that_reads() {
    require!();
    let devices = on_lo(&Config::default());
    let [near, far] = connected(&devices, |_| ());
    for seed in 0..20 {
        let before = pattern(seed, BYTES);
        far.region.write_at(0, &before);
        let mut batch = near.queue_pair.send_batch();
        batch.push(SendRequest::read(near.region.slice(..), far.region.remote(0))).unwrap();
        batch
            .push(SendRequest::write(Data::Inline(&[0; 64]), far.region.remote(BYTES - 64)).signaled())
            .unwrap();
        drop(batch);
        succeed(&near.queue);
        assert!(contents(&near.region) == before, "seed {seed}");
    }
}

#[test]
fn a_queue_pair_hears_only_the_process_and_the_address_that_it_named() {
    require!();
    let [one, other, stranger] = on_lo(&Config::default());
    let [near, far] = connected(&[one.clone(), other.clone()], |_| ());
    let mut options = ConnectOptions::default();
    (options.timeout, options.retry_count) = (14, 0);
    for (device, address) in [(&stranger, [127, 0, 0, 1]), (&one, [127, 0, 0, 9])] {
        let (intruder, mut endpoint) = (end(device), far.queue_pair.endpoint().unwrap());
        endpoint.gid = IpAddr::from(address).into();
        intruder.queue_pair.connect(endpoint, &options).unwrap();
        let before = other.counters().drops.get(DropReason::WrongPeer);
        intruder
            .queue_pair
            .post_send(SendRequest::write(intruder.region.slice(..8), far.region.remote(0)))
            .unwrap();
        assert_eq!(next(&intruder.queue).status, Status::RetryExceeded);
        assert!(other.counters().drops.get(DropReason::WrongPeer) > before);
    }
    near.write_to(&far, 3);
}

#[test]
fn a_dead_queue_pair_times_out_while_its_process_always_has_something_unread() {
    require!();
    let (_alone, devices) = (exclusive(), on_lo(&Config::default()));
    let [busy, busy_peer] = connected(&devices, |_| ());
    let [orphan, gone] = connected(&devices, |options| (options.timeout, options.retry_count) = (14, 1));
    orphan.queue_pair.post_send(SendRequest::write(orphan.region.slice(..8), gone.region.remote(0))).unwrap();
    drop(gone);
    orphan.queue_pair.post_send(SendRequest::send(&[])).unwrap();
    let (start, mut outstanding) = (Instant::now(), 0);
    while orphan.queue_pair.state() != State::Error {
        assert!(start.elapsed() < LIMIT);
        let request = SendRequest::write(busy.region.slice(..65536), busy_peer.region.remote(0)).signaled();
        outstanding += usize::from(outstanding < 32 && busy.queue_pair.post_send(request).is_ok());
        outstanding -= busy.queue.poll_each(32, |it| assert_eq!(it.status, Status::Success)).unwrap();
    }
    assert_eq!(orphan.queue.wait(Duration::from_secs(1)).unwrap_err().kind(), ErrorKind::WorkFailed);
}

#[test]
fn a_first_datagram_is_read_as_it_is_posted_and_multicast_reaches_every_process() {
    require!();
    let [host, _] = veth_pair(Wire::default());
    let devices = [(); 3].map(|()| as_user(&host, USER, || Device::open("lo", &Config::default()).unwrap()));
    let (sender, receiver) = (End::datagram(&devices[0]), End::datagram(&devices[1]));
    sender.send_datagram(IpAddr::from([127, 0, 0, 1]), receiver.queue_pair.number(), 33);
    // The post has left the datagram with the worker at the latest, which takes it before this command.
    assert_eq!((sender.queue_pair.counters().sent_packets, receiver.next_datagram()), (1, 33));
    multicast_among(&devices.each_ref());
}

//! `Config::lock_memory`. Each test has a process of its own: limits belong to the process, and
//! another test's `fork` would make every page fault again.

use std::fs::{read_dir, read_to_string};
use std::path::PathBuf;

use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};
use xroce::*;
use xroce_datapath::pages::is_locked;
use xroce_lab::{Bridge, INTERFACE, Wire, require};

use crate::support::{contents, in_own_process, pattern, pinned, succeed};

const MESSAGE_BYTES: usize = 2 << 20;

fn locking() -> Config {
    let mut config = Config::default();
    config.lock_memory = true;
    config
}

/// The faults that a pinned worker takes while it serves a WRITE, a READ and a SEND on fresh memory.
fn worker_faults(machines: &[xroce_lab::Host; 2], lock_memory: bool) -> u64 {
    let mut configs = [pinned(1), Config::default()];
    configs[0].lock_memory = lock_memory;
    let open = |side: usize| {
        let device = machines[side].run(|| Device::open(INTERFACE, &configs[side])).unwrap();
        let options = QueuePairOptions::reliable(&device.create_completion_queue(16).unwrap());
        device.create_domain().unwrap().create_queue_pair(&options).unwrap()
    };
    let server = open(0);
    let is_worker =
        |task: &PathBuf| read_to_string(task.join("comm")).is_ok_and(|it| it == "xroce-worker0\n");
    let worker =
        read_dir("/proc/self/task").unwrap().map(|task| task.unwrap().path()).find(is_worker).unwrap();
    let (client, mut options) = (open(1), ConnectOptions::default());
    options.timeout = 21;
    client.connect(server.endpoint().unwrap(), &options).unwrap();
    server.connect(client.endpoint().unwrap(), &options).unwrap();
    let source = client.domain().register(pattern(1, MESSAGE_BYTES), Access::FULL).unwrap();
    // So large that the allocator maps it afresh.
    let target = server.domain().register(vec![0; 40 << 20], Access::FULL).unwrap();
    server.post_receive(0, &[target.slice(8 << 20..)]).unwrap();

    let faults = || {
        let status = read_to_string(worker.join("stat")).unwrap();
        let fields: Vec<_> = status.split(' ').collect();
        fields[9].parse::<u64>().unwrap() + fields[11].parse::<u64>().unwrap()
    };
    let before = faults();
    for request in [
        SendRequest::write(source.slice(..), target.remote(0)),
        SendRequest::send(source.slice(..)),
        SendRequest::read(source.slice(..), target.remote(16 << 20)),
    ] {
        client.post_send(request.signaled()).unwrap();
        succeed(&client.options().send_completions);
    }
    let taken = faults() - before;
    assert!(contents(&target)[..MESSAGE_BYTES] == pattern(1, MESSAGE_BYTES));
    assert!(server.domain().device().counters().kept_packets > 0, "recovery's tables were not used");
    taken
}

#[test]
fn with_memory_locked_a_worker_takes_no_page_fault() {
    require!("nft");
    in_own_process(|| {
        let (bridge, machines) = Bridge::with_hosts(Wire::default());
        bridge.set_loss(2.0);
        assert_eq!(worker_faults(&machines, true), 0);
        assert_ne!(worker_faults(&machines, false), 0);
    });
}

fn locked_kib() -> u64 {
    let status = read_to_string("/proc/self/status").unwrap();
    status.split_whitespace().skip_while(|word| *word != "VmLck:").nth(1).unwrap().parse().unwrap()
}

#[test]
#[allow(unsafe_code)]
fn overlapping_regions_keep_their_pages_locked_and_closing_unlocks_everything() {
    require!();
    in_own_process(|| {
        let devices = Device::memory_pair(&locking(), &locking()).unwrap();
        let [first, second] = devices.map(|device| device.create_domain().unwrap());
        let mut whole = first.register(pattern(1, MESSAGE_BYTES), Access::FULL).unwrap();
        whole.reregister(&first, Access::LOCAL_WRITE).unwrap();
        let (memory, page_bytes) = (whole.as_ptr(), rustix::param::page_size());
        let page_at = |offset: usize| {
            let start = (memory.addr() + offset).next_multiple_of(page_bytes);
            start..start + page_bytes
        };
        assert!(is_locked(page_at(MESSAGE_BYTES / 2)));
        // SAFETY: the vector outlives the region, which only reads it.
        let part = unsafe { second.register_raw(memory, MESSAGE_BYTES / 4, 0, Access::empty()) }.unwrap();
        let bytes = whole.deregister();
        assert!(is_locked(page_at(0)) && !is_locked(page_at(MESSAGE_BYTES / 2)));
        assert!(bytes == pattern(1, MESSAGE_BYTES));

        first.create_shared_receive_queue(16, 1, 0).unwrap().resize(4096).unwrap();
        drop((part, first, second));
        assert_eq!(locked_kib(), 0);
    });
}

#[test]
fn the_locked_memory_limit_is_named_with_its_remedies() {
    require!();
    in_own_process(|| {
        let [device, _] = Device::memory_pair(&locking(), &Config::default()).unwrap();
        let (domain, completions) =
            (device.create_domain().unwrap(), device.create_completion_queue(1).unwrap());
        let mut held = capabilities(None).unwrap();
        held.effective.remove(CapabilitySet::IPC_LOCK);
        set_capabilities(None, held).unwrap();
        setrlimit(Resource::Memlock, Rlimit { current: Some(64 << 10), maximum: Some(64 << 10) }).unwrap();

        let before = locked_kib();
        for error in [
            domain.register(vec![0; 1 << 20], Access::FULL).unwrap_err(),
            domain.create_queue_pair(&QueuePairOptions::reliable(&completions)).unwrap_err(),
            Device::memory_pair(&locking(), &locking()).unwrap_err(),
        ] {
            assert_eq!(error.kind(), ErrorKind::Exhausted);
            assert!(error.to_string().contains("limit of 64 KiB; raise `ulimit -l`"), "{error}");
        }
        assert_eq!(locked_kib(), before);
    });
}

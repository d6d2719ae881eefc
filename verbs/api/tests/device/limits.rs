//! The limits that need threads, a kernel or a count of allocations. The rest are tested on the simulator.
#![allow(unsafe_code)]

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};
use xroce::*;
use xroce_lab::{INTERFACE, Namespace, Wire, capped, require, veth_pair};

use crate::allocation::allocated_bytes;
use crate::support::*;

fn write_word(pair: &Pair, workers: [usize; 2]) {
    let (queues, target) = (pair.queues(), pair.register(1, vec![0; 8]));
    let [a, _b] = pair.connect(&queues, workers);
    a.post_send(SendRequest::write(Data::Word(u64::MAX), target.remote(0)).signaled()).unwrap();
    succeed(&queues[0]);
    assert_eq!(contents(&target), [0xff; 8]);
}

fn reserve(bytes: usize, protection: ProtFlags) -> *mut u8 {
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: the mapping is new.
    unsafe { mmap_anonymous(std::ptr::null_mut(), bytes, protection, flags) }.unwrap().cast()
}

#[test]
fn ten_times_the_objects_allocate_ten_times_the_bytes() {
    capped(512, 20, || {
        let [device, _peer] = Device::memory_pair(&inline(1), &inline(1)).unwrap();
        let domain = device.create_domain().unwrap();
        let options = QueuePairOptions::reliable(&device.create_completion_queue(1).unwrap());
        let connected = || {
            let queue_pair = domain.create_queue_pair(&options).unwrap();
            queue_pair.connect(queue_pair.endpoint().unwrap(), &ConnectOptions::default()).unwrap();
            Box::new(queue_pair) as Box<dyn Send>
        };
        let region = || Box::new(domain.register(Vec::new(), Access::FULL).unwrap()) as Box<dyn Send>;
        for make in [&connected as &dyn Fn() -> Box<dyn Send>, &region] {
            let [few, many] = [500, 5000].map(|count| {
                let before = allocated_bytes();
                drop((0..count).map(|_| make()).collect::<Vec<_>>());
                allocated_bytes() - before
            });
            assert!((7 * few..12 * few).contains(&many), "{few} bytes, and then {many}");
        }
    });
}

#[test]
fn sixty_four_workers_work_and_one_more_is_refused() {
    capped(1024, 20, || {
        write_word(&Pair::in_memory([&inline(64), &inline(1)]), [63, 0]);
        let refusal = Device::memory_pair(&inline(65), &inline(1)).unwrap_err();
        assert!(refusal.to_string().contains("use 1 to 64"), "{refusal}");
    });
}

#[test]
fn the_largest_frame_pool_opens_and_what_cannot_be_had_is_refused() {
    if Vec::<u8>::new().try_reserve_exact(4 << 30).is_err() {
        return xroce_lab::skip("this machine cannot allocate 4 GiB");
    }
    capped(4096 + 256, 20, || {
        let mut config = Config::default();
        config.frame_pool_bytes = 4 << 30;
        let pair = Pair::in_memory([&config, &inline(1)]);
        let (queues, target) = (pair.queues(), pair.register(1, vec![1; 8]));
        let [a, _b] = pair.connect(&queues, [0, 0]);
        let zeros = a.lend_frames(FrameUse::Write, 8).unwrap();
        a.post_send(SendRequest::write(&zeros, target.remote(0)).signaled()).unwrap();
        succeed(&queues[0]);
        assert_eq!(contents(&target), [0; 8]);

        assert_eq!(Device::memory_pair(&config, &inline(1)).unwrap_err().kind(), ErrorKind::Exhausted);
        config.frame_pool_bytes += 1;
        assert!(Device::memory_pair(&config, &inline(1)).unwrap_err().to_string().contains("4G or less"));
    });
}

#[test]
fn the_far_end_of_a_vast_region_is_reached() {
    const BYTES: usize = 1 << 36;
    let (pair, memory) = (Pair::in_memory([&inline(1), &inline(1)]), reserve(BYTES, ProtFlags::READ));
    // SAFETY: the mapping stays for good, and nothing refers to it.
    let vast = unsafe { pair.domains[1].register_raw(memory, BYTES, 0, Access::REMOTE_READ) }.unwrap();
    let (queues, target) = (pair.queues(), pair.register(0, vec![1; 8]));
    let [a, _b] = pair.connect(&queues, [0, 0]);
    for (before_end, status) in [(8, Status::Success), (7, Status::RemoteAccess)] {
        let remote = Remote { address: BYTES as u64 - before_end, key: vast.key() };
        a.post_send(SendRequest::read(target.slice(..), remote).signaled()).unwrap();
        assert_eq!((next(&queues[0]).status, contents(&target)), (status, vec![0; 8]));
    }
}

#[test]
fn regions_in_mappings_of_their_own_each_cost_the_same() {
    let (count, page) = (20_000, rustix::param::page_size());
    capped(256 + ((count * page) >> 20) as u64, 20, || {
        let [device, _peer] = Device::memory_pair(&inline(1), &inline(1)).unwrap();
        let (domain, memory) =
            (device.create_domain().unwrap(), reserve(2 * count * page, ProtFlags::empty()));
        // SAFETY: each page lies in the mapping, which stays for good and which nothing refers to.
        let register = |index: usize| unsafe {
            let memory = memory.add(2 * index * page);
            mprotect(memory.cast(), page, MprotectFlags::READ | MprotectFlags::WRITE).unwrap();
            domain.register_raw(memory, page, 0, Access::FULL)
        };
        assert_eq!((0..count).map(register).collect::<Result<Vec<_>>>().map(|all| all.len()), Ok(count));
    });
}

#[test]
fn every_port_for_outgoing_connections_can_be_had_once() {
    require!();
    capped(512, 20, || {
        let namespace = Namespace::new("ports");
        let devices = [(); 2].map(|()| namespace.run(|| Device::open("lo", &inline(1))).unwrap());
        let bind = |side: usize, port| {
            let id = cm::Id::new(vec![devices[side].clone()], cm::PortSpace::Tcp);
            id.bind(SocketAddr::from((Ipv4Addr::UNSPECIFIED, port))).map(|()| id).map_err(|it| it.kind())
        };
        let named = bind(1, 40_000).unwrap();
        let _chosen: Vec<_> = (32_768..60_999).map(|_| bind(0, 0).unwrap()).collect();
        assert_eq!([0, 1].map(|side| bind(side, 0).err()), [Some(ErrorKind::AddressNotAvailable); 2]);
        assert_eq!(bind(1, 50_000).err(), Some(ErrorKind::AddressInUse));
        drop(named);
        assert!(bind(0, 0).is_ok());
    });
}

#[test]
#[ignore = "it takes several seconds"]
fn an_interface_takes_254_devices_and_no_more() {
    require!();
    capped(8192, 60, || {
        let [host, peer] = veth_pair(Wire::default());
        let open = |host: &xroce_lab::Host| host.run(|| Device::open(INTERFACE, &inline(1)));
        let all: Vec<_> = (0..254).map(|_| open(&host).unwrap()).collect();
        assert!(open(&host).unwrap_err().to_string().contains("254 processes"));
        write_word(&Pair::of([&all[253], &open(&peer).unwrap()]), [0, 0]);
        // The owner goes last, or each of the others would take over in turn.
        all.into_iter().rev().for_each(drop);
    });
}

#[test]
fn the_gid_table_fills_and_leaves_further_addresses_out() {
    require!();
    let hosts = veth_pair(Wire::default());
    hosts[0].sh("seq -f 'address add 198.19.0.%g/32 dev eth0' 200 | ip -batch -");
    let pair = Pair::on_hosts(xroce_lab::exclusive(), hosts, [&inline(1), &inline(1)]);
    assert_eq!(pair.device(0).gids().len(), Limits::DEVICE.gid_entries as usize);
    write_word(&pair, [0, 0]);
}

#[test]
#[ignore = "it takes several seconds"]
fn an_interface_takes_2048_addresses_and_groups_and_no_more() {
    require!();
    capped(1024, 30, || {
        let [host, _peer] = veth_pair(Wire::default());
        let datagrams = |_| {
            let device = host.run(|| Device::open(INTERFACE, &inline(1))).unwrap();
            let options = QueuePairOptions::new(
                Service::UnreliableDatagram,
                &device.create_completion_queue(1).unwrap(),
            );
            device.create_domain().unwrap().create_queue_pair(&options).unwrap()
        };
        let all: Vec<_> = (0..16).map(datagrams).collect();
        let attach = |index: u16| {
            let [high, low] = index.to_be_bytes();
            all[usize::from(index) % all.len()].attach(IpAddr::from([239, 0, high, low]).into())
        };
        // The host has three addresses.
        (3..2048).for_each(|index| attach(index).unwrap());
        assert!(attach(2048).unwrap_err().to_string().contains("at most 2048"));
        all.into_iter().rev().for_each(drop);
    });
}

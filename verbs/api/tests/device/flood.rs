//! A stranger on the link floods a device with malformed frames and connection requests.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;

use fastrand::Rng;
use rustix::net::{AddressFamily, SendFlags, SocketType};
use xroce::*;
use xroce_datapath::wire::{Header, Opcode, forge};
use xroce_lab::{Bridge, Host, INTERFACE, LIMIT, Wire, eventually, require};

use crate::support::{contents, in_own_process, mend, pattern, succeed};

/// Ports whose listener never looks at its requests, refuses them all, and does not exist.
const DEAF: u16 = 7001;
const REFUSING: u16 = 7002;
const CLOSED: u16 = 7003;
const MANAGEMENT_QKEY: u32 = 0x8001_0000;
const DATAGRAM_SEND: u8 = 0x64;
const COMPARE_SWAP: u8 = 0x13;
const BTH: usize = 42;
const BURST_FRAMES: usize = 400;
const MAX_BURSTS: u64 = 5000;
/// Enough to fill the backlog and the memory of refusals.
const PHASE_DATAGRAMS: u64 = 10_000;

struct Stranger {
    socket: OwnedFd,
    random: Rng,
    own: Ipv4Addr,
    victim: (Ipv4Addr, [u8; 6]),
    /// The victim's end of the good connection.
    queue_pair: Qpn,
}

/// A socket that sends whole frames, and receives none.
fn packet_socket() -> OwnedFd {
    let socket = rustix::net::socket(AddressFamily::PACKET, SocketType::RAW, None).unwrap();
    let name = CString::new(INTERFACE).unwrap();
    // SAFETY: zeros are a valid address, and both pointers are to values that outlive the calls.
    let status = unsafe {
        let (sll_family, sll_ifindex) = (libc::AF_PACKET as u16, libc::if_nametoindex(name.as_ptr()) as i32);
        let address = libc::sockaddr_ll { sll_family, sll_ifindex, ..std::mem::zeroed() };
        libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size_of_val(&address) as u32)
    };
    assert_eq!(status, 0, "{}", std::io::Error::last_os_error());
    socket
}

impl Stranger {
    /// Mostly its own, or else an absent neighbour's, one with no route, the victim's or the broadcast
    /// address. The neighbours are few, since the kernel's table of them is shared by all namespaces.
    fn source(&mut self) -> Ipv4Addr {
        match self.random.u8(..12) {
            0 => Ipv4Addr::new(198, 18, 0, self.random.u8(100..164)),
            1 => Ipv4Addr::new(198, 19, self.random.u8(..), self.random.u8(..)),
            2 => self.random.choice([self.victim.0, Ipv4Addr::new(198, 18, 0, 255)]).unwrap(),
            _ => self.own,
        }
    }

    fn frame(&self, source: Ipv4Addr, header: &Header, payload: &[u8]) -> Vec<u8> {
        let flow = forge::flow(IpAddr::V4(source).into(), IpAddr::V4(self.victim.0).into());
        forge::frame_to(self.victim.1, flow, header, payload)
    }

    /// A REQ that nothing is wrong with, from a connection and a queue pair that are new each time.
    fn request(&mut self, source: Ipv4Addr) -> Vec<u8> {
        let mut datagram = pattern(self.random.u64(..), 256);
        let port = self.random.choice([DEAF, REFUSING, CLOSED]).unwrap().to_be_bytes();
        let gids = [source, self.victim.0].map(|ip| ip.to_ipv6_mapped().octets());
        let fields: [(usize, &[u8]); 7] = [
            (0, &[1, 7, 2, 3]),
            (16, &[0, 0x10]),
            (32, &[0, 0, 0, 0, 1, 6, port[0], port[1]]),
            // RC, at MTU 1024.
            (67, &[0]),
            (74, &[0x30, 0]),
            (80, gids.as_flattened()),
            (164, &[0, 0x40]),
        ];
        fields.into_iter().for_each(|(at, bytes)| datagram[at..][..bytes.len()].copy_from_slice(bytes));
        datagram
    }

    fn next_frame(&mut self) -> Vec<u8> {
        let source = self.source();
        let mut payload = self.request(source);
        let mut header = Header {
            queue_key: MANAGEMENT_QKEY,
            source: Qpn::MANAGEMENT,
            ..Header::new(Opcode::from_code(DATAGRAM_SEND), Qpn::MANAGEMENT, Psn::new(self.random.u32(..)))
        };
        match self.random.u8(..12) {
            0 => payload[17] = self.random.u8(0x11..0x1a),
            1 => payload.resize(self.random.usize(..1024), 0),
            2 => header.queue_key = self.random.u32(..),
            3 => {
                (header.opcode, header.destination) = (Opcode::from_code(self.random.u8(..)), self.queue_pair)
            }
            4 => header.destination = Qpn::new(self.random.u32(..)),
            _ => {}
        }
        let mut frame = self.frame(source, &header, &payload);
        match self.random.u8(..12) {
            // A bridge may drop what is cut short, so the packet claims headers that it has no room for.
            0 => {
                frame = self.frame(source, &header, &[]);
                frame[BTH] = COMPARE_SWAP;
                mend(&mut frame);
            }
            1 => frame[BTH + self.random.usize(..12)] ^= 1 << self.random.u8(..8),
            2 => {
                frame[BTH + self.random.usize(..4)] ^= 1 << self.random.u8(..8);
                mend(&mut frame);
            }
            _ => {}
        }
        frame
    }

    fn send_burst(&mut self) {
        for _ in 0..BURST_FRAMES {
            let frame = self.next_frame();
            // A link that is full loses the frame, which a flood can spare.
            let _ = rustix::net::send(&self.socket, &frame, SendFlags::DONTWAIT);
        }
    }
}

/// The bytes on the heap, and the open descriptors.
fn holdings() -> (usize, usize) {
    // SAFETY: it only reads the allocator's statistics.
    let heap = unsafe { libc::mallinfo2() };
    (heap.uordblks + heap.hblkhd, std::fs::read_dir("/proc/self/fd").unwrap().count())
}

/// One of the two hosts that have a good connection.
struct Honest {
    address: Ipv4Addr,
    domain: ProtectionDomain,
    completions: CompletionQueue,
    region: MemoryRegion,
}

impl Honest {
    fn new(host: &Host) -> Self {
        let device = host.run(|| Device::open(INTERFACE, &Config::default())).unwrap();
        let (domain, completions) =
            (device.create_domain().unwrap(), device.create_completion_queue(8).unwrap());
        let region = domain.register(vec![0; 64 << 10], Access::FULL).unwrap();
        Self { address: host.ipv4, domain, completions, region }
    }

    /// Connects to the victim, whose listener refuses whatever waits there first.
    fn connect(&self, victim: &Self, listener: &cm::Listener) -> [(QueuePair, cm::Connection); 2] {
        let [ours, theirs] = [self, victim]
            .map(|it| it.domain.create_queue_pair(&QueuePairOptions::reliable(&it.completions)).unwrap());
        // A loaded machine may leave a worker waiting for a long time.
        let mut options = ConnectOptions::default();
        options.timeout = 18;
        let (made, accepted) = std::thread::scope(|scope| {
            let connecting =
                scope.spawn(|| cm::connect_with(&ours, (victim.address, REFUSING), &options, &[]));
            let mut requests = std::iter::repeat_with(|| listener.next_request(Some(LIMIT)).unwrap());
            let request = requests.find(|request| request.peer_address().ip() == self.address).unwrap();
            let accepted = request.accept(&theirs, &options, &[]).unwrap();
            (connecting.join().unwrap().unwrap(), accepted)
        });
        [(ours, made), (theirs, accepted)]
    }

    fn write_to(&self, victim: &Self, queue_pair: &QueuePair, seed: u64) {
        let bytes = pattern(seed, self.region.len());
        self.region.write_at(0, &bytes);
        queue_pair
            .post_send(SendRequest::write(self.region.slice(..), victim.region.remote(0)).signaled())
            .unwrap();
        succeed(&self.completions);
        assert!(contents(&victim.region) == bytes);
    }
}

fn assert_each_kind_was_counted(victim: &Device) {
    use DropReason::*;
    let (drops, manager) = (victim.counters().drops, cm::counters(victim));
    let malformed = [Truncated, UnknownVersion, WrongPartition, BadIcrc, Invalid];
    for reason in malformed.into_iter().chain([UnknownQueuePair, WrongPeer, WrongQueueKey]) {
        assert!(drops.get(reason) > 10, "too few {reason:?} in {drops:?}");
    }
    let refusals = [manager.malformed, manager.unmatched, manager.no_listener, manager.backlog_full];
    assert!(refusals.iter().all(|&count| count > 100), "{manager:?}");
}

fn withstand_flood() {
    diagnostics::enable(true);
    let (_bridge, hosts) = Bridge::with_hosts::<3>(Wire::default());
    let [friend, victim] = [&hosts[0], &hosts[1]].map(Honest::new);
    let device = victim.domain.device();
    let [_deaf, refusing] =
        [DEAF, REFUSING].map(|port| cm::Listener::bind(device, ("0.0.0.0", port)).unwrap());
    let refuse_all = || while refusing.next_request(Some(Duration::ZERO)).is_ok() {};
    let good = friend.connect(&victim, &refusing);
    let mut stranger = Stranger {
        socket: hosts[2].run(packet_socket),
        random: Rng::with_seed(1),
        own: hosts[2].ipv4,
        victim: (victim.address, hosts[1].mac),
        queue_pair: good[1].0.number(),
    };

    let (before, mut seeds) = (holdings(), 0..MAX_BURSTS);
    let [full, later] = [PHASE_DATAGRAMS, 3 * PHASE_DATAGRAMS].map(|datagrams| {
        while cm::counters(device).received < datagrams {
            stranger.send_burst();
            friend.write_to(
                &victim,
                &good[0].0,
                seeds.next().expect("the connection manager to keep listening"),
            );
            refuse_all();
        }
        holdings()
    });
    assert!(full.0 < before.0 + (5 << 20), "the heap grew from {before:?} to {full:?}");
    assert!(later.0 < full.0 + (1 << 20), "the heap grew on, from {full:?} to {later:?}");
    assert_eq!(later.1, before.1, "descriptors");
    assert_each_kind_was_counted(device);

    stranger.send_burst();
    let newcomer = friend.connect(&victim, &refusing);
    [&newcomer, &good]
        .into_iter()
        .zip(MAX_BURSTS..)
        .for_each(|(it, seed)| friend.write_to(&victim, &it[0].0, seed));
    eventually("only the deaf listener's backlog and the two good connections to be left", || {
        refuse_all();
        cm::counters(device).connections == cm::MAX_BACKLOG as u64 + 2
    });
}

#[test]
fn a_flood_leaves_memory_bounded_the_log_empty_and_a_good_connection_alive() {
    require!();
    in_own_process(withstand_flood);
}

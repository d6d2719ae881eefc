//! The closer: a process that waits for a device to end, and sends what its journal says is owed.
//!
//! Its standard input is a pipe that only the device holds open, and its standard output is the journal. It
//! sends RoCEv2 through ordinary UDP sockets, so it needs no privileges, and no other process to be alive.
//! It hears no answers, since those go to whoever has the interface by then. So it paces itself, and repeats
//! the connection manager's messages ever more slowly.
#![allow(unsafe_code)]

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{c_int, c_long};
use std::fs::File;
use std::io::{self, Read};
use std::net::{IpAddr, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, FromRawFd};
use std::thread::sleep;
use std::time::Duration;

use super::layout::{ACK_BYTES, Ack, Flow, RECORD_BYTES, Record, TABLE_BYTES};

/// An older message was acknowledged long ago, and its sender may be in another connection by now.
const ACK_LIFETIME: Duration = Duration::from_secs(10);
/// The packets of one millisecond. ACKs race their peers' timers, and go only once.
const ACK_BURST: usize = 64;
/// For each round of the other messages, the pause before it in milliseconds, and its burst. The last
/// rounds are slow enough for a peer with 512 receives on QP 1 to be away for a tenth of a second.
const ROUNDS: [(u64, usize); 6] = [(2, 32), (125, 16), (250, 8), (500, 4), (1000, 4), (1000, 4)];
const MAX_SOCKETS: usize = 256;

/// Where an ACK has its PSN, and its MSN.
const PSN_AT: usize = 9;
const MSN_AT: usize = 13;

#[cfg_attr(test, allow(dead_code))]
pub fn run() -> io::Result<()> {
    // SAFETY: the name is a C string that lives for good.
    unsafe { prctl(PR_SET_NAME, c"xroce-closer".as_ptr()) };
    io::copy(&mut io::stdin(), &mut io::sink())?;
    let mut journal = Vec::new();
    File::from(io::stdout().as_fd().try_clone_to_owned()?).read_to_end(&mut journal)?;
    let (acks, messages) = read(&journal, monotonic_time());
    let mut sockets = Sockets::default();
    sockets.send(&acks, ACK_BURST);
    for (pause, burst) in ROUNDS.into_iter().filter(|_| !messages.is_empty()) {
        sleep(Duration::from_millis(pause));
        sockets.send(&messages, burst);
    }
    Ok(())
}

/// The ACKs that may not have left, the latest first, and the other messages.
pub fn read(journal: &[u8], now: Duration) -> (Vec<Record>, Vec<Record>) {
    let (table, records) = journal.split_at(TABLE_BYTES);
    let (templates, messages): (Vec<_>, _) =
        records.chunks(RECORD_BYTES).filter_map(Record::from_bytes).partition(|record| record.slot != 0);
    let complete = |mut record: Record| {
        let words = table[usize::from(record.slot) * ACK_BYTES..].as_chunks().0;
        let ack = Ack::from_words([words[0], words[1]].map(u64::from_ne_bytes))?;
        for (at, field) in [(PSN_AT, ack.psn), (MSN_AT, ack.msn)] {
            record.head[at..][..3].copy_from_slice(&field.to_be_bytes()[1..]);
        }
        let age = now.saturating_sub(Duration::from_nanos(ack.at_nanos));
        (age < ACK_LIFETIME).then_some((age, record))
    };
    let mut acks: Vec<_> = templates.into_iter().filter_map(complete).collect();
    acks.sort_by_key(|&(age, _)| age);
    (acks.into_iter().map(|(_, record)| record).collect(), messages)
}

/// One for each flow, so that a host that is gone fills no buffer but its own.
#[derive(Default)]
struct Sockets(HashMap<Flow, UdpSocket>);

impl Sockets {
    fn send(&mut self, records: &[Record], burst: usize) {
        for records in records.chunks(burst) {
            // What cannot be sent is lost, as it might be on the wire.
            records.iter().for_each(|record| _ = self.send_one(record));
            sleep(Duration::from_millis(1));
        }
    }

    fn send_one(&mut self, record: &Record) -> io::Result<usize> {
        if self.0.len() > MAX_SOCKETS {
            self.0.clear();
        }
        let socket = match self.0.entry(record.flow) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(open(&record.flow)?),
        };
        let datagram = seal(record, socket.local_addr()?.port());
        socket.send_to(&datagram, (record.flow.destination, record.flow.udp_port))
    }
}

/// The packet and its ICRC. That covers the headers that the kernel will write, with every field that the
/// network may change taken as all ones (RoCEv2 annex A17.3.3).
pub fn seal(record: &Record, source_port: u16) -> Vec<u8> {
    const UDP: u8 = 17;
    const ANY: u8 = 0xff;
    let mut packet = record.head.to_vec();
    packet.resize(record.packet_bytes.into(), 0);
    let udp_bytes = 8 + record.packet_bytes + 4;
    let mut covered = vec![ANY; 8];
    if record.flow.source.is_ipv4() {
        let [high, low] = (20 + udp_bytes).to_be_bytes();
        covered.extend([0x45, ANY, high, low, 0, 0, 0x40, 0, ANY, UDP, ANY, ANY]);
    } else {
        let [high, low] = udp_bytes.to_be_bytes();
        covered.extend([0x6f, ANY, ANY, ANY, high, low, UDP, ANY]);
    }
    covered.extend([record.flow.source, record.flow.destination].into_iter().flat_map(octets));
    covered.extend([source_port, record.flow.udp_port, udp_bytes, !0].into_iter().flat_map(u16::to_be_bytes));
    covered.extend([&packet[..4], &[ANY], &packet[5..]].concat());
    let shift = |crc: u32, _| crc >> 1 ^ if crc & 1 == 0 { 0 } else { 0xedb8_8320 };
    let icrc = !covered.into_iter().fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(byte), shift));
    packet.extend(icrc.to_le_bytes());
    packet
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

// The little of libc that the standard library does not wrap. The numbers are those of x86-64 and aarch64.
const AF_INET: u16 = 2;
const AF_INET6: u16 = 10;
const SOCK_DGRAM: c_int = 2;
const BIND_TO_DEVICE: (c_int, c_int) = (1, 25);
const IP_TOS: (c_int, c_int) = (0, 1);
const IPV6_TCLASS: (c_int, c_int) = (41, 67);
const IP_MTU_DISCOVER: (c_int, c_int) = (0, 10);
const IP_PMTUDISC_DO: c_int = 2;
const CLOCK_MONOTONIC: c_int = 1;
const PR_SET_NAME: c_int = 15;

unsafe extern "C" {
    safe fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int;
    fn bind(socket: c_int, address: *const u8, bytes: u32) -> c_int;
    fn setsockopt(socket: c_int, level: c_int, name: c_int, value: *const u8, bytes: u32) -> c_int;
    fn clock_gettime(clock: c_int, time: *mut [c_long; 2]) -> c_int;
    fn prctl(option: c_int, ...) -> c_int;
}

fn open(flow: &Flow) -> io::Result<UdpSocket> {
    let check = |status| if status < 0 { Err(io::Error::last_os_error()) } else { Ok(status) };
    let (family, address_at, class) =
        if flow.source.is_ipv4() { (AF_INET, 4, IP_TOS) } else { (AF_INET6, 8, IPV6_TCLASS) };
    // SAFETY: the descriptor is new.
    let socket = unsafe { UdpSocket::from_raw_fd(check(socket(family.into(), SOCK_DGRAM, 0))?) };
    socket.set_nonblocking(true)?;
    let set = |(level, name), value: &[u8]| {
        // SAFETY: the kernel reads only the slice.
        check(unsafe { setsockopt(socket.as_raw_fd(), level, name, value.as_ptr(), value.len() as u32) })
    };
    set(BIND_TO_DEVICE, &flow.interface)?;
    set(class, &c_int::from(flow.traffic_class).to_ne_bytes())?;
    // From a socket that is not connected and never fragments, the IPv4 ID is 0, as `seal` takes it to be.
    set(IP_MTU_DISCOVER, &IP_PMTUDISC_DO.to_ne_bytes())?;
    let (mut address, source) = ([0; 28], octets(flow.source));
    address[..2].copy_from_slice(&family.to_ne_bytes());
    address[address_at..][..source.len()].copy_from_slice(&source);
    // SAFETY: the kernel reads only the array.
    check(unsafe { bind(socket.as_raw_fd(), address.as_ptr(), address.len() as u32) })?;
    Ok(socket)
}

fn monotonic_time() -> Duration {
    let mut time = [0; 2];
    // SAFETY: a `timespec` is two longs.
    unsafe { clock_gettime(CLOCK_MONOTONIC, &raw mut time) };
    Duration::new(time[0] as u64, time[1] as u32)
}

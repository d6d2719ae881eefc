//! The items of perftest's exchange, as bytes.

use std::ffi::CStr;
use std::fmt::Write;
use std::net::{IpAddr, Ipv6Addr};

use xroce::Mtu;

use crate::error::{Error, Result, ensure};
use crate::measure::Rate;
use crate::workload::MAX_THREADS;

/// Protocol 6.06 is perftest 4.5's. Later versions negotiate more, but only with their own kind.
/// perftest stops reading at the first NUL, which leaves room for xroce ends to know each other.
const VERSION: [u8; 15] = *b"6.06\0xroce-2\0\0\0";
/// The last word over TCP.
pub const DONE: &[u8] = b"done\0";
const OLDEST_VERSION: f64 = 5.70;
const MAX_PAGE_BYTES: u32 = 1 << 20;

/// Its last byte tells a server how many more connections to expect.
pub fn version(threads: usize) -> [u8; 16] {
    std::array::from_fn(|place| VERSION.get(place).copied().unwrap_or(threads as u8 - 1))
}

pub fn threads_of(version: &[u8; 16]) -> usize {
    if version.starts_with(&VERSION) { MAX_THREADS.min(usize::from(version[15]) + 1) } else { 1 }
}

fn out_of_step(item: &str) -> Error {
    Error::new(format!("the peer sent no valid {item}; run the same test with the same options on both ends"))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Peer {
    Xroce,
    Perftest,
}

/// A number with a point in it, and then a NUL.
fn version_number(item: &[u8; 16]) -> Option<f64> {
    let text = CStr::from_bytes_until_nul(item).ok()?.to_str().ok()?;
    text.contains('.').then(|| text.parse().ok())?
}

impl Peer {
    /// Whether this is how any release of either program opens.
    pub fn is_version(item: &[u8; 16]) -> bool {
        version_number(item).is_some()
    }

    pub fn from_version(item: [u8; 16]) -> Result<Self> {
        if item.starts_with(&VERSION) {
            return Ok(Self::Xroce);
        }
        let version = version_number(&item).ok_or_else(|| {
            Error::new("the peer is neither xroce-bench nor perftest; check the server's address and -p")
        })?;
        ensure!(
            !item.split(|&byte| byte == 0).any(|text| text.starts_with(b"xroce")),
            "the peer is another release of xroce-bench; run the same one on both ends"
        );
        ensure!(
            version >= OLDEST_VERSION,
            "the peer's perftest is version {version}; upgrade it to {OLDEST_VERSION:.2} or later"
        );
        Ok(Self::Perftest)
    }
}

pub fn decode_page_size(item: [u8; 4]) -> Result<usize> {
    let bytes = u32::from_be_bytes(item);
    (bytes.is_power_of_two() && bytes <= MAX_PAGE_BYTES)
        .then_some(bytes as usize)
        .ok_or_else(|| out_of_step("page size"))
}

/// The verbs' number for the MTU, from 1 for 256 bytes, as a digit.
pub fn encode_mtu(bytes: usize) -> [u8; 2] {
    [b'0' + Mtu::from_bytes(bytes as u32).expect("it is a path MTU") as u8, 0]
}

pub fn decode_mtu(item: [u8; 2]) -> Result<usize> {
    let mtu = Mtu::from_code(item[0].wrapping_sub(b'0').into()).filter(|_| item[1] == 0);
    mtu.map(|mtu| mtu.bytes() as usize).ok_or_else(|| out_of_step("MTU"))
}

/// What a peer needs to reach one queue pair. Sent again, it serves as a barrier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyRecord {
    pub outstanding_reads: u16,
    pub queue_pair: u32,
    pub first_psn: u32,
    pub remote_key: u32,
    pub address: u64,
    pub gid: [u8; 16],
}

impl KeyRecord {
    pub const BYTES: usize = 108;

    pub fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.gid).to_canonical()
    }

    /// As it goes over RDMA: the same fields in network order, with the GID's index at the end.
    pub fn to_binary(self) -> [u8; 56] {
        let words = [0, self.outstanding_reads.into(), self.queue_pair, self.first_psn, self.remote_key, 0];
        let fields =
            [words.map(u32::to_be_bytes).as_flattened(), &self.address.to_be_bytes(), &self.gid, &[0; 8]]
                .concat();
        fields.try_into().expect("those are 56 bytes")
    }

    /// perftest sends its first ones before it has filled them in.
    pub fn from_binary(item: &[u8; 56]) -> Self {
        let word = |place: usize| u32::from_be_bytes(item.as_chunks().0[place]);
        Self {
            outstanding_reads: word(1) as u16,
            queue_pair: word(2) & 0xff_ffff,
            first_psn: word(3) & 0xff_ffff,
            remote_key: word(4),
            address: u64::from_be_bytes(item.as_chunks().0[3]),
            gid: item.as_chunks().0[2],
        }
    }

    /// The first field is the LID and the last an XRC queue's number, neither of which RoCE has here.
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let Self { outstanding_reads, queue_pair, first_psn, remote_key, address, gid } = self;
        let mut text = format!(
            "0000:{outstanding_reads:04x}:{queue_pair:06x}:{first_psn:06x}:{remote_key:08x}:{address:016x}:"
        );
        gid.iter().for_each(|byte| write!(text, "{byte:02x}:").expect("a string has room"));
        text.push_str("00000000:\0");
        text.into_bytes().try_into().expect("QP numbers and PSNs have 24 bits")
    }

    pub fn decode(item: [u8; Self::BYTES]) -> Result<Self> {
        let parse = || {
            let mut fields = str::from_utf8(&item).ok()?.split(':');
            let mut hex =
                |digits| u64::from_str_radix(fields.next().filter(|field| field.len() == digits)?, 16).ok();
            hex(4)?;
            let mut record = Self {
                outstanding_reads: hex(4)? as u16,
                queue_pair: hex(6)? as u32,
                first_psn: hex(6)? as u32,
                remote_key: hex(8)? as u32,
                address: hex(16)?,
                gid: [0; 16],
            };
            for byte in &mut record.gid {
                *byte = hex(2)? as u8;
            }
            Some(record)
        };
        parse().ok_or_else(|| out_of_step("queue pair address"))
    }
}

/// A bandwidth result: size, iterations, peak, average and millions of messages a second.
pub struct Report(pub [[u8; 8]; 5]);

impl Report {
    /// Bandwidths go in the unit that the sender prints, which is `unit_bytes` a second.
    pub fn new(message_bytes: usize, rate: Rate, unit_bytes: f64) -> Self {
        let bandwidth = |per_second: f64| (per_second * message_bytes as f64 / unit_bytes).to_be_bytes();
        Self([
            (message_bytes as u64).to_be_bytes(),
            rate.messages.to_be_bytes(),
            bandwidth(rate.peak_per_second),
            bandwidth(rate.per_second),
            (rate.per_second / 1e6).to_be_bytes(),
        ])
    }

    /// The size and the rate. Nothing says which unit the bandwidths are in, so only their ratio is used.
    pub fn read(&self) -> (usize, Rate) {
        let [bytes, messages, figures @ ..] = self.0;
        let [peak, average, millions] = figures.map(f64::from_be_bytes);
        let finite = |value: f64| if value.is_finite() { value.max(0.0) } else { 0.0 };
        let per_second = finite(millions * 1e6);
        let peak_per_second = finite(per_second * peak / average).max(per_second);
        (
            u64::from_be_bytes(bytes) as usize,
            Rate { messages: u64::from_be_bytes(messages), per_second, peak_per_second },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As Debian's ib_read_lat sent it.
    const STOCK_RECORD: &[u8; 108] = b"0000:0080:000020:399d8a:00000c46:000055ccd9149000:\
        00:00:00:00:00:00:00:00:00:00:ff:ff:c6:12:00:02:00000000:\0";

    #[test]
    fn a_stock_key_record_reads_and_writes_back_the_same() {
        let record = KeyRecord::decode(*STOCK_RECORD).unwrap();
        assert_eq!((record.outstanding_reads, record.queue_pair, record.first_psn), (128, 0x20, 0x39_9d8a));
        assert_eq!((record.remote_key, record.address), (0xc46, 0x55cc_d914_9000));
        assert_eq!(record.gid[10..], [0xff, 0xff, 198, 18, 0, 2]);
        assert_eq!(&record.encode(), STOCK_RECORD);
        assert_eq!(KeyRecord::from_binary(&record.to_binary()), record);
    }

    #[test]
    fn a_damaged_key_record_is_refused_or_can_be_written_again() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut refused = 0;
        for _ in 0..10_000 {
            let mut item = *STOCK_RECORD;
            item[random.usize(..item.len())] = random.u8(..);
            match KeyRecord::decode(item) {
                Ok(record) => assert_eq!(KeyRecord::decode(record.encode()).unwrap(), record),
                Err(_) => refused += 1,
            }
        }
        assert!(refused > 5000);
    }

    #[test]
    fn a_stock_report_gives_the_rate_that_stock_printed() {
        // "65536  15  21.73  19.25  0.000308"
        let items = [0x10000, 15, 0x4035_ba5f_7488_95ae, 0x4033_3f85_e30d_56f6, 0x3f34_2ee1_e1e0_1468_u64];
        let (bytes, rate) = Report(items.map(u64::to_be_bytes)).read();
        let printed = [rate.peak_per_second, rate.per_second].map(|rate| format!("{:.2}", rate / 16.0));
        assert_eq!((bytes, rate.messages, printed), (65536, 15, ["21.73".into(), "19.25".into()]));
    }

    #[test]
    fn peers_are_told_apart_by_their_version() {
        let peer =
            |text: &str| Peer::from_version(format!("{text:\0<16}").as_bytes().try_into().unwrap()).ok();
        assert_eq!(Peer::from_version(version(3)).ok(), Some(Peer::Xroce));
        assert_eq!(["6.06", "6.29"].map(peer), [Some(Peer::Perftest); 2]);
        assert_eq!(["5.60", "GET / HTTP/1.1", "", "6.06\0xroce-1"].map(peer), [None; 4]);
    }

    #[test]
    fn mtus_are_digits() {
        assert_eq!([256, 1024, 4096].map(encode_mtu), [*b"1\0", *b"3\0", *b"5\0"]);
        assert_eq!([*b"3\0", *b"6\0"].map(|item| decode_mtu(item).ok()), [Some(1024), None]);
    }
}

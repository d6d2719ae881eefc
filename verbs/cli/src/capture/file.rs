//! The pcapng file, in which each device is an interface.

use std::io::{self, BufWriter, Write};
use std::time::SystemTime;

use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption,
};
use pcap_file::pcapng::blocks::interface_statistics::{InterfaceStatisticsBlock, InterfaceStatisticsOption};
use pcap_file::pcapng::{PcapNgBlock, PcapNgWriter};
use pcap_file::{DataLink, Endianness, PcapError};
use xroce::inspect::CapturedFrame;

const BUFFER_BYTES: usize = 256 << 10;
/// `if_tsresol`, as a negative power of ten.
const NANOSECONDS: u8 = 9;
/// The direction bits of `epb_flags`.
const INBOUND: u32 = 1;
const OUTBOUND: u32 = 2;

pub struct CaptureFile(PcapNgWriter<BufWriter<Box<dyn Write>>>);

impl CaptureFile {
    pub fn new(out: Box<dyn Write>) -> io::Result<Self> {
        let out = BufWriter::with_capacity(BUFFER_BYTES, out);
        PcapNgWriter::with_endianness(out, Endianness::Little).map(Self).map_err(to_io)
    }

    /// Returns the device's number. They count from 0.
    pub fn add_device(&mut self, interface: &str, process: &str, kept_bytes: u16) -> io::Result<u32> {
        let number = self.0.interfaces().len() as u32;
        let options = vec![
            InterfaceDescriptionOption::IfName(interface.into()),
            InterfaceDescriptionOption::IfDescription(process.into()),
            InterfaceDescriptionOption::IfTsResol(NANOSECONDS),
        ];
        self.add(InterfaceDescriptionBlock {
            linktype: DataLink::ETHERNET,
            snaplen: kept_bytes.into(),
            options,
        })?;
        Ok(number)
    }

    pub fn add_frame(&mut self, device: u32, frame: &CapturedFrame) -> io::Result<()> {
        self.add(EnhancedPacketBlock {
            interface_id: device,
            timestamp: frame.time,
            original_len: frame.frame_bytes,
            data: frame.data.as_slice().into(),
            options: vec![EnhancedPacketOption::Flags(if frame.sent { OUTBOUND } else { INBOUND })],
        })
    }

    /// Records how many of a device's frames are not in the file.
    pub fn add_tally(&mut self, device: u32, missed_frames: u64) -> io::Result<()> {
        let nanos = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        // The format puts the high half first, and the crate writes one little-endian number.
        let (timestamp, options) =
            (nanos.rotate_left(32), vec![InterfaceStatisticsOption::IsbIfDrop(missed_frames)]);
        self.add(InterfaceStatisticsBlock { interface_id: device, timestamp, options })
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.0.get_mut().flush()
    }

    fn add<'a>(&mut self, block: impl PcapNgBlock<'a>) -> io::Result<()> {
        self.0.write_pcapng_block(block).map(drop).map_err(to_io)
    }
}

fn to_io(error: PcapError) -> io::Error {
    if let PcapError::IoError(error) = error { error } else { io::Error::other(error) }
}

//! What the files of a device's directory say, in the kernel's formats.
//!
//! Reading one must not attach anything to an interface. So unless this process has the device open, they tell
//! what it would find on opening it.

use xroce::{Backend, Config, Device, GidEntry, Limits, PortStatus, RoceVersion};
use xroce_netdev::Interface;

use super::counter::COUNTERS;
use crate::abi::{Errno, Result};
use crate::ibverbs::query::{PARTITION_KEY, PORT_CAPABILITIES, link_rate};
use crate::process;

#[derive(Clone, Copy)]
pub(super) enum Attribute {
    Name,
    Fixed(fn() -> String),
    OfPort(fn(&PortStatus) -> String),
    /// By the index in the GID table.
    OfGid(u32, fn(Option<&GidEntry>) -> Option<String>),
    /// By the index in [`COUNTERS`].
    Counter(usize),
}

use Attribute::{Fixed, OfGid, OfPort};

const SINGLE_FILES: &[(&str, Attribute)] = &[
    ("fw_ver", Fixed(|| env!("CARGO_PKG_VERSION").into())),
    ("node_desc", Fixed(|| "xroce".into())),
    ("node_guid", OfPort(guid)),
    ("node_type", Fixed(|| "1: CA".into())),
    ("sys_image_guid", OfPort(guid)),
    ("ports/1/cap_mask", Fixed(|| format!("{PORT_CAPABILITIES:#010x}"))),
    ("ports/1/lid", Fixed(|| "0x0".into())),
    ("ports/1/lid_mask_count", Fixed(|| "0".into())),
    ("ports/1/link_layer", Fixed(|| "Ethernet".into())),
    ("ports/1/phys_state", OfPort(|port| if port.up { "5: LinkUp" } else { "3: Disabled" }.into())),
    ("ports/1/pkeys/0", Fixed(|| format!("{PARTITION_KEY:#06x}"))),
    ("ports/1/rate", OfPort(rate)),
    ("ports/1/sm_lid", Fixed(|| "0x0".into())),
    ("ports/1/sm_sl", Fixed(|| "0".into())),
    ("ports/1/state", OfPort(|port| if port.up { "4: ACTIVE" } else { "1: DOWN" }.into())),
];

impl Attribute {
    /// Each with its path in the device's directory.
    pub fn all() -> impl Iterator<Item = (String, Self)> {
        let of_gid = |index| {
            [
                ("gids", OfGid(index, |entry| Some(in_groups(&entry.map_or([0; 16], |it| it.gid.octets()))))),
                ("gid_attrs/ndevs", OfGid(index, |entry| Some(entry?.interface().into()))),
                ("gid_attrs/types", OfGid(index, |entry| Some(gid_type(entry?).into()))),
            ]
            .map(|(directory, attribute)| (format!("ports/1/{directory}/{index}"), attribute))
        };
        let counters = COUNTERS.iter().enumerate();
        (SINGLE_FILES.iter().map(|&(file, attribute)| (file.to_owned(), attribute)))
            .chain((0..Limits::DEVICE.gid_entries).flat_map(of_gid))
            .chain(counters.map(|(index, it)| (format!("ports/1/{}", it.file), Self::Counter(index))))
    }

    /// Its line. An empty place in the GID table has no interface and no type.
    pub fn read(self, device: usize) -> Result<Option<String>> {
        let line = match self {
            Self::Name => Some(process::device_name(device)),
            Fixed(show) => Some(show()),
            OfPort(show) => Some(show(&port(device)?)),
            OfGid(index, show) => show(gids(device)?.iter().find(|entry| entry.index == index)),
            Self::Counter(index) => Some(COUNTERS[index].read(port(device)?.interface_index)?.to_string()),
        };
        Ok(line.map(|line| line + "\n"))
    }
}

fn port(device: usize) -> Result<PortStatus> {
    let inspect = || Device::inspect(&process::interfaces()[device]);
    Ok(process::opened(device).map_or_else(inspect, |open| Ok(open.port()))?)
}

fn gids(device: usize) -> Result<Vec<GidEntry>> {
    if let Some(open) = process::opened(device) {
        return Ok(open.gids());
    }
    let interface = Interface::open(&process::interfaces()[device]);
    let link = interface.map_err(|error| Errno(libc::ENODEV).because(error))?.state();
    let config = Config::from_env()?;
    let backend = (!link.loopback).then(|| match config.backend {
        Backend::Auto => xroce_share::foresee(&link, &config.port()).0,
        chosen => chosen,
    });
    Ok(GidEntry::table_of(&link, backend))
}

fn gid_type(entry: &GidEntry) -> &'static str {
    if entry.version == RoceVersion::V1 { "IB/RoCE v1" } else { "RoCE v2" }
}

fn guid(port: &PortStatus) -> String {
    in_groups(&port.guid().to_be_bytes())
}

fn in_groups(bytes: &[u8]) -> String {
    bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect::<Vec<_>>().join(":")
}

fn rate(port: &PortStatus) -> String {
    /// By the bit that stands for each.
    const LANE_SPEEDS: [&str; 8] = ["SDR", "DDR", "QDR", "FDR10", "FDR", "EDR", "HDR", "NDR"];
    const LANES: [u8; 4] = [1, 4, 8, 12];
    let (mbps, width, speed) = link_rate(port);
    let (lanes, speed) = (LANES[width.ilog2() as usize], LANE_SPEEDS[speed.ilog2() as usize]);
    format!("{} Gb/sec ({lanes}X {speed})", f64::from(mbps) / 1000.0)
}

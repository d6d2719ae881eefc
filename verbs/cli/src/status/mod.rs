//! `xroce status`: what each interface offers, and who is using it. It only reads.

mod build;
mod user;

use std::net::IpAddr;
use std::process::ExitCode;

use serde::Serialize;
use xroce::{Backend, Config, GidEntry, Mtu, RoceVersion};
use xroce_datapath::netdev::{Nic, XdpSupport};
use xroce_netdev::{Interface, LinkState};

use self::user::User;
use crate::kernel;
use crate::tool::{self, Holder, InterfaceName, Result, cells, or_dash, table};

/// Show each interface, what it supports, and who is using it
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    interface: InterfaceName,

    /// Show the GID tables too
    #[arg(short, long)]
    gids: bool,

    /// Print one JSON document, which always has the GID tables
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    interfaces: Vec<Row>,
}

/// What the kernel or the driver does not say is `None`.
#[derive(Serialize)]
struct Row {
    name: String,
    up: bool,
    driver: Option<String>,
    speed_mbps: Option<u32>,
    mtu: u32,
    roce_mtu: Option<u32>,
    /// What its users have, or what this user would get.
    backend: Option<&'static str>,
    native_xdp: Option<bool>,
    multi_buffer: Option<bool>,
    zero_copy: Option<bool>,
    addresses: Vec<IpAddr>,
    xdp_program_id: Option<u32>,
    used_by: Vec<User>,
    gids: Vec<GidRow>,
}

#[derive(Serialize)]
struct GidRow {
    index: u32,
    address: IpAddr,
    version: &'static str,
    vlan: Option<u16>,
    interface: String,
}

pub fn execute(arguments: &Arguments) -> Result<ExitCode> {
    let links = match arguments.interface.get() {
        Some(name) => vec![Interface::open(name)?.state()],
        None => xroce_netdev::interfaces()?,
    };
    let holders = Holder::all()?;
    let report = Report { interfaces: links.iter().map(|link| Row::new(link, &holders)).collect() };
    for link in &links {
        if let Some((detail, remedy)) = GidEntry::complaint_about(link, &GidEntry::table_of(link, None)) {
            tool::remark(format_args!("{detail}; {remedy}"));
        }
    }
    if arguments.json {
        tool::print_json(&report)?;
    } else {
        tool::print(&report.interface_table())?;
        if arguments.gids {
            tool::print(&format!("\n{}", report.gid_table()))?;
        }
        for advice in report.interfaces.iter().flat_map(|row| &row.used_by).filter_map(User::advice) {
            tool::remark(advice);
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Report {
    fn interface_table(&self) -> String {
        let head = [
            "INTERFACE",
            "LINK",
            "DRIVER",
            "SPEED",
            "MTU",
            "ROCE MTU",
            "BACKEND",
            "XDP",
            "ZERO-COPY",
            "USED BY",
            "ADDRESSES",
        ];
        table([cells(head)].into_iter().chain(self.interfaces.iter().map(Row::cells)))
    }

    fn gid_table(&self) -> String {
        let rows = self.interfaces.iter().flat_map(|row| {
            row.gids.iter().map(|gid| {
                let (index, address) = (gid.index.to_string(), gid.address.to_string());
                cells([&row.name, &index, &address, gid.version, &or_dash(gid.vlan), &gid.interface])
            })
        });
        table([cells(["INTERFACE", "INDEX", "GID", "ROCE", "VLAN", "HELD BY"])].into_iter().chain(rows))
    }
}

impl Row {
    fn new(link: &LinkState, holders: &[Holder]) -> Self {
        let (xdp, xdp_program_id) = (
            XdpSupport::query(link.netdev().ifindex),
            xroce_share::program_on(link).map(|program| program.id),
        );
        let used_by: Vec<_> =
            holders.iter().filter(|it| it.running.interface_index == link.ifindex).cloned().collect();
        let backend = (!link.loopback).then(|| Holder::backend(&used_by, link, &Config::default()).0);
        Self {
            name: link.name.clone(),
            up: link.up,
            driver: Nic::query(&link.netdev().name).ok().and_then(|nic| nic.driver),
            speed_mbps: link.speed_mbps,
            mtu: link.mtu,
            roce_mtu: roce_mtu(link.mtu, backend).map(Mtu::bytes),
            backend: backend.map(Backend::name),
            native_xdp: xdp.map(|xdp| xdp.native),
            multi_buffer: xdp.map(|xdp| xdp.multi_buffer),
            zero_copy: xdp.map(|xdp| xdp.zero_copy),
            addresses: link.addresses.iter().map(|address| address.ip).collect(),
            xdp_program_id,
            used_by: User::all(link, used_by),
            gids: GidEntry::table_of(link, backend).iter().map(GidRow::new).collect(),
        }
    }

    fn cells(&self) -> Vec<String> {
        let either = |flag: Option<bool>, yes, no| flag.map_or("unknown", |flag| if flag { yes } else { no });
        let list = |items: Vec<String>| or_dash((!items.is_empty()).then(|| items.join(", ")));
        let users = match (&self.used_by[..], self.xdp_program_id) {
            ([], Some(id)) => format!("XDP program {id}"),
            (users, _) => list(users.iter().map(User::describe).collect()),
        };
        cells([
            &self.name,
            if self.up { "up" } else { "down" },
            &or_dash(self.driver.as_ref()),
            &or_dash(self.speed_mbps.map(|speed| format!("{} Gb/s", f64::from(speed) / 1000.0))),
            &self.mtu.to_string(),
            &or_dash(self.roce_mtu),
            &or_dash(self.backend),
            either(self.native_xdp, "native", "generic"),
            either(self.zero_copy, "yes", "no"),
            &users,
            &list(self.addresses.iter().map(IpAddr::to_string).collect()),
        ])
    }
}

impl GidRow {
    fn new(entry: &GidEntry) -> Self {
        Self {
            index: entry.index,
            address: entry.gid.ip(),
            version: if entry.version == RoceVersion::V1 { "v1" } else { "v2" },
            vlan: entry.vlan(),
            interface: entry.interface().to_owned(),
        }
    }
}

/// The largest that a device would offer.
fn roce_mtu(link_mtu_bytes: u32, backend: Option<Backend>) -> Option<Mtu> {
    let largest = if backend != Some(Backend::Xdp) || kernel::has_multi_buffer() {
        Mtu::Bytes4096
    } else {
        Mtu::Bytes2048
    };
    Mtu::largest_for_link(link_mtu_bytes).min(Some(largest))
}

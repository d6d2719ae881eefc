//! One reading of everything that the checks judge.

use std::fs;

use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;
use xroce::{Config, parse};
use xroce_datapath::netdev::{Nic, XdpSupport, attached_program_id};
use xroce_datapath::port::xsk::{self, Needs, XskError};
use xroce_netdev::LinkState;

use crate::tool::{Error, Holder, Result};

pub struct Facts {
    pub config: Config,
    pub link: LinkState,
    pub nic: Nic,
    pub xdp: Option<XdpSupport>,
    pub needs: std::result::Result<Needs, XskError>,
    pub kernel_release: String,
    pub missing_capabilities: Option<XskError>,
    /// `None` if there is no limit, or CAP_IPC_LOCK lifts it.
    pub lockable_bytes: Option<u64>,
    pub xdp_program_id: Option<u32>,
    /// The xroce processes on the interface.
    pub users: Vec<String>,
    /// Whether a socket of the kernel's is bound to RoCE's UDP port.
    pub udp_port_is_bound: bool,
    pub rxe_devices: Vec<String>,
    pub hardware_rdma_devices: Vec<String>,
    /// The cores that workers would run on.
    pub cores: Vec<u32>,
    /// The cores of the NIC's NUMA node.
    pub near_cores: Option<Vec<u32>>,
}

impl Facts {
    pub fn read(link: LinkState, config: Config) -> Result<Self> {
        let nic = Nic::query(&link.name)
            .map_err(|error| Error::Other(format!("cannot ask the driver of {:?}: {error}", link.name)))?;
        let may_lock_all = rustix::thread::capabilities(None)
            .is_ok_and(|held| held.effective.contains(CapabilitySet::IPC_LOCK));
        let users =
            Holder::all()?.into_iter().filter(|holder| holder.running.interface_index == link.ifindex);
        let near_cores =
            |node| parse::list(&read(&format!("/sys/devices/system/node/node{node}/cpulist"))).ok();
        Ok(Self {
            xdp: XdpSupport::query(link.ifindex),
            needs: xsk::needs(&link.name, &config.port()),
            kernel_release: rustix::system::uname().release().to_string_lossy().into_owned(),
            missing_capabilities: xsk::check_capabilities().err(),
            lockable_bytes: getrlimit(Resource::Memlock).current.filter(|_| !may_lock_all),
            xdp_program_id: attached_program_id(link.ifindex).ok().flatten(),
            users: users.map(|holder| holder.process()).collect(),
            udp_port_is_bound: udp_port_is_bound(config.udp_port),
            rxe_devices: rxe_devices(&link),
            hardware_rdma_devices: nic.rdma_devices(),
            cores: if config.cores.is_empty() { allowed_cores() } else { config.cores.clone() },
            near_cores: nic.numa_node.and_then(near_cores),
            config,
            link,
            nic,
        })
    }
}

/// A file's text, which is empty if it cannot be read.
fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn udp_port_is_bound(port: u16) -> bool {
    let (table, suffix) = (read("/proc/net/udp") + &read("/proc/net/udp6"), format!(":{port:04X}"));
    table.lines().any(|row| row.split_whitespace().nth(1).is_some_and(|local| local.ends_with(&suffix)))
}

/// Only an rxe device has a `parent`.
fn rxe_devices(link: &LinkState) -> Vec<String> {
    let entries = fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let names = entries.map(|entry| entry.file_name().to_string_lossy().into_owned());
    names
        .filter(|name| read(&format!("/sys/class/infiniband/{name}/parent")).trim_end() == link.name)
        .collect()
}

fn allowed_cores() -> Vec<u32> {
    let status = read("/proc/self/status");
    let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    list.and_then(|list| parse::list(list).ok()).unwrap_or_default()
}

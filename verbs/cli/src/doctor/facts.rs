//! One reading of everything that the checks judge.

use std::fs;

use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;
use xroce::{Backend, Config, parse};
use xroce_datapath::link::udp::{Guard, UdpError, UdpReport, is_port_bound};
use xroce_datapath::netdev::netlink::Netlink;
use xroce_datapath::netdev::{Nic, XdpSupport, attached_program_id};
use xroce_datapath::port::xsk::{self, Needs, XskError};
use xroce_netdev::LinkState;

use crate::tool::{Error, Holder, Result};

pub struct Facts {
    pub config: Config,
    pub link: LinkState,
    pub backend: Backend,
    /// Why `auto` is not AF_XDP.
    pub udp_reason: Option<String>,
    pub receive_buffer_bytes: usize,
    /// Why UDP sockets did not open, where they would be the first.
    pub udp_error: Option<UdpError>,
    /// Whether the processes there are another user's, with no server among them.
    pub is_another_users: bool,
    pub nic: Nic,
    pub xdp: Option<XdpSupport>,
    pub needs: std::result::Result<Needs, XskError>,
    pub kernel_release: String,
    /// Such a kernel gives any release as its own.
    pub is_sandboxed: bool,
    pub missing_capabilities: Option<XskError>,
    /// `None` if there is no limit, or CAP_IPC_LOCK lifts it.
    pub lockable_bytes: Option<u64>,
    pub xdp_program_id: Option<u32>,
    /// The xroce processes on the interface.
    pub users: Vec<String>,
    pub is_udp_port_bound: bool,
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
        let holders: Vec<_> = users.collect();
        let is_strangers = |holder: &Holder| ![0, rustix::process::geteuid().as_raw()].contains(&holder.uid);
        let users: Vec<_> = holders.iter().map(Holder::process).collect();
        let xdp_program_id = attached_program_id(link.ifindex).ok().flatten();
        let (backend, udp_reason) = Holder::backend(&holders, &link, &config);
        let (needs, lockable_bytes) = (
            xsk::needs(&link.name, &config.port()),
            getrlimit(Resource::Memlock).current.filter(|_| !may_lock_all),
        );
        let workers = config.cores.len().max(config.workers as usize);
        let udp = UdpReport::of(&config.udp(), workers)
            .map_err(|error| Error::Other(format!("cannot open a UDP socket: {error}")))?;
        let near_cores =
            |node| parse::list(&read(&format!("/sys/devices/system/node/node{node}/cpulist"))).ok();
        Ok(Self {
            xdp: XdpSupport::query(link.ifindex),
            needs,
            kernel_release: rustix::system::uname().release().to_string_lossy().into_owned(),
            is_sandboxed: Netlink::routing(&[]).is_ok_and(|netlink| netlink.is_sandboxed()),
            missing_capabilities: xsk::check_capabilities().err(),
            lockable_bytes,
            udp_error: (backend == Backend::Udp && users.is_empty())
                .then(|| Guard::new(config.udp_port))
                .and_then(|tried| tried.err()),
            is_another_users: !holders.is_empty() && holders.iter().all(is_strangers),
            xdp_program_id,
            users,
            backend,
            udp_reason,
            receive_buffer_bytes: udp.receive_buffer_bytes,
            is_udp_port_bound: is_port_bound(config.udp_port),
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

//! One reading of everything that the checks judge.

use std::{fs, thread};

use xroce::{Backend, Config, parse};
use xroce_datapath::link::udp::{Guard, UdpError, UdpReport, is_port_bound};
use xroce_datapath::netdev::netlink::Netlink;
use xroce_datapath::netdev::{AttachedProgram, Nic, PortRule, XdpSupport};
use xroce_datapath::port::xsk::{self, Needs, XskConfig, XskError};
use xroce_netdev::LinkState;
use xroce_share::Ownership;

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
    pub user: u32,
    pub ownership: Option<Ownership>,
    pub nic: Nic,
    pub port_rules: Vec<PortRule>,
    /// The NIC's interrupts, each with the cores that take it.
    pub interrupts: Vec<(u32, Vec<u32>)>,
    pub xdp: Option<XdpSupport>,
    pub needs: std::result::Result<Needs, XskError>,
    pub kernel_release: String,
    /// Such a kernel gives any release as its own.
    pub is_sandboxed: bool,
    pub missing_capabilities: Option<XskError>,
    /// `None` if there is no limit, or CAP_IPC_LOCK lifts it.
    pub lockable_bytes: Option<usize>,
    pub xdp_program: Option<AttachedProgram>,
    /// The xroce processes on the interface.
    pub users: Vec<String>,
    pub is_udp_port_bound: bool,
    pub rxe_devices: Vec<String>,
    pub hardware_rdma_devices: Vec<String>,
    /// The cores that a program started here would run on.
    pub allowed_cores: Vec<u32>,
    /// Those of the workers' cores that no thread can be pinned to.
    pub refused_cores: Vec<u32>,
    /// Those on which a worker spins already.
    pub taken_cores: Vec<u32>,
    /// The cores of the NIC's NUMA node.
    pub near_cores: Option<Vec<u32>>,
}

impl Facts {
    /// One reading for each port of a bond, with the active one first. Any other interface has one.
    pub fn of_each_port(mut link: LinkState, config: &Config) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for _ in 0..link.netdevs.len() {
            all.push(Self::read(link.clone(), config.clone())?);
            link.netdevs.rotate_left(1);
        }
        Ok(all)
    }

    fn read(link: LinkState, config: Config) -> Result<Self> {
        let netdev = link.netdev();
        let nic = Nic::query(&netdev.name)
            .map_err(|error| Error::Other(format!("cannot ask the driver of {:?}: {error}", netdev.name)))?;
        let users =
            Holder::all()?.into_iter().filter(|holder| holder.running.interface_index == link.ifindex);
        let holders: Vec<_> = users.collect();
        let user = rustix::process::geteuid().as_raw();
        let is_strangers = |holder: &Holder| ![0, user].contains(&holder.uid);
        let users: Vec<_> = holders.iter().map(Holder::process).collect();
        let (backend, udp_reason) = Holder::backend(&holders, &link, &config);
        let port = XskConfig { interfaces: link.netdevs.len(), ..config.port() };
        let udp = UdpReport::of(&config.udp(), port.workers)
            .map_err(|error| Error::Other(format!("cannot open a UDP socket: {error}")))?;
        let cores_in = |path: String| parse::list(&read(&path)).ok();
        let with_cores =
            |irq| (irq, cores_in(format!("/proc/irq/{irq}/effective_affinity_list")).unwrap_or_default());
        let cores_that =
            |test: fn(usize) -> bool| config.cores.iter().copied().filter(|&it| test(it as usize)).collect();
        Ok(Self {
            xdp: XdpSupport::query(netdev.ifindex),
            needs: xsk::needs(netdev, &port),
            port_rules: Nic::port_rules(&netdev.name).unwrap_or_default(),
            interrupts: nic.interrupts().into_iter().map(with_cores).collect(),
            kernel_release: rustix::system::uname().release().to_string_lossy().into_owned(),
            is_sandboxed: Netlink::routing(&[]).is_ok_and(|netlink| netlink.is_sandboxed()),
            missing_capabilities: xsk::check_capabilities().err(),
            lockable_bytes: xsk::lockable_bytes(),
            udp_error: (backend == Backend::Udp && users.is_empty())
                .then(|| Guard::new(config.udp_port))
                .and_then(|tried| tried.err()),
            is_another_users: !holders.is_empty() && holders.iter().all(is_strangers),
            xdp_program: xroce_share::program_on(&link),
            ownership: Ownership::of(link.ifindex, &link.name),
            user,
            users,
            backend,
            udp_reason,
            receive_buffer_bytes: udp.receive_buffer_bytes,
            is_udp_port_bound: is_port_bound(config.udp_port),
            rxe_devices: rxe_devices(&link),
            hardware_rdma_devices: nic.rdma_devices(),
            allowed_cores: xroce_console::allowed_cpus().unwrap_or_default(),
            refused_cores: cores_that(refuses_threads),
            taken_cores: cores_that(xroce_share::is_core_taken),
            near_cores: nic
                .numa_node
                .and_then(|node| cores_in(format!("/sys/devices/system/node/node{node}/cpulist"))),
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

fn refuses_threads(core: usize) -> bool {
    thread::spawn(move || !xroce_datapath::thread::pin(core)).join().unwrap_or(true)
}

//! Opening an interface: the checks, the XDP program, the UMEM and a socket for each queue.
//!
//! The configuration and the capabilities are checked before the interface is touched, since
//! attaching a program restarts some NICs.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::thread::CapabilitySet;
use xroce_xdp::Program;

use super::binding::Binding;
use super::error::Blame;
use super::layout::{CHUNK_BYTES, Layout, SEGMENT_BYTES};
use super::port::Share;
use super::socket::{Bound, Order, Socket};
use super::umem::Umem;
use super::{FramePool, ProgramDescriptors, XdpMode, XskConfig, XskError, XskPort, XskReport, ZeroCopy};
use crate::fork::{self, NotInherited};
use crate::netdev::{Nic, XdpSupport, attached_program_id};
use crate::port::MAX_FRAME_BYTES;
use crate::reserve::Claim;

/// What a frame has besides its MTU: the Ethernet header and a VLAN tag.
const LINK_HEADER_BYTES: usize = 18;

/// The longest frame that is promised without multi-buffer. A chunk holds more, but a driver may split
/// a longer frame among its own buffers, and before Linux 6.6 such a frame cannot be redirected.
const SINGLE_BUFFER_FRAME_BYTES: usize = 3072;

/// Loading the program reads all the types of the kernel.
const LOADER_BYTES: usize = 48 << 20;
/// The tables beside the UMEM, for each of its chunks.
const BYTES_FOR_CHUNK: usize = 128;

/// The XDP program on an open interface. Dropping this detaches it, unless it was [shared](Self::share).
pub struct Attachment {
    program: NotInherited<Mutex<Program>>,
    report: XskReport,
    pool: Arc<FramePool>,
    blame: Blame,
}

impl Attachment {
    /// Steers RoCE frames for `address` to the ports: an IP address, a multicast group or a RoCEv1
    /// GID. Adding it twice is the same as once.
    pub fn add_address(&self, address: IpAddr, vlan: Option<u16>) -> Result<(), XskError> {
        self.program().add_address(address, vlan).map_err(|error| self.blame.program(error))
    }

    /// Undoes [`add_address`](Self::add_address). An address that was never added is ignored.
    pub fn remove_address(&self, address: IpAddr, vlan: Option<u16>) -> Result<(), XskError> {
        self.program().remove_address(address, vlan).map_err(|error| self.blame.program(error))
    }

    /// Has frames from these addresses dropped as forged.
    pub fn set_host_addresses(&self, addresses: &[IpAddr]) -> Result<(), XskError> {
        self.program().set_host_addresses(addresses).map_err(|error| self.blame.program(error))
    }

    /// The modes that were granted, and why.
    pub fn report(&self) -> XskReport {
        self.report.clone()
    }

    /// Copies the program's descriptors for another process.
    pub fn share(&self) -> io::Result<Vec<NotInherited<OwnedFd>>> {
        let _forks = fork::postpone();
        Ok(self.program().share()?.into_iter().map(NotInherited::new).collect())
    }

    /// The chunks that the ports can send from where the application filled them.
    pub fn frame_pool(&self) -> &Arc<FramePool> {
        &self.pool
    }

    fn program(&self) -> MutexGuard<'_, Program> {
        self.program.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl std::fmt::Debug for Attachment {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Attachment").field("report", &self.report).finish_non_exhaustive()
    }
}

/// Opens an interface of the calling thread's network namespace, with a port for each chosen queue.
/// Nothing arrives until an address is [added](Attachment::add_address).
pub fn open(
    interface_name: &str,
    ifindex: u32,
    link_mtu: u32,
    config: &XskConfig,
) -> Result<(Attachment, Vec<XskPort>), XskError> {
    let attach = |Plan { nic, blame, .. }: &Plan<'_>| {
        let _loader =
            Claim::new(LOADER_BYTES).map_err(|cause| blame.system("load the XDP program", cause, ""))?;
        check_vacant(ifindex, blame)?;
        let gives_tags = XdpSupport::query(ifindex).is_some_and(|xdp| xdp.gives_vlan_tags);
        let (program, sees_stripped_tags) =
            Program::attach(ifindex, nic.receive_queues, config.udp_port, gives_tags).map_err(|error| {
                // Someone may have attached since we looked.
                check_vacant(ifindex, blame).err().unwrap_or_else(|| blame.program(error))
            })?;
        // It stays off. A killed process could not turn it on again, and each change restarts some NICs.
        if !sees_stripped_tags {
            Nic::stop_stripping(interface_name).map_err(|cause| {
                blame.system("stop the stripping of VLAN tags", cause, "try `ethtool -K IFACE rxvlan off`")
            })?;
        }
        Ok(program)
    };
    open_with(interface_name, link_mtu, config, attach)
}

/// The same as [`open`], with the program of an earlier owner, whose report says how it is attached.
/// Attaching another would restart some NICs.
pub fn take_over(
    interface_name: &str,
    link_mtu: u32,
    config: &XskConfig,
    (program, earlier): (&ProgramDescriptors, &XskReport),
) -> Result<(Attachment, Vec<XskPort>), XskError> {
    open_with(interface_name, link_mtu, config, |Plan { blame, .. }| {
        let copy = |index: usize| {
            program[index].try_clone().map_err(|cause| blame.system("copy a descriptor", cause, "close some"))
        };
        Program::adopt(
            [copy(0)?, copy(1)?, copy(2)?, copy(3)?, copy(4)?],
            earlier.xdp_mode.clone(),
            earlier.xdp_fragments,
        )
        .map_err(|error| blame.program(error))
    })
}

fn open_with(
    interface_name: &str,
    link_mtu: u32,
    config: &XskConfig,
    program: impl FnOnce(&Plan<'_>) -> Result<Program, XskError>,
) -> Result<(Attachment, Vec<XskPort>), XskError> {
    let plan = Plan::new(interface_name, config)?;
    check_capabilities()?;
    let blame = &plan.blame;

    let _forks = fork::postpone();
    let mut program = program(&plan)?;
    let _tables = Claim::new(plan.chunks() * BYTES_FOR_CHUNK)
        .map_err(|cause| blame.system("keep track of frames", cause, ""))?;
    let umem = Umem::new(plan.layout, plan.queues.len(), plan.nic.numa_node, config, blame)?;
    let (ports, report, pool) = plan.bind(umem, &mut program, link_mtu)?;

    let descriptors = program.descriptors().map(|descriptor| descriptor.as_raw_fd()).collect();
    let program = NotInherited::with_descriptors(Mutex::new(program), descriptors);
    Ok((Attachment { program, report, pool, blame: plan.blame }, ports))
}

/// The kernel would refuse too, except beside an offloaded program; this is also quicker.
fn check_vacant(ifindex: u32, blame: &Blame) -> Result<(), XskError> {
    match attached_program_id(ifindex) {
        Ok(None) => Ok(()),
        Ok(Some(program_id)) => Err(XskError::InterfaceHeld { interface: blame.interface(), program_id }),
        Err(cause) => Err(blame.system("look for an XDP program", cause, "allow netlink sockets")),
    }
}

/// Fails as [`open`] would, as far as that can be told without touching anything.
pub fn check(interface_name: &str, ifindex: u32, config: &XskConfig) -> Result<(), XskError> {
    check_capabilities()?;
    let plan = Plan::new(interface_name, config)?;
    check_vacant(ifindex, &plan.blame)
}

/// What [`open`] would take.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Needs {
    /// The receive queues.
    pub queues: Vec<u32>,
    /// The locked memory.
    pub locked_bytes: usize,
}

/// Checks a configuration against an interface as [`open`] does, and touches nothing.
pub fn needs(interface_name: &str, config: &XskConfig) -> Result<Needs, XskError> {
    let plan = Plan::new(interface_name, config)?;
    Ok(Needs { locked_bytes: plan.chunks() * CHUNK_BYTES, queues: plan.queues })
}

/// A configuration that has been checked against the interface.
struct Plan<'a> {
    interface: &'a str,
    config: &'a XskConfig,
    blame: Blame,
    nic: Nic,
    queues: Vec<u32>,
    layout: Layout,
}

impl<'a> Plan<'a> {
    fn new(interface: &'a str, config: &'a XskConfig) -> Result<Self, XskError> {
        let blame = Blame::new(interface);
        let nic = Nic::query(interface)
            .map_err(|cause| blame.system("count the queues", cause, "see whether `ethtool -l` can"))?;
        let queues = config.queues.clone().unwrap_or_else(|| (0..nic.receive_queues).collect());
        check_queues(&queues, &nic, &blame)?;
        let layout = Layout::within(config.memory_budget_bytes, queues.len())?;
        Ok(Self { interface, config, blame, nic, queues, layout })
    }

    fn chunks(&self) -> usize {
        self.queues.len() * self.layout.chunks() as usize + self.config.pool_chunks as usize
    }

    fn bind(
        &self,
        umem: Umem,
        program: &mut Program,
        link_mtu: u32,
    ) -> Result<(Vec<XskPort>, XskReport, Arc<FramePool>), XskError> {
        let (first, binding) = self.bind_first(&umem, program, link_mtu)?;
        let zero_copy = binding.copy_reason.is_none();
        let later = Order::Later(first.raw_descriptor());
        let (umem, arena) = umem.share(first.raw_descriptor());
        let mut sockets = vec![Socket::new(first, umem.clone(), self.layout, zero_copy)];
        for &queue in &self.queues[1..] {
            let bound = Bound::new(&umem, self.layout, self.interface, queue, binding.flags(), later)
                .map_err(|cause| self.bind_error(queue, cause))?;
            sockets.push(Socket::new(bound, umem.clone(), self.layout, zero_copy));
        }
        sockets[0].report(program.count_refusals().map_err(|error| self.blame.program(error))?);
        Socket::keep_rings_from_children(&sockets)
            .map_err(|cause| self.blame.system("find the rings' mappings", cause, "mount /proc"))?;

        let report = self.report(&umem, program, binding);
        let first_lent = self.layout.chunks() * self.queues.len() as u32;
        #[allow(unsafe_code)]
        // SAFETY: the UMEM has these chunks behind those of the last queue.
        let pool = unsafe { FramePool::new(arena.clone(), first_lent..first_lent + self.config.pool_chunks) };
        let mut ports = Vec::new();
        for (position, (socket, &queue)) in sockets.into_iter().zip(&self.queues).enumerate() {
            self.connect(&socket, queue, program)?;
            let (receive_chunks, transmit_chunks) = self.layout.share(position);
            let share = Share {
                queue,
                arena: arena.clone(),
                receive_chunks,
                transmit_chunks,
                pool: pool.clone(),
                max_frame_bytes: report.max_frame_bytes,
                busy_poll: self.config.busy_poll.is_some(),
            };
            #[allow(unsafe_code)]
            // SAFETY: the socket is new and on the arena's UMEM, and each position has its own chunks.
            ports.push(unsafe { XskPort::new(socket, share) });
        }
        Ok((ports, report, pool))
    }

    /// Binds the first queue, which settles the mode for all.
    fn bind_first(
        &self,
        umem: &Umem,
        program: &Program,
        link_mtu: u32,
    ) -> Result<(Bound, Binding), XskError> {
        let copy_reason = match (self.config.zero_copy, program.mode()) {
            (ZeroCopy::Never, _) => Some("copy mode was asked for".into()),
            (_, XdpMode::Generic { .. }) => Some("XDP runs in generic mode".into()),
            (_, XdpMode::Native) => None,
        };
        let multi_buffer = program.takes_fragments() && link_mtu as usize + LINK_HEADER_BYTES > SEGMENT_BYTES;
        let queue = self.queues[0];
        let (bound, binding) = Binding { multi_buffer, copy_reason }
            .negotiate(|flags| Bound::new(umem, self.layout, self.interface, queue, flags, Order::First))
            .map_err(|cause| self.bind_error(queue, cause))?;
        if let (ZeroCopy::Require, Some(reason)) = (self.config.zero_copy, binding.copy_reason.clone()) {
            return Err(XskError::ZeroCopyUnavailable { interface: self.blame.interface(), reason });
        }
        Ok((bound, binding))
    }

    fn bind_error(&self, queue: u32, cause: io::Error) -> XskError {
        match cause.raw_os_error() {
            Some(libc::EBUSY) => XskError::QueueInUse { interface: self.blame.interface(), queue },
            _ => self.blame.system("bind an AF_XDP socket", cause, "see `dmesg`, or try copy mode"),
        }
    }

    fn connect(&self, socket: &Socket, queue: u32, program: &mut Program) -> Result<(), XskError> {
        if let Some(busy_poll) = self.config.busy_poll {
            socket.set_busy_poll(busy_poll).map_err(|cause| {
                self.blame.system("turn on busy polling", cause, "use a shorter time, or leave it off")
            })?;
        }
        program.set_socket(queue, socket.as_fd()).map_err(|error| self.blame.program(error))
    }

    fn report(&self, umem: &Umem, program: &Program, binding: Binding) -> XskReport {
        let (max_frame_bytes, frame_chunks) =
            if binding.multi_buffer { (MAX_FRAME_BYTES, 2) } else { (SINGLE_BUFFER_FRAME_BYTES, 1) };
        XskReport {
            xdp_mode: program.mode().clone(),
            xdp_fragments: program.takes_fragments(),
            zero_copy: binding.copy_reason.is_none(),
            copy_reason: binding.copy_reason,
            multi_buffer: binding.multi_buffer,
            huge_pages: umem.huge_pages,
            numa_node: self.nic.numa_node,
            queues: self.queues.clone(),
            max_frame_bytes,
            umem_bytes: umem.bytes(),
            receive_frames_per_queue: self.layout.receive_chunks as usize / frame_chunks,
        }
    }
}

fn check_queues(queues: &[u32], nic: &Nic, blame: &Blame) -> Result<(), XskError> {
    if queues.is_empty() {
        return Err(XskError::NoQueues);
    }
    for (position, &queue) in queues.iter().enumerate() {
        let interface = blame.interface();
        if queue >= nic.receive_queues {
            return Err(XskError::NoSuchQueue { interface, wanted: queue, queues: nic.receive_queues });
        }
        // The kernel would bind it, and then leave its transmit ring untouched for ever.
        if queue >= nic.transmit_queues {
            return Err(XskError::NoTransmitQueue { interface, queue });
        }
        if queues[..position].contains(&queue) {
            return Err(XskError::RepeatedQueue { queue });
        }
    }
    Ok(())
}

/// Names everything that is missing at once, where the kernel would give one bare EPERM at a time.
pub fn check_capabilities() -> Result<(), XskError> {
    let Ok(held) = rustix::thread::capabilities(None) else { return Ok(()) };
    let needed = [
        ("CAP_NET_RAW", CapabilitySet::NET_RAW),
        ("CAP_NET_ADMIN", CapabilitySet::NET_ADMIN),
        ("CAP_BPF", CapabilitySet::BPF | CapabilitySet::SYS_ADMIN),
    ];
    let missing: Vec<_> = needed
        .iter()
        .filter(|(_, any_of)| !held.effective.intersects(*any_of))
        .map(|(name, _)| *name)
        .collect();
    if missing.is_empty() { Ok(()) } else { Err(XskError::MissingCapability { missing: missing.join(", ") }) }
}

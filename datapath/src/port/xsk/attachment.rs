//! Opening an interface: the XDP program, and then its queues.
//!
//! The configuration and the capabilities are checked before the interface is touched, since
//! attaching a program restarts some NICs.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use xroce_xdp::{Program, StrippedTags};

use super::binding::Binding;
use super::plan::{Netdev, Plan, check_capabilities};
use super::queues::Queues;
use super::{ProgramDescriptors, XdpMode, XskConfig, XskError, XskPort, XskReport, ZeroCopy};
use crate::fork::{self, NotInherited};
use crate::netdev::Nic;
use crate::port::FramePool;
use crate::reserve::Claim;

/// Loading the program reads all the types of the kernel.
const LOADER_BYTES: usize = 48 << 20;

/// The XDP program on an open interface. Dropping this detaches it, unless it was [shared](Self::share).
pub struct Attachment {
    program: NotInherited<Mutex<Program>>,
    plan: Plan,
    queues: Queues,
}

impl Attachment {
    /// Steers RoCE frames for `address` to the ports: an IP address, a multicast group or a RoCEv1
    /// GID. Adding it twice is the same as once.
    pub fn add_address(&self, address: IpAddr, vlan: Option<u16>) -> Result<(), XskError> {
        self.program().add_address(address, vlan).map_err(|error| self.plan.blame.program(error))
    }

    /// Undoes [`add_address`](Self::add_address). An address that was never added is ignored.
    pub fn remove_address(&self, address: IpAddr, vlan: Option<u16>) -> Result<(), XskError> {
        self.program().remove_address(address, vlan).map_err(|error| self.plan.blame.program(error))
    }

    /// Has frames from these addresses dropped as forged.
    pub fn set_host_addresses(&self, addresses: &[IpAddr]) -> Result<(), XskError> {
        self.program().set_host_addresses(addresses).map_err(|error| self.plan.blame.program(error))
    }

    /// The modes that were granted, and why.
    pub fn report(&self) -> XskReport {
        let (Queues { binding, layout, bound, locked_bytes, huge_pages, .. }, program) =
            (&self.queues, self.program());
        let frame_chunks = 1 + usize::from(binding.multi_buffer);
        XskReport {
            xdp_mode: program.mode().clone(),
            xdp_fragments: program.takes_fragments(),
            zero_copy: binding.is_zero_copy(),
            copy_reason: binding.copy_reason.clone(),
            multi_buffer: binding.multi_buffer,
            huge_pages: *huge_pages,
            numa_node: self.plan.nic.numa_node,
            queues: bound.clone(),
            takes_all_queues: self.plan.config.queues.is_none(),
            max_frame_bytes: binding.max_frame_bytes(),
            umem_bytes: *locked_bytes,
            receive_frames_per_queue: layout.waiting_chunks() as usize / frame_chunks,
        }
    }

    /// Binds the queues that the interface has gained, unless only some were asked for, and returns their ports. It
    /// needs what opening did, and a thread in the interface's namespace.
    pub fn grow(&mut self, netdev: &Netdev) -> Result<Vec<XskPort>, XskError> {
        let plan = Plan::new(netdev, &self.plan.config)?;
        check_capabilities()?;
        let (_forks, program) =
            (fork::postpone(), self.program.get_mut().unwrap_or_else(PoisonError::into_inner));
        self.queues.grow(&plan, program)
    }

    /// Copies the program's descriptors for another process.
    pub fn share(&self) -> io::Result<Vec<NotInherited<OwnedFd>>> {
        let _forks = fork::postpone();
        Ok(self.program().share()?.into_iter().map(NotInherited::new).collect())
    }

    /// The chunks that the ports can send from where the application filled them.
    pub fn frame_pool(&self) -> &Arc<FramePool> {
        &self.queues.pool
    }

    fn program(&self) -> MutexGuard<'_, Program> {
        self.program.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl std::fmt::Debug for Attachment {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Attachment").field("report", &self.report()).finish_non_exhaustive()
    }
}

/// Opens an interface, with a port for each chosen queue. Nothing arrives until an address is
/// [added](Attachment::add_address).
pub fn open(netdev: &Netdev, config: &XskConfig) -> Result<(Attachment, Vec<XskPort>), XskError> {
    open_with(netdev, config, attach)
}

/// The same with the program of an earlier owner, whose report says how it is attached.
/// Attaching another would restart some NICs.
pub fn take_over(
    netdev: &Netdev,
    config: &XskConfig,
    (program, earlier): (&ProgramDescriptors, &XskReport),
) -> Result<(Attachment, Vec<XskPort>), XskError> {
    open_with(netdev, config, |Plan { blame, .. }| {
        let copy = |index: usize| {
            program[index].try_clone().map_err(|cause| blame.system("copy a descriptor", cause, "close some"))
        };
        let descriptors = [copy(0)?, copy(1)?, copy(2)?, copy(3)?, copy(4)?];
        Program::adopt(descriptors, earlier.xdp_mode.clone(), earlier.xdp_fragments)
            .map_err(|error| blame.program(error))
    })
}

fn attach(plan: &Plan) -> Result<Program, XskError> {
    let Plan { netdev, config, blame, nic, xdp, .. } = plan;
    let _loader =
        Claim::new(LOADER_BYTES).map_err(|cause| blame.system("load the XDP program", cause, ""))?;
    plan.check_vacant()?;
    let generic_reason = config.generic.then_some("generic mode was asked for").or(nic.facts().needs_generic);
    let gives_tags = xdp.is_some_and(|xdp| xdp.gives_vlan_tags);
    // Someone may have attached since we looked.
    let (program, tags) = Program::attach(netdev.ifindex, config.udp_port, gives_tags, generic_reason)
        .map_err(|error| plan.check_vacant().err().unwrap_or_else(|| blame.program(error)))?;
    // It stays off. A killed process could not turn it on again, and each change restarts some NICs.
    if tags == StrippedTags::Lost {
        Nic::stop_stripping(&netdev.name).map_err(|cause| {
            blame.system("stop the stripping of VLAN tags", cause, "try `ethtool -K IFACE rxvlan off`")
        })?;
    }
    Ok(program)
}

fn open_with(
    netdev: &Netdev,
    config: &XskConfig,
    program: impl FnOnce(&Plan) -> Result<Program, XskError>,
) -> Result<(Attachment, Vec<XskPort>), XskError> {
    let plan = Plan::new(netdev, config)?;
    check_capabilities()?;
    plan.layout(false)?;

    let _forks = fork::postpone();
    let mut program = program(&plan)?;
    // A driver may declare zero-copy only once it has a program.
    let plan = Plan::new(netdev, config)?;
    let copy_reason = match (config.zero_copy, program.mode(), plan.xdp) {
        (ZeroCopy::Never, ..) => Some("copy mode was asked for"),
        (_, XdpMode::Generic { .. }, _) => Some("XDP runs in generic mode"),
        (_, _, Some(xdp)) if !xdp.zero_copy => Some("the driver has no zero-copy"),
        _ => None,
    };
    let best =
        Binding { multi_buffer: program.takes_fragments(), copy_reason: copy_reason.map(str::to_owned) };
    let (queues, ports) = best.negotiate(plan.has_long_frames(), |binding| match &binding.copy_reason {
        Some(reason) if config.zero_copy == ZeroCopy::Require => {
            Err(XskError::ZeroCopyUnavailable { interface: plan.blame.interface(), reason: reason.clone() })
        }
        _ => Queues::open(&plan, binding, &mut program),
    })?;

    let descriptors = program.descriptors().map(|descriptor| descriptor.as_raw_fd()).collect();
    let program = NotInherited::with_descriptors(Mutex::new(program), descriptors);
    Ok((Attachment { program, plan, queues }, ports))
}

//! Binding an interface's queues.
//!
//! Each has a UMEM of its own, since the kernel keeps some 130 bytes for every chunk and every queue of a shared one.
//! Only those that transmit share theirs, and only with a frame pool. Each is filled before the next is bound: in
//! zero-copy mode an empty queue loses the host's traffic too.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll;
use xroce_xdp::Program;

use super::binding::Binding;
use super::layout::{CHUNK_BYTES, Layout};
use super::plan::Plan;
use super::port::Share;
use super::socket::{Bell, Bound, Order, Socket};
use super::umem::Umem;
use super::{XskError, XskPort};
use crate::fork::NotInherited;
use crate::port::FramePool;
use crate::reserve::Claim;

/// The tables beside the UMEM, for each of its chunks.
const BYTES_FOR_CHUNK: usize = 128;

/// What the queues that are bound so far have in common.
pub(super) struct Queues {
    pub binding: Binding,
    pub layout: Layout,
    /// In the order of the ports. Port `n` is worker `n`'s, counting round.
    pub bound: Vec<u32>,
    pub locked_bytes: usize,
    pub huge_pages: bool,
    /// The chunks that the ports can send from where the application filled them.
    pub pool: Arc<FramePool>,
    /// For each worker, the epoll of its queues that only receive. `poll` on a zero-copy socket interrupts the NIC,
    /// and this way it meets only those that are ready.
    bells: Vec<Arc<NotInherited<OwnedFd>>>,
}

impl Queues {
    /// Binds those of the plan.
    pub fn open(
        plan: &Plan,
        binding: &Binding,
        program: &mut Program,
    ) -> Result<(Self, Vec<XskPort>), XskError> {
        let mut queues = Self {
            binding: binding.clone(),
            layout: plan.layout(binding.is_zero_copy())?,
            bound: Vec::new(),
            locked_bytes: 0,
            huge_pages: true,
            pool: FramePool::on_heap(0),
            bells: Vec::new(),
        };
        let sharing = if plan.config.pool_chunks == 0 { 1 } else { plan.senders() };
        let mut ports = queues.bind(plan, &plan.queues[..sharing], program)?;
        ports.extend(queues.bind_rest(plan, program)?);
        keep_from_children(plan, &ports).map(|()| (queues, ports))
    }

    /// Binds those that a newer plan has besides, each as large as the others.
    pub fn grow(&mut self, plan: &Plan, program: &mut Program) -> Result<Vec<XskPort>, XskError> {
        plan.check_budget(plan.demand(false).bytes(self.layout))?;
        let before = (self.bound.len(), self.locked_bytes, self.bells.len());
        let ports =
            self.bind_rest(plan, program).and_then(|ports| keep_from_children(plan, &ports).map(|()| ports));
        ports.inspect_err(|_| {
            self.bound.truncate(before.0);
            self.locked_bytes = before.1;
            self.bells.truncate(before.2);
        })
    }

    fn bind_rest(&mut self, plan: &Plan, program: &mut Program) -> Result<Vec<XskPort>, XskError> {
        let mut ports = Vec::new();
        for &queue in plan.queues.iter().skip(self.bound.len()) {
            ports.extend(self.bind(plan, &[queue], program)?);
        }
        Ok(ports)
    }

    /// Binds queues on one new UMEM. The first UMEM has the pool.
    fn bind(&mut self, plan: &Plan, queues: &[u32], program: &mut Program) -> Result<Vec<XskPort>, XskError> {
        let (blame, is_first) = (&plan.blame, self.bound.is_empty());
        let layout =
            if self.bound.len() < plan.senders() { self.layout } else { self.layout.without_transmit() };
        let first_lent = layout.chunks() * queues.len() as u32;
        let lent = first_lent..first_lent + if is_first { plan.config.pool_chunks } else { 0 };
        let _tables = Claim::new(lent.end as usize * BYTES_FOR_CHUNK)
            .map_err(|cause| blame.system("keep track of frames", cause, ""))?;
        let umem = self.register(plan, layout, (first_lent, lent.end))?;
        let flags = self.binding.flags();
        let bind = |umem: &Umem, queue, order| {
            Bound::new(umem, layout, &plan.netdev.name, queue, flags, order)
                .map_err(|cause| bind_error(plan, queue, cause))
        };
        let first = bind(&umem, queues[0], Order::First)?;
        let descriptor = first.raw_descriptor();
        let (umem, arena) = umem.share(descriptor);
        // SAFETY: the UMEM has these chunks behind those of its last queue.
        let pool = unsafe { FramePool::new(arena.clone(), lent) };
        if is_first {
            self.pool = Arc::clone(&pool);
        }
        let (mut first, mut ports) = (Some(first), Vec::new());
        for (index, &queue) in (0..).zip(queues) {
            let bound = first.take().map_or_else(|| bind(&umem, queue, Order::Later(descriptor)), Ok)?;
            let socket = self.prepare(plan, Socket::new(bound, umem.clone(), layout), queue, program)?;
            let (arena, pool, max_frame_bytes) =
                (arena.clone(), pool.clone(), self.binding.max_frame_bytes());
            let share =
                Share { queue, arena, layout, first_chunk: index * layout.chunks(), pool, max_frame_bytes };
            // SAFETY: the socket is new and on the arena's UMEM, and each index has its own chunks.
            ports.push(unsafe { XskPort::new(socket, share) });
            self.bound.push(queue);
        }
        Ok(ports)
    }

    /// Rounding up to huge pages may take a UMEM's part of what the budget has left over.
    fn register(
        &mut self,
        plan: &Plan,
        layout: Layout,
        (ports_chunks, chunks): (u32, u32),
    ) -> Result<Umem, XskError> {
        let (bytes, all_bytes) = (chunks as usize * CHUNK_BYTES, plan.demand(false).bytes(self.layout));
        let over = plan.budget_bytes(self.binding.is_zero_copy()).saturating_sub(all_bytes)
            / (all_bytes / CHUNK_BYTES);
        let huge_bytes =
            if plan.config.huge_pages { bytes.saturating_add(over * ports_chunks as usize) } else { 0 };
        let umem = Umem::new(layout, bytes..=huge_bytes, plan.nic.numa_node).map_err(|cause| match cause
            .raw_os_error()
        {
            Some(libc::ENOBUFS) => plan.over_limit(all_bytes),
            _ => plan.blame.system("register memory for frames", cause, "try a lower memory budget"),
        })?;
        (self.locked_bytes, self.huge_pages) =
            (self.locked_bytes + umem.bytes(), self.huge_pages && umem.huge_pages);
        Ok(umem)
    }

    fn prepare(
        &mut self,
        plan: &Plan,
        mut socket: Socket,
        queue: u32,
        program: &mut Program,
    ) -> Result<Socket, XskError> {
        let blame = &plan.blame;
        if self.bound.is_empty() {
            socket.report(program.count_refusals().map_err(|error| blame.program(error))?);
        }
        if let Some(busy_poll) = plan.config.busy_poll {
            socket.set_busy_poll(busy_poll).map_err(|cause| {
                blame.system("turn on busy polling", cause, "use a shorter time, or leave it off")
            })?;
        }
        if let Some(later) = self.bound.len().checked_sub(plan.senders()) {
            let bell = self.join_bell(later % plan.senders(), &socket);
            socket.bell = bell
                .map_err(|cause| blame.system("watch a queue", cause, "raise fs.epoll.max_user_watches"))?;
        }
        program.set_socket(queue, socket.as_fd()).map_err(|error| blame.program(error)).map(|()| socket)
    }

    fn join_bell(&mut self, worker: usize, socket: &Socket) -> io::Result<Bell> {
        let is_new = worker == self.bells.len();
        if is_new {
            self.bells.push(Arc::new(NotInherited::new(epoll::create(epoll::CreateFlags::CLOEXEC)?)));
        }
        let bell = &self.bells[worker];
        epoll::add(bell.as_fd(), socket.as_fd(), epoll::EventData::new_u64(0), epoll::EventFlags::IN)?;
        Ok(if is_new { Bell::Group(Arc::clone(bell)) } else { Bell::Others })
    }
}

fn keep_from_children(plan: &Plan, ports: &[XskPort]) -> Result<(), XskError> {
    Socket::keep_rings_from_children(ports.iter().map(XskPort::rings))
        .map_err(|cause| plan.blame.system("find the rings' mappings", cause, "mount /proc"))
}

fn bind_error(plan: &Plan, queue: u32, cause: io::Error) -> XskError {
    match cause.raw_os_error() {
        Some(libc::EBUSY) => XskError::QueueInUse { interface: plan.blame.interface(), queue },
        _ => plan.blame.system("bind an AF_XDP socket", cause, "see `dmesg`, or try copy mode"),
    }
}

//! `rdma_cm_id`: its fields and its life.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::net::IpAddr;
use std::ptr::null_mut;
use std::sync::Arc;

use xroce::cm::{self, PortSpace};
use xroce_datapath::fork;
use xroce_datapath::reserve::Claim;
use xroce_datapath::sync::{Mutex, MutexGuard};

use super::channel::EventChannel;
use super::stage::Stage;
use super::twin::{self, Twin};
use super::{address, devices, event, registry};
use crate::abi::{Argument, Errno, Pointee, Result, sys};
use crate::ibverbs::query::PARTITION_KEY;
use crate::interpose::keeping_errno;

/// The fields of `rdma_cm_id`, which the program may read and write between calls, and then our own.
#[repr(C)]
pub(crate) struct CmId {
    pub(super) verbs: Cell<*mut sys::ibv_context>,
    pub(super) channel: Cell<*mut sys::rdma_event_channel>,
    pub(super) context: Cell<*mut c_void>,
    pub(super) qp: Cell<*mut sys::ibv_qp>,
    pub(super) route: Cell<sys::rdma_route>,
    pub(super) ps: sys::rdma_port_space,
    pub(super) port_num: Cell<u8>,
    pub(super) event: Cell<*mut sys::rdma_cm_event>,
    pub(super) send: OwnQueue,
    pub(super) receive: OwnQueue,
    pub(super) srq: Cell<*mut sys::ibv_srq>,
    pub(super) pd: Cell<*mut sys::ibv_pd>,
    pub(super) qp_type: sys::ibv_qp_type,

    private: Private,

    pub(super) id: cm::Id,
    /// The twin, once that has the id's calls.
    pub(super) kernels: Cell<*mut sys::rdma_cm_id>,
    path_record: Cell<sys::ibv_sa_path_rec>,
    hidden: Mutex<Hidden>,
    fork_generation: u64,
}

const _: () = {
    assert!(offset_of!(CmId, route) == offset_of!(sys::rdma_cm_id, route));
    assert!(offset_of!(CmId, event) == offset_of!(sys::rdma_cm_id, event));
    assert!(offset_of!(CmId, receive) == offset_of!(sys::rdma_cm_id, recv_cq_channel));
    assert!(offset_of!(CmId, qp_type) == offset_of!(sys::rdma_cm_id, qp_type));
    assert!(offset_of!(CmId, private) == size_of::<sys::rdma_cm_id>() && offset_of!(CmId, private) == 416);
    assert!(offset_of!(CmId, private.is_synchronous) == 448);
};

/// What the system's rsocket reads behind an id, in every release from 28 to 65.
#[derive(Default)]
#[repr(C)]
pub(super) struct Private {
    /// With none, it takes the smallest limits of the kernel's devices, or if there are none, of xroce's.
    _device: usize,
    _unread: [u64; 3],
    is_synchronous: Cell<c_int>,
}

/// A completion queue that was made for the id because the program gave none.
#[derive(Default)]
#[repr(C)]
pub(super) struct OwnQueue {
    pub channel: Cell<*mut sys::ibv_comp_channel>,
    pub cq: Cell<*mut sys::ibv_cq>,
}

#[derive(Default)]
pub(super) struct Hidden {
    pub stage: Stage,
    /// The channel of a synchronous id, whose calls wait for their own events.
    pub own_channel: Option<Arc<EventChannel>>,
    /// Where a request's events will go once it is accepted. Until then they would carry the listener's context.
    pub unaccepted: Option<cm::Channel>,
    /// Whether the program has set `RDMA_OPTION_ID_AFONLY`.
    pub has_chosen_families: bool,
    pub local_ece: cm::Ece,
    pub remote_ece: cm::Ece,
    pub groups: Vec<Group>,
    /// How many receives this side lets the peer find missing; see `rdma_init_qp_attr`.
    pub offered_rnr_retries: Option<u8>,
    pub offered_responder_resources: u8,
    /// The size of the id's shared receive queue, which its own completion queue must match.
    pub shared_receives: u32,
    /// The queue pair that `rdma_get_request` gives each new id.
    pub template: Option<(*mut sys::ibv_pd, sys::ibv_qp_init_attr)>,
    pub twin: Option<Twin>,
    /// None for an id that a peer's request made, whose connection has claimed for it.
    pub memory: Claim,
}

/// A multicast group that the id has joined.
#[derive(Clone, Copy)]
pub(super) struct Group {
    pub address: IpAddr,
    pub context: *mut c_void,
    pub send_only: bool,
    pub is_announced: bool,
    pub attached: bool,
}

impl Pointee for CmId {
    type C = sys::rdma_cm_id;

    fn check(&self) -> Result<()> {
        if self.is_inherited() {
            return Err(Errno(libc::EIO)
                .because("a forked child cannot use its parent's ids; create new ones in the child"));
        }
        Ok(())
    }

    unsafe fn is_systems(id: *mut Self::C) -> bool {
        // SAFETY: every id that the program has is one of these.
        let id = unsafe { &*id.cast::<Self>() };
        id.is_kernels() && !id.is_inherited()
    }

    unsafe fn lend<R>(id: *mut Self::C, call: impl FnOnce(*mut Self::C) -> R) -> R {
        // SAFETY: as above.
        unsafe { &*id.cast::<Self>() }.lend(call)
    }
}

/// An id in a call that concerns more than its twin, and so stays here.
pub(crate) struct Whole<'a>(pub &'a CmId);

impl Argument for Whole<'_> {
    type Raw = *mut sys::rdma_cm_id;

    unsafe fn from_c(raw: Self::Raw) -> Result<Self> {
        // SAFETY: the caller's promise is passed on.
        unsafe { Argument::from_c(raw) }.map(Self)
    }
}

/// Where an id's events go.
pub(super) enum IdChannel<'a> {
    Programs(&'a EventChannel),
    /// The id is synchronous.
    Own(Arc<EventChannel>),
}

impl<'a> IdChannel<'a> {
    pub fn new(given: Option<&'a EventChannel>) -> Result<Self> {
        given.map_or_else(|| EventChannel::new().map(Self::Own), |given| Ok(Self::Programs(given)))
    }

    pub fn get(&self) -> &EventChannel {
        match self {
            Self::Programs(channel) => channel,
            Self::Own(channel) => channel,
        }
    }
}

impl registry::Hold {
    pub(super) fn id(&self) -> &CmId {
        // SAFETY: only a `CmId` is registered, and it is not freed while there is a hold on it.
        unsafe { &*self.id.cast() }
    }
}

impl CmId {
    /// Gives `id` to C, until `rdma_destroy_id`. With no channel it is synchronous.
    pub(super) fn publish<'a>(
        id: cm::Id,
        ps: sys::rdma_port_space,
        channel: Option<&EventChannel>,
        context: *mut c_void,
    ) -> Result<&'a Self> {
        let channel = IdChannel::new(channel)?;
        let published = Box::leak(Box::new(Self {
            verbs: Cell::default(),
            channel: Cell::default(),
            context: Cell::new(context),
            qp: Cell::default(),
            route: Cell::default(),
            ps,
            port_num: Cell::default(),
            event: Cell::default(),
            send: OwnQueue::default(),
            receive: OwnQueue::default(),
            srq: Cell::default(),
            pd: Cell::default(),
            qp_type: match ps {
                sys::RDMA_PS_UDP | sys::RDMA_PS_IPOIB => sys::IBV_QPT_UD,
                _ => sys::IBV_QPT_RC,
            },
            private: Private::default(),
            id,
            kernels: Cell::default(),
            path_record: Cell::default(),
            hidden: Mutex::default(),
            fork_generation: fork::generation(),
        }));
        if published.id.peer_address().is_some() {
            published.enter(Stage::Connecting);
            published.hidden().unaccepted = Some(channel.get().events.clone());
        }
        published.refresh();
        registry::register(published.id.key(), published.as_c());
        published.report_to(channel);
        Ok(published)
    }

    /// Publishes the id of a request that reached this listener.
    pub(super) fn offspring<'a>(&self, id: cm::Id) -> Result<&'a Self> {
        Self::publish(id, self.ps, (!self.is_synchronous()).then(|| self.event_channel()), self.context.get())
    }

    /// What an id has for its key if it is the kernel's from the start.
    pub(super) fn stand_in() -> cm::Id {
        cm::Id::new(Vec::new(), PortSpace::Tcp)
    }

    /// # Safety
    ///
    /// The id must be one that was published, and that nothing uses afterwards.
    pub(super) unsafe fn destroy(id: *mut sys::rdma_cm_id) -> Result<()> {
        // SAFETY: as the caller promises.
        let published = unsafe { id.cast::<Self>().as_ref() }.ok_or(Errno::INVALID)?;
        if published.is_inherited() {
            return Ok(());
        }
        published.acknowledge_own_event();
        registry::unregister(published.id.key(), id);
        // Whoever takes an event of the twin's follows it to this id, so the twin goes first.
        let twin = published.hidden().twin.take();
        drop(twin);
        // SAFETY: `publish` leaked this box, and now no event refers to it either.
        drop(unsafe { Box::from_raw(id.cast::<Self>()) });
        Ok(())
    }

    pub(super) fn report_to(&self, channel: IdChannel) {
        let (mut hidden, events) = (self.hidden(), &channel.get().events);
        self.channel.set(channel.get().as_c());
        match &mut hidden.unaccepted {
            Some(later) => {
                self.id.leave_backlog();
                *later = events.clone();
            }
            None => self.id.report_to(events),
        }
        hidden.own_channel = match channel {
            IdChannel::Programs(_) => None,
            IdChannel::Own(channel) => Some(channel),
        };
        self.private.is_synchronous.set(hidden.own_channel.is_some().into());
    }

    pub(super) fn own_channel(&self) -> Option<Arc<EventChannel>> {
        self.hidden().own_channel.clone()
    }

    pub(super) fn acknowledge_own_event(&self) {
        // SAFETY: an event that the id holds is the library's to acknowledge.
        let _ = unsafe { event::acknowledge(self.event.replace(null_mut())) };
    }

    pub(super) fn event_channel(&self) -> &EventChannel {
        // SAFETY: an id's channel is a live `EventChannel`.
        unsafe { &*self.channel.get().cast() }
    }

    /// Lets a request's events through.
    pub(super) fn start_reporting(&self) {
        self.hidden().unaccepted.take().inspect(|channel| self.id.report_to(channel));
    }

    /// For a call that causes an event, on which another thread may destroy the id before the call has returned.
    pub(super) fn stay(&self) -> Option<registry::Hold> {
        registry::hold(self.id.key())
    }

    pub(super) fn hidden(&self) -> MutexGuard<'_, Hidden> {
        self.hidden.lock()
    }

    pub(super) fn stage(&self) -> Stage {
        self.hidden().stage
    }

    pub(super) fn enter(&self, stage: Stage) {
        self.hidden().stage = stage;
    }

    fn is_inherited(&self) -> bool {
        self.fork_generation != fork::generation()
    }

    pub(super) fn is_synchronous(&self) -> bool {
        self.private.is_synchronous.get() != 0
    }

    pub(super) fn is_datagram(&self) -> bool {
        self.qp_type == sys::IBV_QPT_UD
    }

    pub(super) fn is_kernels(&self) -> bool {
        !self.kernels.get().is_null()
    }

    /// Makes a call on the twin of an id that is the kernel's, and shows its effects here.
    pub(super) fn lend<R>(&self, call: impl FnOnce(*mut sys::rdma_cm_id) -> R) -> R {
        let stays = self.stay();
        // SAFETY: the id keeps its twin alive.
        let outcome = unsafe { twin::lend(self.as_c(), self.kernels.get(), call) };
        keeping_errno(|| {
            self.copy_addresses();
            drop(stays);
        });
        outcome
    }

    /// Shows the twin's device, addresses and route.
    pub(super) fn copy_addresses(&self) {
        let _in_turn = self.hidden();
        // SAFETY: the twin is alive.
        let Some(twin) = (unsafe { self.kernels.get().as_ref() }) else { return };
        if self.verbs.replace(twin.verbs) != twin.verbs || self.pd.get().is_null() {
            self.pd.set(twin.pd);
        }
        self.route.set(twin.route);
        self.port_num.set(twin.port_num);
    }

    /// Brings the device, addresses and route that the program sees up to date.
    pub(super) fn refresh(&self) {
        let (local, peer) = (self.id.local_address(), self.id.peer_address());
        let mut route = sys::rdma_route::default();
        route.addr.__bindgen_anon_1.src_storage = address::to_c(local).0;
        route.addr.__bindgen_anon_2.dst_storage = address::to_c(peer).0;
        if peer.is_none() {
            route.addr.__bindgen_anon_2.dst_storage =
                sys::sockaddr_storage { ss_family: address::to_c(local).0.ss_family, ..Default::default() };
        }
        if let Some(opened) = self.id.device().and_then(|(device, _)| devices::find(&device)) {
            if self.verbs.replace(opened.context.as_c()) != opened.context.as_c() {
                self.pd.set(opened.pd);
            }
            self.port_num.set(1);
            let [sgid, dgid] = [local, peer].map(|it| it.map(|it| address::gid(it.ip())).unwrap_or_default());
            route.addr.addr.ibaddr = sys::rdma_ib_addr { sgid, dgid, pkey: PARTITION_KEY };
            if let Some(way) = self.id.route().filter(|_| self.stage() >= Stage::Routed) {
                self.path_record.set(path_record(sgid, dgid, way));
                (route.path_rec, route.num_paths) = (self.path_record.as_ptr(), 1);
            }
        }
        self.route.set(route);
    }
}

fn path_record(sgid: sys::ibv_gid, dgid: sys::ibv_gid, route: cm::Route) -> sys::ibv_sa_path_rec {
    const EXACTLY: u8 = 2;
    sys::ibv_sa_path_rec {
        sgid,
        dgid,
        flow_label: route.flow_label.to_be(),
        hop_limit: route.hop_limit,
        traffic_class: route.traffic_class,
        reversible: 1,
        numb_path: 1,
        pkey: PARTITION_KEY,
        sl: route.service_level,
        mtu_selector: EXACTLY,
        mtu: route.mtu as u8,
        rate_selector: EXACTLY,
        packet_life_time_selector: EXACTLY,
        packet_life_time: route.ack_timeout.saturating_sub(1),
        ..Default::default()
    }
}

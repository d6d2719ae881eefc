//! `rdma_cm_id`: its life and its addresses.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use xroce::cm::{self, PortSpace};
use xroce_datapath::fork;
use xroce_datapath::reserve::Claim;
use xroce_datapath::sync::{Mutex, MutexGuard};

use super::channel::EventChannel;
use super::stage::Stage;
use super::{address, devices, registry, returning};
use crate::abi::{Errno, MinusOne, OrZero, Pointee, Result, claim_memory, sys};

/// What an id may need once it exists: its part of each table, its port and its events.
const LATER_BYTES: usize = 2048;

/// The fields of `rdma_cm_id`, which the program may read and write between calls, and then our own.
#[repr(C)]
pub(crate) struct CmId {
    pub(super) verbs: Cell<*mut sys::ibv_context>,
    pub(super) channel: Cell<*mut sys::rdma_event_channel>,
    pub(super) context: Cell<*mut c_void>,
    pub(super) qp: Cell<*mut sys::ibv_qp>,
    route: Cell<sys::rdma_route>,
    pub(super) ps: sys::rdma_port_space,
    port_num: Cell<u8>,
    pub(super) event: Cell<*mut sys::rdma_cm_event>,
    pub(super) send: OwnQueue,
    pub(super) receive: OwnQueue,
    pub(super) srq: Cell<*mut sys::ibv_srq>,
    pub(super) pd: Cell<*mut sys::ibv_pd>,
    pub(super) qp_type: sys::ibv_qp_type,

    pub(super) id: cm::Id,
    path_record: Cell<sys::ibv_sa_path_rec>,
    hidden: Mutex<Hidden>,
    fork_generation: u64,
}

const _: () = {
    assert!(offset_of!(CmId, route) == offset_of!(sys::rdma_cm_id, route));
    assert!(offset_of!(CmId, event) == offset_of!(sys::rdma_cm_id, event));
    assert!(offset_of!(CmId, receive) == offset_of!(sys::rdma_cm_id, recv_cq_channel));
    assert!(offset_of!(CmId, qp_type) == offset_of!(sys::rdma_cm_id, qp_type));
    assert!(offset_of!(CmId, id) == size_of::<sys::rdma_cm_id>());
};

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
    /// None for an id that a peer's request made, whose connection has claimed for it.
    _memory: Claim,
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
        let own_channel = channel.is_none().then(EventChannel::new).transpose()?;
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
            qp_type: if ps == sys::RDMA_PS_UDP { sys::IBV_QPT_UD } else { sys::IBV_QPT_RC },
            id,
            path_record: Cell::default(),
            hidden: Mutex::default(),
            fork_generation: fork::generation(),
        }));
        let is_request = published.id.peer_address().is_some();
        published.enter(if is_request { Stage::Connecting } else { Stage::Idle });
        published.refresh();
        registry::register(published.id.key(), published.as_c());
        published.report_to(channel, own_channel, is_request);
        Ok(published)
    }

    pub(super) fn create<'a>(
        channel: Option<&EventChannel>,
        context: *mut c_void,
        ps: sys::rdma_port_space,
    ) -> Result<&'a Self> {
        let space = match ps {
            sys::RDMA_PS_TCP => PortSpace::Tcp,
            sys::RDMA_PS_UDP => PortSpace::Udp,
            _ => {
                let is_known = matches!(ps, sys::RDMA_PS_IB | sys::RDMA_PS_IPOIB);
                return Err(if is_known { Errno::UNSUPPORTED } else { Errno::INVALID }.because(
                    format_args!("port space {ps:#x} is not supported; use RDMA_PS_TCP or RDMA_PS_UDP"),
                ));
            }
        };
        let devices = devices::all()?.iter().map(|opened| opened.context.device.clone()).collect();
        let memory = claim_memory(LATER_BYTES)?;
        let published = Self::publish(cm::Id::new(devices, space), ps, channel, context)?;
        published.hidden()._memory = memory;
        Ok(published)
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
        // SAFETY: `publish` leaked this box, and now no event refers to it either.
        drop(unsafe { Box::from_raw(id.cast::<Self>()) });
        Ok(())
    }

    fn report_to(
        &self,
        channel: Option<&EventChannel>,
        own_channel: Option<Arc<EventChannel>>,
        is_held: bool,
    ) {
        let mut hidden = self.hidden();
        if let Some(channel) = channel.or(own_channel.as_deref()) {
            self.channel.set(channel.as_c());
            if is_held || hidden.unaccepted.is_some() {
                self.id.leave_backlog();
                hidden.unaccepted = Some(channel.events.clone());
            } else {
                self.id.report_to(&channel.events);
            }
        }
        hidden.own_channel = own_channel;
    }

    /// Lets a request's events through.
    pub(super) fn start_reporting(&self) {
        self.hidden().unaccepted.take().inspect(|channel| self.id.report_to(channel));
    }

    pub(super) fn hidden(&self) -> MutexGuard<'_, Hidden> {
        self.hidden.lock()
    }

    fn is_inherited(&self) -> bool {
        self.fork_generation != fork::generation()
    }

    pub(super) fn is_synchronous(&self) -> bool {
        self.hidden().own_channel.is_some()
    }

    pub(super) fn is_datagram(&self) -> bool {
        self.qp_type == sys::IBV_QPT_UD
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
            route.addr.addr.ibaddr = sys::rdma_ib_addr { sgid, dgid, pkey: 0xffff };
            if let Some(way) = self.id.route().filter(|_| self.stage() >= Stage::Routed) {
                self.path_record.set(path_record(sgid, dgid, way));
                (route.path_rec, route.num_paths) = (self.path_record.as_ptr(), 1);
            }
        }
        self.route.set(route);
    }

    pub(super) fn bind(&self, address: SocketAddr) -> Result<()> {
        if address.is_ipv6() && !self.hidden().has_chosen_families {
            let setting = std::fs::read("/proc/sys/net/ipv6/bindv6only");
            self.id.configure(|it| it.ipv6_only = setting.is_ok_and(|text| text.starts_with(b"1")));
        }
        self.id.bind(address).map_err(|error| match (error.errno(), address.port()) {
            // libfabric tries each of the host's addresses so.
            (code @ libc::ENODEV, 0) => Errno(code),
            _ => error.into(),
        })?;
        self.enter(Stage::Bound);
        self.refresh();
        Ok(())
    }

    pub(super) fn resolve_address(
        &self,
        source: Option<SocketAddr>,
        peer: SocketAddr,
        timeout: Duration,
    ) -> Result<()> {
        self.require(&[Stage::Idle, Stage::Bound], "resolve an address")?;
        // The event may be taken before the call returns.
        let before = std::mem::replace(&mut self.hidden().stage, Stage::Addressed);
        self.id.resolve_address(source, peer, timeout).inspect_err(|_| self.enter(before))?;
        self.complete()
    }

    pub(super) fn resolve_route(&self) -> Result<()> {
        self.id.resolve_route()?;
        self.complete()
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
        pkey: 0xffff,
        sl: route.service_level,
        mtu_selector: EXACTLY,
        mtu: route.mtu as u8,
        rate_selector: EXACTLY,
        packet_life_time_selector: EXACTLY,
        packet_life_time: route.ack_timeout.saturating_sub(1),
        ..Default::default()
    }
}

export! {
    "RDMACM_1.0":

    fn rdma_create_id(
        channel: Option<&EventChannel>,
        result: &mut *mut sys::rdma_cm_id,
        context: *mut c_void,
        ps: u32,
    ) -> MinusOne {
        *result = CmId::create(channel, context, ps)?.as_c();
        Ok(())
    }

    fn rdma_destroy_id(id: *mut sys::rdma_cm_id) -> MinusOne {
        // SAFETY: the program gives the id up.
        unsafe { CmId::destroy(id) }
    }

    fn rdma_migrate_id(id: &CmId, channel: Option<&EventChannel>) -> MinusOne {
        if channel.is_none() && id.is_synchronous() {
            return Err(Errno::INVALID);
        }
        let own_channel = channel.is_none().then(EventChannel::new).transpose()?;
        id.acknowledge_own_event();
        registry::when_acknowledged(id.id.key(), || id.report_to(channel, own_channel, false));
        Ok(())
    }

    fn rdma_bind_addr(id: &CmId, address: SocketAddr) -> MinusOne {
        id.bind(address)
    }

    fn rdma_listen(id: &CmId, backlog: c_int) -> MinusOne {
        id.require(&[Stage::Idle, Stage::Bound], "listen")?;
        id.id.outlive_devices(returning::follow_devices);
        id.id.listen(backlog.try_into().unwrap_or(0))?;
        id.enter(Stage::Listening);
        if id.id.device().is_none() {
            returning::note_listener(id.id.key());
        }
        id.refresh();
        Ok(())
    }

    fn rdma_resolve_addr(id: &CmId, source: Option<SocketAddr>, peer: SocketAddr, timeout_ms: c_int) -> MinusOne {
        id.resolve_address(source, peer, Duration::from_millis(timeout_ms.try_into().unwrap_or(u64::MAX)))
    }

    fn rdma_resolve_route(id: &CmId, _timeout_ms: c_int) -> MinusOne {
        id.resolve_route()
    }

    fn rdma_get_src_port(id: &CmId) -> OrZero<u16> {
        Ok(id.id.local_address().map_or(0, |address| address.port().to_be()))
    }

    fn rdma_get_dst_port(id: &CmId) -> OrZero<u16> {
        Ok(id.id.peer_address().map_or(0, |address| address.port().to_be()))
    }
}

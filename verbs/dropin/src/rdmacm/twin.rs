//! Ids on the kernel's devices.
//!
//! An id has no device until it has an address, so the program always gets one of xroce's. If the address turns out not
//! to be xroce's, the id gets a twin in the system's librdmacm, which from then on takes its calls. An id on the wildcard
//! address needs both. A twin never waits: a synchronous id does that itself, on its one channel.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, OnceLock};

use super::address;
use super::bridge::Bridge;
use super::channel::EventChannel;
use super::id::CmId;
use super::registry::{self, Hold};
use crate::abi::sys::{self, rdma_cm_event, rdma_cm_id, rdma_event_channel, sockaddr};
use crate::abi::{Errno, MinusOne, OrZero, Pointee, Result, slice, succeeded, system};

kernel_calls! {
    "RDMACM_1.0":
    fn rdma_create_event_channel() -> *mut rdma_event_channel;
    fn rdma_destroy_event_channel(channel: *mut rdma_event_channel) -> ();
    fn rdma_create_id(channel: *mut rdma_event_channel, id: &mut *mut rdma_cm_id, context: *mut c_void, ps: u32) -> MinusOne;
    fn rdma_destroy_id(id: *mut rdma_cm_id) -> MinusOne;
    fn rdma_migrate_id(id: *mut rdma_cm_id, channel: *mut rdma_event_channel) -> MinusOne;
    fn rdma_set_option(id: *mut rdma_cm_id, level: u32, name: u32, value: *const u8, bytes: usize) -> MinusOne;
    fn rdma_bind_addr(id: *mut rdma_cm_id, address: *const sockaddr) -> MinusOne;
    fn rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> MinusOne;
    fn rdma_get_src_port(id: *mut rdma_cm_id) -> OrZero<u16>;
    fn rdma_resolve_addr(id: *mut rdma_cm_id, source: *const sockaddr, peer: *const sockaddr, timeout_ms: c_int) -> MinusOne;
    fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> MinusOne;
}

/// Whether the kernel has a connection manager, and devices for it.
///
/// The first call has the system's librdmacm list the devices, so it must come before rsocket makes it do that:
/// rsocket's list would have xroce's, whose GUIDs it could take for a kernel device's.
pub(super) fn is_possible() -> bool {
    static IS_POSSIBLE: OnceLock<bool> = OnceLock::new();
    // SAFETY: a channel that was just made is destroyed.
    let opens = || unsafe {
        system_symbol!("RDMACM_1.0", rdma_create_event_channel).find::<fn()>().is_some()
            && NonNull::new(kernel::rdma_create_event_channel())
                .map(|channel| kernel::rdma_destroy_event_channel(channel.as_ptr()))
                .is_some()
    };
    *IS_POSSIBLE.get_or_init(|| system::has_devices() && opens())
}

/// An id of the system's, whose context is the program's id.
pub(super) struct Twin {
    id: *mut rdma_cm_id,
    bridge: Arc<Bridge>,
}

impl Twin {
    pub fn bind(&self, address: *const sockaddr) -> Result<()> {
        // SAFETY: the id is alive, and the address is the program's or a whole one.
        succeeded(unsafe { kernel::rdma_bind_addr(self.id, address) })
    }

    /// Returns the port that it got.
    pub fn bind_to(&self, address: SocketAddr) -> Result<u16> {
        self.bind(std::ptr::from_ref(&address::to_c(Some(address)).0).cast())?;
        // SAFETY: the id is alive.
        Ok(u16::from_be(unsafe { kernel::rdma_get_src_port(self.id) }))
    }

    pub fn listen(&self, backlog: c_int) -> Result<()> {
        // SAFETY: the id is alive.
        succeeded(unsafe { kernel::rdma_listen(self.id, backlog) })
    }

    pub fn set_option(&self, name: u32, value: &[u8]) -> Result<()> {
        // SAFETY: the id is alive.
        succeeded(unsafe {
            kernel::rdma_set_option(self.id, sys::RDMA_OPTION_ID, name, value.as_ptr(), value.len())
        })
    }

    pub fn migrate(&mut self, channel: &EventChannel) -> Result<()> {
        let bridge = channel.bridge()?;
        if !Arc::ptr_eq(&bridge, &self.bridge) {
            // SAFETY: the id and the channel are alive.
            succeeded(unsafe { kernel::rdma_migrate_id(self.id, bridge.channel) })?;
            std::mem::replace(&mut self.bridge, bridge).follow();
            self.bridge.follow();
        }
        Ok(())
    }
}

impl Drop for Twin {
    fn drop(&mut self) {
        // SAFETY: nothing uses the id afterwards. The call waits for any event of its that is being taken.
        unsafe {
            follow_queue_pair(self.id, null_mut());
            kernel::rdma_destroy_id(self.id);
        }
        self.bridge.follow();
    }
}

impl CmId {
    /// A twin with the options that the program has set so far.
    pub(super) fn make_twin(&self) -> Result<Twin> {
        let (bridge, mut id) = (self.event_channel().bridge()?, null_mut());
        // SAFETY: the channel is alive.
        succeeded(unsafe { kernel::rdma_create_id(bridge.channel, &mut id, self.as_c().cast(), self.ps) })?;
        let (twin, options) = (Twin { id, bridge }, self.id.options());
        let int = |flag: bool| c_int::from(flag).to_ne_bytes().to_vec();
        let set = [
            (sys::RDMA_OPTION_ID_TOS, (options.traffic_class != 0).then(|| vec![options.traffic_class])),
            (sys::RDMA_OPTION_ID_ACK_TIMEOUT, options.ack_timeout.map(|code| vec![code])),
            (sys::RDMA_OPTION_ID_REUSEADDR, options.reuse_address.then(|| int(true))),
            (sys::RDMA_OPTION_ID_AFONLY, self.hidden().has_chosen_families.then(|| int(options.ipv6_only))),
        ];
        set.into_iter()
            .try_for_each(|(name, value)| value.map_or(Ok(()), |it| twin.set_option(name, &it)))?;
        Ok(twin)
    }

    pub(super) fn is_kernels(&self) -> bool {
        !self.kernels.get().is_null()
    }

    /// Makes the id the kernel's for good.
    pub(super) fn hand_over(&self, twin: Twin) {
        self.kernels.set(twin.id);
        self.hidden().twin = Some(twin);
        self.copy_addresses();
    }

    /// Resolves an address that no xroce device leads to.
    pub(super) fn resolve_by_twin(
        &self,
        source: *const sockaddr,
        peer: *const sockaddr,
        timeout_ms: c_int,
    ) -> Result<()> {
        let bound = self.hidden().twin.take();
        let was_bound = bound.is_some();
        let twin = bound.map_or_else(|| self.make_twin(), Ok)?;
        // The event may be taken before the call returns. The route stays for now, since `peer` may point into it.
        self.kernels.set(twin.id);
        self.hidden().twin = Some(twin);
        // SAFETY: the twin is alive, and the addresses are the program's.
        let outcome =
            self.lend(|twin| succeeded(unsafe { kernel::rdma_resolve_addr(twin, source, peer, timeout_ms) }));
        if outcome.is_err() {
            self.kernels.set(null_mut());
            let unused = if was_bound { None } else { self.hidden().twin.take() };
            drop(unused);
            self.refresh();
        }
        outcome
    }

    /// Makes a call on the twin, which sees the objects that the program has put on the id, and may make or destroy some.
    pub(super) fn lend<R>(&self, call: impl FnOnce(*mut rdma_cm_id) -> R) -> R {
        let (_stays, twin) = (self.stay(), self.kernels.get());
        // SAFETY: the twin is alive, and begins with the same fields.
        let (own, theirs) = unsafe { (objects(self.as_c()), objects(twin)) };
        let (before, queues) = (own.map(Cell::get), [self.send.cq.get(), self.receive.cq.get()]);
        // SAFETY: the twin is alive, and forgets its queue pair when it is dropped.
        unsafe { follow_queue_pair(twin, self.qp.get()) };
        theirs.iter().zip(before).for_each(|(field, value)| field.set(value));
        let outcome = call(twin);
        let errno = Errno::from(std::io::Error::last_os_error());
        for ((field, after), before) in own.iter().zip(theirs.map(Cell::get)).zip(before) {
            if after != before {
                field.set(after);
            }
        }
        // SAFETY: as above.
        unsafe { follow_queue_pair(twin, (*twin).qp) };
        for cq in [self.send.cq.get(), self.receive.cq.get()] {
            if !cq.is_null() && !queues.contains(&cq) {
                // SAFETY: the call has just made the queue. The header's helpers expect the id as its context.
                unsafe { (*cq).cq_context = self.as_c().cast() };
            }
        }
        self.copy_addresses();
        errno.set();
        outcome
    }

    /// Shows the twin's device, addresses and route.
    fn copy_addresses(&self) {
        let _in_turn = self.hidden();
        // SAFETY: the twin is alive.
        let Some(twin) = (unsafe { self.kernels.get().as_ref() }) else { return };
        if self.verbs.replace(twin.verbs) != twin.verbs || self.pd.get().is_null() {
            self.pd.set(twin.pd);
        }
        self.route.set(twin.route);
        self.port_num.set(twin.port_num);
    }
}

/// Gives a twin its queue pair. Programs destroy that by the verb and clear the field of their own id, and taking an
/// event of the twin's must not use it then.
///
/// # Safety
///
/// The twin must be alive, and be given null before it is destroyed.
unsafe fn follow_queue_pair(twin: *mut rdma_cm_id, qp: *mut sys::ibv_qp) {
    // SAFETY: as the caller promises.
    unsafe {
        let field = &raw mut (*twin).qp;
        system::note_referrer(field.replace(qp), null_mut());
        if !qp.is_null() {
            system::note_referrer(qp, field);
        }
    }
}

/// The fields that point to an id's queue pair, queues and domain.
///
/// # Safety
///
/// The id must live for `'a`.
unsafe fn objects<'a>(id: *mut rdma_cm_id) -> [&'a Cell<*mut c_void>; 7] {
    macro_rules! cells {
        ($($field:ident)*) => { [$(&*(&raw mut (*id).$field).cast()),*] };
    }
    // SAFETY: as the caller promises. Each field is a pointer.
    unsafe { cells!(qp send_cq_channel send_cq recv_cq_channel recv_cq srq pd) }
}

/// The next event of the kernel's whose id still exists, as the program's ids have it. It points into `private_data`.
pub(super) fn take_event(
    bridge: &Arc<Bridge>,
    private_data: &mut Vec<u8>,
) -> Result<Option<(Hold, rdma_cm_event)>> {
    while let Some(event) = bridge.take() {
        // SAFETY: the event and its ids stay until it is acknowledged, and a program's id outlives its twin. Both
        // members of the union begin with the private data.
        let (mut c, key) = unsafe {
            let c = event.read();
            let about = if c.event == sys::RDMA_CM_EVENT_CONNECT_REQUEST { c.listen_id } else { c.id };
            let key = (*(*about).context.cast::<CmId>()).id.key();
            let sys::rdma_conn_param { private_data: start, private_data_len, .. } = c.param.conn;
            *private_data = slice(start.cast(), private_data_len).unwrap_or_default().to_vec();
            kernel::rdma_ack_cm_event(event.as_ptr());
            (c, key)
        };
        let requested = (c.event == sys::RDMA_CM_EVENT_CONNECT_REQUEST)
            .then(|| Twin { id: c.id, bridge: Arc::clone(bridge) });
        let Some(hold) = registry::hold(key) else { continue };
        hold.id().copy_addresses();
        c.id = hold.id().as_c();
        if let Some(mut twin) = requested {
            let id = hold.id().offspring(CmId::stand_in())?;
            // SAFETY: the twin is alive, and has no event until it is accepted.
            unsafe { (*twin.id).context = id.as_c().cast() };
            if let Err(error) = twin.migrate(id.event_channel()) {
                // SAFETY: the program never saw this id.
                return unsafe { CmId::destroy(id.as_c()) }.and(Err(error));
            }
            id.hand_over(twin);
            (c.listen_id, c.id) = (c.id, id.as_c());
        }
        if !private_data.is_empty() {
            c.param.conn.private_data = private_data.as_ptr().cast();
        }
        return Ok(Some((hold, c)));
    }
    Ok(None)
}

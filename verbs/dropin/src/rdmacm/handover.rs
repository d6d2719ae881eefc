//! Ids on the kernel's devices.
//!
//! An id has no device until it has an address, so the program always gets one of xroce's. If the address turns out not
//! to be xroce's, the id gets a twin in the system's librdmacm, which from then on takes its calls. An id on the wildcard
//! address needs both. A twin never waits: a synchronous id does that itself, on its one channel.

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;

use super::bridge::Bridge;
use super::event::CmEvent;
use super::id::CmId;
use super::registry;
use super::twin::Twin;
use crate::abi::sys::{self, rdma_cm_event, rdma_cm_id, sockaddr};
use crate::abi::{MinusOne, Pointee, Result, slice, succeeded};

kernel_calls! {
    "RDMACM_1.0":
    fn rdma_resolve_addr(id: *mut rdma_cm_id, source: *const sockaddr, peer: *const sockaddr, timeout_ms: c_int) -> MinusOne;
    fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> MinusOne;
}

impl CmId {
    /// A twin with the options that the program has set so far.
    pub(super) fn make_twin(&self) -> Result<Twin> {
        let (twin, options) =
            (Twin::new(self.event_channel().bridge()?, self.as_c(), self.ps)?, self.id.options());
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
}

/// The next event of the kernel's whose id still exists, as the program's ids have it.
pub(super) fn take_event(bridge: &Arc<Bridge>) -> Result<Option<Box<CmEvent>>> {
    while let Some(event) = bridge.take() {
        // SAFETY: the event and its ids stay until it is acknowledged, and a program's id outlives its twin. Both
        // members of the union begin with the private data.
        let (mut c, private_data, key) = unsafe {
            let c = event.read();
            let about = if c.event == sys::RDMA_CM_EVENT_CONNECT_REQUEST { c.listen_id } else { c.id };
            let key = (*(*about).context.cast::<CmId>()).id.key();
            let sys::rdma_conn_param { private_data: start, private_data_len, .. } = c.param.conn;
            let private_data = slice(start.cast(), private_data_len).unwrap_or_default().to_vec();
            kernel::rdma_ack_cm_event(event.as_ptr());
            (c, private_data, key)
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
            if let Err(error) = id.event_channel().bridge().and_then(|bridge| twin.migrate(bridge)) {
                // SAFETY: the program never saw this id.
                return unsafe { CmId::destroy(id.as_c()) }.and(Err(error));
            }
            id.hand_over(twin);
            (c.listen_id, c.id) = (c.id, id.as_c());
        }
        return Ok(Some(CmEvent::new(c, private_data, hold)));
    }
    Ok(None)
}

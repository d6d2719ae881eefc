//! The id in the system's librdmacm that [stands behind](super::handover) one of the program's.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::ptr::null_mut;
use std::sync::Arc;

use super::address;
use super::bridge::Bridge;
use crate::abi::sys::{self, rdma_cm_id, rdma_event_channel, sockaddr};
use crate::abi::{MinusOne, OrZero, Result, succeeded, system};
use crate::interpose::keeping_errno;

kernel_calls! {
    "RDMACM_1.0":
    fn rdma_create_id(channel: *mut rdma_event_channel, id: &mut *mut rdma_cm_id, context: *mut c_void, ps: u32) -> MinusOne;
    fn rdma_destroy_id(id: *mut rdma_cm_id) -> MinusOne;
    fn rdma_migrate_id(id: *mut rdma_cm_id, channel: *mut rdma_event_channel) -> MinusOne;
    fn rdma_set_option(id: *mut rdma_cm_id, level: u32, name: u32, value: *const u8, bytes: usize) -> MinusOne;
    fn rdma_bind_addr(id: *mut rdma_cm_id, address: *const sockaddr) -> MinusOne;
    fn rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> MinusOne;
    fn rdma_get_src_port(id: *mut rdma_cm_id) -> OrZero<u16>;
}

/// An id of the system's, whose context is the program's id.
pub(super) struct Twin {
    pub id: *mut rdma_cm_id,
    pub bridge: Arc<Bridge>,
}

impl Twin {
    pub fn new(bridge: Arc<Bridge>, own: *mut rdma_cm_id, ps: sys::rdma_port_space) -> Result<Self> {
        let mut id = null_mut();
        // SAFETY: the channel is alive.
        succeeded(unsafe { kernel::rdma_create_id(bridge.channel, &mut id, own.cast(), ps) })?;
        Ok(Self { id, bridge })
    }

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

    pub fn migrate(&mut self, bridge: Arc<Bridge>) -> Result<()> {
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

/// Makes a call on a twin, which sees the objects that the program has put on its `own` id, and may make or destroy some.
///
/// # Safety
///
/// Both ids must be alive, and `twin` must be that of a [`Twin`].
pub(super) unsafe fn lend<R>(
    own: *mut rdma_cm_id,
    twin: *mut rdma_cm_id,
    call: impl FnOnce(*mut rdma_cm_id) -> R,
) -> R {
    // SAFETY: as the caller promises. The twin forgets its queue pair when it is dropped, and a completion queue that
    // is new has just been made by the call.
    unsafe {
        let (ours, theirs, queues) = (objects(own), objects(twin), || [(*own).send_cq, (*own).recv_cq]);
        let (before, old_queues) = (ours.map(Cell::get), queues());
        follow_queue_pair(twin, (*own).qp);
        theirs.iter().zip(before).for_each(|(field, value)| field.set(value));
        let outcome = call(twin);
        for ((field, after), before) in ours.iter().zip(theirs.map(Cell::get)).zip(before) {
            if after != before {
                field.set(after);
            }
        }
        keeping_errno(|| follow_queue_pair(twin, (*twin).qp));
        for cq in queues().into_iter().filter(|cq| !cq.is_null() && !old_queues.contains(cq)) {
            // The header's helpers expect the program's id.
            (*cq).cq_context = own.cast();
        }
        outcome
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

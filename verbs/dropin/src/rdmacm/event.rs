//! An event that the program holds, until it acknowledges it.

use std::ffi::{CStr, c_char};

use super::registry::Hold;
use crate::abi::{Errno, MinusOne, Result, sys};

#[repr(C)]
pub(super) struct CmEvent {
    pub c: sys::rdma_cm_event,
    _private_data: Vec<u8>,
    _hold: Hold,
}

impl CmEvent {
    pub fn new(mut c: sys::rdma_cm_event, private_data: Vec<u8>, hold: Hold) -> Box<Self> {
        // Both members of the union start with these two fields.
        if !private_data.is_empty() {
            c.param.conn.private_data = private_data.as_ptr().cast();
            c.param.conn.private_data_len = private_data.len() as u8;
        }
        Box::new(Self { c, _private_data: private_data, _hold: hold })
    }

    /// How a synchronous call that got this event ends.
    pub fn outcome(&self) -> Result<()> {
        match self.c.status {
            0 => Ok(()),
            ..0 => Err(Errno(-self.c.status)),
            _ => Err(Errno(libc::ECONNREFUSED)),
        }
    }
}

/// # Safety
///
/// `event` must be null, or a [`CmEvent`] that nothing uses afterwards.
pub(super) unsafe fn acknowledge(event: *mut sys::rdma_cm_event) -> Result<()> {
    // SAFETY: as the caller promises.
    (!event.is_null()).then(|| drop(unsafe { Box::from_raw(event.cast::<CmEvent>()) })).ok_or(Errno::INVALID)
}

const EVENT_NAMES: &[&CStr] = &[
    c"RDMA_CM_EVENT_ADDR_RESOLVED",
    c"RDMA_CM_EVENT_ADDR_ERROR",
    c"RDMA_CM_EVENT_ROUTE_RESOLVED",
    c"RDMA_CM_EVENT_ROUTE_ERROR",
    c"RDMA_CM_EVENT_CONNECT_REQUEST",
    c"RDMA_CM_EVENT_CONNECT_RESPONSE",
    c"RDMA_CM_EVENT_CONNECT_ERROR",
    c"RDMA_CM_EVENT_UNREACHABLE",
    c"RDMA_CM_EVENT_REJECTED",
    c"RDMA_CM_EVENT_ESTABLISHED",
    c"RDMA_CM_EVENT_DISCONNECTED",
    c"RDMA_CM_EVENT_DEVICE_REMOVAL",
    c"RDMA_CM_EVENT_MULTICAST_JOIN",
    c"RDMA_CM_EVENT_MULTICAST_ERROR",
    c"RDMA_CM_EVENT_ADDR_CHANGE",
    c"RDMA_CM_EVENT_TIMEWAIT_EXIT",
];

export! {
    "RDMACM_1.0":

    fn rdma_ack_cm_event(event: *mut sys::rdma_cm_event) -> MinusOne {
        // SAFETY: the program gives up an event that it got from this library.
        unsafe { acknowledge(event) }
    }

    fn rdma_event_str(event: u32) -> *const c_char {
        Ok(EVENT_NAMES.get(event as usize).unwrap_or(&c"UNKNOWN EVENT").as_ptr())
    }
}

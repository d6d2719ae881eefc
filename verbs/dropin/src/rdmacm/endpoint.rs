//! Endpoints: synchronous ids that are bound or resolved, and given a queue pair, in one call.

use std::os::fd::{AsFd, AsRawFd};
use std::ptr::null_mut;
use std::time::Duration;

use super::event::CmEvent;
use super::id::CmId;
use super::registry::Hold;
use crate::abi::{Attempt, Errno, MinusOne, Pointee, Result, sys};

/// As long as librdmacm waits.
const RESOLUTION_TIMEOUT: Duration = Duration::from_secs(2);

impl CmId {
    fn prepare_endpoint(
        &self,
        info: &sys::rdma_addrinfo,
        pd: *mut sys::ibv_pd,
        shape: Option<&mut sys::ibv_qp_init_attr>,
    ) -> Result<()> {
        let (source, destination) = info.addresses()?;
        if info.is_passive() {
            self.bind(source.ok_or(Errno::INVALID)?)?;
            self.hidden().template =
                shape.map(|shape| (pd, sys::ibv_qp_init_attr { qp_type: self.qp_type, ..*shape }));
            if !pd.is_null() {
                self.pd.set(pd);
            }
            return Ok(());
        }
        self.resolve_address(source, destination.ok_or(Errno::INVALID)?, RESOLUTION_TIMEOUT)?;
        self.resolve_route()?;
        let Some(shape) = shape else { return Ok(()) };
        shape.qp_type = self.qp_type;
        self.create_queue_pair(pd, shape)
    }
}

export! {
    "RDMACM_1.0":

    fn rdma_create_ep(
        result: &mut *mut sys::rdma_cm_id,
        info: &sys::rdma_addrinfo,
        pd: *mut sys::ibv_pd,
        shape: Option<&mut sys::ibv_qp_init_attr>,
    ) -> MinusOne {
        let id = CmId::create(None, null_mut(), info.ai_port_space as _)?;
        if let Err(error) = id.prepare_endpoint(info, pd, shape) {
            // SAFETY: the program never saw this id.
            unsafe { CmId::destroy(id.as_c()) }?;
            return Err(error);
        }
        *result = id.as_c();
        Ok(())
    }

    fn rdma_destroy_ep(id: &CmId) -> () {
        id.destroy_queue_pair();
        id.destroy_shared_receive_queue();
        // SAFETY: the program gives the id up.
        unsafe { CmId::destroy(id.as_c()) }
    }
}

export_blocking! {
    "RDMACM_1.0":

    fn rdma_get_request(listener: Hold, result: &mut *mut sys::rdma_cm_id) {
        let listener = listener.id();
        let channel = listener.own_channel().ok_or(Errno::INVALID)?;
        let Some(event) = CmEvent::take(&channel)? else { return Ok(Attempt::WaitOn(channel.as_fd().as_raw_fd())) };
        if event.c.event != sys::RDMA_CM_EVENT_CONNECT_REQUEST {
            return Err(Errno(libc::ENODEV));
        }
        // SAFETY: the id of a request has just been published.
        let id = unsafe { &*event.c.id.cast::<CmId>() };
        id.event.set(Box::into_raw(event).cast());
        let template = listener.hidden().template;
        if let Some(Err(error)) = template.map(|(pd, mut shape)| id.create_queue_pair(pd, &mut shape)) {
            // SAFETY: the program never saw this id.
            unsafe { CmId::destroy(id.as_c()) }?;
            return Err(error);
        }
        *result = id.as_c();
        Ok(Attempt::Done)
    }
}

//! Endpoints: synchronous ids that are bound or resolved, and given a queue pair, in one call.

use std::ffi::c_int;
use std::ptr::null_mut;

use super::binding::{rdma_bind_addr, rdma_resolve_addr, rdma_resolve_route};
use super::delivery;
use super::id::{CmId, Whole};
use super::queue_pair::{rdma_create_qp, rdma_destroy_qp, rdma_destroy_srq};
use super::registry::Hold;
use crate::abi::{Attempt, Errno, MinusOne, Pointee, Result, succeeded, sys};

/// As long as librdmacm waits.
const RESOLUTION_TIMEOUT_MS: c_int = 2000;

// These go through the exported calls, and so serve an id on any device.
impl CmId {
    fn prepare_endpoint(
        &self,
        info: &sys::rdma_addrinfo,
        pd: *mut sys::ibv_pd,
        shape: Option<&mut sys::ibv_qp_init_attr>,
    ) -> Result<()> {
        if self.is_kernels()
            && (![0, self.qp_type].contains(&(info.ai_qp_type as _)) || info.ai_connect_len != 0)
        {
            return Err(Errno::UNSUPPORTED.because(
                "an endpoint in InfiniBand's port space can only be RC, on IP addresses; run the program without xroce",
            ));
        }
        let (id, (source, destination)) = (self.as_c(), info.addresses());
        // SAFETY: the id is alive, and the addresses and the domain are the program's.
        unsafe {
            if info.is_passive() {
                succeeded(rdma_bind_addr(id, source))?;
                self.hidden().template =
                    shape.map(|shape| (pd, sys::ibv_qp_init_attr { qp_type: self.qp_type, ..*shape }));
                if !pd.is_null() {
                    self.pd.set(pd);
                }
                return Ok(());
            }
            succeeded(rdma_resolve_addr(id, source, destination, RESOLUTION_TIMEOUT_MS))?;
            succeeded(rdma_resolve_route(id, RESOLUTION_TIMEOUT_MS))?;
            let Some(shape) = shape else { return Ok(()) };
            shape.qp_type = self.qp_type;
            succeeded(rdma_create_qp(id, pd, shape))
        }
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

    fn rdma_destroy_ep(id: Whole) -> () {
        let Whole(id) = id;
        // SAFETY: the program gives the id up.
        unsafe {
            if !id.qp.get().is_null() {
                rdma_destroy_qp(id.as_c());
            }
            if !id.srq.get().is_null() {
                rdma_destroy_srq(id.as_c());
            }
            CmId::destroy(id.as_c())
        }
    }
}

export_blocking! {
    "RDMACM_1.0":

    fn rdma_get_request(listener: Hold, result: &mut *mut sys::rdma_cm_id) {
        let listener = listener.id();
        let channel = listener.own_channel().ok_or(Errno::INVALID)?;
        let Some(event) = delivery::take(&channel)? else { return Ok(Attempt::WaitOn(channel.c.fd)) };
        if event.c.event != sys::RDMA_CM_EVENT_CONNECT_REQUEST {
            return Err(Errno(libc::ENODEV));
        }
        // SAFETY: the id of a request has just been published.
        let id = unsafe { &*event.c.id.cast::<CmId>() };
        id.event.set(Box::into_raw(event).cast());
        let template = listener.hidden().template;
        // SAFETY: the domain is the program's.
        let create = |(pd, mut shape)| succeeded(unsafe { rdma_create_qp(id.as_c(), pd, &mut shape) });
        if let Some(Err(error)) = template.map(create) {
            // SAFETY: the program never saw this id.
            unsafe { CmId::destroy(id.as_c()) }?;
            return Err(error);
        }
        *result = id.as_c();
        Ok(Attempt::Done)
    }
}

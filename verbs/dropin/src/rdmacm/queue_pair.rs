//! The queue pair, shared receive queue and completion queues that an id can own.

use std::ffi::c_int;
use std::ptr::{NonNull, null_mut};

use super::id::{CmId, OwnQueue};
use crate::abi::{Errno, MinusOne, Pointee, Result, made, sys};
use crate::ibverbs::completion::{
    ibv_create_comp_channel, ibv_create_cq, ibv_destroy_comp_channel, ibv_destroy_cq,
};
use crate::ibverbs::queue_pair::{create_qp_ex, ibv_destroy_qp};
use crate::ibverbs::shared_receive::{ibv_create_srq, ibv_destroy_srq};

impl OwnQueue {
    /// The id's own completion queue, which is made on first use.
    fn get_or_create(&self, id: &CmId, entries: u32) -> Result<*mut sys::ibv_cq> {
        if self.cq.get().is_null() {
            let (context, entries) = (id.verbs.get(), entries.clamp(1, c_int::MAX as u32) as c_int);
            // SAFETY: the id's context stays open, and the channel has just been made on it.
            let cq = unsafe {
                self.channel.set(made(ibv_create_comp_channel(context))?);
                made(ibv_create_cq(context, entries, id.as_c().cast(), self.channel.get(), 0))
            };
            self.cq.set(cq.inspect_err(|_| self.destroy())?);
        }
        Ok(self.cq.get())
    }

    fn destroy(&self) {
        // SAFETY: each is null or was made above, and is forgotten here.
        unsafe {
            if let Some(cq) = NonNull::new(self.cq.take()) {
                ibv_destroy_cq(cq.as_ptr().cast());
            }
            if let Some(channel) = NonNull::new(self.channel.take()) {
                ibv_destroy_comp_channel(channel.as_ptr());
            }
        }
    }
}

impl CmId {
    fn create_queue_pair(&self, pd: *mut sys::ibv_pd, shape: &mut sys::ibv_qp_init_attr) -> Result<()> {
        let sys::ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *shape;
        let mut extended = sys::ibv_qp_init_attr_ex {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
            comp_mask: sys::IBV_QP_INIT_ATTR_PD,
            pd,
            ..Default::default()
        };
        self.create_extended_queue_pair(&mut extended)?;
        (shape.send_cq, shape.recv_cq) = (extended.send_cq, extended.recv_cq);
        (shape.srq, shape.cap) = (extended.srq, extended.cap);
        Ok(())
    }

    /// Writes back the real capacities, and the domain and queues that were left to the id.
    fn create_extended_queue_pair(&self, given: &mut sys::ibv_qp_init_attr_ex) -> Result<()> {
        if !self.qp.get().is_null() {
            return Err(Errno::INVALID.because("the id has a queue pair already"));
        }
        let differs = |own: &OwnQueue, cq: *mut sys::ibv_cq| {
            !own.cq.get().is_null() && !cq.is_null() && own.cq.get() != cq
        };
        if differs(&self.send, given.send_cq) || differs(&self.receive, given.recv_cq) {
            return Err(
                Errno::INVALID.because("the id has another completion queue already; name that one, or none")
            );
        }
        let mut shape = *given;
        shape.pd =
            self.domain(if shape.comp_mask & sys::IBV_QP_INIT_ATTR_PD == 0 { null_mut() } else { shape.pd })?;
        shape.comp_mask |= sys::IBV_QP_INIT_ATTR_PD;
        if shape.srq.is_null() {
            shape.srq = self.srq.get();
        }
        self.start_life(&mut shape).inspect_err(|_| self.destroy_queue_pair())?;
        (given.send_cq, given.recv_cq, given.srq) = (shape.send_cq, shape.recv_cq, shape.srq);
        (given.cap, given.pd, given.comp_mask) = (shape.cap, shape.pd, shape.comp_mask);
        self.pd.set(shape.pd);
        Ok(())
    }

    fn start_life(&self, shape: &mut sys::ibv_qp_init_attr_ex) -> Result<()> {
        if shape.send_cq.is_null() {
            shape.send_cq = self.send.get_or_create(self, shape.cap.max_send_wr)?;
        }
        if shape.recv_cq.is_null() {
            let entries = shape.cap.max_recv_wr.max(self.hidden().shared_receives);
            shape.recv_cq = self.receive.get_or_create(self, entries)?;
        }
        // SAFETY: the pointers in the shape are the program's promise, or were made here.
        self.qp.set(made(unsafe { create_qp_ex(self.verbs.get(), shape) })?);
        self.initialize_queue_pair()
    }

    /// `given`, or else the id's protection domain.
    fn domain(&self, given: *mut sys::ibv_pd) -> Result<*mut sys::ibv_pd> {
        let pd = if given.is_null() { self.pd.get() } else { given };
        // SAFETY: the domain is the program's promise, or the device's own.
        match unsafe { pd.as_ref() } {
            _ if self.verbs.get().is_null() => Err(Errno::INVALID
                .because("the id has no device yet; bind it to an address or resolve one first")),
            Some(domain) if domain.context == self.verbs.get() => Ok(pd),
            _ => Err(Errno::INVALID
                .because("the protection domain is of another context; allocate it on id->verbs")),
        }
    }

    fn destroy_queue_pair(&self) {
        if let Some(qp) = NonNull::new(self.release_queue_pair()) {
            // SAFETY: a queue pair on the id is alive, and is forgotten here.
            unsafe { ibv_destroy_qp(qp.as_ptr().cast()) };
        }
        // A program may have put one queue, or one channel, in both places.
        if self.send.cq.get() == self.receive.cq.get() {
            self.send.cq.take();
        }
        if self.send.channel.get() == self.receive.channel.get() {
            self.send.channel.take();
        }
        self.send.destroy();
        self.receive.destroy();
    }

    fn create_shared_receive_queue(
        &self,
        pd: *mut sys::ibv_pd,
        shape: &mut sys::ibv_srq_init_attr,
    ) -> Result<()> {
        if !self.srq.get().is_null() {
            return Err(Errno::INVALID.because("the id has a shared receive queue already"));
        }
        let pd = self.domain(pd)?;
        // SAFETY: `domain` has found it alive.
        self.srq.set(made(unsafe { ibv_create_srq(pd, shape) })?);
        self.hidden().shared_receives = shape.attr.max_wr;
        Ok(())
    }

    fn destroy_shared_receive_queue(&self) {
        if let Some(srq) = NonNull::new(self.srq.take()) {
            // SAFETY: a queue on the id is alive, and is forgotten here.
            unsafe { ibv_destroy_srq(srq.as_ptr()) };
        }
    }
}

export! {
    "RDMACM_1.0":

    fn rdma_create_qp(id: &CmId, pd: *mut sys::ibv_pd, shape: &mut sys::ibv_qp_init_attr) -> MinusOne {
        id.create_queue_pair(pd, shape)
    }

    fn rdma_create_qp_ex(id: &CmId, shape: &mut sys::ibv_qp_init_attr_ex) -> MinusOne {
        id.create_extended_queue_pair(shape)
    }

    fn rdma_destroy_qp(id: &CmId) -> () {
        id.destroy_queue_pair();
        Ok(())
    }

    fn rdma_create_srq(id: &CmId, pd: *mut sys::ibv_pd, shape: &mut sys::ibv_srq_init_attr) -> MinusOne {
        id.create_shared_receive_queue(pd, shape)
    }

    fn rdma_create_srq_ex(id: &CmId, shape: &mut sys::ibv_srq_init_attr_ex) -> MinusOne {
        let has = |field| shape.comp_mask & field != 0;
        if !has(sys::IBV_SRQ_INIT_ATTR_TYPE) {
            return Err(Errno::INVALID.because("a shared receive queue needs a type; set IBV_SRQ_INIT_ATTR_TYPE"));
        }
        if shape.srq_type != sys::IBV_SRQT_BASIC {
            return Err(Errno::UNSUPPORTED.because("only basic shared receive queues are supported"));
        }
        let pd = if has(sys::IBV_SRQ_INIT_ATTR_PD) { shape.pd } else { null_mut() };
        let mut basic = sys::ibv_srq_init_attr { srq_context: shape.srq_context, attr: shape.attr };
        id.create_shared_receive_queue(pd, &mut basic)?;
        (shape.attr, shape.pd) = (basic.attr, id.domain(pd)?);
        shape.comp_mask |= sys::IBV_SRQ_INIT_ATTR_PD;
        Ok(())
    }

    fn rdma_destroy_srq(id: &CmId) -> () {
        id.destroy_shared_receive_queue();
        Ok(())
    }
}

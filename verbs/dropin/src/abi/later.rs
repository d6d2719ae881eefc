//! What rdma-core has added since release 39. A program may know it though the installed headers do not.
#![allow(dead_code, reason = "headers that have a constant hide it here")]

use std::ffi::{c_int, c_uint, c_void};

use super::sys::{ibv_ah, ibv_data_buf, ibv_mw, ibv_mw_bind_info, ibv_qp, ibv_sge};

pub(crate) const IBV_ACCESS_FLUSH_GLOBAL: u32 = 1 << 8;
pub(crate) const IBV_ACCESS_FLUSH_PERSISTENT: u32 = 1 << 9;
pub(crate) const IBV_ODP_SUPPORT_FLUSH: u32 = 1 << 6;
pub(crate) const IBV_ODP_SUPPORT_ATOMIC_WRITE: u32 = 1 << 7;
pub(crate) const IBV_QP_EX_WITH_FLUSH: u32 = 1 << 11;
pub(crate) const IBV_QP_EX_WITH_ATOMIC_WRITE: u32 = 1 << 12;
pub(crate) const IBV_WR_ATOMIC_WRITE: u32 = 15;

macro_rules! qp_ex {
    ($($call:ident($($parameter:ty),*) $(-> $result:ty)?;)*) => {
        /// It grows at its end, and a program calls through it without asking how long it is.
        #[allow(non_camel_case_types)]
        #[derive(Default)]
        #[repr(C)]
        pub(crate) struct ibv_qp_ex {
            pub qp_base: ibv_qp,
            pub comp_mask: u64,
            pub wr_id: u64,
            pub wr_flags: c_uint,
            $(pub $call: Option<unsafe extern "C" fn(*mut Self, $($parameter),*) $(-> $result)?>,)*
        }
    };
}

qp_ex! {
    wr_atomic_cmp_swp(u32, u64, u64, u64);
    wr_atomic_fetch_add(u32, u64, u64);
    wr_bind_mw(*mut ibv_mw, u32, *const ibv_mw_bind_info);
    wr_local_inv(u32);
    wr_rdma_read(u32, u64);
    wr_rdma_write(u32, u64);
    wr_rdma_write_imm(u32, u64, u32);
    wr_send();
    wr_send_imm(u32);
    wr_send_inv(u32);
    wr_send_tso(*mut c_void, u16, u16);
    wr_set_ud_addr(*mut ibv_ah, u32, u32);
    wr_set_xrc_srqn(u32);
    wr_set_inline_data(*mut c_void, usize);
    wr_set_inline_data_list(usize, *const ibv_data_buf);
    wr_set_sge(u32, u64, u32);
    wr_set_sge_list(usize, *const ibv_sge);
    wr_start();
    wr_complete() -> c_int;
    wr_abort();
    wr_atomic_write(u32, u64, *const c_void);
    wr_flush(u32, u64, usize, u8, u8);
}

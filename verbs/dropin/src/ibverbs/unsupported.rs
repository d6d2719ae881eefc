//! Symbols that must exist, since programs bind them all as they load, but that mean nothing for an xroce device.
//!
//! Most fail without a line on standard error: programs call the public ones to learn what a device can do.

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicBool;

use crate::abi::system::Handle;
use crate::abi::{Code, Errno, MinusOne, OrZero};

// Objects that live in the kernel or on another device.
unsupported!("IBVERBS_1.10" -> *mut c_void: ibv_import_mr ibv_import_pd);
unsupported!("IBVERBS_1.10" -> (): ibv_unimport_mr ibv_unimport_pd);
unsupported!("IBVERBS_1.12" -> *mut c_void: ibv_reg_dmabuf_mr);
unsupported!("IBVERBS_1.13" -> *mut c_void: ibv_import_dm);
unsupported!("IBVERBS_1.13" -> (): ibv_unimport_dm);
unsupported!("IBVERBS_1.16" -> MinusOne: ibv_dm_export_dmabuf_fd);

// Hints for the PCIe bus.
refused!("IBVERBS_1.15", Handle => *mut c_void, "register memory without a DMA handle": ibv_alloc_dmah);
unsupported!("IBVERBS_1.15" -> Code: ibv_dealloc_dmah);

// Completion counters.
refused!("IBVERBS_1.18", Handle => *mut c_void, "poll a completion queue": ibv_create_comp_cntr);
unsupported! {
    "IBVERBS_1.18" -> Code:
    _ibv_query_comp_cntr_caps ibv_destroy_comp_cntr ibv_inc_comp_cntr ibv_inc_err_comp_cntr
    ibv_qp_attach_comp_cntr ibv_read_comp_cntr ibv_read_err_comp_cntr ibv_set_comp_cntr ibv_set_err_comp_cntr
}

// Helpers for code that talks to the kernel's RDMA subsystem.
deferred! {
    "IBVERBS_1.0" -> (), Errno::UNSUPPORTED;
    ibv_copy_path_rec_from_kern ibv_copy_path_rec_to_kern ibv_copy_qp_attr_from_kern
}
deferred!("IBVERBS_1.1" -> (), Errno::UNSUPPORTED; ibv_copy_ah_attr_from_kern);
unsupported!("IBVERBS_1.1" -> Code: ibv_resolve_eth_l2_from_gid);

// The private interface of vendor libraries. perftest, UCX and libfabric link libmlx5 and libefa, which
// register themselves as they load. On a host with no rdma-core of its own they are never given a device.
deferred! {
    "" -> (), Errno::UNSUPPORTED;
    __verbs_log verbs_init_cq verbs_set_ops verbs_uninit_context verbs_register_driver_34
    verbs_register_driver_57 verbs_register_driver_59 verbs_register_driver_64 verbs_register_driver_65
    ibv_dmabuf_heap_destroy ibv_dmabuf_heap_free
}
deferred! {
    "" -> *mut c_void, Errno::UNSUPPORTED;
    _verbs_init_and_alloc_context verbs_open_device ibv_dmabuf_heap_alloc ibv_dmabuf_heap_cc_shared_init
}
deferred!("" -> OrZero<c_int>, Errno::UNSUPPORTED; __ioctl_final_num_attrs);
deferred!("" -> MinusOne, Errno::UNSUPPORTED; ibv_read_ibdev_sysfs_file ibv_cmd_export_dmabuf_fd);
deferred! {
    "" -> Code, Errno::UNSUPPORTED;
    execute_ioctl ibv_cmd_advise_mr ibv_cmd_alloc_dm ibv_cmd_alloc_dmah ibv_cmd_alloc_mw ibv_cmd_alloc_pd
    ibv_cmd_attach_mcast ibv_cmd_close_xrcd ibv_cmd_create_ah ibv_cmd_create_comp_cntr ibv_cmd_create_counters
    ibv_cmd_create_cq ibv_cmd_create_cq_ex ibv_cmd_create_cq_ex2 ibv_cmd_create_flow
    ibv_cmd_create_flow_action_esp ibv_cmd_create_qp ibv_cmd_create_qp_ex ibv_cmd_create_qp_ex2
    ibv_cmd_create_rwq_ind_table ibv_cmd_create_srq ibv_cmd_create_srq_ex ibv_cmd_create_wq ibv_cmd_dealloc_mw
    ibv_cmd_dealloc_pd ibv_cmd_dereg_mr ibv_cmd_destroy_ah ibv_cmd_destroy_comp_cntr ibv_cmd_destroy_counters
    ibv_cmd_destroy_cq ibv_cmd_destroy_flow ibv_cmd_destroy_flow_action ibv_cmd_destroy_qp
    ibv_cmd_destroy_rwq_ind_table ibv_cmd_destroy_srq ibv_cmd_destroy_wq ibv_cmd_detach_mcast ibv_cmd_free_dm
    ibv_cmd_free_dmah ibv_cmd_get_context ibv_cmd_inc_comp_cntr ibv_cmd_inc_err_comp_cntr ibv_cmd_modify_cq
    ibv_cmd_modify_flow_action_esp ibv_cmd_modify_qp ibv_cmd_modify_qp_ex ibv_cmd_modify_srq ibv_cmd_modify_wq
    ibv_cmd_open_qp ibv_cmd_open_xrcd ibv_cmd_poll_cq ibv_cmd_post_recv ibv_cmd_post_send
    ibv_cmd_post_srq_recv ibv_cmd_qp_attach_comp_cntr ibv_cmd_query_comp_cntr_caps ibv_cmd_query_context
    ibv_cmd_query_device_any ibv_cmd_query_mr ibv_cmd_query_port ibv_cmd_query_port_speed ibv_cmd_query_qp
    ibv_cmd_query_srq ibv_cmd_read_comp_cntr ibv_cmd_read_counters ibv_cmd_read_err_comp_cntr
    ibv_cmd_reg_dm_mr ibv_cmd_reg_dmabuf_mr ibv_cmd_reg_mr ibv_cmd_reg_mr_ex ibv_cmd_req_notify_cq
    ibv_cmd_rereg_mr ibv_cmd_resize_cq ibv_cmd_set_comp_cntr ibv_cmd_set_err_comp_cntr
}

/// The system's library sets it, and its drivers read it.
#[unsafe(export_name = "verbs_allow_disassociate_destroy")]
static ALLOW_DISASSOCIATE_DESTROY: AtomicBool = AtomicBool::new(false);

//! librdmacm. Every call fails with `EOPNOTSUPP`.

use std::ffi::c_void;

use crate::abi::{MinusOne, OrZero};

mod rsocket;

unsupported!("RDMACM_1.0" -> *mut c_void: rdma_create_event_channel rdma_event_str rdma_get_devices);
unsupported!("RDMACM_1.0" -> OrZero<u16>: rdma_get_dst_port rdma_get_src_port);
unsupported! {
    "RDMACM_1.0" -> ():
    rdma_destroy_ep rdma_destroy_event_channel rdma_destroy_qp rdma_destroy_srq rdma_free_devices
    rdma_freeaddrinfo
}
unsupported! {
    "RDMACM_1.0" -> MinusOne:
    rdma_accept rdma_ack_cm_event rdma_bind_addr rdma_connect rdma_create_ep rdma_create_id rdma_create_qp
    rdma_create_qp_ex rdma_create_srq rdma_create_srq_ex rdma_destroy_id rdma_disconnect rdma_get_cm_event
    rdma_get_request rdma_getaddrinfo rdma_join_multicast rdma_leave_multicast rdma_listen rdma_migrate_id
    rdma_notify rdma_reject rdma_resolve_addr rdma_resolve_route rdma_set_option
}
unsupported! {
    "RDMACM_1.1" -> MinusOne:
    rdma_join_multicast_ex
}
unsupported! {
    "RDMACM_1.2" -> MinusOne:
    rdma_establish rdma_init_qp_attr
}
unsupported! {
    "RDMACM_1.3" -> MinusOne:
    rdma_get_remote_ece rdma_reject_ece rdma_set_local_ece
}

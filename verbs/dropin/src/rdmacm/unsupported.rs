//! The calls of librdmacm that only ids on the kernel's devices have.

use super::id::CmId;
use crate::abi::MinusOne;

refused!("RDMACM_1.4", &CmId => MinusOne, "use rdma_getaddrinfo": rdma_resolve_addrinfo rdma_query_addrinfo);
refused!("RDMACM_1.4", &CmId => MinusOne, "poll a descriptor of your own beside the channel's": rdma_write_cm_event);

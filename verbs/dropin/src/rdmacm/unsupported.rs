//! The calls of librdmacm that are not supported.

use crate::abi::{MinusOne, WideMinusOne};

refused!("RDMACM_1.4" -> MinusOne, "use rdma_getaddrinfo": rdma_resolve_addrinfo rdma_query_addrinfo);
refused!("RDMACM_1.4" -> MinusOne, "poll a descriptor of your own beside the channel's": rdma_write_cm_event);

// None of rsocket's other calls can succeed, since these two fail.
refused!("RDMACM_1.0" -> MinusOne, "use rdma_cm and verbs, or plain sockets": rsocket);
refused!("RDMACM_1.5" -> MinusOne, "use epoll with plain sockets": repoll_create);
unsupported!("RDMACM_1.5" -> MinusOne: repoll_ctl repoll_wait);
unsupported! {
    "RDMACM_1.0" -> WideMinusOne:
    raccept rbind rclose rconnect rfcntl rgetpeername rgetsockname rgetsockopt riomap riounmap riowrite
    rlisten rpoll rread rreadv rrecv rrecvfrom rrecvmsg rselect rsend rsendmsg rsendto rsetsockopt rshutdown
    rwrite rwritev
}

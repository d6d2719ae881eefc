//! rsocket, which is not supported. No call can succeed, since `rsocket` itself fails.

use crate::abi::{Errno, MinusOne, WideMinusOne};

export! {
    "RDMACM_1.0":

    fn rsocket() -> MinusOne {
        Err(Errno::UNSUPPORTED.because("rsocket is not supported; use rdma_cm and verbs, or plain sockets"))
    }
}

unsupported! {
    "RDMACM_1.0" -> WideMinusOne:
    raccept rbind rclose rconnect rfcntl rgetpeername rgetsockname rgetsockopt riomap riounmap riowrite
    rlisten rpoll rread rreadv rrecv rrecvfrom rrecvmsg rselect rsend rsendmsg rsendto rsetsockopt rshutdown
    rwrite rwritev
}

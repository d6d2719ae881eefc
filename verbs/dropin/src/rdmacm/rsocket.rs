//! rsocket, which is the system's own code. It makes its connections by the public calls, as a program does, and
//! so runs on any device. Beyond those it needs only [two private fields](super::id::Private) of an id.

use std::ffi::c_int;

use super::bridge;
use crate::abi::{Errno, OrMinusOne, WideMinusOne};

fn absent() -> Errno {
    Errno::UNSUPPORTED
        .because("rsocket needs the system's librdmacm, which is missing or too old; install rdma-core")
}

export! {
    "RDMACM_1.0":

    fn rsocket(domain: c_int, kind: c_int, protocol: c_int) -> OrMinusOne {
        // Only so that it is asked before rsocket lists the devices.
        bridge::is_possible();
        // SAFETY: that is the function's type, and it takes any numbers.
        let create = unsafe { system_symbol!("RDMACM_1.0", rsocket).find::<extern "C" fn(c_int, c_int, c_int) -> c_int>() };
        Ok(create.ok_or_else(absent)?(domain, kind, protocol))
    }
}

deferred! {
    "RDMACM_1.0" -> WideMinusOne, absent();
    raccept rbind rclose rconnect rfcntl rgetpeername rgetsockname rgetsockopt riomap riounmap riowrite rlisten rpoll
    rread rreadv rrecv rrecvfrom rrecvmsg rselect rsend rsendmsg rsendto rsetsockopt rshutdown rwrite rwritev
}
deferred!("RDMACM_1.5" -> WideMinusOne, absent(); repoll_create repoll_ctl repoll_wait);

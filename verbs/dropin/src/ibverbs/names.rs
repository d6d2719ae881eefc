//! The text for each value of an enumeration. Scripts match these strings, so they are libibverbs' own.

use std::ffi::{CStr, c_char, c_int};

const NODE_TYPES: &[&CStr] = &[
    c"unknown",
    c"InfiniBand channel adapter",
    c"InfiniBand switch",
    c"InfiniBand router",
    c"iWARP NIC",
    c"usNIC",
    c"usNIC UDP",
    c"unspecified",
];

const PORT_STATES: &[&CStr] =
    &[c"no state change (NOP)", c"down", c"init", c"armed", c"active", c"active defer"];

const EVENT_TYPES: &[&CStr] = &[
    c"CQ error",
    c"local work queue catastrophic error",
    c"invalid request local work queue error",
    c"local access violation work queue error",
    c"communication established",
    c"send queue drained",
    c"path migrated",
    c"path migration request error",
    c"local catastrophic error",
    c"port active",
    c"port error",
    c"LID change",
    c"P_Key change",
    c"SM change",
    c"SRQ catastrophic error",
    c"SRQ limit reached",
    c"last WQE reached",
    c"client reregistration",
    c"GID table change",
    c"WQ fatal",
];

const COMPLETION_STATUSES: &[&CStr] = &[
    c"success",
    c"local length error",
    c"local QP operation error",
    c"local EE context operation error",
    c"local protection error",
    c"Work Request Flushed Error",
    c"memory management operation error",
    c"bad response error",
    c"local access error",
    c"remote invalid request error",
    c"remote access error",
    c"remote operation error",
    c"transport retry counter exceeded",
    c"RNR retry counter exceeded",
    c"local RDD violation error",
    c"remote invalid RD request",
    c"aborted error",
    c"invalid EE context number",
    c"invalid EE context state",
    c"fatal error",
    c"response timeout error",
    c"general error",
    c"TM error",
    c"TM software rendezvous",
];

const OPERATIONS: &[&CStr] = &[
    c"rdma-write",
    c"rdma-write-with-imm",
    c"send",
    c"send-with-imm",
    c"rdma-read",
    c"atomic-cmp-and-swp",
    c"atomic-fetch-and-add",
    c"local-inv",
    c"bind-mw",
    c"send-with-inv",
    c"tso",
    c"driver1",
    c"unknown",
    c"unknown",
    c"flush",
    c"atomic-write",
];

fn name(table: &[&'static CStr], value: c_int) -> *const c_char {
    usize::try_from(value).ok().and_then(|index| table.get(index)).unwrap_or(&c"unknown").as_ptr()
}

export! {
    "IBVERBS_1.1":

    fn ibv_node_type_str(node_type: c_int) -> *const c_char {
        Ok(name(NODE_TYPES, node_type))
    }

    fn ibv_port_state_str(state: c_int) -> *const c_char {
        Ok(name(PORT_STATES, state))
    }

    fn ibv_event_type_str(event_type: c_int) -> *const c_char {
        Ok(name(EVENT_TYPES, event_type))
    }

    fn ibv_wc_status_str(status: c_int) -> *const c_char {
        Ok(name(COMPLETION_STATUSES, status))
    }
}

export! {
    "":

    fn ibv_wr_opcode_str(opcode: c_int) -> *const c_char {
        Ok(name(OPERATIONS, opcode))
    }
}

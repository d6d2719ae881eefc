//! `rdma_set_option`.

use super::id::CmId;
use super::stage::Stage::*;
use crate::abi::{Errno, MinusOne, slice, sys};

export! {
    "RDMACM_1.0":

    fn rdma_set_option(id: &CmId, level: u32, name: u32, value: *const u8, value_bytes: usize) -> MinusOne {
        match (level, name) {
            (sys::RDMA_OPTION_ID, ..=sys::RDMA_OPTION_ID_ACK_TIMEOUT) => {}
            // RoCE takes no path records.
            (sys::RDMA_OPTION_IB, sys::RDMA_OPTION_IB_PATH) => return Err(Errno::INVALID),
            _ => return Err(Errno(libc::ENOSYS)),
        }
        // SAFETY: the program says how long the value is.
        let value = unsafe { slice(value, value_bytes) }?;
        match (name, value) {
            (sys::RDMA_OPTION_ID_TOS, &[class]) => id.id.configure(|it| it.traffic_class = class),
            (sys::RDMA_OPTION_ID_ACK_TIMEOUT, &[code]) if !id.is_datagram() => {
                id.id.configure(|it| it.ack_timeout = Some(code.min(31)));
            }
            (sys::RDMA_OPTION_ID_REUSEADDR, [0, 0, 0, 0]) => {
                id.stage().require(&[Idle], "clear REUSEADDR")?;
                id.id.configure(|it| it.reuse_address = false);
            }
            (sys::RDMA_OPTION_ID_REUSEADDR, [_, _, _, _]) => {
                id.stage().require(&[Idle, Bound, Addressed, Routed, Connecting], "set REUSEADDR")?;
                id.id.configure(|it| it.reuse_address = true);
            }
            (sys::RDMA_OPTION_ID_AFONLY, int @ [_, _, _, _]) => {
                id.stage().require(&[Idle, Bound], "change AFONLY")?;
                id.hidden().has_chosen_families = true;
                id.id.configure(|it| it.ipv6_only = int != [0; 4]);
            }
            _ => return Err(Errno::INVALID),
        }
        id.hidden().twin.iter().try_for_each(|twin| twin.set_option(name, value))
    }
}

//! Enhanced connection establishment: options of a vendor's own, which two ends agree on before they connect.

use super::qp::Qp;
use super::query::NO_VENDOR;
use crate::abi::sys::ibv_ece;
use crate::abi::{Code, Errno};

/// xroce's one option: the queue pair takes part in DCQCN.
const CONGESTION_CONTROL: u32 = 1;

fn in_force(qp: &Qp) -> ibv_ece {
    let options = if qp.pair.has_congestion_control() { CONGESTION_CONTROL } else { 0 };
    ibv_ece { vendor_id: NO_VENDOR, options, comp_mask: 0 }
}

export! {
    "IBVERBS_1.10":

    fn ibv_query_ece(qp: &Qp, target: &mut ibv_ece) -> Code {
        *target = in_force(qp);
        Ok(())
    }

    /// Writes back the options that were accepted. Those of another vendor are not, and change nothing.
    fn ibv_set_ece(qp: &Qp, wanted: &mut ibv_ece) -> Code {
        if wanted.comp_mask != 0 {
            return Err(Errno::INVALID.because("ECE has no further attributes; set comp_mask to 0"));
        }
        if wanted.vendor_id == NO_VENDOR {
            qp.pair.allow_congestion_control(wanted.options & CONGESTION_CONTROL != 0);
            *wanted = in_force(qp);
        } else {
            wanted.options = 0;
        }
        Ok(())
    }
}

//! On-demand paging. Workers reach memory by its address, so the kernel pages it in as for any thread.

use xroce::{Access, ErrorKind, Slice};

use super::domain::Pd;
use crate::abi::sys::*;
use crate::abi::{Code, Errno, slice};

const MESSAGES: u32 = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
pub(super) const RELIABLE: u32 = MESSAGES
    | IBV_ODP_SUPPORT_WRITE
    | IBV_ODP_SUPPORT_READ
    | IBV_ODP_SUPPORT_ATOMIC
    | IBV_ODP_SUPPORT_FLUSH
    | IBV_ODP_SUPPORT_ATOMIC_WRITE;

/// Every operation that a service has.
pub(super) fn capabilities() -> ibv_odp_caps {
    let mut all = ibv_odp_caps {
        general_caps: (IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT).into(),
        ..Default::default()
    };
    let each = &mut all.per_transport_caps;
    (each.rc_odp_caps, each.uc_odp_caps, each.ud_odp_caps) =
        (RELIABLE, MESSAGES | IBV_ODP_SUPPORT_WRITE, MESSAGES);
    all
}

callback! {
    /// The pages are there when it returns. Only with the flag is it an error if some cannot be had.
    pub(super) fn advise_mr(pd: &Pd, advice: u32, flags: u32, pieces: *mut ibv_sge, count: u32) -> Code {
        if flags & !IB_UVERBS_ADVISE_MR_FLAG_FLUSH != 0 {
            return Err(Errno::INVALID.because("the only flag of advice is IBV_ADVISE_MR_FLAG_FLUSH; leave the others out"));
        }
        let (right, faults) = match advice {
            IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH => (Access::empty(), true),
            IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_WRITE => (Access::LOCAL_WRITE, true),
            // The device has no page table of its own to bring up to date.
            IB_UVERBS_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT => (Access::empty(), false),
            _ => return Err(Errno::UNSUPPORTED),
        };
        // SAFETY: the program's array has `count` pieces, which are laid out as slices are.
        for &piece in unsafe { slice(pieces.cast::<Slice>(), count) }? {
            match if faults { pd.prefetch(piece, right) } else { pd.locate_on_demand(piece, right).map(drop) } {
                Err(error) if flags == 0 && error.kind() == ErrorKind::BadMemory => {}
                outcome => outcome?,
            }
        }
        Ok(())
    }
}

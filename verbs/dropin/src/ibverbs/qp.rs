//! What lies behind an `ibv_qp`.

use xroce::{QueuePair, XrcTarget};
use xroce_datapath::sync::Mutex;

use super::draft::Builder;
use super::object::Object;
use crate::abi::sys::*;
use crate::abi::{Argument, Result};

/// Every queue pair is an `ibv_qp_ex`, which begins with an `ibv_qp`.
pub(crate) type Qp = Object<ibv_qp_ex, Queues>;

pub(crate) struct Queues {
    /// Only if it was created for the `ibv_wr_*` calls. First, since it may borrow from `pair`.
    pub(super) builder: Option<Builder>,
    pub pair: QueuePair,
    /// Room to join inline data that comes in several pieces.
    pub(super) joined: Mutex<Vec<u8>>,
    pub(super) _target: Option<XrcTarget>,
}

impl Qp {
    /// The queue pair behind an `ibv_qp` pointer.
    ///
    /// # Safety
    ///
    /// The pointer must be null or to a queue pair that lives for `'a`.
    #[inline]
    pub unsafe fn from_classic<'a>(qp: *mut ibv_qp) -> Result<&'a Self> {
        // SAFETY: as the caller promises.
        unsafe { <&Self>::from_c(qp.cast()) }
    }

    /// Brings `ibv_qp.state`, which programs read, up to date.
    pub fn refresh_state(&self) {
        self.write(|c| c.qp_base.state = self.pair.state() as ibv_qp_state);
    }
}

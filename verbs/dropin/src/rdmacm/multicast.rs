//! Joining and leaving multicast groups.

use std::collections::BTreeSet;
use std::ffi::c_void;
use std::net::{IpAddr, SocketAddr};

use super::address;
use super::id::{CmId, Group};
use super::stage::Stage;
use crate::abi::{Argument, Errno, MinusOne, Pointee, Result, claim_memory, sys};
use crate::ibverbs::queue_pair::ibv_detach_mcast;

impl Pointee for sys::rdma_cm_join_mc_attr_ex {
    type C = Self;
}

impl CmId {
    fn join(&self, group: SocketAddr, send_only: bool, context: *mut c_void) -> Result<()> {
        self.stage().require(&[Stage::Bound, Stage::Addressed], "join a group")?;
        drop(claim_memory(0)?);
        let address = group.ip().to_canonical();
        // Held across the join, so that whoever takes the event finds the group.
        let mut hidden = self.hidden();
        self.id.join_multicast(address)?;
        hidden.groups.push(Group { address, context, send_only, is_announced: false, attached: false });
        drop(hidden);
        self.complete()
    }

    /// Undoes the latest join of a group.
    fn leave(&self, address: IpAddr) -> Result<()> {
        let groups = &mut self.hidden().groups;
        let place =
            groups.iter().rposition(|group| group.address == address).ok_or(Errno(libc::EADDRNOTAVAIL))?;
        let left = groups.remove(place);
        if !left.is_announced {
            self.id.withdraw_join(address);
        }
        if left.attached && !groups.iter().any(|group| group.address == address && group.attached) {
            self.detach(address);
        }
        Ok(())
    }

    /// Takes the queue pair from the id, and out of its groups. No event's handling uses it afterwards.
    pub(super) fn release_queue_pair(&self) -> *mut sys::ibv_qp {
        let mut hidden = self.hidden();
        let attached = hidden
            .groups
            .iter_mut()
            .filter_map(|group| std::mem::take(&mut group.attached).then_some(group.address));
        attached.collect::<BTreeSet<_>>().into_iter().for_each(|address| self.detach(address));
        self.qp.take()
    }

    fn detach(&self, address: IpAddr) {
        // SAFETY: the id's queue pair is alive, or null, which is refused.
        unsafe { ibv_detach_mcast(self.qp.get().cast(), &mut address::gid(address), 0) };
    }
}

export! {
    "RDMACM_1.0":

    fn rdma_join_multicast(id: &CmId, group: SocketAddr, context: *mut c_void) -> MinusOne {
        id.join(group, false, context)
    } after_system {
        id.complete()
    }

    fn rdma_leave_multicast(id: &CmId, group: SocketAddr) -> MinusOne {
        id.leave(group.ip().to_canonical())
    }
}

export! {
    "RDMACM_1.1":

    fn rdma_join_multicast_ex(id: &CmId, wanted: &sys::rdma_cm_join_mc_attr_ex, context: *mut c_void) -> MinusOne {
        let complete = sys::RDMA_CM_JOIN_MC_ATTR_ADDRESS | sys::RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS;
        if wanted.comp_mask & !complete != 0 {
            return Err(Errno::UNSUPPORTED);
        }
        if wanted.comp_mask != complete || wanted.join_flags >= sys::RDMA_MC_JOIN_FLAG_RESERVED {
            return Err(Errno::INVALID);
        }
        // SAFETY: the mask says that there is an address.
        let group = unsafe { SocketAddr::from_c(wanted.addr) }?;
        id.join(group, wanted.join_flags == sys::RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, context)
    } after_system {
        id.complete()
    }
}

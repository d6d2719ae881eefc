//! The calls that create an id, move it to another channel, and destroy it.

use std::ffi::c_void;

use xroce::cm::{self, PortSpace};

use super::channel::EventChannel;
use super::id::{CmId, IdChannel, Whole};
use super::{bridge, devices, registry};
use crate::abi::{Errno, MinusOne, Pointee, Result, claim_memory, sys};

/// What an id may need once it exists: its part of each table, its port and its events.
const LATER_BYTES: usize = 2048;

impl CmId {
    /// With no channel it is synchronous.
    pub(super) fn create<'a>(
        channel: Option<&EventChannel>,
        context: *mut c_void,
        ps: sys::rdma_port_space,
    ) -> Result<&'a Self> {
        let space = match ps {
            sys::RDMA_PS_TCP => PortSpace::Tcp,
            sys::RDMA_PS_UDP => PortSpace::Udp,
            sys::RDMA_PS_IB | sys::RDMA_PS_IPOIB if bridge::is_possible() => {
                let published = Self::publish(Self::stand_in(), ps, channel, context)?;
                // SAFETY: the program never saw this id.
                let destroy = || unsafe { Self::destroy(published.as_c()) };
                published.hand_over(published.make_twin().inspect_err(|_| _ = destroy())?);
                return Ok(published);
            }
            // rsocket tries it, to learn whether there is `AF_IB`.
            sys::RDMA_PS_IB => return Err(Errno::UNSUPPORTED),
            _ => {
                return Err(if ps == sys::RDMA_PS_IPOIB { Errno::UNSUPPORTED } else { Errno::INVALID }
                    .because(format_args!(
                        "port space {ps:#x} is not supported; use RDMA_PS_TCP or RDMA_PS_UDP"
                    )));
            }
        };
        let devices = devices::all()?.iter().map(|opened| opened.context.device.clone()).collect();
        let memory = claim_memory(LATER_BYTES)?;
        let published = Self::publish(cm::Id::new(devices, space), ps, channel, context)?;
        published.hidden().memory = memory;
        Ok(published)
    }
}

export! {
    "RDMACM_1.0":

    fn rdma_create_id(
        channel: Option<&EventChannel>,
        result: &mut *mut sys::rdma_cm_id,
        context: *mut c_void,
        ps: u32,
    ) -> MinusOne {
        *result = CmId::create(channel, context, ps)?.as_c();
        Ok(())
    }

    fn rdma_destroy_id(id: *mut sys::rdma_cm_id) -> MinusOne {
        // SAFETY: the program gives the id up.
        unsafe { CmId::destroy(id) }
    }

    fn rdma_migrate_id(id: Whole, channel: Option<&EventChannel>) -> MinusOne {
        let id = id.0;
        if channel.is_none() && id.is_synchronous() {
            return Err(Errno::INVALID);
        }
        let channel = IdChannel::new(channel)?;
        id.acknowledge_own_event();
        if let Some(twin) = &mut id.hidden().twin {
            twin.migrate(channel.get().bridge()?)?;
        }
        registry::when_acknowledged(id.id.key(), || id.report_to(channel));
        Ok(())
    }
}

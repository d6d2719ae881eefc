//! Event channels.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use xroce::cm;
use xroce_datapath::fork;

use super::devices;
use crate::abi::{Errno, Pointee, Result, Waitable, sys};

#[repr(C)]
pub(crate) struct EventChannel {
    pub(super) c: sys::rdma_event_channel,
    pub(super) events: cm::Channel,
    fork_generation: u64,
}

impl Pointee for EventChannel {
    type C = sys::rdma_event_channel;

    /// A child shares the descriptor, and would take the parent's wake-ups from it.
    fn check(&self) -> Result<()> {
        if self.fork_generation != fork::generation() {
            return Err(Errno(libc::EIO)
                .because("a forked child cannot use its parent's event channel; create one in the child"));
        }
        Ok(())
    }
}

impl EventChannel {
    pub(super) fn new() -> Result<Arc<Self>> {
        let events = cm::Channel::new()?;
        let c = sys::rdma_event_channel { fd: events.as_fd().as_raw_fd() };
        let channel = Arc::new(Self { c, events, fork_generation: fork::generation() });
        Waitable::enter(&channel);
        Ok(channel)
    }
}

export! {
    "RDMACM_1.0":

    fn rdma_create_event_channel() -> *mut sys::rdma_event_channel {
        devices::all()?;
        Ok(Arc::into_raw(EventChannel::new()?).cast_mut().cast())
    }

    fn rdma_destroy_event_channel(channel: *mut sys::rdma_event_channel) -> () {
        // SAFETY: the program gives up a channel that `rdma_create_event_channel` made.
        let owned = (!channel.is_null()).then(|| unsafe { Arc::from_raw(channel.cast::<EventChannel>()) });
        owned.map(drop).ok_or(Errno::INVALID)
    }
}

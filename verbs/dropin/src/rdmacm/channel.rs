//! Event channels.

use std::collections::VecDeque;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicI32, Ordering};

use xroce::cm;
use xroce_datapath::fork;
use xroce_datapath::sync::Mutex;

use super::bridge::Bridge;
use super::devices;
use crate::abi::{Errno, Pointee, Result, Waitable, sys};
use crate::per_process::PerProcess;

#[repr(C)]
pub(crate) struct EventChannel {
    pub(super) c: sys::rdma_event_channel,
    pub(super) events: cm::Channel,
    /// From when an id on this channel first has a twin.
    bridge: Mutex<Option<Arc<Bridge>>>,
    fork_generation: u64,
    /// The thread that last asked for an event, or zero.
    reader: AtomicI32,
}

/// How many destroyed channels are kept for a reader that is late.
const MAX_RETIRED: usize = 16;

static RETIRED: PerProcess<Mutex<VecDeque<Arc<EventChannel>>>> = PerProcess::new();

fn this_thread() -> i32 {
    rustix::thread::gettid().as_raw_nonzero().get()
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
        let channel = Arc::new(Self {
            c,
            events,
            bridge: Mutex::default(),
            fork_generation: fork::generation(),
            reader: AtomicI32::new(0),
        });
        Waitable::enter(&channel);
        Ok(channel)
    }

    pub(super) fn bridge(&self) -> Result<Arc<Bridge>> {
        Ok(Arc::clone(match &mut *self.bridge.lock() {
            Some(bridge) => bridge,
            none => none.insert(Bridge::new(&self.events)?),
        }))
    }

    pub(super) fn existing_bridge(&self) -> Option<Arc<Bridge>> {
        self.bridge.lock().clone()
    }

    pub(super) fn note_reader(&self) {
        self.reader.store(this_thread(), Ordering::Relaxed);
    }

    /// Programs such as rping destroy a channel while their event thread is on its way back to it,
    /// and exit with an error unless that thread just waits. So such a channel is kept for a while.
    fn destroy(self: Arc<Self>) {
        if ![0, this_thread()].contains(&self.reader.load(Ordering::Relaxed)) {
            let mut retired = RETIRED.get().lock();
            retired.push_front(self);
            retired.truncate(MAX_RETIRED);
        }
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
        owned.map(EventChannel::destroy).ok_or(Errno::INVALID)
    }
}

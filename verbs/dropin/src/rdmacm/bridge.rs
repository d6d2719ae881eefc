//! The kernel's side of an event channel.
//!
//! A program watches one descriptor for both sources. So a thread keeps xroce's readable for as long as the kernel's is.
//! It takes no event itself: taking one changes a queue pair's state, which a program expects in its own call.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{NonNull, null_mut};
use std::sync::{Arc, OnceLock, Weak};

use rustix::event::{PollFd, PollFlags, Timespec, epoll, poll};
use rustix::fs::{OFlags, fcntl_setfl};
use xroce::cm;
use xroce_datapath::descriptors::Kept;
use xroce_datapath::sync::Mutex;
use xroce_datapath::thread;

use crate::abi::sys::{rdma_cm_event, rdma_event_channel};
use crate::abi::{MinusOne, Result, made, system};
use crate::per_process::PerProcess;

kernel_calls! {
    "RDMACM_1.0":
    fn rdma_create_event_channel() -> *mut rdma_event_channel;
    fn rdma_destroy_event_channel(channel: *mut rdma_event_channel) -> ();
    fn rdma_get_cm_event(channel: *mut rdma_event_channel, event: &mut *mut rdma_cm_event) -> MinusOne;
}

/// Whether the kernel has a connection manager, and devices for it.
///
/// The first call has the system's librdmacm list the devices, so it must come before rsocket makes it do that:
/// rsocket's list would have xroce's, whose GUIDs it could take for a kernel device's.
pub(super) fn is_possible() -> bool {
    static IS_POSSIBLE: OnceLock<bool> = OnceLock::new();
    // SAFETY: a channel that was just made is destroyed.
    let opens = || unsafe {
        system_symbol!("RDMACM_1.0", rdma_create_event_channel).find::<fn()>().is_some()
            && NonNull::new(kernel::rdma_create_event_channel())
                .map(|channel| kernel::rdma_destroy_event_channel(channel.as_ptr()))
                .is_some()
    };
    *IS_POSSIBLE.get_or_init(|| system::has_devices() && opens())
}

#[derive(Default)]
struct Watched {
    poller: Option<Arc<Kept<OwnedFd>>>,
    /// By descriptor. An entry that outlives its bridge is replaced when the number is used again.
    bridges: HashMap<u64, Weak<Bridge>>,
}

static WATCHED: PerProcess<Mutex<Watched>> = PerProcess::new();

pub(super) struct Bridge {
    pub channel: *mut rdma_event_channel,
    /// Locked from a look at the kernel's descriptor until this one says the same.
    shown: Mutex<cm::Channel>,
}

// SAFETY: the system's channels may be used from any thread.
unsafe impl Send for Bridge {}
// SAFETY: as above.
unsafe impl Sync for Bridge {}

impl Bridge {
    pub fn new(shown: &cm::Channel) -> Result<Arc<Self>> {
        // SAFETY: the call takes nothing.
        let channel = made(unsafe { kernel::rdma_create_event_channel() })?;
        let bridge = Arc::new(Self { channel, shown: Mutex::new(shown.clone()) });
        fcntl_setfl(bridge.descriptor(), OFlags::NONBLOCK)?;
        let (watched, number) = (&mut *WATCHED.get().lock(), bridge.number() as u64);
        let poller = match &mut watched.poller {
            Some(poller) => poller,
            none => none.insert(start_watching()?),
        };
        let edges = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(&**poller, bridge.descriptor(), epoll::EventData::new_u64(number), edges)?;
        watched.bridges.insert(number, Arc::downgrade(&bridge));
        Ok(bridge)
    }

    fn number(&self) -> i32 {
        // SAFETY: the channel lives as long as this.
        unsafe { (*self.channel).fd }
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps it open.
        unsafe { BorrowedFd::borrow_raw(self.number()) }
    }

    /// The kernel's next event, if it has one.
    pub fn take(&self) -> Option<NonNull<rdma_cm_event>> {
        let mut event = null_mut();
        // SAFETY: the channel is alive.
        unsafe { kernel::rdma_get_cm_event(self.channel, &mut event) };
        self.follow();
        NonNull::new(event)
    }

    /// Must follow whatever takes events from the kernel's channel, since that makes no edge.
    pub fn follow(&self) {
        let (shown, mut kernels) =
            (self.shown.lock(), [PollFd::from_borrowed_fd(self.descriptor(), PollFlags::IN)]);
        let at_once = Some(&Timespec::default());
        shown.keep_readable(rustix::io::retry_on_intr(|| poll(&mut kernels, at_once)) == Ok(1));
    }
}

impl Drop for Bridge {
    fn drop(&mut self) {
        // SAFETY: each id on the channel has a reference to this, so none is left.
        unsafe { kernel::rdma_destroy_event_channel(self.channel) };
    }
}

fn start_watching() -> Result<Arc<Kept<OwnedFd>>> {
    let poller = Arc::new(Kept::new(epoll::create(epoll::CreateFlags::CLOEXEC)?));
    let own = Arc::clone(&poller);
    thread::spawn("xroce-kernel".into(), move || {
        let mut room = [MaybeUninit::uninit(); 16];
        loop {
            let edges = match epoll::wait(&*own, &mut room, None) {
                Ok((edges, _)) => edges,
                Err(rustix::io::Errno::INTR) => continue,
                Err(_) => return,
            };
            for edge in edges {
                let bridge = WATCHED.get().lock().bridges.get(&{ edge.data }.u64()).and_then(Weak::upgrade);
                bridge.inspect(|bridge| bridge.follow());
            }
        }
    })?;
    Ok(poller)
}

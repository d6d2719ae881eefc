//! The contexts that ids use. There is one for each device, with a default protection domain, and
//! both last as long as the process. An interface that is deleted and returns gets new ones.

use std::collections::HashMap;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use xroce::Device;
use xroce_datapath::sync::Mutex;

use super::twin;
use crate::abi::{Errno, Pointee, Result, list, made, sys, system};
use crate::ibverbs::context::{Context, Opener};
use crate::ibverbs::device::Listing;
use crate::ibverbs::domain::ibv_alloc_pd;
use crate::per_process::PerProcess;
use crate::process;

/// How long a device that failed to open is left alone, while others work.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct Opened {
    pub context: Arc<Context>,
    pub pd: *mut sys::ibv_pd,
    /// Its place among the listings.
    index: usize,
}

// SAFETY: the domain is never destroyed, and may be used from any thread.
unsafe impl Send for Opened {}

#[derive(Default)]
struct Attempts {
    opened: Vec<Opened>,
    /// When each listing last failed although its interface was there.
    failed_at: HashMap<usize, Instant>,
}

static ATTEMPTS: PerProcess<Mutex<Attempts>> = PerProcess::new();

impl Attempts {
    fn live(&self) -> Vec<Opened> {
        let mut live =
            Vec::from_iter(self.opened.iter().filter(|it| !it.context.device.is_removed()).cloned());
        live.sort_by_key(|it| it.index);
        live
    }

    /// Opens what is missing: all of it, or only what stands a chance. Returns the first failure.
    fn open_missing(&mut self, is_insistent: bool) -> Option<Errno> {
        let (live, mut failure) = (self.live(), None);
        for listing in Listing::all().iter().filter(|listing| live.iter().all(|it| it.index != listing.index))
        {
            let exists = || Device::inspect(&process::interfaces()[listing.index]).is_ok();
            let is_due = self.failed_at.get(&listing.index).is_none_or(|at| at.elapsed() > RETRY_INTERVAL);
            match (is_insistent || is_due && exists()).then(|| open(listing)) {
                Some(Ok(new)) => self.opened.push(new),
                Some(Err(error)) => {
                    self.failed_at.extend(exists().then(|| (listing.index, Instant::now())));
                    failure.get_or_insert(error);
                }
                None => {}
            }
        }
        failure
    }
}

/// Every device that can be opened. One that cannot has been reported, and does not stop the others, nor
/// the kernel's.
pub(super) fn all() -> Result<Vec<Opened>> {
    let attempts = &mut *ATTEMPTS.get().lock();
    let failure = attempts.open_missing(attempts.live().is_empty());
    Some(attempts.live())
        .filter(|live| !live.is_empty() || twin::is_possible())
        .ok_or_else(|| failure.unwrap_or_else(process::no_interfaces))
}

/// The same, with no word of an interface that is not there.
pub(super) fn present() -> Vec<Opened> {
    let attempts = &mut *ATTEMPTS.get().lock();
    attempts.open_missing(false);
    attempts.live()
}

pub(super) fn find(device: &Device) -> Option<Opened> {
    ATTEMPTS.get().lock().opened.iter().find(|opened| opened.context.device == *device).cloned()
}

fn open(listing: &Listing) -> Result<Opened> {
    let context = Context::open(listing, Opener::ConnectionManager)?;
    // SAFETY: the context has just been opened.
    let pd = made(unsafe { ibv_alloc_pd(context.as_c()) })?;
    crate::check::note_destruction(pd);
    Ok(Opened { context, pd, index: listing.index })
}

kernel_calls! {
    "RDMACM_1.0":
    fn rdma_get_devices(count: *mut c_int) -> *mut *mut sys::ibv_context;
    fn rdma_free_devices(list: *mut *mut sys::ibv_context) -> ();
}

export! {
    "RDMACM_1.0":

    fn rdma_get_devices(count: Option<&mut c_int>) -> *mut *mut sys::ibv_context {
        let joined = all().and_then(|opened| {
            // SAFETY: the call takes null for its count, and gives a list or null.
            unsafe {
                let theirs = if twin::is_possible() { kernel::rdma_get_devices(null_mut()) } else { null_mut() };
                list::join(opened.iter().map(|opened| opened.context.as_c()).collect(), theirs)
            }
        });
        count.into_iter().for_each(|count| *count = joined.map_or(0, |(_, length)| length));
        Ok(joined?.0)
    }

    fn rdma_free_devices(list: *mut *mut sys::ibv_context) -> () {
        // SAFETY: it came from `rdma_get_devices`, whose contexts stay open.
        unsafe { list::free(list, |it| system::owns(it), |list| kernel::rdma_free_devices(list)) };
        Ok(())
    }
}

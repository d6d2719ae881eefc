//! The contexts that ids use. There is one for each device, with a default protection domain, and
//! both last as long as the process. An interface that is deleted and returns gets new ones.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use xroce::Device;
use xroce_datapath::sync::Mutex;

use crate::abi::{Pointee, Result, made, sys};
use crate::ibverbs::context::{Context, Opener};
use crate::ibverbs::device::Listing;
use crate::ibverbs::memory::ibv_alloc_pd;
use crate::per_process::PerProcess;
use crate::process;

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
    /// The listings that failed although their interface was there.
    refused: Vec<usize>,
}

static ATTEMPTS: PerProcess<Mutex<Attempts>> = PerProcess::new();

/// Every device that can be opened. One that cannot has been reported, and does not stop the others.
pub(super) fn all() -> Result<Vec<Opened>> {
    let Attempts { opened, refused } = &mut *ATTEMPTS.get().lock();
    let living = |opened: &[Opened]| {
        Vec::from_iter(opened.iter().filter(|it| !it.context.device.is_removed()).cloned())
    };
    let (mut live, mut failure) = (living(opened), None);
    let has_none = live.is_empty();
    for listing in Listing::all() {
        let exists = || Device::inspect(&process::interfaces()[listing.index]).is_ok();
        let may_open = || !refused.contains(&listing.index) && exists();
        if live.iter().all(|it| it.index != listing.index) && (has_none || may_open()) {
            match open(listing) {
                Ok(new) => opened.push(new),
                Err(error) => {
                    refused.extend(may_open().then_some(listing.index));
                    failure.get_or_insert(error);
                }
            }
        }
    }
    live = living(opened);
    live.sort_by_key(|it| it.index);
    if live.is_empty() { Err(failure.unwrap_or_else(process::no_interfaces)) } else { Ok(live) }
}

pub(super) fn find(device: &Device) -> Option<Opened> {
    ATTEMPTS.get().lock().opened.iter().find(|opened| opened.context.device == *device).cloned()
}

fn open(listing: &Listing) -> Result<Opened> {
    let context = Context::open(listing, Opener::ConnectionManager)?;
    // SAFETY: the context has just been opened.
    let pd = made(unsafe { ibv_alloc_pd(context.as_c()) })?;
    Ok(Opened { context, pd, index: listing.index })
}

export! {
    "RDMACM_1.0":

    fn rdma_get_devices(count: Option<&mut c_int>) -> *mut *mut sys::ibv_context {
        let opened = all();
        if let Some(count) = count {
            *count = opened.as_ref().map_or(0, |opened| opened.len() as c_int);
        }
        let contexts: Vec<_> = opened?.iter().map(|opened| opened.context.as_c()).collect();
        // SAFETY: the zeroed allocation has room for each context and the null that ends them.
        unsafe {
            let list = made(libc::calloc(contexts.len() + 1, size_of::<usize>()))?.cast::<*mut sys::ibv_context>();
            list.copy_from(contexts.as_ptr(), contexts.len());
            Ok(list)
        }
    }

    fn rdma_free_devices(list: *mut c_void) -> () {
        // SAFETY: it came from `rdma_get_devices`.
        unsafe { libc::free(list) };
        Ok(())
    }
}

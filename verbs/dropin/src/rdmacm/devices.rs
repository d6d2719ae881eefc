//! The contexts that ids use. There is one for each device, with a default protection domain, and
//! both last as long as the process.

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
}

// SAFETY: the domain is never destroyed, and may be used from any thread.
unsafe impl Send for Opened {}

static OPENED: PerProcess<Mutex<Vec<Opened>>> = PerProcess::new();

/// Every device that can be opened. One that cannot has been reported, and does not stop the others.
pub(super) fn all() -> Result<Vec<Opened>> {
    let mut opened = OPENED.get().lock();
    if opened.is_empty() {
        let outcomes: Vec<_> = Listing::all().iter().map(open).collect();
        opened.extend(outcomes.iter().flatten().cloned());
        if opened.is_empty() {
            return Err(outcomes.into_iter().find_map(Result::err).unwrap_or_else(process::no_interfaces));
        }
    }
    Ok(opened.clone())
}

pub(super) fn find(device: &Device) -> Option<Opened> {
    OPENED.get().lock().iter().find(|opened| opened.context.device == *device).cloned()
}

fn open(listing: &Listing) -> Result<Opened> {
    let context = Context::open(listing, Opener::ConnectionManager)?;
    // SAFETY: the context has just been opened.
    let pd = made(unsafe { ibv_alloc_pd(context.as_c()) })?;
    Ok(Opened { context, pd })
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

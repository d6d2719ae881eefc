//! The contexts that ids use. There is one for each device, with a default protection domain, and
//! both last as long as the process, since no call tells when a program has done with them. An interface
//! that is deleted and returns gets new ones.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::{Duration, Instant};

use xroce::Device;
use xroce_datapath::sync::Mutex;

use super::bridge;
use crate::abi::{Pointee, Result, list, made, sys, system};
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
}

// SAFETY: the domain is never destroyed, and may be used from any thread.
unsafe impl Send for Opened {}

/// Each map's key is a place among the listings.
#[derive(Default)]
struct Devices {
    live: BTreeMap<usize, Opened>,
    /// An event from before a device's removal may still be waiting, and its id needs a context.
    removed: Vec<Opened>,
    /// When each last failed to open although its interface was there.
    failed_at: BTreeMap<usize, Instant>,
}

static DEVICES: PerProcess<Mutex<Devices>> = PerProcess::new();

fn interface_exists(listing: &Listing) -> bool {
    Device::inspect(&process::interfaces()[listing.index]).is_ok()
}

impl Devices {
    fn set_removed_aside(&mut self) {
        self.live.retain(|_, opened| {
            let is_removed = opened.context.device.is_removed();
            self.removed.extend(is_removed.then(|| opened.clone()));
            !is_removed
        });
    }

    fn open(&mut self, listing: &Listing) -> Result<()> {
        let opened = open(listing).inspect_err(|_| {
            self.failed_at.extend(interface_exists(listing).then(|| (listing.index, Instant::now())));
        })?;
        self.live.insert(listing.index, opened);
        Ok(())
    }

    /// Opens those that are missing and stand a chance.
    fn open_returned(&mut self) {
        for listing in Listing::all() {
            let is_due = self.failed_at.get(&listing.index).is_none_or(|at| at.elapsed() > RETRY_INTERVAL);
            if !self.live.contains_key(&listing.index) && is_due && interface_exists(listing) {
                // The failure has had its line.
                let _ = self.open(listing);
            }
        }
    }
}

/// Every device that can be opened. One that cannot has been reported, and does not stop the others, nor
/// the kernel's.
pub(super) fn all() -> Result<Vec<Opened>> {
    let devices = &mut *DEVICES.get().lock();
    devices.set_removed_aside();
    if devices.live.is_empty() {
        let failures: Vec<_> =
            Listing::all().iter().filter_map(|listing| devices.open(listing).err()).collect();
        if devices.live.is_empty() && !bridge::is_possible() {
            return Err(failures.first().copied().unwrap_or_else(process::no_interfaces));
        }
    } else {
        devices.open_returned();
    }
    Ok(devices.live.values().cloned().collect())
}

/// The same, with no word of an interface that is not there.
pub(super) fn present() -> Vec<Opened> {
    let devices = &mut *DEVICES.get().lock();
    devices.set_removed_aside();
    devices.open_returned();
    devices.live.values().cloned().collect()
}

pub(super) fn find(device: &Device) -> Option<Opened> {
    let devices = DEVICES.get().lock();
    devices.live.values().chain(&devices.removed).find(|opened| opened.context.device == *device).cloned()
}

fn open(listing: &Listing) -> Result<Opened> {
    let context = Context::open(listing, Opener::ConnectionManager)?;
    // SAFETY: the context has just been opened.
    let pd = made(unsafe { ibv_alloc_pd(context.as_c()) })?;
    crate::check::note_destruction(pd);
    Ok(Opened { context, pd })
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
                let theirs = if bridge::is_possible() { kernel::rdma_get_devices(null_mut()) } else { null_mut() };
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

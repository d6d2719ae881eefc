//! The list of devices. Making it opens nothing, and its entries last as long as the process.

use std::cell::UnsafeCell;
use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use crate::abi::sys::*;
use crate::abi::{Code, Errno, OrMinusOne, OrZero, Pointee, copy_text};
use crate::process;

#[repr(C)]
pub(crate) struct Listing {
    c: UnsafeCell<ibv_device>,
    /// Vendor libraries look just past the struct to see whether a device is theirs.
    no_vendor: [usize; 32],
    /// Its place in [`process::interfaces`].
    pub index: usize,
}

// SAFETY: nothing writes to a listing once it is made.
unsafe impl Sync for Listing {}

impl Pointee for Listing {
    type C = ibv_device;
}

impl Listing {
    pub fn all() -> &'static [Self] {
        static LISTINGS: OnceLock<Vec<Listing>> = OnceLock::new();
        LISTINGS.get_or_init(|| (0..process::interfaces().len()).map(Self::new).collect())
    }

    fn new(index: usize) -> Self {
        let name = process::device_name(index);
        let mut c =
            ibv_device { node_type: IBV_NODE_CA, transport_type: IBV_TRANSPORT_IB, ..Default::default() };
        copy_text(&name, &mut c.name);
        copy_text(&name, &mut c.dev_name);
        copy_text(&format!("/sys/class/infiniband_verbs/{name}"), &mut c.dev_path);
        copy_text(&format!("/sys/class/infiniband/{name}"), &mut c.ibdev_path);
        Self { c: UnsafeCell::new(c), no_vendor: [0; _], index }
    }
}

export! {
    "IBVERBS_1.1":

    fn ibv_get_device_list(count: Option<&mut c_int>) -> *mut *mut ibv_device {
        let listings = Listing::all();
        if listings.is_empty() {
            process::no_interfaces();
        }
        if let Some(count) = count {
            *count = listings.len() as c_int;
        }
        // SAFETY: the zeroed allocation has room for each device and the null that ends them.
        unsafe {
            let list =
                libc::calloc(listings.len() + 1, size_of::<*mut ibv_device>()).cast::<*mut ibv_device>();
            if list.is_null() {
                return Err(Errno(libc::ENOMEM));
            }
            listings.iter().for_each(|listing| list.add(listing.index).write(listing.as_c()));
            Ok(list)
        }
    }

    fn ibv_free_device_list(list: *mut c_void) -> () {
        // SAFETY: it came from `ibv_get_device_list`.
        unsafe { libc::free(list) };
        Ok(())
    }

    fn ibv_get_device_name(device: &Listing) -> *const c_char {
        Ok(device.as_c().wrapping_byte_add(std::mem::offset_of!(ibv_device, name)).cast())
    }

    fn ibv_get_device_guid(device: &Listing) -> OrZero<u64> {
        Ok(xroce::Device::inspect(&process::interfaces()[device.index])?.guid().to_be())
    }
}

// The kernel has no index for the device.
unsupported!("IBVERBS_1.9" -> OrMinusOne: ibv_get_device_index);

// Memory is reached by its virtual address, so copy-on-write after a fork takes nothing from the parent.
export! {
    "IBVERBS_1.1":

    fn ibv_fork_init() -> Code {
        Ok(())
    }

    fn ibv_dontfork_range() -> Code {
        Ok(())
    }

    fn ibv_dofork_range() -> Code {
        Ok(())
    }
}

export! {
    "IBVERBS_1.13":

    fn ibv_is_fork_initialized() -> OrZero<ibv_fork_status> {
        Ok(IBV_FORK_UNNEEDED)
    }
}

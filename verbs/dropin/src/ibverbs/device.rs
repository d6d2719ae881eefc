//! The list of devices. Making it opens nothing, and its entries last as long as the process.

use std::cell::UnsafeCell;
use std::ffi::{c_char, c_int};
use std::os::unix::fs::FileTypeExt;
use std::ptr::null_mut;
use std::sync::OnceLock;

use crate::abi::sys::*;
use crate::abi::{Code, Errno, OrMinusOne, OrZero, Pointee, copy_text, list, made, outcome_of, system};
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

    /// It may come from a vendor library's own list.
    unsafe fn is_systems(device: *mut ibv_device) -> bool {
        let is_foreign = !Self::all().as_ptr_range().contains(&device.cast_const().cast());
        is_foreign.then(|| system::admit(Self::all())).is_some()
    }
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

kernel_calls! {
    "IBVERBS_1.1":
    fn ibv_get_device_list(count: *mut c_int) -> *mut *mut ibv_device;
    fn ibv_free_device_list(list: *mut *mut ibv_device) -> ();
    fn ibv_import_device(descriptor: c_int) -> *mut ibv_context;
    fn ibv_fork_init() -> Code;
    fn ibv_is_fork_initialized() -> OrZero<ibv_fork_status>;
}

/// Makes a call to the system's library, if the kernel has devices for it.
fn with_kernel<R>(call: impl FnOnce() -> R) -> Option<R> {
    system::has_devices().then(|| system::admit(Listing::all())).map(|()| call())
}

export! {
    "IBVERBS_1.1":

    /// xroce's come first, for programs that take the first. The system's librdmacm gets only the kernel's.
    fn ibv_get_device_list(count: Option<&mut c_int>) -> *mut *mut ibv_device {
        crate::fallback::note_look();
        let listings = if system::is_calling() { &[] } else { Listing::all() };
        // SAFETY: the call takes null for its count, and gives a list or null.
        let (list, length) = unsafe {
            let theirs = with_kernel(|| kernel::ibv_get_device_list(null_mut())).unwrap_or(null_mut());
            list::join(listings.iter().map(Listing::as_c).collect(), theirs)
        }?;
        if Listing::all().is_empty() {
            process::no_interfaces();
        }
        count.into_iter().for_each(|count| *count = length);
        Ok(list)
    }

    fn ibv_free_device_list(list: *mut *mut ibv_device) -> () {
        // SAFETY: it came from `ibv_get_device_list`.
        unsafe { list::free(list, |it| system::owns_device(it), |list| kernel::ibv_free_device_list(list)) };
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
unsupported!("IBVERBS_1.9", ibv_get_device_index(&Listing) -> OrMinusOne, Errno::UNSUPPORTED);

export! {
    "IBVERBS_1.10":

    /// Only a kernel's context can be shared by its descriptor, which is that of a device node.
    fn ibv_import_device(descriptor: c_int) -> *mut ibv_context {
        let path = format!("/proc/self/fd/{descriptor}");
        let is_node = std::fs::metadata(path).is_ok_and(|found| found.file_type().is_char_device());
        // SAFETY: the call takes any number.
        let imported = is_node.then(|| with_kernel(|| made(unsafe { kernel::ibv_import_device(descriptor) })));
        imported.flatten().unwrap_or(Err(Errno::UNSUPPORTED))
    }
}

// xroce reaches memory by its virtual address, so copy-on-write after a fork takes nothing from the parent. Only the
// kernel's devices may need these.
export! {
    "IBVERBS_1.1":

    fn ibv_fork_init() -> Code {
        // SAFETY: the call takes nothing.
        outcome_of(with_kernel(|| unsafe { kernel::ibv_fork_init() }).unwrap_or(0))
    }
}

// With no system library they succeed.
deferred!("IBVERBS_1.1" -> OrZero<c_int>, Errno::UNSUPPORTED; ibv_dontfork_range ibv_dofork_range);

export! {
    "IBVERBS_1.13":

    fn ibv_is_fork_initialized() -> OrZero<ibv_fork_status> {
        // SAFETY: the call takes nothing.
        Ok(with_kernel(|| unsafe { kernel::ibv_is_fork_initialized() }).unwrap_or(IBV_FORK_UNNEEDED))
    }
}

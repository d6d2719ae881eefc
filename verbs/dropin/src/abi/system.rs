//! The system's own libibverbs and librdmacm, which serve the kernel's devices and rsocket.
//!
//! `xroce run` preloads libibverbs behind this library, so that a symbol of a later release is still found. librdmacm is
//! loaded from beside it when it is first needed. Both call their own public names through the PLT, which leads back
//! here; so a call is sent on by [whose object](owns) it has, and by whether it comes [from inside them](is_calling).

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::{CStr, CString, OsStr, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicPtr, Ordering};

use rustix::fs::{Dir, Mode, OFlags};
use xroce_datapath::sync::Mutex;

use super::{Argument, Convention, Errno, Result};
use crate::loader::Object;
use crate::per_process::PerProcess;

/// The addresses of xroce's devices, from when the program has been given any of the system's.
static OWN_DEVICES: OnceLock<Range<usize>> = OnceLock::new();

thread_local! {
    static IS_CALLING: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is inside a call that was sent on to the system's libraries.
pub(crate) fn is_calling() -> bool {
    IS_CALLING.get()
}

/// Whether the kernel has an RDMA device, and libibverbs is there to serve it. That is not asked, since asking loads
/// kernel modules.
pub(crate) fn has_devices() -> bool {
    let directory =
        rustix::fs::open("/sys/class/infiniband", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
    let mut entries = directory.and_then(Dir::new).into_iter().flatten().flatten();
    entries.any(|entry| !entry.file_name().to_bytes().starts_with(b"."))
        && Library::Verbs.find(c"ibv_get_device_list").is_some()
}

/// From now on a handle may be the system's: any that does not lead to one of `own_devices`.
pub(crate) fn admit<T>(own_devices: &'static [T]) {
    let Range { start, end } = own_devices.as_ptr_range();
    OWN_DEVICES.get_or_init(|| start.addr()..end.addr());
}

pub(crate) fn is_admitted() -> bool {
    OWN_DEVICES.get().is_some()
}

pub(crate) fn owns_device<T>(device: *const T) -> bool {
    !device.is_null() && OWN_DEVICES.get().is_some_and(|own| !own.contains(&device.addr()))
}

/// Whether a context, or an object in one, is the system's. Each object begins with a pointer to its context, and
/// that with one to its device.
///
/// # Safety
///
/// `handle` must be null, or point to a live one of either library.
pub(crate) unsafe fn owns<T>(handle: *const T) -> bool {
    // SAFETY: as the caller promises. A device, too, is longer than a pointer.
    let follow = |pointer: *const c_void| unsafe { pointer.cast::<*const c_void>().read() };
    let leads_home = |own: &Range<usize>| {
        let parent = follow(handle.cast());
        parent.is_null() || own.contains(&parent.addr()) || own.contains(&follow(parent).addr())
    };
    !handle.is_null() && OWN_DEVICES.get().is_some_and(|own| !leads_home(own))
}

/// Fields inside the system's libraries that point to one of its objects, by that object's address.
static REFERRERS: PerProcess<Mutex<HashMap<usize, usize>>> = PerProcess::new();

/// Has `field` cleared if the program destroys `object`, or with null no longer.
///
/// # Safety
///
/// The field must stay valid until then.
pub(crate) unsafe fn note_referrer<T>(object: *mut T, field: *mut *mut T) {
    let referrers = &mut *REFERRERS.get().lock();
    match field.expose_provenance() {
        0 => referrers.remove(&object.addr()),
        field => referrers.insert(object.addr(), field),
    };
}

/// For an object that is about to be destroyed.
pub(crate) fn clear_referrer<T>(object: *mut T) {
    if let Some(field) = REFERRERS.get().lock().remove(&object.addr()) {
        // SAFETY: as whoever noted it promised.
        unsafe { std::ptr::with_exposed_provenance_mut::<*mut T>(field).write(std::ptr::null_mut()) };
    }
}

/// A context or an object, of which a call needs to know only the owner.
pub(crate) struct Handle;

impl Argument for Handle {
    type Raw = *mut c_void;

    unsafe fn from_c(_: Self::Raw) -> Result<Self> {
        Ok(Self)
    }

    unsafe fn is_systems(raw: Self::Raw) -> bool {
        // SAFETY: the caller's promise is passed on.
        unsafe { owns(raw) }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Library {
    Verbs,
    ConnectionManager,
}

impl Library {
    /// The one that has symbols of this version.
    pub const fn with_version(version: &str) -> Self {
        if matches!(version.as_bytes(), [b'R', ..]) { Self::ConnectionManager } else { Self::Verbs }
    }

    fn find(self, name: &CStr) -> Option<NonNull<c_void>> {
        static CONNECTION_MANAGER: OnceLock<Option<AtomicPtr<c_void>>> = OnceLock::new();
        let scope = match self {
            Self::Verbs => libc::RTLD_NEXT,
            Self::ConnectionManager => {
                CONNECTION_MANAGER.get_or_init(load_connection_manager).as_ref()?.load(Ordering::Relaxed)
            }
        };
        // Before glibc 2.36, `dlsym` with `RTLD_NEXT` takes a symbol's oldest version, which here is that of 2006.
        // SAFETY: the names are C strings, and the library is never closed.
        unsafe {
            NonNull::new(libc::dlvsym(scope, name.as_ptr(), c"IBVERBS_1.1".as_ptr()))
                .or_else(|| NonNull::new(libc::dlsym(scope, name.as_ptr())))
        }
    }
}

fn load_connection_manager() -> Option<AtomicPtr<c_void>> {
    const SONAME: &CStr = c"librdmacm.so.1";
    let neighbour = Object::at(Library::Verbs.find(c"ibv_get_device_list")?.addr().get())?;
    let path = neighbour.path.with_file_name(OsStr::from_bytes(SONAME.to_bytes()));
    let path = CString::new(path.as_os_str().as_bytes()).ok()?;
    // SAFETY: neither of the two that are opened has a constructor that minds when it runs.
    let library = unsafe {
        // The name goes to whichever is opened under it first, and must go on leading to this library.
        libc::dlopen(SONAME.as_ptr(), libc::RTLD_LAZY);
        libc::dlopen(path.as_ptr(), libc::RTLD_NOW)
    };
    (!library.is_null()).then(|| AtomicPtr::new(library))
}

/// A function of the system's libraries.
pub(crate) struct Symbol {
    library: Library,
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Symbol {
    pub const fn new(library: Library, name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("a name ends in a zero") };
        Self { library, name, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    /// Whether this call is one that the system's librdmacm makes to itself, with ids that only it knows.
    pub fn is_reentered(&self) -> bool {
        self.library == Library::ConnectionManager && is_calling()
    }

    /// # Safety
    ///
    /// `F` must be the type of a pointer to the function.
    pub unsafe fn find<F: Copy>(&self) -> Option<F> {
        let known = NonNull::new(self.address.load(Ordering::Acquire));
        let address = known.or_else(|| {
            self.library
                .find(self.name)
                .inspect(|found| self.address.store(found.as_ptr(), Ordering::Release))
        })?;
        // SAFETY: as the caller promises.
        Some(unsafe { std::mem::transmute_copy(&address) })
    }

    /// Hands the function to `call`, or fails in its way if the system's release is too old to have it.
    ///
    /// # Safety
    ///
    /// As for [`find`](Self::find).
    pub unsafe fn enter<C: Convention, F: Copy>(&self, call: impl FnOnce(F) -> C::Raw) -> C::Raw {
        // SAFETY: the caller's promise is passed on.
        let Some(function) = (unsafe { self.find() }) else {
            return C::fold(Err(Errno::UNSUPPORTED.because(format_args!(
                "the system's rdma-core lacks {}, which a kernel's device needs from it; install a later release",
                self.name.to_string_lossy()
            ))));
        };
        let was_calling = IS_CALLING.replace(true);
        let outcome = call(function);
        IS_CALLING.set(was_calling);
        outcome
    }
}

/// The system's function of this name.
macro_rules! system_symbol {
    ($version:literal, $name:ident) => {{
        use $crate::abi::system::{Library, Symbol};
        static SYMBOL: Symbol =
            Symbol::new(Library::with_version($version), concat!(stringify!($name), "\0"));
        &SYMBOL
    }};
}

/// Declares, in a module `kernel`, functions of the system's that this library calls on its own account.
macro_rules! kernel_calls {
    ($version:literal: $(fn $name:ident($($argument:ident: $type:ty),* $(,)?) -> $convention:ty;)*) => {
        mod kernel {
            use super::*;

            $(pub unsafe fn $name($($argument: $type),*) -> <$convention as $crate::abi::Convention>::Raw {
                type Function = unsafe extern "C" fn($($type),*) -> <$convention as $crate::abi::Convention>::Raw;
                // SAFETY: that is the function's type, and the caller keeps its contract.
                unsafe {
                    system_symbol!($version, $name).enter::<$convention, Function>(|call| call($($argument),*))
                }
            })*
        }
    };
}

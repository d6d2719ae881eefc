//! Memory regions and memory windows.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use xroce::{Access, MemoryWindow, Paging, RawRegion, WindowType};
use xroce_datapath::sync::Mutex;

use super::domain::Pd;
use super::object::{Doomed, Object};
use crate::abi::sys::*;
use crate::abi::{Argument, Code, Errno, MinusOne, Pointee, Result};
use crate::signals::survive_faults;
use crate::watch::Watch;

pub(crate) type Mr = Object<ibv_mr, Mutex<Registration>>;
pub(crate) type Mw = Object<ibv_mw, MemoryWindow>;

/// The key is revoked before its memory is let go.
pub(crate) struct Registration {
    region: RawRegion,
    memory: Memory,
}

pub(super) enum Memory {
    Program { _watch: Watch },
    Device { _buffer: Arc<dyn Send + Sync> },
}

/// Flags that only advise a device, such as relaxed ordering.
const HINTS: u32 = IB_UVERBS_ACCESS_OPTIONAL_RANGE | IBV_ACCESS_HUGETLB;

const _: () = assert!(
    Access::LOCAL_WRITE.bits() == IBV_ACCESS_LOCAL_WRITE
        && Access::REMOTE_WRITE.bits() == IBV_ACCESS_REMOTE_WRITE
        && Access::REMOTE_READ.bits() == IBV_ACCESS_REMOTE_READ
        && Access::REMOTE_ATOMIC.bits() == IBV_ACCESS_REMOTE_ATOMIC
        && Access::BIND_WINDOW.bits() == IBV_ACCESS_MW_BIND
        && Access::ZERO_BASED.bits() == IBV_ACCESS_ZERO_BASED
        && Access::REMOTE_FLUSH.bits() == IBV_ACCESS_FLUSH_GLOBAL
);

pub(super) fn access(flags: u32) -> Result<Access> {
    if flags & IBV_ACCESS_FLUSH_PERSISTENT != 0 {
        return Err(Errno::UNSUPPORTED
            .because("a FLUSH makes no memory persistent; leave IBV_ACCESS_FLUSH_PERSISTENT out"));
    }
    Access::from_bits(flags & !HINTS).ok_or_else(|| {
        let unknown = flags & !HINTS & !Access::all().bits();
        // Those below have a meaning in some release of the headers.
        Errno(if unknown < 1 << 10 { libc::EOPNOTSUPP } else { libc::EINVAL })
            .because(format_args!("access flags {unknown:#x} are not supported; leave them out"))
    })
}

fn terms(flags: u32) -> Result<(Access, Paging)> {
    let paging = if flags & IBV_ACCESS_ON_DEMAND != 0 { Paging::OnDemand } else { Paging::AtOnce };
    Ok((access(flags & !IBV_ACCESS_ON_DEMAND)?, paging))
}

/// Gives the program a region, whose first byte it knows as `addr`.
pub(super) fn create(pd: &Pd, addr: *mut c_void, region: RawRegion, memory: Memory) -> Result<*mut ibv_mr> {
    pd.context.create(|tag| {
        let (context, handle, key) = (pd.context.as_c(), tag as u32, region.key());
        let length = region.shared().length() as usize;
        Ok((
            ibv_mr { context, pd: pd.as_c(), addr, length, handle, lkey: key, rkey: key },
            Mutex::new(Registration { region, memory }),
        ))
    })
}

pub(super) fn register(
    pd: &Pd,
    addr: *mut c_void,
    length: usize,
    start: u64,
    flags: u32,
) -> Result<*mut ibv_mr> {
    survive_faults();
    // SAFETY: the program expects the device to touch the memory, and the watch or a fault tells that it has gone.
    let region = unsafe { pd.register_paged(addr.cast(), length, start, terms(flags)?) }?;
    let memory = Memory::Program { _watch: Watch::new(region.shared()) };
    create(pd, addr, region, memory)
}

export! {
    "IBVERBS_1.1":

    fn ibv_reg_mr(pd: &Pd, address: *mut c_void, length: usize, flags: u32) -> *mut ibv_mr {
        register(pd, address, length, address.addr() as u64, flags)
    }

    /// Every failure leaves the old registration standing, which is what -1 means here.
    fn ibv_rereg_mr(
        mr: &Mr,
        changes: c_int,
        pd: *mut ibv_pd,
        address: *mut c_void,
        length: usize,
        flags: u32,
    ) -> MinusOne {
        let changes = changes as ibv_rereg_mr_flags;
        if changes == 0 || changes & !IBV_REREG_MR_FLAGS_SUPPORTED != 0 {
            return Err(
                Errno::INVALID.because(format_args!("{changes:#x} is no set of IBV_REREG_MR_CHANGE_* flags"))
            );
        }
        let has = |change| changes & change != 0;
        if has(IBV_REREG_MR_CHANGE_TRANSLATION) && (address.is_null() || length == 0) {
            return Err(Errno::INVALID.because("the region's new memory is null or empty; give it a range"));
        }
        if flags != 0 && !has(IBV_REREG_MR_CHANGE_ACCESS) {
            return Err(Errno::INVALID.because("new rights need IBV_REREG_MR_CHANGE_ACCESS; set it, or pass 0"));
        }
        let (mut registration, old) = (mr.lock(), mr.read(|c| *c));
        let Registration { region, memory: memory @ Memory::Program { .. } } = &mut *registration else {
            return Err(Errno::UNSUPPORTED.because("a region of device memory cannot change; register it anew"));
        };
        let paging = if region.shared().is_on_demand { Paging::OnDemand } else { Paging::AtOnce };
        let pd = if has(IBV_REREG_MR_CHANGE_PD) { pd } else { old.pd };
        let terms = if has(IBV_REREG_MR_CHANGE_ACCESS) { terms(flags)? } else { (region.access(), paging) };
        let (addr, length, start) = match changes & IBV_REREG_MR_CHANGE_TRANSLATION {
            0 if region.shared().backing.lacks(0..usize::MAX) => {
                return Err(Errno(libc::EFAULT)
                    .because("the region's memory has gone; give it other memory, or deregister it"));
            }
            0 if !region.access().contains(Access::ZERO_BASED) => (old.addr, old.length, region.start()),
            0 => (old.addr, old.length, old.addr.addr() as u64),
            _ => (address, length, address.addr() as u64),
        };
        // SAFETY: the domain is the program's live one, and the memory is as for `register`.
        unsafe { region.reregister_paged(<&Pd>::from_c(pd)?, addr.cast(), length, start, terms) }?;
        *memory = Memory::Program { _watch: Watch::new(region.shared()) };
        mr.write(|c| *c = ibv_mr { pd, addr, length, ..old });
        Ok(())
    }

    fn ibv_dereg_mr(mr: Doomed<Mr>) -> Code {
        mr.destroy(|registration| registration.lock().region.is_in_use())
    }
}

export! {
    "IBVERBS_1.7":

    fn ibv_reg_mr_iova(pd: &Pd, address: *mut c_void, length: usize, start: u64, flags: u32) -> *mut ibv_mr {
        register(pd, address, length, start, flags)
    }
}

export! {
    "IBVERBS_1.8":

    fn ibv_reg_mr_iova2(pd: &Pd, address: *mut c_void, length: usize, start: u64, flags: u32) -> *mut ibv_mr {
        register(pd, address, length, start, flags)
    }
}

callback! {
    pub(super) fn alloc_mw(pd: &Pd, type_: ibv_mw_type) -> *mut ibv_mw {
        let kind = match type_ {
            IBV_MW_TYPE_1 => WindowType::One,
            IBV_MW_TYPE_2 => WindowType::Two,
            _ => {
                return Err(
                    Errno::INVALID.because(format_args!("there is no window type {type_}; use 1 or 2"))
                );
            }
        };
        pd.context.create(|tag| {
            let window = pd.create_window(kind)?;
            let (context, rkey) = (pd.context.as_c(), window.key(0));
            Ok((ibv_mw { context, pd: pd.as_c(), rkey, handle: tag as u32, type_ }, window))
        })
    }

    pub(super) fn dealloc_mw(mw: Doomed<Mw>) -> Code {
        mw.destroy(|_| false)
    }
}

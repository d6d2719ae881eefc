//! Buffers that the device chooses the memory for, and the extensible form of registration that takes them.
//!
//! These calls came with rdma-core 59 and 64, so their layouts stand here: the installed headers may be older.

use std::ffi::{c_int, c_void};

use super::domain::Pd;
use super::memory::register;
use crate::abi::sys::{ibv_device, ibv_mr, ibv_pd};
use crate::abi::{Argument, Errno, MinusOne, Pointee, Result, system};

/// `struct ibv_buf`, which is opaque to programs. Any memory suits xroce, so it is an anonymous mapping.
#[repr(C)]
pub(crate) struct Buffer {
    /// The system's buffers begin with their address.
    device: *mut ibv_device,
    pd: *mut ibv_pd,
    start: *mut c_void,
    length: usize,
}

impl Pointee for Buffer {
    type C = Self;

    unsafe fn is_systems(buffer: *mut Self) -> bool {
        // SAFETY: a buffer of either kind begins with a pointer.
        system::owns_device(unsafe { buffer.cast::<*const ibv_device>().read() })
    }
}

/// A buffer that the program gives up.
pub(crate) struct Freed(Box<Buffer>);

impl Argument for Freed {
    type Raw = *mut Buffer;

    unsafe fn from_c(raw: *mut Buffer) -> Result<Self> {
        // SAFETY: `ibv_alloc_buf` made the box.
        (!raw.is_null()).then(|| Self(unsafe { Box::from_raw(raw) })).ok_or(Errno::INVALID)
    }

    unsafe fn is_systems(raw: *mut Buffer) -> bool {
        // SAFETY: the caller's promise is passed on.
        unsafe { <&Buffer>::is_systems(raw) }
    }
}

impl Buffer {
    fn check_part(&self, pd: &Pd, start: *mut c_void, length: usize) -> Result<()> {
        if pd.as_c() != self.pd {
            return Err(Errno::INVALID.because("the buffer is another domain's; register it with that one"));
        }
        let room =
            start.addr().checked_sub(self.start.addr()).and_then(|offset| self.length.checked_sub(offset));
        if room.is_none_or(|room| length > room) {
            return Err(
                Errno::INVALID.because("the range leaves its buffer; register only what was allocated")
            );
        }
        Ok(())
    }
}

/// `struct ibv_mr_init_attr`. An older program's ends before `buffer`, so a field is read only if `mask` names it.
#[repr(C)]
pub(crate) struct RegionRequest {
    length: usize,
    access: u32,
    mask: u64,
    iova: u64,
    address: *mut c_void,
    _descriptor: c_int,
    _descriptor_offset: u64,
    _dma_handle: *mut c_void,
    buffer: *mut Buffer,
}

const HAS_IOVA: u64 = 1 << 0;
const HAS_ADDRESS: u64 = 1 << 1;
const HAS_BUFFER: u64 = 1 << 5;

export! {
    "IBVERBS_1.15":

    fn ibv_reg_mr_ex(pd: &Pd, request: *const RegionRequest) -> *mut ibv_mr {
        if request.is_null() {
            return Err(Errno::INVALID);
        }
        // SAFETY: every release's struct has the first three fields, and those that its mask names.
        unsafe {
            let (length, mask) = ((*request).length, (*request).mask);
            if mask & !(HAS_IOVA | HAS_ADDRESS | HAS_BUFFER) != 0 {
                // Programs try a dma-buf, and then register in the ordinary way.
                return Err(Errno::UNSUPPORTED);
            }
            if mask & HAS_ADDRESS == 0 {
                return Err(Errno::INVALID.because("the region has no address; set IBV_REG_MR_MASK_ADDR"));
            }
            let address = (*request).address;
            if mask & HAS_BUFFER != 0 {
                <&Buffer>::from_c((*request).buffer)?.check_part(pd, address, length)?;
            }
            let iova = if mask & HAS_IOVA != 0 { (*request).iova } else { address.addr() as u64 };
            register(pd, address, length, iova, (*request).access)
        }
    }
}

export! {
    "IBVERBS_1.17":

    fn ibv_alloc_buf(pd: &Pd, length: usize, handle: &mut *mut Buffer) -> *mut c_void {
        let (rights, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a mapping at an address of the kernel's choice disturbs nothing.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), length, rights, kind, -1, 0) };
        if start == libc::MAP_FAILED {
            return Err(std::io::Error::last_os_error().into());
        }
        // SAFETY: the domain's context is open.
        let device = unsafe { (*pd.context.as_c()).device };
        *handle = Box::into_raw(Box::new(Buffer { device, pd: pd.as_c(), start, length }));
        Ok(start)
    }

    /// It goes through libc's name for `munmap`, so that a region still on the buffer loses its memory.
    fn ibv_free_buf(buffer: Freed) -> () {
        // SAFETY: `ibv_alloc_buf` made the mapping, and the program has done with it.
        unsafe { libc::munmap(buffer.0.start, buffer.0.length) };
        Ok(())
    }

    fn ibv_reg_buf_mr(pd: &Pd, buffer: &Buffer, address: *mut c_void, length: usize, flags: u32) -> *mut ibv_mr {
        buffer.check_part(pd, address, length)?;
        register(pd, address, length, address.addr() as u64, flags)
    }
}

export! {
    "IBVERBS_1.18":

    /// The answer for a buffer with no dma-buf behind it.
    fn ibv_export_buf_dmabuf_fd(_buffer: &Buffer) -> MinusOne {
        Err(Errno(libc::ENODATA))
    }
}

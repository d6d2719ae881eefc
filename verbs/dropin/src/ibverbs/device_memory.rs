//! Device memory. This device's memory is the process's heap, so only registering it involves the device, and a
//! forked child can allocate its own through its parent's context.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use xroce::Access;
use xroce_datapath::memory::Buffer;

use super::context::Context;
use super::domain::Pd;
use super::memory::{self, Memory};
use crate::abi::sys::*;
use crate::abi::{Code, Errno, Pointee, Result, claim_memory, slice};

/// What a process may have in all.
pub(super) const MAX_BYTES: usize = 1 << 20;
/// Of a copy's offset and length, as on mlx5.
const COPY_ALIGNMENT: usize = 4;

static ALLOCATED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Each region on it holds a reference.
struct Block(Buffer);

impl Block {
    fn new(bytes: usize) -> Result<Self> {
        let _memory = claim_memory(bytes.min(MAX_BYTES))?;
        let take = |allocated: usize| allocated.checked_add(bytes).filter(|&sum| sum <= MAX_BYTES);
        // Programs ask for less and less until they get it.
        ALLOCATED_BYTES
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, take)
            .or(Err(Errno(libc::ENOMEM)))?;
        Ok(Self(vec![0; bytes].into()))
    }

    fn check_range(&self, offset: u64, bytes: usize, code: Errno) -> Result<usize> {
        let size = self.0.len();
        let fits = |&offset: &usize| offset <= size && bytes <= size - offset;
        usize::try_from(offset).ok().filter(fits).ok_or_else(|| {
            code.because(format_args!(
                "{bytes} bytes at {offset} reach outside device memory of {size}; allocate more"
            ))
        })
    }

    fn check_copy(&self, offset: u64, bytes: usize) -> Result<usize> {
        let offset = self.check_range(offset, bytes, Errno(libc::EFAULT))?;
        if !(offset | bytes).is_multiple_of(COPY_ALIGNMENT) {
            return Err(Errno::INVALID.because(
                "device memory is copied in whole words; make the offset and the length multiples of 4",
            ));
        }
        Ok(offset)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        ALLOCATED_BYTES.fetch_sub(self.0.len(), Ordering::Relaxed);
    }
}

#[repr(C)]
pub(crate) struct Dm {
    c: UnsafeCell<ibv_dm>,
    context: Arc<Context>,
    /// Its place among the context's objects. A child leaves those alone, so its own belongs to the program.
    tag: Option<u64>,
    block: Arc<Block>,
}

// SAFETY: the C struct is plain data that nothing writes once it is made.
unsafe impl Send for Dm {}
// SAFETY: as above.
unsafe impl Sync for Dm {}

impl Pointee for Dm {
    type C = ibv_dm;

    fn check(&self) -> Result<()> {
        self.tag.map_or(Ok(()), |_| self.context.check())
    }
}

callback! {
    /// Its regions count from zero, so no program can tell where it lies, and any alignment is met.
    pub(super) fn alloc_dm(context: *mut ibv_context, wanted: &mut ibv_alloc_dm_attr) -> *mut ibv_dm {
        if wanted.comp_mask != 0 || wanted.length == 0 {
            return Err(Errno::INVALID.because("device memory needs a length, and a comp_mask of 0"));
        }
        // SAFETY: the context is open.
        let (owner, block) = (unsafe { Context::even_if_inherited(context) }?, Block::new(wanted.length)?);
        let tag = (!owner.device.is_inherited()).then(|| owner.objects.next_tag());
        let c = ibv_dm {
            context,
            memcpy_to_dm: Some(memcpy_to_dm),
            memcpy_from_dm: Some(memcpy_from_dm),
            comp_mask: 0,
            handle: 0,
        };
        let dm = Arc::new(Dm { c: c.into(), context: owner.share(), tag, block: Arc::new(block) });
        let pointer = dm.as_c();
        match tag {
            Some(tag) => owner.objects.insert(tag, dm),
            None => _ = Arc::into_raw(dm),
        }
        Ok(pointer)
    }

    pub(super) fn free_dm(dm: *mut ibv_dm) -> Code {
        // SAFETY: it is alive until it is let go below, and is not used after that.
        let Dm { context, tag, block, .. } = unsafe { dm.cast::<Dm>().as_ref() }.ok_or(Errno::INVALID)?;
        match *tag {
            Some(_) if context.device.is_inherited() => {}
            _ if Arc::strong_count(block) > 1 => return Err(Errno::BUSY),
            Some(tag) => Arc::clone(context).objects.remove(tag),
            // SAFETY: this takes back the reference that `alloc_dm` gave the program.
            None => drop(unsafe { Arc::from_raw(dm.cast::<Dm>()) }),
        }
        Ok(())
    }

    fn memcpy_to_dm(dm: &Dm, offset: u64, source: *const c_void, bytes: usize) -> Code {
        let offset = dm.block.check_copy(offset, bytes)?;
        // SAFETY: the program's buffer has that many bytes.
        dm.block.0.write_at(offset, unsafe { slice(source.cast(), bytes) }?);
        Ok(())
    }

    fn memcpy_from_dm(target: *mut c_void, dm: &Dm, offset: u64, bytes: usize) -> Code {
        let offset = dm.block.check_copy(offset, bytes)?;
        // SAFETY: the program's buffer has room for that many bytes.
        let target = unsafe { std::ptr::slice_from_raw_parts_mut(target.cast(), bytes).as_mut() };
        dm.block.0.read_at(offset, target.ok_or(Errno::INVALID)?);
        Ok(())
    }

    pub(super) fn reg_dm_mr(pd: &Pd, dm: &Dm, offset: u64, bytes: usize, flags: u32) -> *mut ibv_mr {
        let (offset, access) = (dm.block.check_range(offset, bytes, Errno::INVALID)?, memory::access(flags)?);
        if !access.contains(Access::ZERO_BASED) {
            return Err(Errno::INVALID.because("device memory has no address; add IBV_ACCESS_ZERO_BASED"));
        }
        // SAFETY: the range lies in the buffer, which lends no reference, and which the region keeps alive.
        let region = unsafe { pd.register_raw(dm.block.0.as_ptr().add(offset), bytes, 0, access) }?;
        memory::create(pd, std::ptr::null_mut(), region, Memory::Device { _buffer: dm.block.clone() })
    }
}

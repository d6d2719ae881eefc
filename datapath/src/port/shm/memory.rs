//! A sealed memfd that two processes map. Neither can shrink it beneath the other, and no forked child has it.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::NonNull;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};

use crate::fork;

/// One process's mapping, which is readable, writable and aligned to a page.
#[derive(Debug)]
pub struct SharedMemory {
    base: NonNull<u8>,
    bytes: usize,
    generation: u64,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for SharedMemory {}
// SAFETY: it gives out only a pointer, and whoever follows that answers for it.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// A memfd of so many zeros that cannot shrink, with any other `seals` and then no more.
    pub fn create(name: &str, bytes: usize, seals: SealFlags) -> io::Result<OwnedFd> {
        let file = memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, bytes as u64)?;
        fcntl_add_seals(&file, seals | SealFlags::SHRINK | SealFlags::SEAL)?;
        Ok(file)
    }

    /// The size that a file will keep at least. `None` if it could shrink, or is no memfd.
    pub fn sealed_bytes(file: impl AsFd) -> Option<usize> {
        // The seal is checked first: without it the size could change after its own check.
        fcntl_get_seals(&file).ok().filter(|seals| seals.contains(SealFlags::SHRINK))?;
        fstat(&file).ok()?.st_size.try_into().ok()
    }

    /// Maps the first `bytes` of a file, and refuses one that is not sealed to keep so many. Pages come as they
    /// are first used, unless it is `populated`.
    pub fn map(file: impl AsFd, bytes: usize, populated: bool) -> io::Result<Self> {
        if Self::sealed_bytes(&file) < Some(bytes) {
            return Err(io::ErrorKind::InvalidData.into());
        }
        let (_forks, access) = (fork::postpone(), ProtFlags::READ | ProtFlags::WRITE);
        let flags = if populated { MapFlags::SHARED | MapFlags::POPULATE } else { MapFlags::SHARED };
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let base = unsafe { mmap(std::ptr::null_mut(), bytes, access, flags, file, 0) }?;
        let base = NonNull::new(base.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        let memory = Self { base, bytes, generation: fork::generation() };
        // SAFETY: this is the range just mapped, and a child uses none of its parent's device.
        unsafe { fork::exclude_mapping(base.addr().get(), bytes) }.map(|()| memory)
    }

    /// Valid until this is dropped.
    #[inline]
    pub fn base(&self) -> NonNull<u8> {
        self.base
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // A forked child has no such mapping, and may have put another in its place.
        if !fork::has_forked_since(self.generation) {
            // SAFETY: pointers into it are valid no longer than `self`.
            let _ = unsafe { munmap(self.base.as_ptr().cast(), self.bytes) };
        }
    }
}

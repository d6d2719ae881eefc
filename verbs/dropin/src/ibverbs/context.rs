//! Contexts: a program's handle on a device.

use std::cell::UnsafeCell;
use std::mem::offset_of;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};

use xroce::Device;
use xroce_datapath::descriptors::Kept;

use super::registry::Objects;
use crate::abi::sys::*;
use crate::abi::{Errno, Pointee, Result, system};

/// Who opened a context, and so may close it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Opener {
    Program,
    ConnectionManager,
}

#[repr(C)]
pub(crate) struct Context {
    c: UnsafeCell<verbs_context>,
    /// The process's one device for the interface, with an event queue for this context alone.
    pub device: Device,
    pub(super) objects: Objects,
    /// Stands for the kernel's command channel, which programs duplicate before they try to import from it.
    _command: Kept<OwnedFd>,
    pub(super) opener: Opener,
    this: Weak<Self>,
}

// SAFETY: the C struct is plain data that nothing writes once it is made.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Pointee for Context {
    type C = ibv_context;
    const OFFSET: usize = offset_of!(verbs_context, context);

    #[inline]
    fn check(&self) -> Result<()> {
        if self.device.is_inherited() {
            let advice =
                "a forked child cannot use its parent's verbs objects; open the device again in the child";
            return Err(Errno(libc::EIO).because(advice));
        }
        Ok(())
    }

    unsafe fn is_systems(context: *mut ibv_context) -> bool {
        // SAFETY: the caller's promise is passed on.
        unsafe { system::owns(context) }
    }
}

impl Context {
    pub(super) fn new(c: verbs_context, device: Device, command: OwnedFd, opener: Opener) -> Arc<Self> {
        let (c, objects) = (UnsafeCell::new(c), Objects::default());
        Arc::new_cyclic(|this| Self {
            c,
            device,
            objects,
            _command: Kept::new(command),
            opener,
            this: this.clone(),
        })
    }

    /// For the few calls that work in a forked child too.
    ///
    /// # Safety
    ///
    /// The pointer must be null or to a context that stays open for `'a`.
    pub(super) unsafe fn even_if_inherited<'a>(context: *mut ibv_context) -> Result<&'a Self> {
        // SAFETY: as the caller promises.
        (!context.is_null()).then(|| unsafe { &*context.byte_sub(Self::OFFSET).cast() }).ok_or(Errno::INVALID)
    }

    pub(super) fn vectors(&self) -> u32 {
        // SAFETY: nothing writes the struct.
        unsafe { (*self.c.get()).context.num_comp_vectors as u32 }
    }

    pub fn share(&self) -> Arc<Self> {
        self.this.upgrade().expect("a context is only ever in an Arc")
    }
}

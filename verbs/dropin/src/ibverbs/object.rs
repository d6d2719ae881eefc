//! Objects that a program holds by a pointer to their C struct.
//!
//! Its context owns each one, so closing the context destroys what the program has not. An event names
//! its object by a tag that is never reused. So an event that is overtaken by its object's destruction
//! finds nothing, and one that was delivered keeps the object until the program acknowledges it.

use std::cell::UnsafeCell;
use std::ops::Deref;
use std::sync::Arc;

use super::context::Context;
use crate::abi::sys::*;
use crate::abi::{Argument, Errno, Pointee, Result, system};
use crate::check;

/// The struct `C` that the program sees, followed by the `T` that does the work.
#[repr(C)]
pub(crate) struct Object<C, T> {
    c: UnsafeCell<C>,
    pub context: Arc<Context>,
    tag: u64,
    inner: T,
}

// SAFETY: `C` is plain data, which the program shares between threads by the rules of libibverbs.
unsafe impl<C, T: Send> Send for Object<C, T> {}
// SAFETY: as above.
unsafe impl<C, T: Sync> Sync for Object<C, T> {}

impl<C, T> Object<C, T> {
    /// Reads fields of the C struct.
    #[inline]
    pub fn read<R>(&self, fields: impl FnOnce(&C) -> R) -> R {
        // SAFETY: a program does not change an object during a call that uses it.
        fields(unsafe { &*self.c.get() })
    }

    /// Changes fields of the C struct that libibverbs, too, changes in the same call.
    #[inline]
    pub fn write(&self, fields: impl FnOnce(&mut C)) {
        // SAFETY: the program expects this call to write them, and the reference ends with the closure.
        fields(unsafe { &mut *self.c.get() });
    }

    /// Notes that the program has finished with `count` of this object's events.
    pub fn acknowledge(&self, count: u32) {
        // Another thread may free the object and its context as soon as the count is down.
        Arc::clone(&self.context).objects.acknowledge(self.tag, count);
    }
}

impl<C, T> Deref for Object<C, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.inner
    }
}

/// A C struct with the fields by which the kernel would find its object.
pub(crate) trait Named {
    /// Its context, and its handle if it has one.
    fn name(&self) -> (*mut ibv_context, Option<u32>);
}

macro_rules! named {
    ($($type:ident $(.$base:ident)?)*) => {$(
        impl Named for $type {
            #[inline]
            fn name(&self) -> (*mut ibv_context, Option<u32>) {
                (self$(.$base)?.context, Some(self$(.$base)?.handle))
            }
        }
    )*};
}

named!(ibv_ah ibv_cq_ex ibv_mr ibv_mw ibv_pd ibv_qp_ex.qp_base ibv_srq);

macro_rules! without_handle {
    ($($type:ident)*) => {$(
        impl Named for $type {
            fn name(&self) -> (*mut ibv_context, Option<u32>) {
                (self.context, None)
            }
        }
    )*};
}

without_handle!(ibv_comp_channel ibv_td ibv_xrcd);

impl<C: Named, T> Pointee for Object<C, T> {
    type C = C;

    #[inline]
    fn check(&self) -> Result<()> {
        // This comes first, since an object of the system's has no `self.context` to follow.
        let (context, handle) = self.read(C::name);
        if context != self.context.as_c() || handle.is_some_and(|handle| handle != self.tag as u32) {
            return Err(Errno(libc::ENOENT)
                .because("an object is another device's, or its handle or context was overwritten; pass this device's own"));
        }
        self.context.check()
    }

    unsafe fn is_systems(c: *mut C) -> bool {
        // SAFETY: the caller's promise is passed on.
        unsafe { system::owns(c) }
    }
}

impl Context {
    /// Makes an object from the two parts that `make` returns when given its tag.
    pub fn create<C: Named + 'static, T: Send + Sync + 'static>(
        &self,
        make: impl FnOnce(u64) -> Result<(C, T)>,
    ) -> Result<*mut C> {
        Ok(self.create_shared(make)?.as_c())
    }

    pub fn create_shared<C: 'static, T: Send + Sync + 'static>(
        &self,
        make: impl FnOnce(u64) -> Result<(C, T)>,
    ) -> Result<Arc<Object<C, T>>> {
        let tag = self.objects.next_tag();
        let (c, inner) = make(tag)?;
        let object = Arc::new(Object { c: UnsafeCell::new(c), context: self.share(), tag, inner });
        self.objects.insert(tag, object.clone());
        check::note_creation(object.c.get(), self.as_c());
        Ok(object)
    }
}

/// The argument of a call that destroys an object.
pub(crate) struct Doomed<O>(*const O);

impl<C, T> Argument for Doomed<Object<C, T>> {
    type Raw = *mut C;

    unsafe fn from_c(raw: *mut C) -> Result<Self> {
        (!raw.is_null()).then_some(Self(raw.cast())).ok_or(Errno::INVALID)
    }

    unsafe fn is_systems(raw: *mut C) -> bool {
        // SAFETY: the caller's promise is passed on.
        unsafe { system::owns(raw) }
    }

    unsafe fn lend<R>(raw: *mut C, call: impl FnOnce(*mut C) -> R) -> R {
        system::clear_referrer(raw);
        call(raw)
    }
}

impl<C: Named, T> Doomed<Object<C, T>> {
    /// Destroys it, unless it `is_in_use`. That gets no line, since many programs tidy up in the wrong order and ignore it.
    /// A forked child's copy is left alone.
    pub fn destroy(self, is_in_use: impl FnOnce(&Object<C, T>) -> bool) -> Result<()> {
        // SAFETY: the object is alive until it is removed below, and is not used after that.
        let object = unsafe { &*self.0 };
        if object.context.device.is_inherited() {
            return Ok(());
        }
        object.check()?;
        if is_in_use(object) {
            return Err(Errno::BUSY);
        }
        let (context, tag) = (Arc::clone(&object.context), object.tag);
        check::note_destruction(self.0);
        context.objects.remove(tag);
        Ok(())
    }
}

//! Objects that a program holds by a pointer to their C struct.
//!
//! Its context owns each one, so closing the context destroys what the program has not. An event names
//! its object by a tag that is never reused. So an event that is overtaken by its object's destruction
//! finds nothing, and one that was delivered keeps the object until the program acknowledges it.

use std::cell::UnsafeCell;
use std::ops::Deref;
use std::sync::Arc;

use super::context::Context;
use crate::abi::{Argument, Errno, Pointee, Result};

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

impl<C, T> Pointee for Object<C, T> {
    type C = C;

    #[inline]
    fn check(&self) -> Result<()> {
        self.context.check()
    }
}

impl Context {
    /// Makes an object from the two parts that `make` returns when given its tag.
    pub fn create<C: 'static, T: Send + Sync + 'static>(
        &self,
        make: impl FnOnce(u64) -> Result<(C, T)>,
    ) -> Result<*mut C> {
        let tag = self.objects.next_tag();
        let (c, inner) = make(tag)?;
        let object = Arc::new(Object { c: UnsafeCell::new(c), context: self.share(), tag, inner });
        let pointer = object.as_c();
        self.objects.insert(tag, object);
        Ok(pointer)
    }
}

/// The argument of a call that destroys an object.
pub(crate) struct Doomed<O>(*const O);

impl<C, T> Argument for Doomed<Object<C, T>> {
    type Raw = *mut C;

    unsafe fn from_c(raw: *mut C) -> Result<Self> {
        (!raw.is_null()).then_some(Self(raw.cast())).ok_or(Errno::INVALID)
    }
}

impl<C, T> Doomed<Object<C, T>> {
    /// Destroys it, unless `objection` gives a reason why not. A forked child's copy is left alone.
    pub fn destroy(self, objection: impl FnOnce(&T) -> Option<&'static str>) -> Result<()> {
        // SAFETY: the object is alive until it is removed below, and is not used after that.
        let object = unsafe { &*self.0 };
        if object.context.device.is_inherited() {
            return Ok(());
        }
        if let Some(reason) = objection(object) {
            return Err(Errno::BUSY.because(reason));
        }
        let (context, tag) = (Arc::clone(&object.context), object.tag);
        context.objects.remove(tag);
        Ok(())
    }
}

//! Protection domains, and the parent domains that join one to a thread domain.
//!
//! A thread domain promises that one thread at a time uses its objects. Their locks are then never contended, which
//! is all that an adapter gains by it, so it changes nothing here.

use std::ops::Deref;
use std::sync::Arc;

use xroce::ProtectionDomain;

use super::context::Context;
use super::object::{Doomed, Object};
use crate::abi::sys::*;
use crate::abi::{Argument, Code, Errno, Pointee, Result};

pub(crate) type Pd = Object<ibv_pd, Domain>;
/// Its parent domains hold a reference each.
type Td = Object<ibv_td, Arc<()>>;

pub(crate) struct Domain {
    protection: ProtectionDomain,
    is_parent: bool,
    _thread: Option<Arc<()>>,
}

impl Deref for Domain {
    type Target = ProtectionDomain;

    #[inline]
    fn deref(&self) -> &ProtectionDomain {
        &self.protection
    }
}

impl Domain {
    /// A reference that keeps a parent domain in use.
    pub(super) fn as_parent(&self) -> Result<ProtectionDomain> {
        self.is_parent.then(|| self.protection.clone()).ok_or_else(|| {
            Errno::INVALID.because("the domain is no parent domain; make one with ibv_alloc_parent_domain")
        })
    }
}

fn create(context: &Context, domain: Domain) -> Result<*mut ibv_pd> {
    context.create(|tag| Ok((ibv_pd { context: context.as_c(), handle: tag as u32 }, domain)))
}

export! {
    "IBVERBS_1.1":

    fn ibv_alloc_pd(context: &Context) -> *mut ibv_pd {
        create(context, Domain { protection: context.device.create_domain()?, is_parent: false, _thread: None })
    }

    fn ibv_dealloc_pd(pd: Doomed<Pd>) -> Code {
        pd.destroy(|domain| domain.is_in_use())
    }
}

callback! {
    pub(super) fn alloc_td(context: &Context, wanted: &mut ibv_td_init_attr) -> *mut ibv_td {
        if wanted.comp_mask != 0 {
            return Err(Errno::INVALID.because("a thread domain has no attributes; set comp_mask to 0"));
        }
        let _memory = crate::abi::claim_memory(size_of::<Td>())?;
        context.create(|_| Ok((ibv_td { context: context.as_c() }, Arc::new(()))))
    }

    pub(super) fn dealloc_td(td: Doomed<Td>) -> Code {
        td.destroy(|parents| Arc::strong_count(parents) > 1)
    }

    pub(super) fn alloc_parent_domain(context: &Context, wanted: &mut ibv_parent_domain_init_attr) -> *mut ibv_pd {
        if wanted.comp_mask & !IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT != 0 {
            return Err(Errno::UNSUPPORTED
                .because("queues cannot lie in the program's own memory; make the parent domain without allocators"));
        }
        // SAFETY: these are the program's live objects, or null.
        let (pd, td) = unsafe { (<&Pd>::from_c(wanted.pd)?, Option::<&Td>::from_c(wanted.td)?) };
        if pd.context.as_c() != context.as_c() || td.is_some_and(|td| td.context.as_c() != context.as_c()) {
            return Err(Errno::INVALID.because("a parent domain's parts must be of its context; create them all on one"));
        }
        let protection = context.device.alias_domain(pd)?;
        create(context, Domain { protection, is_parent: true, _thread: td.map(|td| Arc::clone(td)) })
    }
}

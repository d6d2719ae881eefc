//! Watching the address space, so that an old key never reaches what has come to lie at its addresses.
//!
//! The library is preloaded, so its functions stand in front of libc's. Each one here that can take
//! pages away has them [withdrawn](regions::Withdrawn) from every region first. What takes them with no
//! call of this process, or only protects them, ends in a fault that [the copy survives](crate::signals).
//!
//! | Module | Stands in front of |
//! |---|---|
//! | [`mappings`] | The system calls that change mappings, by name or through `syscall` |
//! | [`heap`] | `free` and `realloc`, inside which glibc makes those calls unseen |
//! | [`truncation`] | The calls that cut a file short |
//! | [`closing`] | The calls that would close xroce's own descriptors |
//!
//! Every function goes on to the next of its name, and never straight to the kernel: UCX, Open MPI and
//! libfabric patch libc's for their registration caches, and then call `syscall` themselves. All of this
//! runs inside allocators, in every program under `xroce run`, so it keeps `errno`, and only
//! `shmat` and `shmdt` allocate.
//!
//! userfaultfd is not used. Docker forbids it, a range takes only one and libfabric and QEMU want theirs,
//! and each range splits a mapping, which breaks `mremap` and runs into `vm.max_map_count`.

mod anchor;
mod closing;
mod heap;
mod mappings;
mod regions;
mod stack;
mod thread_heap;
mod truncation;

use std::sync::Arc;

use xroce_datapath::memory::Region;

pub(crate) use self::truncation::watch as watch_truncation;

/// Keeps a region under watch until it is dropped.
pub(crate) struct Watch {
    _listed: Option<regions::Listed>,
}

impl Watch {
    pub fn new(region: &Arc<Region>) -> Self {
        if let Some(observer) = crate::debuggers::asan::observer() {
            region.backing.observe(observer);
        }
        // One that is paged on demand is meant to reach what lies at its addresses now.
        if region.is_on_demand {
            return Self { _listed: None };
        }
        let listed = regions::Listed::new(region);
        heap::note_region(listed.pages());
        thread_heap::note_region(listed.pages());
        stack::note_region(listed.pages());
        Self { _listed: Some(listed) }
    }
}

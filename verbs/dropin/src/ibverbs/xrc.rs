//! XRC domains. The contexts of this process that open one by the same file share it.

use std::ffi::c_int;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use rustix::fs::{Mode, OFlags};
use xroce::XrcDomain;
use xroce_datapath::descriptors::Kept;
use xroce_datapath::sync::Mutex;

use super::context::Context;
use super::object::{Doomed, Object};
use crate::abi::sys::*;
use crate::abi::{Argument, Code, Errno, Pointee, Result};
use crate::per_process::PerProcess;

pub(crate) type Xrcd = Object<ibv_xrcd, Opened>;

static FILED: PerProcess<Mutex<Vec<Weak<Filed>>>> = PerProcess::new();

pub(crate) struct Opened {
    domain: XrcDomain,
    _filed: Option<Arc<Filed>>,
}

/// A domain that a file stands for, while any context has it open.
struct Filed {
    domain: XrcDomain,
    inode: (u64, u64),
    /// Keeps the inode's number from going to another file. Closing a plain duplicate would end the program's locks.
    _pin: Option<Kept<OwnedFd>>,
}

impl Xrcd {
    /// The domain behind a pointer that came with a call on `context`.
    ///
    /// # Safety
    ///
    /// The pointer must be null or to a domain that lives for `'a`.
    pub(super) unsafe fn domain_in<'a>(context: &Context, xrcd: *mut ibv_xrcd) -> Result<&'a XrcDomain> {
        // SAFETY: as the caller promises.
        match unsafe { Option::<&Self>::from_c(xrcd) }? {
            Some(xrcd) if xrcd.context.as_c() == context.as_c() => Ok(&xrcd.domain),
            _ => {
                Err(Errno::INVALID.because("the call needs an XRC domain of its own context; open one there"))
            }
        }
    }
}

fn open_by_file(context: &Context, file: c_int, flags: c_int) -> Result<Opened> {
    // SAFETY: it is not -1, and only the kernel is shown it.
    let status = rustix::fs::fstat(unsafe { BorrowedFd::borrow_raw(file) })?;
    let (inode, mut all) = ((status.st_dev, status.st_ino), FILED.get().lock());
    all.retain(|filed| filed.strong_count() != 0);
    let reopen = |filed: Arc<Filed>| {
        Some(Opened { domain: filed.domain.open_on(&context.device)?, _filed: Some(filed) })
    };
    match all.iter().filter_map(Weak::upgrade).filter(|filed| filed.inode == inode).find_map(reopen) {
        // Programs find out in these two ways whether they are the first. The codes are Linux's.
        Some(_) if flags & libc::O_EXCL != 0 => Err(Errno::INVALID),
        None if flags & libc::O_CREAT == 0 => Err(Errno(libc::EAGAIN)),
        Some(opened) => Ok(opened),
        None => {
            let pin = rustix::fs::open(
                format!("/proc/self/fd/{file}"),
                OFlags::PATH | OFlags::CLOEXEC,
                Mode::empty(),
            );
            let filed = Arc::new(Filed {
                domain: context.device.create_xrc_domain()?,
                inode,
                _pin: pin.ok().map(Kept::new),
            });
            all.push(Arc::downgrade(&filed));
            Ok(reopen(filed).expect("it is of this device"))
        }
    }
}

callback! {
    pub(super) fn open_xrcd(context: &Context, wanted: &mut ibv_xrcd_init_attr) -> *mut ibv_xrcd {
        let _postponed = crate::abi::Cancellation::postpone();
        if wanted.comp_mask != IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS {
            return Err(Errno::INVALID.because("an XRC domain needs a file, or -1, and flags; name both in comp_mask"));
        }
        let opened = match wanted.fd {
            -1 => Opened { domain: context.device.create_xrc_domain()?, _filed: None },
            ..0 => return Err(Errno(libc::EBADF)),
            file => open_by_file(context, file, wanted.oflags)?,
        };
        context.create(|_| Ok((ibv_xrcd { context: context.as_c() }, opened)))
    }

    pub(super) fn close_xrcd(xrcd: Doomed<Xrcd>) -> Code {
        let _postponed = crate::abi::Cancellation::postpone();
        xrcd.destroy(|opened| opened.domain.is_in_use())
    }
}

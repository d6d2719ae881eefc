//! Faulting in a part of a region that is paged on demand, so that no worker has to.

use xroce_datapath::memory::{Access, AccessError, Slice};
use xroce_datapath::pages;

use crate::{Error, ErrorKind, ProtectionDomain, Result};

impl ProtectionDomain {
    /// Checks that a slice is of such a region, with `right`, and returns its address in this process.
    #[doc(hidden)]
    pub fn locate_on_demand(&self, Slice { address, length, key }: Slice, right: Access) -> Result<usize> {
        let refuse = |error: AccessError| {
            Error::invalid(format!("cannot prefetch: {error}")).with_errno(match error {
                AccessError::UnknownKey { .. } => libc::ENOENT,
                AccessError::OutOfRange { .. } => libc::EFAULT,
                _ => libc::EPERM,
            })
        };
        let region =
            self.device().engine().region(key).ok_or_else(|| refuse(AccessError::UnknownKey { key }))?;
        if !region.is_on_demand {
            return Err(Error::invalid(format!(
                "cannot prefetch: key {key:#x} is not paged on demand, so its pages are there already"
            )));
        }
        Ok(region.locate(self.id(), address, length.into(), right).map_err(refuse)?.addr())
    }

    /// Faults its pages in, for writing if `right` is `LOCAL_WRITE`. No byte changes.
    #[doc(hidden)]
    pub fn prefetch(&self, slice: Slice, right: Access) -> Result<()> {
        let (start, bytes) = (self.locate_on_demand(slice, right)?, slice.length as usize);
        let pages = start - start % rustix::param::page_size()..start + bytes;
        if bytes == 0 || pages::populate(pages, right.contains(Access::LOCAL_WRITE)).is_ok() {
            return Ok(());
        }
        let message = format!(
            "cannot prefetch {bytes} bytes at {start:#x}: not all are mapped with the protection needed; map them first"
        );
        Err(Error::new(ErrorKind::BadMemory, message))
    }
}

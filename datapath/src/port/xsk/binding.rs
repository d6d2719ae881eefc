//! Finds the best mode in which the kernel and the driver will bind a queue.
//!
//! Zero-copy and copy are each asked for by name. Left to choose, the kernel falls back to copying
//! and keeps the reason to itself.

use std::io;

use xsk_rs::config::BindFlags;

/// A way to bind.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Binding {
    pub(super) multi_buffer: bool,
    /// Why not zero-copy; `None` is zero-copy.
    pub(super) copy_reason: Option<String>,
}

impl Binding {
    pub(super) fn flags(&self) -> BindFlags {
        let mut flags =
            if self.copy_reason.is_some() { BindFlags::XDP_COPY } else { BindFlags::XDP_ZEROCOPY };
        flags.set(BindFlags::XDP_USE_SG, self.multi_buffer);
        flags
    }

    /// Calls `bind` with this and then lesser modes, and returns the first that is granted.
    pub(super) fn negotiate<T>(
        self,
        mut bind: impl FnMut(BindFlags) -> io::Result<T>,
    ) -> io::Result<(T, Self)> {
        match self.clone().or_copy(&mut bind) {
            // Before Linux 6.6 the multi-buffer flag is unknown.
            Err(error) if self.multi_buffer && error.raw_os_error() == Some(libc::EINVAL) => {
                Self { multi_buffer: false, ..self }.or_copy(&mut bind)
            }
            outcome => outcome,
        }
    }

    fn or_copy<T>(mut self, bind: &mut impl FnMut(BindFlags) -> io::Result<T>) -> io::Result<(T, Self)> {
        let error = match bind(self.flags()) {
            Ok(bound) => return Ok((bound, self)),
            Err(error) => error,
        };
        self.copy_reason = Some(match error.raw_os_error() {
            _ if self.copy_reason.is_some() => return Err(error),
            Some(libc::EBUSY) => return Err(error),
            Some(libc::EOPNOTSUPP) if self.multi_buffer => {
                "the driver has no zero-copy, or none for the multi-buffer frames of this MTU".into()
            }
            Some(libc::EOPNOTSUPP) => "the driver has no zero-copy".into(),
            _ => format!("the driver refused zero-copy: {error}"),
        });
        Ok((bind(self.flags())?, self))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Asks for everything from a kernel that answers `errno` to any of `refused`.
    fn negotiate(refusals: &[(BindFlags, i32)]) -> io::Result<Binding> {
        let bind = |flags: BindFlags| match refusals.iter().find(|(refused, _)| flags.contains(*refused)) {
            Some(&(_, errno)) => Err(io::Error::from_raw_os_error(errno)),
            None => Ok(()),
        };
        Binding { multi_buffer: true, copy_reason: None }.negotiate(bind).map(|((), binding)| binding)
    }

    #[test]
    fn a_driver_that_grants_everything_gives_zero_copy_and_multi_buffer() {
        assert_eq!(negotiate(&[]).unwrap(), Binding { multi_buffer: true, copy_reason: None });
    }

    #[test]
    fn a_driver_with_single_buffer_zero_copy_keeps_the_mtu_and_says_why_it_copies() {
        let binding =
            negotiate(&[(BindFlags::XDP_ZEROCOPY | BindFlags::XDP_USE_SG, libc::EOPNOTSUPP)]).unwrap();
        assert!(binding.multi_buffer);
        assert!(binding.copy_reason.unwrap().contains("MTU"));
    }

    #[test]
    fn a_kernel_without_multi_buffer_is_still_asked_for_zero_copy() {
        let binding = negotiate(&[(BindFlags::XDP_USE_SG, libc::EINVAL)]).unwrap();
        assert_eq!(binding, Binding { multi_buffer: false, copy_reason: None });
    }

    #[test]
    fn a_busy_queue_is_no_reason_to_copy() {
        let error = negotiate(&[(BindFlags::XDP_ZEROCOPY, libc::EBUSY)]).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EBUSY));
    }
}

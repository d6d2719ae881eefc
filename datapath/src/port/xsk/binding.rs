//! Finds the best mode in which the kernel and the driver will bind the queues.
//!
//! Zero-copy and copy are each asked for by name. Left to choose, the kernel falls back to copying
//! and keeps the reason to itself. Multi-buffer is taken wherever it is free, so that the MTU may rise later.

use xsk_rs::config::BindFlags;

use super::XskError;
use crate::port::MAX_FRAME_BYTES;

/// The longest frame that is promised without multi-buffer. A chunk holds more, but a driver may split
/// a longer frame among its own buffers, and before Linux 6.6 such a frame cannot be redirected.
const SINGLE_BUFFER_FRAME_BYTES: usize = 3072;

/// A way to bind.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Binding {
    pub multi_buffer: bool,
    /// Why not zero-copy; `None` is zero-copy.
    pub copy_reason: Option<String>,
}

impl Binding {
    pub fn is_zero_copy(&self) -> bool {
        self.copy_reason.is_none()
    }

    pub fn max_frame_bytes(&self) -> usize {
        if self.multi_buffer { MAX_FRAME_BYTES } else { SINGLE_BUFFER_FRAME_BYTES }
    }

    pub fn flags(&self) -> BindFlags {
        let mut flags = if self.is_zero_copy() { BindFlags::XDP_ZEROCOPY } else { BindFlags::XDP_COPY };
        flags.set(BindFlags::XDP_USE_SG, self.multi_buffer);
        flags
    }

    /// Calls `bind` with this and then lesser modes, until one is granted. A link that `has_long_frames` keeps
    /// multi-buffer rather than zero-copy.
    pub fn negotiate<T>(
        mut self,
        has_long_frames: bool,
        mut bind: impl FnMut(&Self) -> Result<T, XskError>,
    ) -> Result<T, XskError> {
        let error = match bind(&self) {
            Err(error) if self.multi_buffer => match error.os_error() {
                // Before Linux 6.6 the flag is unknown.
                Some(libc::EINVAL) => bind(&Self { multi_buffer: false, ..self.clone() }),
                Some(libc::EOPNOTSUPP) if !has_long_frames => {
                    bind(&Self { multi_buffer: false, ..self.clone() })
                }
                _ => Err(error),
            },
            outcome => outcome,
        };
        self.copy_reason = Some(match error {
            Err(error @ XskError::QueueInUse { .. }) => return Err(error),
            Err(error) if self.is_zero_copy() => refusal(&error, self.multi_buffer && has_long_frames),
            outcome => return outcome,
        });
        self.negotiate(has_long_frames, bind)
    }
}

fn refusal(error: &XskError, needs_multi_buffer: bool) -> String {
    match (error, error.os_error()) {
        (XskError::BudgetTooSmall { needed_mib, .. }, _) => {
            format!("zero-copy needs a memory budget of {needed_mib} MiB for the NIC's rings")
        }
        (XskError::LockedMemoryLimit { needed_kib, .. }, _) => {
            format!("zero-copy needs {needed_kib} KiB of `ulimit -l` for the NIC's rings")
        }
        (_, Some(libc::EOPNOTSUPP)) if needs_multi_buffer => {
            "the driver has no zero-copy, or none for the multi-buffer frames of this MTU".into()
        }
        (_, Some(libc::EOPNOTSUPP)) => "the driver has no zero-copy".into(),
        (XskError::System { cause, .. }, _) => format!("the driver refused zero-copy: {cause}"),
        _ => error.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::port::xsk::error::Blame;

    const SINGLE_BUFFER_ZERO_COPY: (BindFlags, i32) =
        (BindFlags::XDP_ZEROCOPY.union(BindFlags::XDP_USE_SG), libc::EOPNOTSUPP);

    /// Asks for everything from a kernel that answers `errno` to any of `refused`.
    fn negotiate(has_long_frames: bool, refusals: &[(BindFlags, i32)]) -> Binding {
        let bind = |asked: &Binding| match refusals
            .iter()
            .find(|(refused, _)| asked.flags().contains(*refused))
        {
            Some(&(_, errno)) => Err(Blame::new("").system("", std::io::Error::from_raw_os_error(errno), "")),
            None => Ok(asked.clone()),
        };
        Binding { multi_buffer: true, copy_reason: None }.negotiate(has_long_frames, bind).unwrap()
    }

    #[test]
    fn a_driver_that_grants_everything_gives_zero_copy_and_multi_buffer() {
        assert_eq!(negotiate(false, &[]), Binding { multi_buffer: true, copy_reason: None });
    }

    #[test]
    fn a_driver_with_single_buffer_zero_copy_gives_it_only_where_the_mtu_allows() {
        let binding = negotiate(true, &[SINGLE_BUFFER_ZERO_COPY]);
        assert!(binding.multi_buffer && binding.copy_reason.unwrap().contains("MTU"));
        assert_eq!(
            negotiate(false, &[SINGLE_BUFFER_ZERO_COPY]),
            Binding { multi_buffer: false, copy_reason: None }
        );
    }

    #[test]
    fn a_kernel_without_multi_buffer_is_still_asked_for_zero_copy_and_then_for_copying() {
        let old = (BindFlags::XDP_USE_SG, libc::EINVAL);
        assert_eq!(negotiate(true, &[old]), Binding { multi_buffer: false, copy_reason: None });
        let binding = negotiate(true, &[old, (BindFlags::XDP_ZEROCOPY, libc::EOPNOTSUPP)]);
        assert!(!binding.multi_buffer && !binding.is_zero_copy());
    }

    #[test]
    fn too_little_memory_for_the_nics_rings_is_a_reason_to_copy_and_a_busy_queue_is_none() {
        let with = |error: fn() -> XskError| {
            let bind = |asked: &Binding| asked.copy_reason.clone().ok_or_else(error);
            Binding { multi_buffer: true, copy_reason: None }.negotiate(false, bind)
        };
        assert!(
            with(|| XskError::LockedMemoryLimit { needed_kib: 9000, limit_kib: 8192 })
                .unwrap()
                .contains("9000 KiB")
        );
        assert!(with(|| XskError::QueueInUse { interface: String::new(), queue: 0 }).is_err());
    }
}

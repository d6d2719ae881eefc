//! Network namespaces held by descriptor.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use xroce_datapath::descriptors::Kept;
use xroce_datapath::thread::run_apart;

use crate::{NetdevError, sys};

/// A network namespace, which lives at least as long as this handle.
#[derive(Debug)]
pub struct Namespace {
    file: Kept<File>,
    inode: u64,
}

impl Namespace {
    /// The calling thread's namespace.
    pub(crate) fn current() -> Result<Self, NetdevError> {
        let open = || -> std::io::Result<Self> {
            let file = Kept::new(File::open("/proc/thread-self/ns/net")?);
            Ok(Self { inode: file.metadata()?.ino(), file })
        };
        open().map_err(NetdevError::system("open /proc/thread-self/ns/net"))
    }

    /// A new namespace without a name, so that nothing outlives the process.
    pub(crate) fn create() -> Result<Self, NetdevError> {
        on_own_thread(|| {
            sys::unshare_network().map_err(NetdevError::privileged("make a network namespace"))?;
            Self::current()
        })
    }

    /// Moves the calling thread in. Threads that it starts afterwards are inside too.
    pub fn enter(&self) -> Result<(), NetdevError> {
        move_into_link_name_space(self.file.as_fd(), Some(LinkNameSpaceType::Network))
            .map_err(NetdevError::privileged("enter a network namespace"))
    }

    /// Runs `body` inside, and leaves the caller where it is. A caller inside needs no privilege.
    pub(crate) fn run<T: Send>(
        &self,
        body: impl FnOnce() -> Result<T, NetdevError> + Send,
    ) -> Result<T, NetdevError> {
        // After a `chroot` there may be no telling.
        if Self::current().ok().is_none_or(|current| current.inode == self.inode) {
            return body();
        }
        on_own_thread(|| self.enter().and_then(|()| body()))
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

fn on_own_thread<T: Send>(body: impl FnOnce() -> Result<T, NetdevError> + Send) -> Result<T, NetdevError> {
    run_apart(body).map_err(NetdevError::system("start a thread"))?
}

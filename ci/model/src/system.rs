//! The system calls of the shared-memory doorbell, as rustix names them.

pub mod io {
    #[derive(PartialEq, Eq)]
    pub struct Errno(i32);

    impl Errno {
        pub const AGAIN: Self = Self(11);
    }
}

pub mod net {
    use std::os::fd::OwnedFd;

    pub use self::{
        Flags as AddressFamily, Flags as RecvFlags, Flags as SendFlags, Flags as SocketFlags,
        Flags as SocketType,
    };
    use super::io::Errno;

    pub enum Flags {}

    impl Flags {
        pub const CLOEXEC: u8 = 0;
        pub const DONTWAIT: u8 = 1;
        pub const NOSIGNAL: u8 = 2;
        pub const STREAM: u8 = 0;
        pub const UNIX: u8 = 0;
    }

    pub fn socketpair(_: u8, _: u8, _: u8, _: Option<()>) -> std::io::Result<(OwnedFd, OwnedFd)> {
        Ok(OwnedFd::pair())
    }

    pub fn send(socket: &OwnedFd, _: &[u8; 1], _: u8) -> Result<(), Errno> {
        socket.write();
        Ok(())
    }

    pub fn recv(socket: &OwnedFd, _: &mut [u8], _: u8) -> Result<(usize, ()), Errno> {
        match socket.read() {
            0 => Err(Errno::AGAIN),
            bytes => Ok((bytes as usize, ())),
        }
    }
}

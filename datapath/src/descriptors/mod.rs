//! Knowing which descriptors are xroce's own, and passing one over a Unix socket. No call waits.

mod kept;

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};

pub use self::kept::{Kept, next_kept};
pub(crate) use self::kept::{forget_kept, set_kept};

const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(1));

/// Says whether descriptors can be sent to a socket, and to those that it accepts. Before Linux 6.16 they
/// always can.
#[allow(unsafe_code)]
pub fn set_welcome(socket: impl AsFd, welcome: bool) {
    const SO_PASSRIGHTS: i32 = 83;
    let (socket, value) = (socket.as_fd().as_raw_fd(), i32::from(welcome));
    // SAFETY: the kernel only reads `value`, whose size it is given.
    unsafe {
        libc::setsockopt(
            socket,
            libc::SOL_SOCKET,
            SO_PASSRIGHTS,
            (&raw const value).cast(),
            size_of_val(&value) as _,
        )
    };
}

/// Sends a descriptor, with one byte to carry it.
pub fn send(socket: impl AsFd, descriptor: BorrowedFd<'_>) -> io::Result<()> {
    let (mut space, descriptors) = ([MaybeUninit::uninit(); CONTROL_BYTES], [descriptor]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Takes a byte, and its descriptor if it had one and this process has room for it.
pub fn receive(socket: impl AsFd) -> io::Result<Option<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let (mut control, flags) =
        (RecvAncillaryBuffer::new(&mut space), RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC);
    recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)?;
    Ok(control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    }))
}

//! Knowing which descriptors are xroce's own, passing one over a Unix socket, and socket options. No call waits.

mod kept;
mod option;

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};

pub use self::kept::{Kept, next_kept};
pub(crate) use self::kept::{forget_kept, set_kept};
pub use self::option::{option, set_option};

const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(1));

/// Says whether descriptors can be sent to a socket, and to those that it accepts. Before Linux 6.16 they
/// always can.
pub fn set_welcome(socket: impl AsFd, welcome: bool) {
    const SO_PASSRIGHTS: i32 = 83;
    let _ = set_option(socket, libc::SOL_SOCKET, SO_PASSRIGHTS, i32::from(welcome));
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

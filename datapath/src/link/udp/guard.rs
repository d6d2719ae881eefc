//! Keeping RoCE's port from other users.
//!
//! A socket that is bound to one interface can later drop that binding, and take another's packets. So each device
//! has a socket that holds the port on all of them, and receives nothing that another wants. Only sockets of one
//! user can share a port with it.

use std::io;

use libc::{SO_BINDTOIFINDEX, SO_REUSEPORT, SOL_SOCKET};

use super::error::UdpError;
use super::port_users::is_only_ours;
use super::socket::Socket;

const LOOPBACK_INDEX: i32 = 1;

/// While it lasts, no other user has the port.
pub struct Guard {
    _socket: Socket,
}

impl Guard {
    /// Takes the port, or shares it with this user's other devices.
    ///
    /// The socket must end up in no `SO_REUSEPORT` group, or the kernel would look no further for a better one.
    pub fn new(port: u16) -> Result<Self, UdpError> {
        let hold = || {
            let socket = Socket::new()?;
            socket.set(SOL_SOCKET, libc::SO_RCVBUF, 0)?;
            match socket.bind(port) {
                Ok(()) => socket.set(SOL_SOCKET, SO_REUSEPORT, 1)?,
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && is_only_ours(port) => {
                    // Bound elsewhere it forms no group with another guard, and dropping the binding leaves its own.
                    socket.set(SOL_SOCKET, SO_REUSEPORT, 1)?;
                    socket.set(SOL_SOCKET, SO_BINDTOIFINDEX, LOOPBACK_INDEX)?;
                    socket.bind(port)?;
                    rustix::net::connect_unspec(&socket)?;
                    is_only_ours(port).then_some(()).ok_or(error)?;
                }
                Err(error) => return Err(error),
            }
            Ok(Self { _socket: socket })
        };
        hold().map_err(|error| UdpError::of_bind(port, error))
    }
}

//! Finding the other host.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};

/// Room for the client behind a burst of strangers.
const BACKLOG: i32 = 128;
const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// Scripts start both ends at once, so a refusal is not final until this much later.
const HEAD_START: Duration = Duration::from_secs(2);

/// Listens on every address, since the exchange may use another network than the test.
pub fn listen(port: u16) -> Result<TcpListener> {
    listen_on_both_families(port).or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, port))).map_err(
        |error| {
            Error::new(format!(
                "cannot listen on TCP port {port}: {error}; choose another with -p, on both ends"
            ))
        },
    )
}

/// The standard library leaves it to a sysctl whether an IPv6 listener also hears IPv4.
fn listen_on_both_families(port: u16) -> io::Result<TcpListener> {
    use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
    let socket = net::socket_with(AddressFamily::INET6, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    sockopt::set_ipv6_v6only(&socket, false)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)))?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}

/// Connects to a host name or an address.
pub fn connect(server: &str, port: u16) -> Result<TcpStream> {
    let addresses: Vec<_> = (server, port)
        .to_socket_addrs()
        .map_err(|error| {
            Error::new(format!("cannot find the server {server:?}: {error}; give its IP address"))
        })?
        .collect();
    let start = Instant::now();
    loop {
        let mut failure = io::Error::from(ErrorKind::AddrNotAvailable);
        for address in &addresses {
            match TcpStream::connect_timeout(address, CONNECT_LIMIT) {
                Ok(stream) => return Ok(stream.set_nodelay(true).map(|()| stream)?),
                Err(_) if failure.kind() == ErrorKind::ConnectionRefused => {}
                Err(error) => failure = error,
            }
        }
        let remedy = match failure.kind() {
            ErrorKind::ConnectionRefused if start.elapsed() < HEAD_START => {
                std::thread::sleep(Duration::from_millis(20));
                continue;
            }
            ErrorKind::ConnectionRefused => "start the same test there first, without a SERVER argument",
            _ => "check the address, the route and any firewall",
        };
        return Err(Error::new(format!("no server at {server} port {port}: {failure}; {remedy}")));
    }
}

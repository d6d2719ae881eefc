//! Finding the other host.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};

/// The default of `-p`, here and in perftest.
pub const USUAL_PORT: u16 = 18515;
/// Room for the client behind a burst of strangers.
const BACKLOG: i32 = 128;
const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// Scripts start both ends at once, so a refusal is not final until this much later.
pub const HEAD_START: Duration = Duration::from_secs(2);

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

pub struct Server {
    name: String,
    port: u16,
    pub addresses: Vec<SocketAddr>,
}

impl Server {
    /// A link-local address that names no zone is on `interface`.
    pub fn find(name: &str, port: u16, interface: Option<&str>) -> Result<Self> {
        let unknown =
            |error| Error::new(format!("cannot find the server {name:?}: {error}; give its IP address"));
        let mut addresses: Vec<_> = (name, port).to_socket_addrs().map_err(unknown)?.collect();
        for address in &mut addresses {
            if let SocketAddr::V6(address) = address
                && address.ip().is_unicast_link_local()
                && address.scope_id() == 0
            {
                let lacking = || {
                    Error::new(format!(
                        "{name} is link-local; name its interface with -d, or as in {name}%eth0"
                    ))
                };
                address.set_scope_id(xroce::Device::inspect(interface.ok_or_else(lacking)?)?.interface_index);
            }
        }
        Ok(Self { name: name.into(), port, addresses })
    }

    /// A refusal is not final for the first `patience`.
    pub fn connect(&self, patience: Duration) -> Result<TcpStream> {
        let start = Instant::now();
        loop {
            let mut failure = io::Error::from(ErrorKind::AddrNotAvailable);
            for address in &self.addresses {
                match TcpStream::connect_timeout(address, CONNECT_LIMIT) {
                    Ok(stream) => return Ok(stream.set_nodelay(true).map(|()| stream)?),
                    Err(_) if failure.kind() == ErrorKind::ConnectionRefused => {}
                    Err(error) => failure = error,
                }
            }
            let remedy = match failure.kind() {
                ErrorKind::ConnectionRefused if start.elapsed() < patience => {
                    std::thread::sleep(Duration::from_millis(20));
                    continue;
                }
                ErrorKind::ConnectionRefused => {
                    "start the same test there first, with no SERVER, or `xroce-bench serve`"
                }
                _ => "check the address, the route and any firewall",
            };
            return Err(Error::new(format!(
                "no server at {} port {}: {failure}; {remedy}",
                self.name, self.port
            )));
        }
    }
}

/// Has a connection end within about 20 s of its peer's host, which closes nothing when it loses power.
pub fn keep_alive(stream: &TcpStream) -> Result<()> {
    use rustix::net::sockopt;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, Duration::from_secs(10))?;
    sockopt::set_tcp_keepintvl(stream, Duration::from_secs(2))?;
    Ok(sockopt::set_tcp_user_timeout(stream, 20_000)?)
}

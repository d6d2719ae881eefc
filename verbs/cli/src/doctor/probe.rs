//! Whether datagrams to RoCE's port reach a peer as they were sent.
//!
//! A probe says which address it was sent from. A host with nothing on the port refuses it, and `doctor --answer`
//! says which address it came from.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr, SocketAddrV6, UdpSocket};
use std::time::{Duration, Instant};

use xroce_datapath::link::udp::port_holder;
use xroce_netdev::{LinkState, LocalAddress};

use super::checks::word;
use super::finding::Finding;
use crate::tool::{self, Error, Result};

const GREETING: &str = "xroce doctor ";
/// Probes are padded to this, so that no answer is longer.
const PROBE_BYTES: usize = 96;
const TRIES: usize = 3;
const TRY_TIME: Duration = Duration::from_millis(400);
const ANSWER_TIME: Duration = Duration::from_secs(60);

pub fn check(source: &LocalAddress, peer: IpAddr, port: u16) -> Finding {
    let admit = format!(
        "let UDP port {port} pass both ways, as with `nft insert rule inet filter input udp dport {port} accept`"
    );
    match ask(source, peer, port) {
        Ok(Some([sent, seen])) if sent == seen => {
            Finding::ok(format!("UDP port {port} reaches {peer}, with no NAT"))
        }
        Ok(Some([sent, seen])) => Finding::failure(
            format!("NAT makes {sent} into {}, which breaks every ICRC", seen.escape_debug()),
            "route between the hosts without NAT, or join them by a tunnel and use that interface",
        ),
        Ok(None) => Finding::warning(
            format!(
                "nothing answers on UDP port {port} of {peer}: a firewall drops it, unless RoCE runs there"
            ),
            format!("run `xroce doctor IFACE --answer` there to be sure, and {admit}"),
        ),
        Err(error) => match error.kind() {
            ErrorKind::ConnectionRefused => Finding::ok(format!(
                "{peer} refuses UDP port {port}, as an idle host or a `reject` rule does; `xroce doctor IFACE --answer` there tells which, and shows NAT"
            )),
            ErrorKind::PermissionDenied | ErrorKind::HostUnreachable => {
                Finding::failure(format!("a firewall stops UDP port {port} on the way to {peer}"), admit)
            }
            _ => Finding::warning(format!("not checked, since a probe failed: {error}"), "see `dmesg`"),
        },
    }
}

/// Our address and port as we know them and as the peer saw them, if it answers.
fn ask(source: &LocalAddress, peer: IpAddr, port: u16) -> io::Result<Option<[String; 2]>> {
    let socket = UdpSocket::bind(place(source.ip, 0, source))?;
    socket.connect(place(peer, port, source))?;
    socket.set_read_timeout(Some(TRY_TIME))?;
    let (sent, mut answer) = (text(socket.local_addr()?), [0; PROBE_BYTES]);
    for _ in 0..TRIES {
        socket.send(format!("{:PROBE_BYTES$}", format!("{GREETING}{sent}")).as_bytes())?;
        match socket.recv(&mut answer) {
            Ok(bytes) => return Ok(Some([sent, String::from_utf8_lossy(&answer[..bytes]).into_owned()])),
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
    }
    Ok(None)
}

/// Answers the first probe that comes to one of the link's addresses, and says what it showed.
pub fn answer(link: &LinkState, port: u16) -> Result<Finding> {
    let bind = |own: &LocalAddress| {
        let socket = UdpSocket::bind(place(own.ip, port, own))?;
        socket.set_nonblocking(true).map(|()| socket)
    };
    let sockets = link.addresses.iter().map(bind).collect::<io::Result<Vec<_>>>().map_err(|error| {
        let cause =
            port_holder(port).map_or(error.to_string(), |holder| format!("{holder} has it; end that first"));
        Error::Other(format!("cannot answer on UDP port {port}: {cause}"))
    })?;
    tool::remark(format_args!(
        "waiting on {} for `xroce doctor IFACE THIS-HOST` on a peer",
        word(&link.name)
    ));
    let (start, mut probe) = (Instant::now(), [0; PROBE_BYTES]);
    while start.elapsed() < ANSWER_TIME {
        for socket in &sockets {
            if let Ok((PROBE_BYTES, from)) = socket.recv_from(&mut probe)
                && probe.starts_with(GREETING.as_bytes())
                && socket.send_to(text(from).as_bytes(), from).is_ok()
            {
                return Ok(Finding::ok(format!("a probe came from {}, and was answered", text(from))));
            }
        }
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(Finding::failure(
        format!("no probe came to UDP port {port} in {} s", ANSWER_TIME.as_secs()),
        "if the peer sent one, let the port through the firewalls on the way, and turn off hardware RoCE here",
    ))
}

fn place(ip: IpAddr, port: u16, own: &LocalAddress) -> SocketAddr {
    match ip {
        IpAddr::V6(ip) => SocketAddrV6::new(ip, port, 0, own.ifindex).into(),
        IpAddr::V4(_) => SocketAddr::new(ip, port),
    }
}

/// Without a scope, which differs between hosts.
fn text(address: SocketAddr) -> String {
    SocketAddr::new(address.ip(), address.port()).to_string()
}

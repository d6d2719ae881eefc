//! Finds the largest packet that reaches a peer, by ICMP echo requests that may not be fragmented.
//!
//! A switch drops what is too large and tells nobody, so only an answer proves a size.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::sockopt::{self, Ipv4PathMtuDiscovery, Ipv6PathMtuDiscovery, Timeout};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, ipproto};

use crate::{LocalAddress, sys};

const ROUNDS: usize = 3;
const ROUND_TIME: Duration = Duration::from_millis(400);
const ICMP_HEADER_BYTES: usize = 8;

/// The largest of `packet_sizes`, IP header included, for which `peer` answers within about a second.
/// Fails with `PermissionDenied` unless the caller may ping.
pub fn largest_answered(
    source: &LocalAddress,
    peer: IpAddr,
    packet_sizes: &[u32],
) -> io::Result<Option<u32>> {
    let echo = Echo::open(source, peer)?;
    let (mut answered, largest) = (None, packet_sizes.iter().copied().max());
    for _ in 0..ROUNDS {
        packet_sizes.iter().filter(|&&size| Some(size) > answered).for_each(|&size| echo.request(size));
        let deadline = Instant::now() + ROUND_TIME;
        while answered != largest && Instant::now() < deadline {
            answered = answered.max(echo.reply()?.filter(|size| packet_sizes.contains(size)));
        }
    }
    Ok(answered)
}

struct Echo {
    socket: OwnedFd,
    ipv4: bool,
    /// Starts each payload, since a raw socket sees the replies to every ping on the host.
    token: [u8; 8],
}

impl Echo {
    fn open(source: &LocalAddress, peer: IpAddr) -> io::Result<Self> {
        let ipv4 = peer.is_ipv4();
        let (family, protocol) =
            if ipv4 { (AddressFamily::INET, ipproto::ICMP) } else { (AddressFamily::INET6, ipproto::ICMPV6) };
        let open = |kind| rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, Some(protocol));
        let socket = open(SocketType::RAW).or_else(|_| open(SocketType::DGRAM))?;
        sys::bind_to_interface(&socket, source.ifindex)?;
        match ipv4 {
            true => sockopt::set_ip_mtu_discover(&socket, Ipv4PathMtuDiscovery::DO)?,
            false => sockopt::set_ipv6_mtu_discover(&socket, Ipv6PathMtuDiscovery::DO)?,
        }
        sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(ROUND_TIME / 8))?;
        rustix::net::bind(&socket, &SocketAddr::new(source.ip, 0))?;
        rustix::net::connect(&socket, &SocketAddr::new(peer, 0))?;
        Ok(Self { socket, ipv4, token: xroce_datapath::random().u64(..).to_ne_bytes() })
    }

    /// The request's sequence number is its size. One that cannot be sent stays unanswered.
    fn request(&self, packet_bytes: u32) {
        let (kind, ip_header_bytes) = if self.ipv4 { (8, 20) } else { (128, 40) };
        let mut message = vec![kind, 0, 0, 0, 0, 0];
        message.extend((packet_bytes as u16).to_be_bytes());
        message.extend(self.token);
        // The zeros that follow add nothing to the sum. For IPv6 the kernel computes its own.
        let sum: u32 = message.as_chunks().0.iter().map(|&word| u32::from(u16::from_be_bytes(word))).sum();
        let sum = (sum & 0xffff) + (sum >> 16);
        message[2..4].copy_from_slice(&(!((sum + (sum >> 16)) as u16)).to_be_bytes());
        message.resize(message.len().max((packet_bytes as usize).saturating_sub(ip_header_bytes)), 0);
        let _ = rustix::net::send(&self.socket, &message, SendFlags::DONTWAIT);
    }

    /// The size that the next packet answers, if one comes soon and is a reply of ours.
    fn reply(&self) -> io::Result<Option<u32>> {
        let mut packet = [0; 128];
        let bytes = match rustix::net::recv(&self.socket, &mut packet, RecvFlags::empty()) {
            Ok((bytes, _)) => bytes,
            Err(Errno::AGAIN | Errno::INTR | Errno::MSGSIZE | Errno::HOSTUNREACH | Errno::NETUNREACH) => 0,
            Err(error) => return Err(error.into()),
        };
        // Only a raw IPv4 socket shows the IP header, and no echo reply starts like one.
        let start = if packet[0] >> 4 == 4 { usize::from(packet[0] & 0xf) * 4 } else { 0 };
        let Some((header, payload)) =
            packet.get(start..bytes).and_then(<[u8]>::split_first_chunk::<ICMP_HEADER_BYTES>)
        else {
            return Ok(None);
        };
        let is_ours = header[0] == if self.ipv4 { 0 } else { 129 } && payload.starts_with(&self.token);
        Ok(is_ours.then(|| u16::from_be_bytes([header[6], header[7]]).into()))
    }
}

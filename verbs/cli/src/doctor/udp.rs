//! The checks of this host that are particular to the UDP backend.

use xroce::Backend;

use super::facts::Facts;
use super::finding::Finding;

/// By the kernel's count, a path's whole window at MTU 4096 takes this much.
const AMPLE_BUFFER_BYTES: usize = 4 << 20;

impl Facts {
    pub(super) fn backend(&self) -> Finding {
        match (self.backend, &self.udp_reason) {
            _ if self.link.loopback => Finding::ok("shared memory, which reaches only this host's processes"),
            (Backend::Udp, Some(reason)) => Finding::ok(format!("UDP sockets, since {reason}")),
            (Backend::Udp, None) => Finding::ok("UDP sockets"),
            _ => self.link.xdp_obstacle.as_ref().map_or_else(|| Finding::ok("AF_XDP"), Finding::from_error),
        }
    }

    pub(super) fn socket_port(&self) -> Finding {
        let port = self.config.udp_port;
        match (self.hardware_takes_port(), &self.udp_error) {
            (Some(finding), _) => finding,
            (None, Some(error)) => Finding::from_error(error),
            (None, _) if self.is_another_users => Finding::failure(
                format!(
                    "UDP port {port} is taken by another user's {}",
                    self.users.join(", ").escape_debug()
                ),
                "end that, or share the interface with `sudo xroce serve`",
            ),
            (None, _) if !self.users.is_empty() && self.xdp_program.is_some() => Finding::failure(
                format!("{} takes UDP port {port} with AF_XDP", self.users.join(", ").escape_debug()),
                "use `--backend auto` to share the interface",
            ),
            (None, _) => Finding::ok(format!("nothing else uses UDP port {port}")),
        }
    }

    pub(super) fn receive_buffer(&self) -> Finding {
        let detail = format!("a socket holds {} KiB", self.receive_buffer_bytes >> 10);
        if self.receive_buffer_bytes >= AMPLE_BUFFER_BYTES {
            return Finding::ok(detail);
        }
        Finding::warning(
            format!("{detail}, so bursts are dropped and sent again"),
            format!(
                "run `sudo sysctl net.core.rmem_max={AMPLE_BUFFER_BYTES}` on the host, and leave XROCE_MEMORY_BUDGET unset"
            ),
        )
    }
}

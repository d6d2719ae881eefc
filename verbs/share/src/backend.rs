//! The two ways to the network, and what an owner reports of the one that it has.

use serde::{Deserialize, Serialize};
use xroce_datapath::link::udp::UdpReport;
use xroce_datapath::port::MAX_FRAME_BYTES;
use xroce_datapath::port::xsk::XskReport;

/// How packets reach the network. Both ways speak standard RoCEv2, so the two ends need not agree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// AF_XDP where that opens or a server admits the process, and otherwise UDP.
    #[default]
    Auto,
    /// AF_XDP: the lowest latency, and zero-copy where the driver has it. It needs privileges or `xroce serve`.
    Xdp,
    /// The kernel's UDP sockets, which need no privileges and work on any interface.
    Udp,
}

impl Backend {
    /// As `XROCE_BACKEND` has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Xdp => "xdp",
            Self::Udp => "udp",
        }
    }
}

/// What an owner was granted.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(untagged)]
pub enum Sockets {
    /// An AF_XDP socket for each queue, behind an XDP program.
    Xdp(XskReport),
    /// The kernel's UDP sockets.
    Udp(UdpReport),
}

impl Sockets {
    /// Never [`Backend::Auto`].
    pub fn backend(&self) -> Backend {
        if self.xdp().is_some() { Backend::Xdp } else { Backend::Udp }
    }

    /// The report, if they are AF_XDP's.
    pub fn xdp(&self) -> Option<&XskReport> {
        if let Self::Xdp(report) = self { Some(report) } else { None }
    }

    /// Why they are UDP's, if `auto` chose them.
    pub fn fallback_reason(&self) -> Option<&str> {
        if let Self::Udp(report) = self { report.reason.as_deref() } else { None }
    }

    /// The longest frame that they carry. The link's MTU may allow less.
    pub fn max_frame_bytes(&self) -> usize {
        self.xdp().map_or(MAX_FRAME_BYTES, |report| report.max_frame_bytes)
    }
}

/// How a device reaches the network.
pub struct Reach {
    /// The owner's, or the last owner's while there is none.
    pub sockets: Sockets,
    /// The owner's process ID, if it is another process. It is 0 while that is not known.
    pub owner: Option<u32>,
}

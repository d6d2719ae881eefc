//! What processes say to each other: one JSON document in each packet.
//!
//! Every document of every version has `protocol` and `version` at its top, so that any two versions
//! can at least name each other.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use xroce_datapath::port::xsk::XskReport;

use crate::{Error, ErrorKind};

/// Changes with these messages, the layout of a lane, or the offsets in the directory.
const PROTOCOL: u32 = 2;
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Something that a member needs of the owner for as long as it lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub(super) enum Interest {
    /// A multicast group's frames.
    Group { group: IpAddr, vlan: Option<u16> },
    /// The right to send to a queue pair as its connected peer.
    Target { host: IpAddr, number: u32 },
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(super) struct Application {
    pub block: u8,
    pub workers: usize,
    pub udp_port: u16,
    /// Whether the sender could take the interface over.
    pub privileged: bool,
    /// Whether it is a server, which wants the interface now.
    pub serving: bool,
}

#[derive(Debug, Deserialize, Serialize)]
pub(super) enum Message {
    /// The first word to a peer. A lane for each of the sender's workers follows.
    Hello {
        block: u8,
        workers: usize,
    },
    /// The first word to an owner.
    Apply(Application),
    /// Comes with a lane's descriptors.
    Lane {
        number: usize,
    },
    /// Admits a member, after its lanes. The XDP program comes with it, if the member may inherit that.
    Welcome {
        sockets: XskReport,
        serving: bool,
    },
    /// Gives way to a server. The XDP program comes with it, and then the owner's listener.
    Yield {
        sockets: XskReport,
    },
    Refusal {
        reason: String,
        forbidden: bool,
    },
    Want(Interest),
    /// To each `Want` in turn: nothing, or why not.
    Answer {
        objection: Option<String>,
    },
    Unwant(Interest),
    /// From a server: another user's process has ended.
    Gone {
        block: u8,
        died: bool,
    },
    /// When this connection closes, it will not be because the sender died.
    Goodbye,
}

#[derive(Deserialize, Serialize)]
struct Letter<T> {
    protocol: u32,
    version: String,
    #[serde(default = "Option::default")]
    message: Option<T>,
}

/// Why a connection is of no more use.
#[derive(Debug)]
pub(super) enum End {
    /// It was closed, or carried something that made no sense.
    Closed,
    /// The other process has this version.
    Incompatible { protocol: u32, version: String },
}

impl End {
    /// Explains an incompatibility with `whom`.
    pub fn mismatch(&self, whom: impl std::fmt::Display) -> Option<Error> {
        let Self::Incompatible { protocol, version } = self else { return None };
        let version: String = version.escape_debug().take(64).collect();
        let message = format!(
            "{whom} runs xroce {version} (sharing protocol {protocol}), and this process runs xroce {VERSION} \
             (sharing protocol {PROTOCOL}); use one version for all processes on an interface"
        );
        Some(Error::new(ErrorKind::Unsupported, message))
    }
}

impl Message {
    pub fn encode(&self) -> Vec<u8> {
        let letter = Letter { protocol: PROTOCOL, version: VERSION.to_owned(), message: Some(self) };
        serde_json::to_vec(&letter).expect("every field has a JSON form")
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, End> {
        let Letter::<serde::de::IgnoredAny> { protocol, version, .. } =
            serde_json::from_slice(bytes).map_err(|_| End::Closed)?;
        if protocol != PROTOCOL {
            return Err(End::Incompatible { protocol, version });
        }
        serde_json::from_slice::<Letter<Self>>(bytes)
            .ok()
            .and_then(|letter| letter.message)
            .ok_or(End::Closed)
    }

    pub fn refusal(error: &Error) -> Self {
        Self::Refusal { reason: error.to_string(), forbidden: error.kind() == ErrorKind::PermissionDenied }
    }
}

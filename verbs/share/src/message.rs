//! What processes say to each other: one JSON document in each packet.
//!
//! Every document of every version has `protocol` and `version` at its top, so that any two versions
//! can at least name each other.

use std::io;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use xroce_datapath::wire::Qpn;

use crate::backend::Sockets;
use crate::blocks::Blocks;
use crate::error::Error;
use crate::service_port::{BindMode, ServicePort};

/// Changes with these messages, the layout of a lane, or the offsets in the directory.
const PROTOCOL: u32 = 3;
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Something that a member needs of the owner for as long as it lasts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub(crate) enum Claim {
    /// A multicast group's frames.
    Group { group: IpAddr, vlan: Option<u16> },
    /// The right to send to a queue pair on another host, as its connected peer.
    Target { host: IpAddr, number: u32 },
    /// That a process on this host may send to one of the member's queue pairs.
    Sender { number: u32, block: u8 },
    /// A port of the connection manager.
    Port { port: ServicePort, mode: BindMode },
}

impl Claim {
    /// The one way to write it. Two claims to the same thing must compare equal.
    pub fn canonical(self) -> Self {
        let on_wire = |number| Qpn::new(number).get();
        match self {
            Self::Target { host, number } => {
                Self::Target { host: host.to_canonical(), number: on_wire(number) }
            }
            Self::Sender { number, block } => Self::Sender { number: on_wire(number), block },
            Self::Group { .. } | Self::Port { .. } => self,
        }
    }
}

/// Why an owner says no.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) enum Objection {
    PortInUse,
    Busy(String),
    Forbidden(String),
    Exhausted(String),
}

impl From<Objection> for Error {
    fn from(objection: Objection) -> Self {
        let clean = |reason: String| reason.replace(char::is_control, " ");
        match objection {
            Objection::PortInUse => Self::PortInUse,
            Objection::Busy(reason) => Self::Busy(clean(reason)),
            Objection::Forbidden(reason) => Self::Denied(clean(reason)),
            Objection::Exhausted(reason) => Self::Exhausted(clean(reason)),
        }
    }
}

impl From<io::Error> for Objection {
    fn from(error: io::Error) -> Self {
        Self::Exhausted(format!("the interface's owner has failed: {}", Error::from(error)))
    }
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct Application {
    /// `None` asks a server for one.
    pub block: Option<u8>,
    pub workers: usize,
    pub udp_port: u16,
    /// Whether the sender could take the interface over.
    pub privileged: bool,
    /// Whether it is a server, which wants the interface now.
    pub serving: bool,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum IpcMessage {
    /// The first word to a peer. It comes with the sender's table of ACKs, and a lane for each of its workers.
    Hello {
        block: u8,
        workers: usize,
    },
    /// The first word to an owner.
    Apply(Application),
    /// From a server, ahead of the lanes: a block, and the key to the sockets of its user's processes. It
    /// comes with the socket that holds the block.
    Block {
        block: u8,
        key: u64,
    },
    /// From any other owner, ahead of the lanes. Its directory's descriptor comes with it.
    Directory,
    /// Comes with a lane's descriptors.
    Lane {
        number: usize,
    },
    /// Comes with a table of ACKs, ahead of any lanes: a peer's own, or one that a server wants written.
    Acks,
    /// Admits a member, after its lanes. The XDP program comes with it, if the member may inherit that.
    Welcome {
        sockets: Sockets,
        /// From a server: the blocks that are alive.
        served: Option<Blocks>,
    },
    /// Gives way to a server. The XDP program comes with it, and then the owner's listener.
    Yield {
        sockets: Sockets,
        /// The owner's and its members'.
        blocks: Blocks,
    },
    Refusal(Objection),
    Want(Claim),
    /// To each `Want` in turn: nothing, or why not.
    Answer {
        objection: Option<Objection>,
    },
    Unwant(Claim),
    /// A member that was welcomed has now wanted all that it has.
    Restated,
    /// From a server, ahead of `Gone`: what one of that process's queue pairs had taken from one of ours.
    LastAck {
        from: u32,
        to: u32,
        psn: u32,
    },
    /// From a server: a process has ended.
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
pub(crate) enum End {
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
        Some(Error::Incompatible(message))
    }
}

impl IpcMessage {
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
}

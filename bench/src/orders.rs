//! What `fabric` and `serve` say to each other, as lines of JSON on a connection of its own for each order.
//!
//! ```text
//! fabric                    serve
//! GREETING           ->
//!                    <-     Challenge, or Refused
//! Request            ->
//!                    <-     Welcome, or Refused
//!                    <-     Ready, once it is connected to the other server     (these only with an order)
//! Go                 ->
//!                    <-     Done, which may also come in place of Ready
//! ```
//!
//! Closing the connection, or its sending half, stops the order.

use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::exchange::Greeting;
use crate::host::Host;
use crate::output::{Interval, Row};
use crate::secret::{Challenge, Proof};
use crate::workload::Workload;

pub const GREETING: Greeting = *b"xroce-fabric-1\r\n";
/// How long an answer may take that needs no work.
pub const PROMPTLY: Duration = Duration::from_secs(10);
/// Results are long, and what a server reads is short.
pub const MAX_REPLY_BYTES: usize = 1 << 20;
pub const MAX_REQUEST_BYTES: usize = 4096;

#[derive(Serialize, Deserialize)]
pub struct Request {
    pub proof: Proof,
    pub order: Option<Order>,
}

/// To run a test as the client of another server.
#[derive(Clone, Serialize, Deserialize)]
pub struct Order {
    pub server: IpAddr,
    pub port: u16,
    pub workload: Workload,
    pub mtu_bytes: Option<u64>,
    pub interval: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
pub struct Go;

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Challenge(Challenge),
    Refused(String),
    Welcome(Welcome),
    Ready,
    Done(Done),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Welcome {
    pub host: Host,
    /// Where other servers reach it over RoCE.
    pub address: IpAddr,
    /// Tells two names of one server from two servers.
    pub identity: Challenge,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Done {
    pub rows: Vec<Row>,
    pub intervals: Vec<Interval>,
    pub error: Option<String>,
}

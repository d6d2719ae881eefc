//! `-R`: the connection manager connects the queue pairs, on its own port with the exchange's number.
//!
//! The exchange stays on TCP. perftest's `-R` moves it onto RDMA, so the two cannot meet, and say so.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, TcpStream};
use std::os::fd::AsFd;
use std::time::Duration;

use xroce::cm::{self, Connection, Listener};
use xroce::{ConnectOptions, Device, ErrorKind, QueuePair};

use crate::error::{Error, Result, ensure};
use crate::exchange::{KeyRecord, Lobby};
use crate::session::Session;

pub const NOT_WITH_PERFTEST: &str =
    "-R needs xroce-bench on both ends; against perftest, leave it out on both";

pub enum Manager {
    Client { port: u16 },
    Server(Box<Listener>),
}

impl Manager {
    pub fn listen(device: &Device, port: u16) -> Result<Self> {
        Ok(Self::Server(listen(device, port)?.into()))
    }

    /// Connects one lane. A request's private data is the sender's key, so that no stranger's is accepted.
    pub async fn connect(
        &self,
        session: &mut Session<'_>,
        queue_pair: &QueuePair,
        [ours, theirs]: [KeyRecord; 2],
        options: &ConnectOptions,
    ) -> Result<Connection> {
        let listener = match self {
            Self::Server(listener) => listener,
            Self::Client { port } => {
                let server = SocketAddr::new(address(&theirs), *port);
                return Ok(cm::connect_with(queue_pair, server, options, &ours.remote_key.to_be_bytes())?);
            }
        };
        let expected = |request: &cm::Request| {
            request.peer_address().ip() == address(&theirs)
                && request.private_data().starts_with(&theirs.remote_key.to_be_bytes())
        };
        let request = session.wait(|_| Ok(waiting_request(listener)?.filter(expected))).await?;
        Ok(request.accept(queue_pair, options, &[])?)
    }
}

/// Waits for a TCP client. Fails if someone comes through the connection manager first, as perftest does.
pub fn await_client(device: &Device, mut lobby: Lobby, port: u16) -> Result<TcpStream> {
    let listener = listen(device, port)?;
    loop {
        if let Some(client) = lobby.turn(Some(listener.as_fd()))? {
            return Ok(client);
        }
        let stranger = waiting_request(&listener)?.map(|request| request.peer_address().ip());
        ensure!(
            stranger.is_none(),
            "the client is not xroce-bench, and may be perftest: {NOT_WITH_PERFTEST}"
        );
    }
}

fn listen(device: &Device, port: u16) -> Result<Listener> {
    Ok(Listener::bind(device, (Ipv6Addr::UNSPECIFIED, port))?)
}

fn waiting_request(listener: &Listener) -> Result<Option<cm::Request>> {
    match listener.next_request(Some(Duration::ZERO)) {
        Err(error) if error.kind() == ErrorKind::TimedOut => Ok(None),
        request => request.map(Some).map_err(Error::from),
    }
}

fn address(record: &KeyRecord) -> IpAddr {
    Ipv6Addr::from(record.gid).to_canonical()
}

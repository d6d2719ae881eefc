//! How two ends find each other: over TCP, or with a perftest under `-R` or `-z`, through the connection manager.

use std::net::{IpAddr, TcpStream};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use xroce::{ConnectOptions, Device, cm};

use crate::error::{Result, ensure};
use crate::exchange::{self, Channel, Lobby, Peer, Stream, tcp};
use crate::managed::{self, Manager};
use crate::output::Printer;
use crate::relay::Relay;

/// The private data by which an xroce server knows a client that it will meet over TCP.
const MARK: &[u8] = b"xroce-bench";
/// A client's threads connect one after another.
const THREADS_PATIENCE: Duration = Duration::from_secs(10);

pub struct Meeting {
    pub channel: Channel,
    /// The address from which the side channel reaches the peer.
    pub source: Option<IpAddr>,
    /// The way that they met, and the peer's address, if that was through the connection manager.
    pub manager: Option<(Manager, IpAddr)>,
}

impl Meeting {
    pub fn local(stream: impl Stream + 'static) -> Result<Self> {
        Ok(Self { channel: Channel::new(stream)?, source: None, manager: None })
    }

    pub fn over_tcp(stream: TcpStream) -> Result<Self> {
        let source = Some(stream.local_addr()?.ip().to_canonical());
        Ok(Self { source, ..Self::local(stream)? })
    }

    fn over_rdma(relay: Relay, connection: cm::Connection, manager: Manager) -> Result<Self> {
        let peer = connection.peer_address().ip().to_canonical();
        let own = relay.queue_pair.attributes().address.and_then(|address| address.source_index);
        let source =
            own.and_then(|index| relay.queue_pair.domain().device().gid(index).ok()).map(|it| it.gid.ip());
        Ok(Self { source, manager: Some((manager, peer)), ..Self::local(relay.start(connection)?)? })
    }

    /// A client's. With a `device`, the server may be a perftest that listens only there.
    pub fn with_server(server: &str, port: u16, interface: &str, device: Option<&Device>) -> Result<Self> {
        let server = tcp::Server::find(server, port, Some(interface))?;
        let Some(device) = device else { return Self::over_tcp(server.connect(tcp::HEAD_START)?) };
        let start = Instant::now();
        loop {
            let error = match server.connect(Duration::ZERO) {
                Ok(stream) => return Self::over_tcp(stream),
                Err(error) => error,
            };
            // An attempt may wait for a server that starts meanwhile, so TCP has the last word.
            if start.elapsed() > tcp::HEAD_START {
                return Err(error);
            }
            let relay = Relay::new(device)?;
            match cm::connect_with(&relay.queue_pair, &server.addresses[..], &ConnectOptions::default(), MARK)
            {
                Ok(connection) => return Self::over_rdma(relay, connection, Manager::Client { port }),
                Err(_) => std::thread::sleep(Duration::from_millis(20)),
            }
        }
    }

    /// A server's, one for each thread of its client. With a `device`, that may be a perftest that comes only there.
    pub fn with_client(port: u16, device: Option<&Device>, printer: &Printer) -> Result<Vec<Self>> {
        let listener = device.map(|device| managed::listen(device, port)).transpose()?;
        let mut lobby = Lobby::new(tcp::listen(port)?, Peer::is_version)?;
        printer.waiting(port)?;
        let first = loop {
            if let Some(client) = lobby.turn(listener.as_ref().map(AsFd::as_fd), None)? {
                break client;
            }
            let request = listener.as_ref().map(managed::waiting_request).transpose()?.flatten();
            if let Some((request, device)) =
                request.filter(|it| !it.private_data().starts_with(MARK)).zip(device)
            {
                let relay = Relay::new(device)?;
                let connection = request.accept(&relay.queue_pair, &ConnectOptions::default(), &[])?;
                let manager = Manager::Server(listener.expect("the request came from it").into());
                return Ok(vec![Self::over_rdma(relay, connection, manager)?]);
            }
        };
        let (threads, deadline) = (exchange::threads_of(&first.greeting), Instant::now() + THREADS_PATIENCE);
        let mut meetings = vec![Self::over_tcp(first.stream)?];
        while meetings.len() < threads {
            ensure!(
                Instant::now() < deadline,
                "not all of the client's {threads} threads came; see what it printed"
            );
            let next = lobby.turn(None, Some(deadline))?.filter(|it| it.address == first.address);
            meetings.extend(next.map(|client| Self::over_tcp(client.stream)).transpose()?);
        }
        Ok(meetings)
    }
}
